"""Leak, what the model would learn: each way's loss beside its gradient, against those of the examples alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from markupsafe import Markup

from packing.lab import IGNORE, Feature, GradientError, PackingError, Segments

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..checkpoints.worker import model_work
from ..data.rows import Row, row_of
from ..figures.dials import angle_between
from ..figures.divergence import by_token, shares_by_layer
from ..figures.parts import Figure
from ..server.hosting import Hosting
from ..state.settings import ROW, Settings
from ..ui.markup import figure, join, lead, notes, origin, part, plot, table, tag
from ..ui.panels import Panel, Section, View
from .leak import TITLES
from .model_runs import gpu_seconds, shortened
from .notes import on_lone_example, on_row

MOST_TOKENS = 256
_WAYS = [name for name in TITLES if name != "alone"]


@dataclass(frozen=True)
class Gradients:
    made_on: str
    loss_alone: float
    traced: int  # the place in the row of the example whose gradient is followed to the tokens
    ways: dict[str, GradientError] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    how_isolated: str = ""


@model_work(gpu_seconds)
def _measure(checkpoint: Checkpoint, features: list[Feature], row_tokens: int) -> Iterator[Gradients]:
    live = holding.for_comparing(checkpoint)
    live.require_runnable(features, row_tokens)
    with_targets = [place for place, feature in enumerate(features) if (feature["labels"][1:] != IGNORE).any()]
    traced = next((place for place in with_targets if place), 0)
    tokens = Segments([len(feature["input_ids"]) for feature in features]).slices[traced]
    loss_alone, error_of = live.gradients(features, tokens)
    found = Gradients(f"{checkpoint.name} · {live.made_on()}", loss_alone, traced)
    yield found
    for name in _WAYS:
        try:
            found = replace(found, ways=found.ways | {name: error_of(name)})
        except PackingError as error:
            found = replace(found, notes=(*found.notes, f"“{TITLES[name]}” cannot run here ({error})."))
        if "isolate" in found.ways:
            found = replace(found, how_isolated=f"Correct is packing.isolate. {live.how_it_is_isolated()}")
        yield found


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Taking the gradient of the examples alone")
    whole_row = row_of(settings, hosting)
    row, said = shortened(whole_row, MOST_TOKENS)
    results = _measure.run(chosen(settings, hosting), row.features, whole_row.segments.total, notes=said)
    for found in results:
        done = len(found.ways) + len(found.notes)
        status = f"Taking the gradient of “{TITLES[_WAYS[done]]}”" if done < len(_WAYS) else None
        panel = _panel(row, found, join([on_lone_example(whole_row), notes(said)])) if found.ways else Panel()
        yield replace(panel, status=status, progress=(done + 1) / (len(_WAYS) + 1))


def _panel(row: Row, found: Gradients, remarks: Markup) -> Panel:
    own = row.segments.slices[found.traced]
    facts = {"alone_loss": f"{found.loss_alone:.3f}"}
    for name, way in found.ways.items():
        elsewhere = 1 - way.by_token[own].sum() / way.by_token.sum()
        facts |= {f"{name}_loss": f"{way.loss:.3f}", f"{name}_change": f"{way.loss / found.loss_alone - 1:+z.0%}"}
        facts |= {f"{name}_angle": f"{way.angle:.0f}°", f"{name}_error": f"{way.error:.0%}"}
        facts |= {f"{name}_elsewhere": f"{max(elsewhere, 0):.0%}"}
    figures: dict[str, Figure] = {}
    html = [
        _lead(row, found, facts),
        on_row(row, MOST_TOKENS),
        remarks,
        notes(found.notes),
        _angles(found, facts),
        _layers(found, figures),
        _tokens(row, found, facts, figures),
        origin(found.made_on, details=found.how_isolated),
    ]
    data = {"format": "packing-lab/gradient", "version": 1, "row": row.to_dict(), "loss_alone": found.loss_alone}
    data["ways"] = {name: _to_dict(way) for name, way in found.ways.items()}
    return Panel(join(html), figures, data, facts)


def _to_dict(way: GradientError) -> dict[str, Any]:
    """Part of a stored format: add fields freely, and never change or remove one."""
    return {name: np.nan_to_num(value).tolist() for name, value in vars(way).items()}


def _lead(row: Row, found: Gradients, facts: dict[str, str]) -> Markup:
    if len(row.features) == 1:
        return lead("This row holds one example, so every way gives the right gradient.")
    if "naive" not in found.ways:
        return lead("Naive packing could not be run on this model.")
    return lead(
        f"Packed naively, the loss is {facts['naive_loss']} in place of {facts['alone_loss']}, ",
        "and the gradient points ",
        tag("b.leaks", f"{facts['naive_angle']} away"),
        " from the right one.",
    )


def _angles(found: Gradients, facts: dict[str, str]) -> Markup:
    def line(name: str) -> list[Any]:
        if name not in found.ways:
            return [TITLES[name], *["…"] * 4]
        angle = part("angle", angle_between(found.ways[name].angle), tag("b", facts[f"{name}_angle"]))
        return [
            TITLES[name],
            facts[f"{name}_loss"],
            facts[f"{name}_change"],
            angle,
            part("angle", facts[f"{name}_error"]),
        ]

    lines = [["Alone", facts["alone_loss"], "", "the reference", ""], *map(line, _WAYS)]
    caption = (
        "The gradient has a number for each weight, and says which way a training step moves them. Its error is its "
        "distance from the right gradient, as a share of that one's length. All ways have the same labels."
    )
    shown = table(["", "Loss", "Against alone", "Angle to the right gradient", "Its error"], lines, parts=["", *_WAYS])
    return figure("angles", "The loss, and the gradient behind it", caption, shown)


def _layers(found: Gradients, figures: dict[str, Figure]) -> Markup:
    figures["gradient-layers"] = shares_by_layer(
        {TITLES[name]: way.by_layer for name, way in found.ways.items()}, "error"
    )
    caption = "The same error, for the weights of each layer. A correct way lies flat on 0."
    return figure("gradient-layers", "The error by layer", caption, plot("gradient-layers", "The error by layer"))


def _tokens(row: Row, found: Gradients, facts: dict[str, str], figures: dict[str, Figure]) -> Markup:
    number, strips = row.examples[found.traced], []
    top = max(float(np.nan_to_num(way.by_token).max()) for way in found.ways.values())
    for name, way in found.ways.items():
        figures[f"lands-{name}"] = by_token(np.nan_to_num(way.by_token), top, row.segments, row.examples)
        heading = join([TITLES[name], tag("span.aside", f", {facts[f'{name}_elsewhere']} on other examples")])
        strips.append(plot(f"lands-{name}", f"The gradient on each token, {TITLES[name]}", heading, part=name))
    caption = (
        f"The loss of example {number} only, followed back to each token's embedding. A bar over another example means "
        f"that the model is being taught to use that token for example {number}."
    )
    return figure("lands", f"Where the gradient of example {number} lands", caption, *strips)


SECTION = Section("gradient", show, ROW, at_once=1, needs_weights=True)  # each holds a whole gradient
VIEW = View("gradient", "What the model would learn", lambda _: SECTION.place(), (SECTION,), inside="leak")
