"""Placing examples in rows by their lengths alone, with two quick heuristics.

Planners work on the histogram of lengths, and move runs of identical rows at once. So their cost follows the number of
distinct lengths. Only `hand_out` touches every example.
"""

from bisect import bisect_left, insort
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
        block_starts = np.unique(np.searchsorted(ends, np.arange(0, len(sizes), _BLOCK), side="right"))
        for a, b in zip(block_starts, [*block_starts[1:], len(ends)], strict=True):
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


# Best-fit decreasing: longest first, each example into the fullest row that has room for it.


def best_fit(counts: Counts, capacity: int, start: Placements | None = None) -> Placements:
    """Place `counts` in new rows, after those of `start`."""
    result = start.copy() if start else Placements()
    entries, opened = result.entries, result.rows
    lengths = np.flatnonzero(counts)[::-1]
    shortest = lengths.item(-1) if len(lengths) else 0
    runs: dict[int, list[tuple[int, int, int]]] = {}  # room left -> runs of rows: (first, how many, slots used)
    rooms: list[int] = []  # the keys of `runs`, sorted

    for length, left in zip(lengths.tolist(), counts[lengths].tolist(), strict=True):
        while left:
            at = bisect_left(rooms, length)
            # The best row stays the best until it is full, so it takes all of this length that it can.
            room = rooms[at] if at < len(rooms) else capacity
            each = min(room // length, left)
            rows = left // each
            if at == len(rooms):
                first, slot = opened, 0
                opened += rows
            else:
                stack = runs[room]
                first, available, slot = stack.pop()
                if available > rows:
                    stack.append((first + rows, available - rows, slot))
                else:
                    rows = available
                    if not stack:
                        del runs[room], rooms[at]
            entries += (length, first, rows, each, slot)
            left -= rows * each
            room -= each * length
            if room in runs:
                runs[room].append((first, rows, slot + each))
            elif room >= shortest:
                runs[room] = [(first, rows, slot + each)]
                insort(rooms, room)
    result.rows = opened
    return result


# Exact fill. Best fit spends the short examples that close gaps early, and is left with ones that fit badly. Here each
# row takes the longest example, then the most plentiful lengths, and ends on a pair that fills it exactly.


_ROW_COST = 20_000  # a pattern's fixed cost, in array elements
_SMALL = 1 << 23  # examples left x capacity, below which a row that no pair completes gets a full search


def exact_fill(counts: Counts, capacity: int, work: int, start: Placements | None = None) -> tuple[Placements, Counts]:
    """Add rows to `start` until `work` is spent. Returns them and the examples still to be placed."""
    result = start.copy() if start else Placements()
    stock: np.ndarray = counts.astype(np.int32 if counts.max() < 2**31 else np.int64)
    lengths = np.flatnonzero(stock).tolist()
    examples, tokens = int(counts.sum()), int((counts * np.arange(len(counts))).sum())
    low, high = 0, len(lengths) - 1
    while examples and work > 0:
        while not stock[lengths[low]]:
            low += 1
        while not stock[lengths[high]]:
            high -= 1
        pattern = _one_row(stock, capacity, lengths[low], lengths[high], tokens // examples)
        if sum(length * each for length, each in pattern.items()) < capacity and examples * capacity < _SMALL:
            pattern, effort = _fullest_row(stock, capacity, lengths[high])
            work -= effort
        rows = take(pattern, stock)
        result.add(pattern, rows)
        examples -= rows * sum(pattern.values())
        tokens -= rows * sum(length * each for length, each in pattern.items())
        work -= len(pattern) * (_ROW_COST + lengths[high] - lengths[low])
    return result, stock.astype(np.int64)


def _one_row(stock: np.ndarray, capacity: int, shortest: int, longest: int, typical: int) -> dict[int, int]:
    pattern: dict[int, int] = {}
    room = capacity

    def put(length: int, each: int = 1) -> None:
        nonlocal room
        pattern[length] = pattern.get(length, 0) + each
        stock[length] -= each
        room -= length * each

    put(longest)
    while room >= shortest:
        if room >= 2.5 * typical:  # leave what two typical examples would fill
            choices = stock[shortest : min(longest, room - 3 * typical // 2) + 1]
            if choices.size and choices[best := int(choices.argmax())]:
                length = shortest + best
                put(length, max(1, min(int(choices[best]), (room - 2 * typical) // length)))
                continue
        if room <= longest and stock[room]:
            put(room)
            break
        a, b = max(shortest, room - longest), room // 2
        if a <= b:
            pairs = np.minimum(stock[a : b + 1], stock[room - b : room - a + 1][::-1])
            pairs[-1] //= 2 - room % 2  # the middle length is paired with itself
            if pairs[best := int(pairs.argmax())]:
                put(room - a - best)
                put(a + best)
                break
        fitting = np.flatnonzero(stock[shortest : min(longest, room) + 1])
        if not len(fitting):
            break
        put(shortest + int(fitting[-1]))
    for length, each in pattern.items():
        stock[length] += each
    return pattern


def _fullest_row(stock: np.ndarray, capacity: int, longest: int) -> tuple[dict[int, int], int]:
    """The fullest row that holds the longest example, by subset sum on the bits of an integer; and the work."""
    room = capacity - longest
    reachable, trail = 1, []
    for length in np.flatnonzero(stock[: room + 1])[::-1].tolist():
        for _ in range(min(stock.item(length) - (length == longest), room // length)):
            trail.append((length, reachable))
            reachable |= (reachable << length) & ((2 << room) - 1)
        if reachable >> room:
            break
    pattern, total = {longest: 1}, reachable.bit_length() - 1
    for length, before in reversed(trail):
        if not before >> total & 1:
            pattern[length] = pattern.get(length, 0) + 1
            total -= length
    return pattern, len(trail) * (400 + room // 4)
