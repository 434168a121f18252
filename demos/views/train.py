"""Train: three live training runs, and how each model then does on examples alone."""

import copy
from collections.abc import Iterator

import numpy as np

from packing.errors import require_choice

from ..figures.measurements import losses
from ..server.hosting import Hosting
from ..server.worker import in_turns
from ..state.settings import CHOICES, Settings, whole
from ..ui.markup import figure, join, lead, plot, tag, tiles
from ..ui.panels import Panel, Section
from . import experiment
from .experiment import KEYS, LABELS, PER_ROW, ROWS, STEPS, WAYS


@in_turns  # on the CPU everywhere: a model this small gains nothing from a GPU
def _train(related: bool, seed: int) -> Iterator[experiment.Curves]:
    yield from map(copy.deepcopy, experiment.train(related, seed))


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Building three copies of one model")
    require_choice("neighbours", settings.neighbours, CHOICES["neighbours"])
    related, seed = settings.neighbours == "related", whole("seed", settings.seed, 0, 2**31)
    for curves in _train(related, seed):
        step = len(curves.losses["padded"])
        facts = {f"{way}_accuracy": f"{share:.0%}" for way, share in curves.accuracy.items()}
        facts |= {f"{way}_early": f"{np.mean(values[5:15]):.2f}" for way, values in curves.losses.items()}
        facts |= {f"{way}_final": f"{np.mean(values[-10:]):.3f}" for way, values in curves.losses.items()}
        facts["apart"] = f"{np.abs(np.subtract(curves.losses['padded'], curves.losses['correct'])).max():.0e}"
        html = [
            lead(
                f"The naive run ends at a loss of {facts['naive_final']}, and on examples alone it gets ",
                tag(
                    "b.leaks" if curves.accuracy["naive"] < curves.accuracy["padded"] - 0.03 else "b",
                    facts["naive_accuracy"],
                ),
                " right, against ",
                tag("b", facts["correct_accuracy"]),
                " when packed correctly.",
            )
            if curves.accuracy
            else lead("Training three copies of one model on the same examples."),
            figure(
                "curves",
                "What you would see while training",
                f"The task is to memorise which of {LABELS} teams each of {KEYS:,} names is on. "
                + (
                    "All examples in a row are on the same team, so a leak gives the answer away. "
                    if related
                    else "A row mixes the teams, so a neighbour is no help. "
                )
                + f"The padded and correct curves differ by {facts['apart']} at most.",
                plot("losses", "Training loss of the three runs"),
            ),
            figure(
                "scores",
                "What you would get",
                "Accuracy of each trained model on every name, with no neighbours.",
                tiles(*((facts.get(f"{way}_accuracy", "…"), title) for way, title in WAYS.items())),
            ),
            tag(
                "p.origin",
                f"A random Llama, 32 wide and 2 deep · CPU · float32 · sdpa attention · seed {seed}, "
                f"{ROWS} rows of {PER_ROW} examples a step. This view has examples of its own.",
            ),
        ]
        data = {
            "format": "packing-lab/train",
            "version": 1,
            "neighbours": settings.neighbours,
            "seed": seed,
            **vars(curves),
        }
        status = None if curves.accuracy else f"Step {step} of {STEPS}"
        yield Panel(
            join(html),
            {"losses": losses(curves.losses, WAYS, STEPS)},
            data,
            facts,
            status=status,
            progress=step / STEPS,
        )


SECTION = Section("train", "train", show, ("neighbours", "seed"), at_once=2, on_demand=True)
