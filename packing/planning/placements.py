"""A plan in terms of lengths alone, and the step that turns it into example indices.

Planners work on the length histogram and move runs of identical rows at once, so their cost follows the
number of distinct lengths. Only `hand_out` touches every example.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..core.segments import ramps

Counts = NDArray[np.int64]  # counts[n] is how many examples have length n
Pattern = Mapping[int, int]  # what one row holds: length -> how many
_BLOCK = 1 << 17  # examples handled at a time, so that temporaries stay in the cache


@dataclass
class Placements:
    """Each entry puts `each` examples of `length` in `rows` rows from `first_row` on, starting at `slot`."""

    rows: int = 0
    entries: list[int] = field(default_factory=list)  # flat: length, first_row, rows, each, slot, length, ...

    def add(self, pattern: Pattern, rows: int) -> None:
        slot = 0
        for length in sorted(pattern, reverse=True):
            self.entries += (length, self.rows, rows, pattern[length], slot)
            slot += pattern[length]
        self.rows += rows

    def copy(self) -> "Placements":
        return Placements(self.rows, self.entries.copy())

    def hand_out(self, sizes: NDArray[np.integer], counts: Counts, seed: int | None) -> tuple[NDArray, NDArray]:
        """Every row's example indices end to end, and where each row starts.

        Examples of one length are dealt out in an order that `seed` chooses. For 0 or None it is their own order.
        """
        index_type = np.int32 if len(sizes) < 2**31 else np.int64
        entries = np.array(self.entries, np.int64).reshape(-1, 5)
        _, first_row, rows, each, slot = entries[np.argsort(entries[:, 0], kind="stable")].T

        width_changes = np.zeros(self.rows + 2, index_type)  # from each row to the next
        np.add.at(width_changes, first_row + 1, each.astype(index_type))
        np.subtract.at(width_changes, first_row + rows + 1, each.astype(index_type))
        offsets = np.cumsum(width_changes[:-1].cumsum(dtype=index_type), dtype=index_type)
        del width_changes

        by_length = _sorted_by_length(sizes, counts, index_type)
        if seed:
            random = np.random.default_rng([seed, 1])  # not the stream that shuffles the rows
            for same_length in np.split(by_length, np.cumsum(counts[counts > 0])[:-1]):
                random.shuffle(same_length)
        indices = np.empty(len(sizes), index_type)
        ends = np.cumsum(rows * each)
        cuts = np.unique(np.searchsorted(ends, np.arange(0, len(sizes), _BLOCK), side="right"))
        for a, b in zip(cuts, [*cuts[1:], len(ends)], strict=True):
            row = np.repeat(first_row[a:b], rows[a:b]) + ramps(rows[a:b])
            places = offsets[row] + np.repeat(slot[a:b], rows[a:b])
            if each[a:b].max() > 1:
                runs = np.repeat(each[a:b], rows[a:b])
                places = np.repeat(places, runs) + ramps(runs)
            indices[places] = by_length[ends[b - 1] - len(places) : ends[b - 1]]
        return indices, offsets


def _sorted_by_length(sizes: NDArray[np.integer], counts: Counts, index_type: type) -> NDArray[np.integer]:
    """A stable argsort, as a counting sort over blocks: a third of numpy's memory, and faster."""
    present = counts > 0
    rank = (np.cumsum(present) - 1).astype(np.min_scalar_type(present.sum()))  # 16 bits get a radix sort
    free = np.cumsum(counts[present]) - counts[present]
    result: NDArray[np.integer] = np.empty(len(sizes), index_type)
    for start in range(0, len(sizes), _BLOCK):
        keys = rank[sizes[start : start + _BLOCK]]
        here = np.bincount(keys, minlength=len(free))
        places = np.repeat(free - np.cumsum(here) + here, here) + np.arange(len(keys))
        result[places] = np.argsort(keys, kind="stable") + start
        free += here
    return result


def take(pattern: Pattern, counts: Counts, most: int | None = None) -> int:
    """Remove as many rows of `pattern` from `counts` as it has examples for, and say how many."""
    rows = min(counts.item(length) // each for length, each in pattern.items())
    rows = rows if most is None else min(rows, most)
    for length, each in pattern.items():
        counts[length] -= rows * each
    return rows
