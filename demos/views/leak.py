"""Leak: the chosen row through a real model in five ways, against each example alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from markupsafe import Markup

from packing import PackingError, collate, explain
from packing.errors import brief
from packing.measure.divergence import Divergence, alone_logits, diverge, is_noise, packed_logits, relative_error
from packing.models.properties import context_length
from packing.recipes import RECIPES

from ..checkpoints import holding
from ..figures.divergence import by_token
from ..server.hosting import Hosting
from ..server.worker import last, model_work
from ..state.rows import Feature, Row, row_of
from ..state.settings import ROW, Settings
from ..ui.markup import example, figure, join, lead, notes, plot, side_by_side, table, tag, verdict
from ..ui.panels import Panel, Section

MOST_TOKENS = 512
TITLES = {
    "alone": "Alone",
    "naive": "Naive",
    "positions_ones_mask": "Positions only",
    "mask_only": "Mask only",
    "isolate": "Correct",
}


@dataclass
class Comparison:
    made_on: str
    runs: dict[str, Divergence] = field(default_factory=dict)
    matches: dict[str, bool] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def shortened(row: Row) -> tuple[Row, list[str]]:
    """The row with its examples cut to a common length, if it is too long to run live; and a note that says so."""
    if row.segments.total <= MOST_TOKENS:
        return row, []
    features = row.features[: MOST_TOKENS // 4]
    lengths = row.segments.lengths[: len(features)]
    most = max(size for size in range(1, MOST_TOKENS + 1) if np.minimum(lengths, size).sum() <= MOST_TOKENS)
    cut = [{name: values[:most] for name, values in feature.items()} for feature in features]
    which = "each example" if len(cut) == len(row.features) else f"the first {len(cut)} examples"
    note = f"To stay quick, this view runs {MOST_TOKENS} tokens at most: here up to {most} from the start of {which}."
    return replace(row, features=cut), [note]


def require_runnable(model: Any, features: list[Feature], row_tokens: int) -> None:
    context, vocabulary = context_length(model.config), model.config.get_text_config().vocab_size
    if context and row_tokens > context:
        raise PackingError(
            f"This row has {row_tokens:,} tokens, past the model's context of {context:,}. "
            f"Lower the capacity to {context:,} or less."
        )
    if (largest := max(int(values.max()) for feature in features for values in feature.values())) >= vocabulary:
        raise PackingError(f"Token id {largest:,} is not among this model's {vocabulary:,}. Tokenise for this model.")


@model_work(gpu_seconds=30)
def _compare(checkpoint: holding.Checkpoint, features: list[Feature], row_tokens: int) -> Iterator[Comparison]:
    loaded = holding.loaded(checkpoint)
    model = loaded.model
    require_runnable(model, features, row_tokens)
    alone = alone_logits(model, features)
    found = Comparison(f"{checkpoint.name} · {loaded.made_on} · {model.config._attn_implementation} attention")
    for name, title in TITLES.items():
        try:
            if name == "isolate":
                logits = packed_logits(loaded.isolated, features, collate)
                found.made_on += ". Correct is packing.isolate. " + " ".join(str(explain(loaded.isolated)).split())
            elif name != "alone":
                with RECIPES[name].applied(model) as collator:
                    logits = packed_logits(model, features, collator)
            else:
                logits = alone
        except (ValueError, TypeError, IndexError, RuntimeError) as error:  # a model may refuse a 4D mask
            found.notes.append(f"“{title}” cannot run on this model ({brief(error)}).")
            continue
        found.runs[name] = diverge(logits, alone, features)
        found.matches[name] = is_noise(relative_error(logits, alone), model.dtype)
    yield found


def result(settings: Settings, hosting: Hosting) -> tuple[Row, Comparison, dict[str, Any]]:
    """The dict is a stored format: add fields freely, and never change or remove one."""
    whole = row_of(settings, hosting)
    row, cut = shortened(whole)
    found = last(_compare(settings.chosen(hosting), row.features, whole.segments.total))
    runs = {
        name: {
            "title": TITLES[name],
            "matches_alone": found.matches[name],
            "gap": _listed(run.gap),
            "kl": _listed(run.kl),
            "losses": _listed(run.losses),
            "top_tokens": np.reshape(np.array(row.data.words(run.top_ids.flat), object), run.top_ids.shape).tolist(),
            "top_probabilities": [_listed(line) for line in run.top_probabilities],
        }
        for name, run in found.runs.items()
    }
    about = {"format": "packing-lab/leak", "version": 1, "made_on": found.made_on, "notes": cut + found.notes}
    return row, found, {**about, "row": row.to_dict(), "runs": runs}


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Running the row through the model. The first run also loads it.")
    row, found, data = result(settings, hosting)
    token = _most_telling(row, found)
    packed = {name: run for name, run in found.runs.items() if name != "alone"}
    facts = _facts(found, data, token)
    figures = {
        measure: by_token(
            {TITLES[n]: np.nan_to_num(getattr(r, measure)) for n, r in packed.items()},
            row.segments,
            row.examples,
            floor,
        )
        for measure, floor in (("gap", 1.0), ("kl", 0.1))
    }
    mask_is_enough = len(row.features) > 1 and found.matches.get("mask_only", False)
    html = [
        _lead(row, found, data, token, facts),
        notes(data["notes"]),
        figure(
            "predictions",
            "What the model predicts next",
            "Click any token, or use the arrow keys. Correct packing must predict what the example predicts alone.",
            tag("div.tokens", data_tokens="plain", data_selected=token),
            tag("div.predictions", aria_live="polite"),
        ),
        figure(
            "divergence",
            "How far each token is from its run alone",
            "Dotted lines are boundaries. Naive only joins the examples. The next two each do half of the job: "
            "reset the position ids but keep the usual mask, or use the block-diagonal mask. Correct does both."
            + (" This model attends by distance, so the mask is enough." if mask_is_enough else ""),
            side_by_side(
                plot("gap", "Largest logit gap for each token and recipe", "Largest logit gap"),
                plot("kl", "KL divergence for each token and recipe", "Change in the probabilities (KL, nats)"),
            ),
        ),
        _losses(row, found),
        tag("p.origin", found.made_on),
    ]
    yield Panel(join(html), figures, data, facts)


def _most_telling(row: Row, found: Comparison) -> int:
    """Where the naive run is surest of another word than alone, best of all one that only an earlier example has."""
    naive, alone = found.runs.get("naive", found.runs["alone"]), found.runs["alone"]
    ids, segments = np.concatenate([feature["input_ids"] for feature in row.features]), row.segments
    score = np.nan_to_num(naive.top_probabilities[:, 0]) * (naive.top_ids[:, 0] != alone.top_ids[:, 0])
    for token, (guess, start) in enumerate(
        zip(naive.top_ids[:, 0], segments.offsets[segments.segment_ids], strict=True)
    ):
        copied = guess in ids[:start] and guess not in ids[start : segments.offsets[segments.segment_ids[token] + 1]]
        if copied and guess not in alone.top_ids[token] and token > start:
            score[token] *= 4
    return int(score.argmax())


def _facts(found: Comparison, data: dict[str, Any], token: int) -> dict[str, str]:
    facts: dict[str, str] = {}
    for name, run in found.runs.items():
        by_token, by_example = _means(run)
        facts |= {
            f"{name}_word": data["runs"][name]["top_tokens"][token][0].strip(),
            f"{name}_chance": f"{run.top_probabilities[token, 0]:.0%}",
            f"{name}_gap": f"{run.gap.max():.2g}" if run.gap.max() < 10 else f"{run.gap.max():.0f}",
            f"{name}_matches": "matches" if found.matches[name] else "differs",
            f"{name}_loss": _shown(by_token),
            f"{name}_loss_by_example": _shown(by_example),
        }
    return facts


def _lead(row: Row, found: Comparison, data: dict[str, Any], token: int, facts: dict[str, str]) -> Markup:
    if len(row.features) == 1:
        return lead("This row holds one example, so nothing can leak. Raise the capacity, or choose another row.")
    if "naive" in found.runs and facts["naive_word"] == facts["alone_word"] and not found.matches["naive"]:
        return lead(f"Packed naively, logits move by up to {facts['naive_gap']}, though no top prediction changes.")
    if found.matches.get("naive", True):
        return lead("On this row, naive packing showed no difference from the examples alone.")
    segment = int(row.segments.segment_ids[token])
    before = "".join(data["row"]["tokens"][max(row.segments.offsets[segment], token - 7) : token + 1]).strip()
    naive, alone = (data["runs"][name]["top_tokens"][token][0] for name in ("naive", "alone"))
    return lead(
        f"Packed naively, example {row.examples[segment]} reads what came before it: after “{before}” the model says ",
        tag("b.leaks", f"“{naive.strip() or repr(naive)}” ({facts['naive_chance']})"),
        ", where alone it says ",
        tag("b", f"“{alone.strip() or repr(alone)}” ({facts['alone_chance']})"),
        ".",
    )


def _losses(row: Row, found: Comparison) -> Markup:
    def line(title: Any, values: list[float]) -> list[Any]:
        moved = [
            not found.matches[name] and abs(v - values[0]) >= 0.005 for name, v in zip(found.runs, values, strict=True)
        ]
        return [
            title,
            *(
                tag("b.leaks", _shown(v), " ↓" if v < values[0] else " ↑") if m else _shown(v)
                for v, m in zip(values, moved, strict=True)
            ),
        ]

    runs = found.runs.values()
    lines = [line(example(number), [run.losses[at] for run in runs]) for at, number in enumerate(row.examples)]
    lines += [
        line(title, [_means(run)[at] for run in runs])
        for at, title in enumerate(("Mean of tokens", "Mean of examples"))
    ]
    lines.append(
        [
            "Logits",
            *(
                verdict("exact", "as alone") if same else verdict("differs", "differ")
                for same in found.matches.values()
            ),
        ]
    )
    caption = "Cross-entropy on each example's targets. A leak can lower the loss, so a lower one is no sign of health."
    return figure("losses", "Loss of each example", caption, table(["", *(TITLES[name] for name in found.runs)], lines))


def _means(run: Divergence) -> tuple[float, float]:
    """With equal weight for each token, and for each example."""
    losses, targets = run.losses[run.targets > 0], run.targets[run.targets > 0]
    return (np.average(losses, weights=targets), losses.mean()) if len(losses) else (np.nan, np.nan)


def _shown(loss: float) -> str:
    return f"{loss:.2f}" if np.isfinite(loss) else "no target"


def _listed(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.4g}") if np.isfinite(value) else None for value in values.tolist()]


SECTION = Section("leak", "leak", show, ROW, at_once=4)
