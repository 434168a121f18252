"""Where each example came from: so that messages number it as its file does, and a preference pair stays whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Origins:
    joins_previous: NDArray[np.bool_]  # the example is of the same preference pair as the one before it
    numbers: NDArray[np.integer] | None = None  # of its line or row in the file
    unit: str = "line"

    @classmethod
    def of(cls, examples: Sequence[Any]) -> "Origins":
        """From the recognised example of each result, which has a `place` such as "Line 3"."""
        joins = [False, *(before is own and "chosen" in own for before, own in pairwise(examples))]
        numbers = np.array([int(example.place.split()[1]) for example in examples], np.uint32)
        return cls(np.array(joins), numbers, examples[0].place.split()[0].lower())

    @classmethod
    def joined(cls, parts: Sequence["Origins"]) -> "Origins | None":
        numbers: Any = [part.numbers for part in parts]
        joins = [part.joins_previous for part in parts]
        return cls(np.concatenate(joins), np.concatenate(numbers), parts[0].unit) if parts else None

    @classmethod
    def of_sides(cls, is_chosen: NDArray) -> "Origins | None":
        """For a dataset's column `chosen`, if it alternates as that of pairs does."""
        return cls(~is_chosen) if sides_of(is_chosen) == 2 else None

    def with_their_pairs(self, examples: NDArray) -> NDArray:
        records = np.cumsum(~self.joins_previous)
        return np.flatnonzero(np.isin(records, records[examples]))


def sides_of(is_chosen: Sequence[bool] | NDArray) -> int:
    """How many examples make a record: 2 if they are preference pairs, each a chosen and then a rejected one."""
    marks = np.asarray(is_chosen, bool)
    return 2 if len(marks) % 2 == 0 and marks[::2].all() and not marks[1::2].any() else 1
