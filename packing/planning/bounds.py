"""Lower bounds on the number of rows, in exact integer arithmetic."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .placements import Counts


def martello_toth(counts: Counts, capacity: int) -> int:
    """The better of two bounds, each taken at its best length k.

    By count: a row holds at most capacity // k of the examples that have k tokens or more.
    By tokens (Martello and Toth's L2): an example too long to share a row with one of length k takes a whole row,
    those shorter than k are ignored, and the rest take their own length.
    """
    lengths = np.flatnonzero(counts)
    if len(lengths) == 0:
        return 0
    examples_from = _sums_from(counts[lengths])
    tokens_from = _sums_from(counts[lengths] * lengths)
    by_count = divide_up(examples_from[:-1], capacity // lengths)
    small = np.flatnonzero(2 * lengths <= capacity)
    too_long = np.searchsorted(lengths, capacity - lengths[small], side="right")
    by_tokens = examples_from[too_long] + divide_up(tokens_from[small] - tokens_from[too_long], capacity)
    return int(max(by_count.max(), by_tokens.max(initial=0)))


def divide_up(number: Any, divisor: Any) -> Any:
    """Division that rounds up, exact for whole numbers and arrays of them."""
    return -(-number // divisor)


def _sums_from(values: NDArray) -> NDArray:
    """For each place, the sum of the values from there on; and then 0."""
    return np.append(np.cumsum(values[::-1])[::-1], 0)


def by_prices(prices: NDArray[np.int64], demand: NDArray[np.int64], best_row: int) -> int:
    """Farley's bound. Give each length any price. No row is worth more than `best_row`, which bounds their number."""
    worth = sum(price * wanted for price, wanted in zip(prices.tolist(), demand.tolist(), strict=True))
    return divide_up(worth, max(best_row, 1))


def by_rough_prices(counts: Counts, capacity: int, priced: NDArray, prices: NDArray, work: int) -> int:
    """`by_prices`, with prices interpolated from those of a few lengths.

    To stay within `work`, lengths are rounded down to some unit. That can only lower the bound, so it still holds.
    """
    present = np.flatnonzero(counts)
    unit = 1
    while len(np.unique(present // unit)) * (capacity // unit) > work:
        unit *= 2
    demand = np.bincount(present // unit, counts[present]).astype(np.int64)
    lengths = np.flatnonzero(demand[1:]) + 1
    spread = np.interp(lengths * unit, priced, prices).astype(np.int64)
    worth, _, _ = knapsack(lengths, spread, capacity // unit)
    return by_prices(spread, demand[lengths], int(worth[-1]))


def knapsack(lengths: NDArray[np.int64], prices: NDArray[np.int64], capacity: int) -> tuple[NDArray, NDArray, int]:
    """For each room up to `capacity`, the worth of its best filling and one length in that; and the work done."""
    best = np.zeros(capacity + 1, np.int64)
    last = np.zeros_like(best)
    work = 0
    for length, price in zip(lengths.tolist(), prices.tolist(), strict=True):
        if price <= best[length]:
            continue  # shorter examples fill its place as well
        size, worth = length, price
        while size <= capacity:  # 1, 2, 4, ... copies make up any number
            candidate = best[:-size] + worth
            np.putmask(last[size:], candidate > best[size:], length)
            np.maximum(best[size:], candidate, out=best[size:])
            size, worth = 2 * size, 2 * worth
            work += capacity + 3000  # the 3000 stands for the fixed cost of numpy's calls
    return best, last, work
