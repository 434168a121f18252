"""The seeded stream of faulty and of correct set-ups. Each depends only on its kind, its number and the seed."""

import random
from dataclasses import dataclass

from torch.utils.checkpoint import CheckpointError

from .faults import MUTATIONS, draw_trigger
from .setups import Fault, Options, SetUp, draw_options
from .truth import RIGHT, WRONG, largest_error


@dataclass(frozen=True)
class Drawn:
    family: str  # of its mutation, or "correct"
    description: str
    options: Options
    fault: Fault
    error: float  # by brute force

    def build(self) -> SetUp:
        return SetUp(self.options, self.fault)


def faulty(number: int, seed: int = 0) -> Drawn:
    """The mutations take turns. A draw that does no harm, such as shifted RoPE positions, is drawn again."""
    draw = random.Random(f"faulty {seed} {number}")
    name = list(MUTATIONS)[number % len(MUTATIONS)]
    mutation = MUTATIONS[name]
    while True:
        options = draw_options(draw, mutation.styles)
        where, trigger = draw_trigger(draw)
        fault = mutation.at(trigger)
        try:
            error = largest_error(options, fault)
        except CheckpointError:  # torch stops this one by itself, so it is no silent fault
            continue
        if error > WRONG:
            return Drawn(mutation.family, f"{name}, {where}", options, fault, error)


def correct(number: int, seed: int = 0) -> Drawn:
    options = draw_options(random.Random(f"correct {seed} {number}"))
    if (error := largest_error(options, Fault())) > RIGHT:
        raise AssertionError(f"This set-up was meant to be correct, and is off by {error:.1e}: {options}")
    return Drawn("correct", "correct", options, Fault(), error)
