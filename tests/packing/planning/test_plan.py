import subprocess
import sys
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing import PackingError, plan_rows
from packing.measure.arms import read_histogram
from packing.planning.plan import STRATEGIES


def problems(most):
    return st.integers(1, 90).flatmap(lambda c: st.tuples(st.lists(st.integers(1, c), max_size=most), st.just(c)))


def assert_valid(plan, lengths, capacity):
    rows = list(plan)
    assert sorted(index for row in rows for index in row.tolist()) == list(range(len(lengths)))
    assert all(0 < np.asarray(lengths)[row].sum() <= capacity for row in rows)
    assert plan.lower_bound <= len(plan)


def brute_force(lengths, capacity):
    @cache
    def fewest(left):
        """(rows, tokens in the last) for the examples in a bit set, over every order."""
        options = [] if left else [(0, capacity)]
        for index in (i for i in range(len(lengths)) if left >> i & 1):
            rows, used = fewest(left ^ 1 << index)
            fits = used + lengths[index] <= capacity
            options.append((rows, used + lengths[index]) if fits else (rows + 1, lengths[index]))
        return min(options)

    return fewest((1 << len(lengths)) - 1)[0]


def textbook_best_fit(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((capacity if room is None else room) - length)
    return len(rooms)


@given(problems(120), st.sampled_from(STRATEGIES), st.integers(0, 3))
def test_every_example_once_and_no_row_over_capacity(problem, strategy, seed):
    assert_valid(plan_rows(*problem, strategy, seed), *problem)


@given(problems(10))
def test_the_bound_is_never_above_the_optimum(problem):
    plan = plan_rows(*problem)
    assert plan.lower_bound <= brute_force(*problem) <= len(plan)


@given(problems(120))
def test_bfd_is_best_fit_decreasing_and_optimal_is_no_worse(problem):
    assert len(plan_rows(*problem)) <= len(plan_rows(*problem, "bfd")) == textbook_best_fit(*problem)


def test_sequential_keeps_the_order():
    plan = plan_rows([3, 3, 5, 1, 1, 6], 6, "sequential")
    assert [row.tolist() for row in plan] == [[0, 1], [2, 3], [4], [5]]
    assert plan.efficiency == 19 / 24 and plan[-1].tolist() == [5]


@pytest.mark.sample("2048")
@pytest.mark.parametrize("capacity", [2048, 131_072])
def test_lengths_near_a_third_of_capacity(capacity):
    lengths = np.random.default_rng(0).integers(capacity * 0.28, capacity * 0.39, 60_000)
    plan = plan_rows(lengths, capacity)
    assert_valid(plan, lengths, capacity)
    assert len(plan) <= plan.lower_bound * (1.0002 if capacity == 2048 else 1.004)
    assert len(plan_rows(lengths, capacity, "bfd")) > plan.lower_bound * 1.03


@pytest.mark.parametrize(("name", "capacity", "rows"), [("squad_384", 384, 40_195), ("wikipedia_512", 512, 8_135_727)])
def test_public_histograms_are_planned_to_their_bound(public_data, name, capacity, rows):
    plan = plan_rows(np.repeat(*read_histogram(public_data / "lengths" / f"{name}.csv")), capacity)
    assert plan.lower_bound <= rows <= len(plan) <= plan.lower_bound * 1.0002


def test_a_seed_fixes_a_shuffled_order():
    lengths = np.random.default_rng(0).integers(1, 100, 2000)
    first, again, other = ([row.tolist() for row in plan_rows(lengths, 128, seed=seed)] for seed in (1, 1, 2))
    assert first == again != other and len(first) == len(other)
    assert abs(np.corrcoef([lengths[row].max() for row in first], range(len(first)))[0, 1]) < 0.15


@pytest.mark.parametrize(("examples", "longest", "capacity"), [(5000, 60, 256), (60, 3000, 8192), (300, 700, 2048)])
def test_another_seed_gives_other_rows_and_no_more_of_them(examples, longest, capacity):
    lengths = np.random.default_rng(0).integers(1, longest, examples)
    plans = [plan_rows(lengths, capacity, seed=seed) for seed in (0, 1, 2)]
    for plan in plans:
        assert_valid(plan, lengths, capacity)
    assert len({len(plan) for plan in plans}) == 1
    for one, other in combinations([{frozenset(row.tolist()) for row in plan} for plan in plans], 2):
        assert len(one & other) < 0.3 * len(one)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([5, 12], 10), "index 1 with 12. Raise the capacity to 12"),
        (([5, 0], 10), "Remove empty"),
        (([1.5], 10), "whole numbers"),
        (([[1], [2, 3]], 10), "flat list"),
        (([1], 0), "capacity must be"),
        (([1], 10, "best"), "optimal, bfd, sequential"),
        (([1], 10, "bfd", -1), "seed"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(PackingError, match=message):
        plan_rows(*arguments)


def test_planning_reading_and_help_load_no_torch():
    code = """
import contextlib, sys, packing, packing.cli
packing.plan_rows([5, 4, 3, 3, 3, 2], 10)
packing.read_examples(packing.__file__, format="text")
with contextlib.suppress(SystemExit):
    packing.cli.main(["pack", "--help"])
print("torch" in sys.modules)
"""
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--share-prefixes" in out and out.endswith("False\n")
