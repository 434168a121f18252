"""The seeded stream of faulty and of correct set-ups. Each depends only on its kind, its number and the seed."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.checkpoint import CheckpointError

from packing import PackingError

from . import other_kinds
from .faults import MUTATIONS, draw_trigger
from .setups import Fault, SetUp, draw_options
from .truth import RIGHT, WRONG, largest_error


@dataclass(frozen=True)
class Drawn:
    family: str  # of its mutation, or "correct"
    description: str
    precision: str
    error: float  # by brute force
    build: Callable[[], Any]  # gives a `model` with its `collate` and `forward`


def faulty(number: int, seed: int = 0) -> Drawn:
    """The mutations take turns. A draw that does no harm, such as shifted RoPE positions, is drawn again."""
    draw = random.Random(f"faulty {seed} {number}")
    name = [*MUTATIONS, *other_kinds.FAULTS][number % (len(MUTATIONS) + len(other_kinds.FAULTS))]
    if name in other_kinds.FAULTS:
        return _of_another_kind(draw, other_kinds.FAULTS[name], name)
    mutation = MUTATIONS[name]
    while True:
        options = draw_options(draw, mutation.styles)
        where, trigger = draw_trigger(draw)
        fault = mutation.at(trigger)
        try:
            error = largest_error(options, fault)
        except (CheckpointError, PackingError):  # torch or `isolate` stops this one, so it is no silent fault
            continue
        if error > WRONG:
            return Drawn(
                mutation.family,
                f"{name}, {where} ({options})",
                options.precision,
                error,
                partial(SetUp, options, fault),
            )


def correct(number: int, seed: int = 0) -> Drawn:
    draw = random.Random(f"correct {seed} {number}")
    if number % 7 == 6:
        return _of_another_kind(draw, draw.choice(other_kinds.KINDS), None)
    options = draw_options(draw)
    if (error := largest_error(options, Fault())) > RIGHT:
        raise AssertionError(f"This set-up was meant to be correct, and is off by {error:.1e}: {options}")
    return Drawn("correct", str(options), options.precision, error, partial(SetUp, options, Fault()))


def _of_another_kind(draw: random.Random, kind: Any, fault: str | None) -> Drawn:
    precision, error = draw.choice(["fp32", "bf16"]), kind(fault, "fp32").error()
    if (error <= WRONG) if fault else (error > RIGHT):
        raise AssertionError(f"{kind.__name__} with the fault {fault} is off by {error:.1e}")
    family = "other kinds" if fault else "correct"
    return Drawn(family, f"{kind.__name__}, {fault}", precision, error, partial(kind, fault, precision))
