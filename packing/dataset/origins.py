"""Where each example came from: so that messages number it as its file does, and a preference pair stays whole."""

from collections.abc import Mapping, Sequence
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
    def of(cls, placed: Sequence[tuple[str, Mapping[str, Any]]]) -> "Origins":
        """From the place, such as "Line 3", and the record of each example."""
        joins = [False, *(before is own and "chosen" in own for (_, before), (_, own) in pairwise(placed))]
        numbers = np.array([int(place.split()[1]) for place, _ in placed], np.uint32)
        return cls(np.array(joins), numbers, placed[0][0].split()[0].lower())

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
