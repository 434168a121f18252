"""The default strategy. It tries methods from cheap to costly, until one meets the lower bound or the work is spent.

Effort is counted in operations and never in seconds, so the plan does not depend on the machine's speed.
"""

from bisect import bisect_right
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .placements import Counts, Pattern, Placements, best_fit, exact_fill, take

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


# The cutting-stock linear programme, solved by column generation (Gilmore and Gomory). A column is a pattern, and the
# programme asks how many rows of each to use. Its prices give a bound, and its solution places all but a few examples.


_SCALE = 1 << 30  # prices become integers, so that the bound does not rest on floating point
_PRIMAL_SIMPLEX = 4  # a basis stays primal feasible when columns are added
_OPTIONS = {"output_flag": False, "solver": "simplex", "simplex_strategy": _PRIMAL_SIMPLEX, "presolve": "off"}


class CuttingStock:
    def __init__(self, lengths: NDArray[np.int64], capacity: int, work: int) -> None:
        """`lengths` are distinct and rising. `work` is roughly in array elements touched."""
        self.lengths, self.capacity, self.work = lengths, capacity, work
        self.prices = lengths * (_SCALE // capacity)  # of the latest solution; at first, by the token
        self._index = {length: index for index, length in enumerate(lengths.tolist())}
        self._room_after_pair = (capacity - lengths[:, None] - lengths).clip(-1)
        self._random = np.random.default_rng(0)
        self._patterns: list[Pattern] = []
        self._seen: set[frozenset] = set()
        import highspy  # only now, as easy inputs never need the solver

        self._solver = solver = highspy.Highs()
        self._optimal = highspy.HighsModelStatus.kOptimal
        for option, value in _OPTIONS.items():
            solver.setOptionValue(option, value)
        size, nothing = len(lengths), np.zeros(0, np.int32)
        solver.addRows(size, np.zeros(size), np.full(size, np.inf), 0, nothing, nothing, np.zeros(0))
        # A place for one length can hold the next shorter one for free. This steadies the prices.
        for index in range(size - 1):
            solver.addCol(0.0, 0.0, np.inf, 2, np.array([index, index + 1], np.int32), np.array([1.0, -1.0]))
        self._add([{length: capacity // length} for length in self._index])
        self._add(self._rows_worth_over((capacity - 0.5) * (_SCALE // capacity), tries=8)[1])  # full rows

    def solve(self, demand: NDArray[np.int64], bound: int) -> tuple[list[tuple[Pattern, float]], int]:
        """Rows of each pattern for `demand` examples of each length, and `bound` raised if possible."""
        solver, size = self._solver, len(self.lengths)
        solver.changeRowsBounds(size, np.arange(size, dtype=np.int32), demand.astype(float), np.full(size, np.inf))
        usage: list[tuple[Pattern, float]] = []
        while self.work > 0:
            pivot_cost = 40 * size + 3 * len(self._patterns)
            solver.setOptionValue("simplex_iteration_limit", min(self.work // pivot_cost + 1, 2**30))
            solver.run()
            info, solution = solver.getInfo(), solver.getSolution()
            self.work -= (info.simplex_iteration_count + 20) * pivot_cost
            if solver.getModelStatus() != self._optimal:
                break
            rows = np.round(solution.col_value[size - 1 :], 6)
            usage = [(self._patterns[column], float(rows[column])) for column in np.flatnonzero(rows > 0)]
            self.prices = (np.array(solution.row_dual).clip(0, 1) * _SCALE).astype(np.int64)
            most, better = self._rows_worth_over(_SCALE * (1 + 1e-7), tries=1)
            bound = max(bound, by_prices(self.prices, demand, most))
            if info.objective_function_value <= bound * (1 + 1e-5) or not self._add(better):
                break
        return usage, bound

    def _add(self, patterns: list[Pattern]) -> int:
        """Add the patterns that are new as columns, and return how many that was."""
        before = len(self._patterns)
        for pattern in patterns:
            if (key := frozenset(pattern.items())) not in self._seen:
                self._seen.add(key)
                self._patterns.append(pattern)
                rows = np.array([self._index[length] for length in pattern], np.int32)
                self._solver.addCol(1.0, 0.0, np.inf, len(rows), rows, np.array([*pattern.values()], float))
        return len(self._patterns) - before

    def _rows_worth_over(self, least: float, tries: int) -> tuple[int, list[Pattern]]:
        """The worth of the best row at the current prices, and for each length some rows worth more than `least`."""
        capacity, lengths, prices = self.capacity, self.lengths, self.prices
        best, last, work = knapsack(lengths, prices, capacity)
        self.work -= work
        best = np.append(best, -4 * _SCALE)  # a pair that does not fit has a room of -1, and finds this

        # The very best rows all use the same few overpriced lengths, so adding them would change the solution little.
        # Instead each length gets a random partner with which it can beat `least`, and the best filling for the rest.
        gain = (prices[:, None] + prices + best[self._room_after_pair] - least).clip(0).astype(np.float32)
        paired = gain.any(1)
        openings = lengths[(prices + best[capacity - lengths] > least) & ~paired, None].tolist()
        for _ in range(tries):
            partners = (gain[paired] * self._random.random((paired.sum(), len(lengths)), np.float32)).argmax(1)
            openings += np.stack([lengths[paired], lengths[partners]], 1).tolist()
        steps = last.tolist()
        patterns: list[Pattern] = []
        for opening in openings:
            pattern, room = Counter(opening), capacity - sum(opening)
            while steps[room]:
                pattern[steps[room]] += 1
                room -= steps[room]
            patterns.append(pattern)
            self.work -= 8000 + 10 * len(lengths) + 200 * pattern.total()
        return int(best[capacity]), patterns


# Lower bounds on the number of rows, in exact integer arithmetic.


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
