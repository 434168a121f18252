"""The default strategy. It tries methods from cheap to costly, until one meets the lower bound or the work is spent.

Effort is counted in operations and never in seconds, so the plan does not depend on the machine's speed.
"""

from bisect import bisect_right
from collections import Counter

import numpy as np

from .best_fit import best_fit
from .bounds import by_rough_prices, divide_up, martello_toth
from .exact_fill import exact_fill
from .placements import Counts, Pattern, Placements, take

_CLOSE_ENOUGH = 50_000  # stop within one row in this many of the bound
_WORK = 2_000_000_000  # in array elements touched; a few seconds at the most
# Beyond either of these, the linear programme counts in units of several tokens and rounds lengths up.
_MOST_LENGTHS, _MOST_UNITS = 1100, 16_384
_COARSE_LENGTHS = 250


def optimal(counts: Counts, capacity: int) -> tuple[Placements, int]:
    """The best plan found, and a proven lower bound."""
    bound = martello_toth(counts, capacity)
    best = best_fit(counts, capacity)
    work = min(_WORK, 200_000_000 + 20_000 * int(counts.sum()))
    if not _done(best, bound):
        best = min(best, _filled(counts, capacity, work // 4, None), key=_rows)
    for unit in _units(counts, capacity):
        if not _done(best, bound):
            best, bound = _by_programme(counts, capacity, unit, work, best, bound)
    return best, bound


def _units(counts: Counts, capacity: int) -> list[int]:
    """How many tokens the programme counts as one. A coarse one goes first, as a fine one may run out of work."""
    present = np.flatnonzero(counts)
    span = int(present[-1] - present[0])
    fine = divide_up(capacity, _MOST_UNITS)
    if len(present) > _MOST_LENGTHS:
        fine = max(fine, divide_up(span, _MOST_LENGTHS))
    coarse = divide_up(span, _COARSE_LENGTHS)
    return [coarse, fine] if coarse > 2 * fine and counts.sum() < 50 * span else [fine]


def _rows(placements: Placements) -> int:
    return placements.rows


def _done(placements: Placements, bound: int) -> bool:
    return placements.rows - bound <= bound // _CLOSE_ENOUGH


def _filled(counts: Counts, capacity: int, work: int, start: Placements | None) -> Placements:
    placements, rest = exact_fill(counts, capacity, work, start)
    return best_fit(rest, capacity, placements)


def _by_programme(
    counts: Counts, capacity: int, unit: int, work: int, best: Placements, bound: int
) -> tuple[Placements, int]:
    """Fix the whole rows of the programme's solution, try the heuristics on the rest, and solve again."""
    from .cutting_stock import CuttingStock  # loads the solver, which easy inputs never need

    present = np.flatnonzero(counts)
    room = capacity // unit
    units = np.minimum(divide_up(present, unit), room)  # what rounds up past the capacity has a row to itself
    classes = np.unique(units)

    def in_units(counts: Counts) -> Counts:
        return np.bincount(units, counts[present]).astype(np.int64)

    if martello_toth(in_units(counts), room) >= best.rows:
        return best, bound  # rounding would lose more than there is to gain
    programme = CuttingStock(classes, room, work)
    fixed, left = Placements(), counts.copy()
    while left.any() and not _done(best, bound):
        demand = in_units(left)
        usage, proven = programme.solve(demand[classes], martello_toth(demand, room))
        if not fixed.rows and unit == 1:
            bound = max(bound, proven)
        elif not fixed.rows:  # a bound on rounded-up lengths does not hold for the real ones, but its prices give one
            bound = max(bound, by_rough_prices(counts, capacity, classes * unit, programme.prices, work // 16))
        if not usage or _done(best, fixed.rows + proven):
            break
        stocked = np.flatnonzero(left).tolist()
        for pattern, rows in _whole_rows(usage):
            places = {capacity if size == room else size * unit: each for size, each in pattern.items()}
            _fix(places, rows, left, stocked, fixed)
        rest = best_fit(left, capacity, fixed), _filled(left, capacity, work // 8, fixed)
        best = min(best, *rest, key=_rows)
        programme.work -= min(200_000 * len(stocked), work // 8)
    return best, bound


def _whole_rows(usage: list[tuple[Pattern, float]]) -> list[tuple[Pattern, int]]:
    """The solution rounded down. If that leaves nothing, one row of each of the most used patterns."""
    whole = [(pattern, int(rows)) for pattern, rows in usage if rows >= 1]
    by_use = sorted(usage, key=lambda entry: -entry[1])
    return whole or [(pattern, 1) for pattern, _ in by_use[: 1 + len(usage) // 16]]


def _fix(pattern: Pattern, rows: int, left: Counts, stocked: list[int], fixed: Placements) -> None:
    """Make `rows` rows of `pattern`, giving each place the longest example left that fits it."""
    while rows:
        real: Counter[int] = Counter()
        for place, wanted in pattern.items():
            at = bisect_right(stocked, place)
            while wanted and at:
                at -= 1
                if each := min(wanted, left.item(stocked[at]) - real[stocked[at]]):
                    real[stocked[at]] += each
                    wanted -= each
        if not real:
            return
        made = take(real, left, rows)
        fixed.add(real, made)
        rows -= made
        for length in real:
            if not left[length]:
                del stocked[bisect_right(stocked, length) - 1]
