"""The cutting-stock linear programme, solved by column generation (Gilmore and Gomory).

A column is a pattern, and the programme asks how many rows of each to use. Its prices give a proven bound,
and its solution, rounded down, places all but a few examples.
"""

from collections import Counter

import highspy
import numpy as np
from numpy.typing import NDArray

from .bounds import by_prices, knapsack
from .placements import Pattern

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
        self._solver = solver = highspy.Highs()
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
            if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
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
