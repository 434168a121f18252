"""Different rows for a different seed, where few examples have the same length.

Dealing out examples of one length in another order changes a large plan. In a small one most lengths occur once,
so the examples of two rows are pooled and divided anew, in any way that fits. The number of rows stays.
"""

import random
from itertools import chain

import numpy as np
from numpy.typing import NDArray

_FEW = 4  # examples of each length
_ROUNDS = 16
_WORK = 20_000_000_000  # in bits shifted; a second or two
_EXAMPLE_COST = 50_000


def mixed(
    rows: tuple[NDArray, NDArray], sizes: NDArray, distinct_lengths: int, capacity: int, seed: int
) -> tuple[NDArray, NDArray]:
    """`rows` are the examples' indices end to end, and where each row starts."""
    indices, offsets = rows
    rounds = min(_ROUNDS, _WORK // (len(sizes) * (capacity + _EXAMPLE_COST)))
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
    if len(pool) * capacity > _WORK // 50:  # the table below would be too large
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
