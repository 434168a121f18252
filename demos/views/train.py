"""Train: three live training runs, and how each model then does on examples alone."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from packing.lab import Memorising

from ..checkpoints.worker import model_work
from ..figures.measurements import losses
from ..server.hosting import Hosting
from ..state.settings import Settings, setting
from ..ui.controls import Controls
from ..ui.markup import figure, join, key_numbers, lead, origin, part, plot, table, tag
from ..ui.panels import Panel, Section, View

_NEIGHBOURS = {"related": "Related neighbours", "shuffled": "Shuffled neighbours"}
_ROWS_ARE = {
    "related": "All examples in a row are on the same team, so a leak gives the answer away.",
    "shuffled": "A row mixes the teams, so a neighbour is no help.",
}


@dataclass(frozen=True)
class Options(Settings):
    neighbours: str = setting("related", "Neighbours in a row", choices=_NEIGHBOURS)
    seed: Any = setting(0, "Seed", between=(0, 2**31))


@model_work()  # on the CPU everywhere: a model this small gains nothing from a GPU
def _train(_: None, related: bool, seed: int) -> Iterator[Memorising]:
    yield from map(copy.deepcopy, Memorising.run(related, seed))


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Building three copies of one model")
    neighbours, seed = settings.choice("neighbours"), settings.number("seed")
    for curves in _train.run(None, neighbours == "related", seed):
        step, facts = len(curves.losses["padded"]), _facts(curves)
        html = [
            _lead(curves, facts),
            figure(
                "curves",
                "What you would see while training",
                f"The task is to memorise which of {Memorising.labels} teams each of {Memorising.keys:,} names is on. "
                f"{_ROWS_ARE[neighbours]} The padded and correct curves differ by {facts['apart']} at most.",
                plot("honest", "Training loss without a leak", part="before-the-answer"),
                plot("losses", "Training loss of the three runs", part="after-the-answer"),
                _losses(facts),
            ),
            figure(
                "scores",
                "What you would get",
                "Accuracy of each trained model on every name, with no neighbours.",
                key_numbers(
                    *((part(way, facts.get(f"{way}_accuracy", "…")), title) for way, title in Memorising.ways.items())
                ),
            ),
            origin(
                f"A random Llama, 32 wide and 2 deep · CPU · float32 · sdpa attention · seed {seed}, "
                f"{Memorising.rows} rows of {Memorising.per_row} examples a step. This view has examples of its own."
            ),
        ]
        honest = {way: values for way, values in curves.losses.items() if way != "naive"}
        figures = {
            "losses": losses(curves.losses, Memorising.ways, Memorising.steps),
            "honest": losses(honest, Memorising.ways, Memorising.steps),
        }
        data = {"format": "packing-lab/train", "version": 1, "neighbours": neighbours, "seed": seed, **vars(curves)}
        status = None if curves.accuracy else f"Step {step} of {Memorising.steps}"
        yield Panel(join(html), figures, data, facts, status=status, progress=step / Memorising.steps)


def _facts(curves: Memorising) -> dict[str, str]:
    facts = {f"{way}_accuracy": f"{share:.0%}" for way, share in curves.accuracy.items()}
    for way, values in curves.losses.items():
        facts[f"{way}_early"] = f"{np.mean(values[5:15]):.2f}"
        facts[f"{way}_final"] = f"{np.mean(values[-10:]):.3f}"
    apart = np.abs(np.subtract(curves.losses["padded"], curves.losses["correct"])).max()
    facts |= {"teams": str(Memorising.labels), "names": f"{Memorising.keys:,}"}
    return facts | {"apart": np.format_float_positional(apart, 1, fractional=False, trim="-")}


def _losses(facts: dict[str, str]) -> Markup:
    cells = {way: [part(way, facts[f"{way}_{when}"]) for when in ("early", "final")] for way in Memorising.ways}
    return table(
        ["", "Loss in steps 6 to 15", "In the last 10 steps"],
        ([Memorising.ways[way], *cells[way]] for way in Memorising.ways),
    )


def _lead(curves: Memorising, facts: dict[str, str]) -> Markup:
    if not curves.accuracy:
        return lead("Training three copies of one model on the same examples.")
    is_harmed = curves.accuracy["naive"] < curves.accuracy["padded"] - 0.03
    return lead(
        f"The naive run ends at a loss of {facts['naive_final']}, and the correct one at {facts['correct_final']}. ",
        "On examples alone, the naive model gets ",
        tag("b.leaks" if is_harmed else "b", facts["naive_accuracy"]),
        " right, against ",
        tag("b", facts["correct_accuracy"]),
        ".",
    )


def _body(_: Hosting) -> Markup:
    controls = Controls(Options)
    invitation = "Would you notice a leak while training? Train one tiny model three ways, and see what each learns."
    buttons = SECTION.buttons("Train", controls.chips("neighbours"), controls.box("seed"))
    return join([buttons, SECTION.place(invitation)])


SECTION = Section("train", show, (), Options, on_demand=True)
VIEW = View("train", "Train", _body, (SECTION,))
