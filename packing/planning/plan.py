"""`plan_rows` and its result."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core import display
from ..core.errors import PackingError, count, require_choice
from ..core.segments import ramps, valid_capacity
from .best_fit import best_fit
from .bounds import martello_toth
from .mixing import mixed
from .optimal import optimal

STRATEGIES = ("optimal", "bfd", "sequential")
MAX_CAPACITY = 1 << 24
_ROWS_DRAWN = 16


class Plan(Sequence[NDArray[np.integer]]):
    """Rows of example indices: `len(plan)`, `plan[i]`, `for row in plan`.

    Attributes:
        capacity: the most tokens that a row may hold.
        lower_bound: proven: no plan for these lengths has fewer rows.
        efficiency: real tokens / (rows x capacity). In a plan that shares prefixes, distinct tokens count.
    """

    def __init__(
        self,
        rows: tuple[NDArray, NDArray],
        seed: int | None,
        capacity: int,
        tokens: int,
        lower_bound: int,
        lengths: NDArray | None = None,
    ) -> None:
        self._indices, offsets = rows
        self._indices.flags.writeable = False
        self._starts, self._ends = offsets[:-1], offsets[1:]
        self._order = np.arange(len(self._starts), dtype=offsets.dtype)
        if seed is not None:
            np.random.default_rng(seed).shuffle(self._order)
        self.capacity, self.lower_bound = capacity, lower_bound
        self.efficiency = tokens / (len(self) * capacity) if len(self) else 1.0
        self._lengths_to_draw = [] if lengths is None else [lengths[row] for row in self[:_ROWS_DRAWN]]

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        row = self._order[place]
        return self._indices[self._starts[row] : self._ends[row]]

    def __iter__(self) -> Iterator[NDArray[np.integer]]:
        return (self._indices[self._starts[row] : self._ends[row]] for row in self._order)

    def __repr__(self) -> str:
        return (
            f"Plan({count(len(self), 'row')} of {self.capacity:,} tokens, {self.efficiency:.2%} full, "
            f"lower bound {self.lower_bound:,})"
        )

    def _repr_html_(self) -> str:
        lines = []
        for number, lengths in enumerate(self._lengths_to_draw):
            parts = zip(lengths / self.capacity, map(display.colour, self[number]), strict=True)
            lines.append([number, display.bar(parts), f"{count(len(lengths), 'example')}, {lengths.sum():,} tokens"])
        more = f"and {count(len(self) - len(lines), 'more row')}" if len(self) > len(lines) else ""
        return display.element("div", display.element("b", repr(self)), display.table(lines), more)


def flat(plan: Plan, rows: slice = slice(None)) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """The indices of some rows end to end, and how many each row has."""
    order = plan._order[rows]
    widths = plan._ends[order] - plan._starts[order]
    return plan._indices[np.repeat(plan._starts[order], widths) + ramps(widths)], widths


def plan_rows(lengths: ArrayLike, capacity: int, strategy: str = "optimal", seed: int | None = 0) -> Plan:
    """Put each example in exactly one row of at most `capacity` tokens.

    Args:
        strategy: "optimal" searches for the fewest rows and is never worse than "bfd", best-fit decreasing.
            "sequential" keeps the order, and opens a row when the next example does not fit.
        seed: for "optimal" and "bfd", chooses which examples share a row, and shuffles the rows. Their number does
            not depend on it. None leaves the rows grouped by length.

    >>> plan = plan_rows([5, 4, 3, 3, 3, 2], capacity=10)
    >>> plan
    Plan(2 rows of 10 tokens, 100.00% full, lower bound 2)
    >>> sorted(row.tolist() for row in plan)
    [[0, 2, 5], [1, 3, 4]]
    >>> len(plan_rows([5, 4, 3, 3, 3, 2], capacity=10, strategy="bfd"))
    3
    """
    require_choice("strategy", strategy, STRATEGIES)
    capacity = valid_capacity(capacity, MAX_CAPACITY)
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise PackingError(f"The seed must be a whole number from 0 up, or None; got {seed!r}.")
    sizes = _checked_lengths(lengths, capacity)
    if len(sizes) == 0:
        return Plan((np.zeros(0, np.int32), np.zeros(1, np.int32)), None, capacity, 0, 0)
    counts = np.bincount(sizes)
    tokens = int((counts * np.arange(len(counts))).sum())
    if strategy == "sequential":
        in_order = np.arange(len(sizes)), _in_order(sizes, capacity)
        return Plan(in_order, None, capacity, tokens, martello_toth(counts, capacity), sizes)
    if strategy == "bfd":
        placements, bound = best_fit(counts, capacity), martello_toth(counts, capacity)
    else:
        placements, bound = optimal(counts, capacity)
    rows = placements.hand_out(sizes, counts, seed)
    if seed:  # 0 gives the rows that it has always given, so that a run can be resumed after an upgrade
        rows = mixed(rows, sizes, int(np.count_nonzero(counts)), capacity, int(seed))
    return Plan(rows, seed, capacity, tokens, bound, sizes)


def _checked_lengths(lengths: Any, capacity: int) -> NDArray[np.integer]:
    try:
        sizes = np.asarray(list(lengths) if isinstance(lengths, Iterator) else lengths)
    except ValueError:  # ragged lists
        sizes = np.zeros((1, 1))
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise PackingError("Lengths must be a flat list of whole numbers: one token count for each example.")
    if sizes.size and sizes.min() < 1:
        index = int(sizes.argmin())
        raise PackingError(f"The example at index {index} has length {sizes[index]}. Remove empty examples.")
    if sizes.size and sizes.max() > capacity:
        over = np.flatnonzero(sizes > capacity)
        raise PackingError(
            f"The capacity of {capacity:,} tokens is too small for {count(len(over), 'example')}, the first at "
            f"index {over[0]} with {sizes[over[0]]:,}. Raise the capacity to {sizes.max():,}, or shorten them."
        )
    return sizes.astype(np.int64) if sizes.dtype == np.uint64 else sizes


def _in_order(sizes: NDArray[np.integer], capacity: int) -> NDArray[np.int64]:
    ends = np.append(0, np.cumsum(sizes, dtype=np.int64))
    next_start = np.searchsorted(ends, ends + capacity, side="right") - 1
    offsets = [0]
    while offsets[-1] < len(sizes):
        offsets.append(next_start.item(offsets[-1]))
    return np.array(offsets)
