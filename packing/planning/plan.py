"""`plan_rows` and its result."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core import display
from ..core.errors import PackingError, count, require_choice
from ..core.segments import ramps, valid_capacity
from .optimal import martello_toth, optimal
from .placements import best_fit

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


def flat_rows(plan: Plan, rows: slice = slice(None)) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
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


# Other rows for another seed. In a small plan most lengths occur once, so shuffling equal lengths changes nothing.
# There the examples of two rows are pooled and divided anew, in any way that fits. The number of rows stays.


_FEW = 4  # examples of each length
_ROUNDS = 16
_MIXING_WORK = 20_000_000_000  # in bits shifted; a second or two
_EXAMPLE_COST = 50_000


def mixed(
    rows: tuple[NDArray, NDArray], sizes: NDArray, distinct_lengths: int, capacity: int, seed: int
) -> tuple[NDArray, NDArray]:
    """`rows` are the examples' indices end to end, and where each row starts."""
    indices, offsets = rows
    rounds = min(_ROUNDS, _MIXING_WORK // (len(sizes) * (capacity + _EXAMPLE_COST)))
    if len(sizes) > _FEW * distinct_lengths or not rounds:
        return rows
    lengths, chance = sizes.tolist(), random.Random(seed)
    members = [row.tolist() for row in np.split(indices, offsets[1:-1])]
    for _ in range(rounds):
        chance.shuffle(members)
        for at in range(0, len(members) - 1, 2):
            members[at : at + 2] = _divided(members[at], members[at + 1], lengths, capacity, chance)
    ends = np.cumsum([len(row) for row in members])
    return np.fromiter(chain(*members), indices.dtype), np.append(0, ends).astype(offsets.dtype)


def _divided(
    one: list[int], other: list[int], lengths: list[int], capacity: int, chance: random.Random
) -> list[list[int]]:
    """A random division of two rows' examples that fits, found by subset sum on the bits of an integer."""
    pool = one + other
    if len(pool) * capacity > _MIXING_WORK // 50:  # the table below would be too large
        return [one, other]
    chance.shuffle(pool)
    # Bit n of `rooms[i]`: with n tokens in the first row, the examples from i on can be placed so that both rows fit.
    least = max(sum(lengths[example] for example in pool) - capacity, 1)
    rooms = [(1 << capacity + 1) - (1 << least)]
    for example in reversed(pool):
        rooms.append(rooms[-1] | rooms[-1] >> lengths[example])
    rooms.reverse()
    first, second, used = [], [], 0
    for example, after in zip(pool, rooms[1:], strict=True):
        can_take, can_leave = after >> used + lengths[example] & 1, after >> used & 1
        if can_take and (not can_leave or chance.random() < 0.5):
            first.append(example)
            used += lengths[example]
        else:
            second.append(example)
    return [first, second] if second else [one, other]
