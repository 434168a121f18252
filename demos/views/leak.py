"""Leak: the chosen row through a real model in five ways, against each example alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from markupsafe import Markup

from packing.lab import Answer, Feature, PackingError, Run

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..checkpoints.worker import model_work
from ..data.rows import Row, row_of
from ..figures.divergence import by_token
from ..server.hosting import Hosting
from ..state.settings import ROW, Settings
from ..ui.formulas import Terms, formula
from ..ui.markup import (
    example,
    figure,
    join,
    lead,
    notes,
    origin,
    part,
    plot,
    setter,
    side_by_side,
    table,
    tag,
    verdict,
)
from ..ui.panels import Panel, Section, View
from .model_runs import (
    gpu_seconds,
    lead_up_to,
    most_telling,
    quoted,
    run_to_dict,
    shortened,
)
from .notes import on_examples, on_lone_example, on_row

MOST_TOKENS = 512
TITLES = {
    "alone": "Alone",
    "naive": "Naive",
    "positions_ones_mask": "Positions only",
    "mask_only": "Mask only",
    "isolate": "Correct",
}
_ANSWERS = {
    Answer.SAME: verdict("exact", "as alone"),
    Answer.DIFFERENT: verdict("differs", "not as alone"),
    Answer.CANNOT_TELL: verdict("inconclusive", "cannot tell"),
}


@dataclass
class FiveWays:
    made_on: str
    context: int | None
    runs: dict[str, Run] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    how_isolated: str = ""

    @property
    def answers(self) -> dict[str, Answer]:
        return {name: run.answer for name, run in self.runs.items()}


@model_work(gpu_seconds)
def _run_five_ways(checkpoint: Checkpoint, features: list[Feature], row_tokens: int) -> Iterator[FiveWays | None]:
    """Yields None between its passes, to let other visitors in."""
    live = holding.for_comparing(checkpoint)
    live.require_runnable(features, row_tokens)
    yield from live.measure_noise(features)
    found = FiveWays(f"{checkpoint.name} · {live.made_on()}", live.context)
    for name, title in TITLES.items():
        try:
            found.runs[name] = live.run(features, name)
        except PackingError as error:
            found.notes.append(f"“{title}” cannot run on this model ({error}).")
        yield None
    if "isolate" in found.runs:
        found.how_isolated = f"Correct is packing.isolate. {live.how_it_is_isolated()}"
    if Answer.CANNOT_TELL in found.answers.values():
        found.notes.append("In this precision the model's own rounding is so large that it could hide a fault.")
    yield found


def _measure(settings: Settings, hosting: Hosting) -> Iterator[tuple[Row, FiveWays | None]]:
    whole_row = row_of(settings, hosting)
    row, said = shortened(whole_row, MOST_TOKENS)
    for found in _run_five_ways.run(chosen(settings, hosting), row.features, whole_row.segments.total, notes=said):
        if found:
            found.notes = said + found.notes
        yield row, found


def result(settings: Settings, hosting: Hosting) -> dict[str, Any]:
    [(row, found)] = ((row, found) for row, found in _measure(settings, hosting) if found)
    return _to_dict(row, found)


def _to_dict(row: Row, found: FiveWays) -> dict[str, Any]:
    """A stored format: add fields freely, and never change or remove one."""
    runs = {name: run_to_dict(TITLES[name], run, row) for name, run in found.runs.items()}
    made_on = f"{found.made_on}. {found.how_isolated}"
    about = {"format": "packing-lab/leak", "version": 1, "made_on": made_on, "notes": found.notes}
    return {**about, "row": row.to_dict(), "runs": runs}


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status=f"Running {chosen(settings, hosting).name}. Its first run also fetches and loads it.")
    for passes, (row, found) in enumerate(_measure(settings, hosting), 1):
        if found:
            yield _panel(row, found, on_examples(row.data, row.packed, settings, hosting))
        else:
            yield Panel(status="Running the row through the model", progress=passes / (len(row.features) + len(TITLES)))


def _panel(row: Row, found: FiveWays, notes_on_examples: Markup) -> Panel:
    token = most_telling(row.features, found.runs.get("naive", found.runs["alone"]), found.runs["alone"])
    facts = _facts(row, found, token)
    figures: dict[str, Any] = {}
    html = [
        _lead(row, found, token, facts),
        _why_this_token(row, found, token),
        on_row(row, found.context),
        notes_on_examples,
        on_lone_example(row),
        notes(found.notes),
        figure(
            "predictions",
            "What the model predicts next",
            "Choose any token, also with the arrow keys. Correct packing must predict what the example predicts alone.",
            tag("div.tokens", data_tokens="choose", data_selected=token),
            tag("div.predictions", aria_live="polite"),
        ),
        _divergence(row, found, figures),
        _losses(row, found),
        origin(found.made_on, details=found.how_isolated),
    ]
    return Panel(join(html), figures, _to_dict(row, found), facts)


def _facts(row: Row, found: FiveWays, token: int) -> dict[str, str]:
    facts: dict[str, str] = {}
    for name, run in found.runs.items():
        by_token, by_example = _means(run)
        facts |= {
            f"{name}_word": row.data.table.decode([run.top_ids[token, 0]]).strip(),
            f"{name}_chance": f"{run.top_probabilities[token, 0]:.0%}",
            f"{name}_gap": _size(run.gap.max()),
            f"{name}_answer": found.answers[name].value,
            f"{name}_loss": _loss(by_token),
            f"{name}_loss_by_example": _loss(by_example),
        }
    return facts


def _lead(row: Row, found: FiveWays, token: int, facts: dict[str, str]) -> Markup:
    if len(row.features) == 1:
        return lead("This row holds one example, so nothing can leak. Raise the capacity, or choose another row.")
    if "naive" not in found.runs:
        return lead("Naive packing could not be run on this model.")
    if found.answers["naive"] == Answer.CANNOT_TELL:
        return lead("On this row, a leak cannot be told from the model's rounding noise.")
    if found.answers["naive"] == Answer.SAME:
        return lead("On this row, naive packing showed no difference from the examples alone.")
    naive, alone = (found.runs[name].top_ids[token, 0] for name in ("naive", "alone"))
    if naive == alone:
        return lead(f"Packed naively, logits move by up to {facts['naive_gap']}, though no top prediction changes.")
    number = row.examples[row.segments.segment_ids[token]]
    return lead(
        f"Packed naively, example {number} reads what came before it: after “",
        tag("bdi", lead_up_to(row, token)),
        "” the model says ",
        tag("b.leaks", tag("bdi", quoted(row, naive)), f" ({facts['naive_chance']})"),
        ", where alone it says ",
        tag("b", tag("bdi", quoted(row, alone)), f" ({facts['alone_chance']})"),
        ".",
    )


def _why_this_token(row: Row, found: FiveWays, token: int) -> Markup | None:
    if found.answers.get("naive") != Answer.DIFFERENT or len(row.features) == 1:
        return None
    kl = np.nan_to_num(found.runs["naive"].kl)
    if (largest := int(kl.argmax())) == token:
        return None
    rule = (
        "That is where it is surest of another word than alone, and a word copied from an earlier example goes first."
    )
    place = row.places[largest] if row.places else largest
    return tag("p.which-row", rule, setter(f"See the largest change (KL {_size(kl[largest])})", token=place))


def _divergence(row: Row, found: FiveWays, figures: dict[str, Any]) -> Markup:
    packed = {name: run for name, run in found.runs.items() if name != "alone"}

    def column(measure: str, title: str, least_top: float) -> Markup:
        """All on one scale, which reaches at least `least_top` so that noise looks flat."""
        heights = {name: np.nan_to_num(getattr(run, measure)) for name, run in packed.items()}
        top = max([least_top, *(float(each.max()) for each in heights.values())])
        strips = []
        for name, values in heights.items():
            figures[f"{measure}-{name}"] = by_token(values, top, row.segments, row.examples)
            heading = join([TITLES[name], tag("span.aside", f", up to {_size(values.max())}")])
            strips.append(plot(f"{measure}-{name}", f"{title}, {TITLES[name]}", heading, part=name))
        return tag("div.cell", tag("h4.over", title), *strips, data_part=measure)

    caption = [
        "A bar for each token, by example. Naive only joins the examples. ",
        part("mask_only", "Mask only adds the block-diagonal mask. "),
        part("positions_ones_mask", "Positions only resets the position ids, and keeps the usual mask. "),
        "Correct keeps the examples apart in every way.",
    ]
    if len(row.features) > 1 and found.answers.get("mask_only") == Answer.SAME:
        caption.append(part("mask_only", " On this model, positions that count on make no difference here."))
    columns = column("gap", "Largest logit gap", 1.0), column("kl", "Change in the probabilities (KL, nats)", 0.1)
    return figure("divergence", "How far each token is from its run alone", join(caption), side_by_side(*columns))


def _losses(row: Row, found: FiveWays) -> Markup:
    def cell(name: str, loss: float, alone: float) -> Any:
        if found.answers[name] == Answer.DIFFERENT and abs(loss - alone) >= 0.005:
            return tag("b.leaks", _loss(loss), " ↓" if loss < alone else " ↑")
        return _loss(loss)

    def line(title: Any, losses: list[float]) -> list[Any]:
        return [title, *(cell(name, loss, losses[0]) for name, loss in zip(found.runs, losses, strict=True))]

    runs = found.runs.values()
    lines = [line(example(number), [run.losses[at] for run in runs]) for at, number in enumerate(row.examples)]
    lines.append(line("Mean of tokens", [_means(run)[0] for run in runs]))
    lines.append(line("Mean of examples", [_means(run)[1] for run in runs]))
    lines.append(["Logits", "the reference", *(_ANSWERS[answer] for answer in list(found.answers.values())[1:])])
    caption = "Cross-entropy on each example's targets. A leak can lower the loss, so a lower one is no sign of health."
    shown = table(["", *(TITLES[name] for name in found.runs)], lines)
    return figure("losses", "Loss of each example", caption, shown, _mean_losses(found.runs["alone"]))


def _mean_losses(alone: Run) -> Markup | None:
    losses, targets = alone.losses[alone.targets > 0], alone.targets[alone.targets > 0]
    if not len(losses) or not np.isfinite(losses).all():
        return None
    return formula(
        "loss",
        "Example i has nᵢ targets, and ℓᵢ is its mean loss alone. N examples have targets.",
        r"\text{by token: } \frac{\sum_i n_i \ell_i}{\sum_i n_i} = \frac{$sums}{$targets} = $by_token",
        r"\text{by example: } \frac{\sum_i \ell_i}{N} = \frac{$losses}{$examples} = $by_example",
        sums=Terms((losses * targets).tolist()),
        targets=Terms(targets.tolist()),
        losses=Terms(losses.tolist()),
        examples=len(losses),
        by_token=_means(alone)[0],
        by_example=_means(alone)[1],
    )


def _means(run: Run) -> tuple[float, float]:
    """With equal weight for each token, and for each example."""
    losses, targets = run.losses[run.targets > 0], run.targets[run.targets > 0]
    return (np.average(losses, weights=targets), losses.mean()) if len(losses) else (np.nan, np.nan)


def _loss(loss: float) -> str:
    return f"{loss:.2f}" if np.isfinite(loss) else "no target"


def _size(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else np.format_float_positional(value, 2, fractional=False, trim="-")


SECTION = Section("leak", show, ROW, at_once=4, needs_weights=True)
VIEW = View("leak", "Five ways to pack", lambda _: SECTION.place(), (SECTION,), inside="leak")
