"""Plans in which a row's capacity counts distinct tokens, so that examples which begin alike share a row.

Neighbours in the prefix tree that share enough are tied into *bundles* that fit a row, and `plan_rows` packs the
bundles as if they were examples. How much is "enough" is found by trial: tying examples that share three tokens
gains little, and costs both fullness and randomness.
"""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from ..core.errors import PackingError, Remedy
from ..core.segments import ramps
from .best_fit import best_fit
from .bounds import divide_up
from .plan import Plan, flat, plan_rows
from .prefixes import PrefixTree

ROW_TOKENS_PER_CAPACITY = 8  # by default, a row holds at most this many times its capacity, repeats included
_WORTH_TYING = 0.98  # larger bundles must bring the rows, or the distinct tokens, down to this share


@dataclass(frozen=True)
class _Bundles:
    firsts: NDArray[np.int64]  # each bundle's first place in the tree's order
    sizes: NDArray[np.int64]  # the room that each takes
    rows: int  # under best fit
    distinct_tokens: int  # in those rows, at the most


def row_token_limit(capacity: int, strategy: str, max_row_tokens: int | None) -> int:
    """Check the options of a plan that shares, and return the most tokens that a row may hold."""
    if strategy == "sequential":
        raise PackingError(
            "Sharing prefixes reorders the examples, so they cannot stay in order.", Remedy("strategy", "optimal")
        )
    if max_row_tokens is None:
        return min(ROW_TOKENS_PER_CAPACITY * int(capacity), 2**30)
    if not isinstance(max_row_tokens, Integral) or not capacity <= int(max_row_tokens) <= 2**30:
        raise PackingError(
            f"max_row_tokens must be a whole number from the capacity, {capacity:,}, to 2**30; got {max_row_tokens!r}."
        )
    return int(max_row_tokens)


def plan_sharing(
    tree: PrefixTree, capacity: int, strategy: str = "optimal", seed: int | None = 0, max_row_tokens: int | None = None
) -> tuple[Plan, int]:
    """A plan with at most `capacity` distinct tokens in a row, and the distinct tokens of all its rows together.

    It never has more rows than `plan_rows` gives. Within a row, examples are in the tree's order.

    >>> plan, distinct = plan_sharing(PrefixTree.of([[1, 2, 3, 4], [7, 8, 9], [1, 2, 3, 5]]), capacity=5)
    >>> sorted(sorted(row.tolist()) for row in plan), distinct
    ([[0, 2], [1]], 8)
    """
    lengths = tree.lengths[tree.order]
    plain = plan_rows(lengths, capacity, strategy, seed)
    most_tokens = row_token_limit(capacity, strategy, max_row_tokens)
    if not len(lengths):
        return plain, 0
    common = int(tree.shared[1:].min(initial=lengths.min() - 1))  # every row holds this prefix once
    room = capacity - common
    bundles = _best_bundles(lengths, tree.shared, capacity, common, most_tokens)
    plan, firsts = plan_rows(bundles.sizes, room, strategy, seed), bundles.firsts
    if len(plain) < len(plan):
        plan, firsts = plain, np.arange(len(lengths))

    # Put each row's bundles in the tree's order, and replace them by their examples.
    chosen, widths = flat(plan)
    row = np.repeat(np.arange(len(plan)), widths)
    chosen = chosen[np.lexsort((chosen, row))]
    members = np.diff(firsts, append=len(lengths))[chosen]
    places = np.repeat(firsts[chosen], members) + ramps(members)
    offsets = np.append(0, np.cumsum(members)[np.cumsum(widths) - 1])

    distinct = tree.tokens - _repeated_tokens(tree, places, offsets, common)
    bound = max(divide_up(tree.distinct_tokens - common, room), divide_up(tree.tokens, most_tokens))
    return Plan((tree.order[places], offsets), None, capacity, distinct, bound), distinct


def _best_bundles(lengths: NDArray, shared: NDArray, capacity: int, common: int, most_tokens: int) -> _Bundles:
    room = capacity - common
    tokens_before = np.append(0, np.cumsum(lengths))
    distinct_before = np.append(0, np.cumsum(lengths - shared))
    # A bundle that starts at a place must end before this one. Its first example shares with nothing.
    by_distinct = np.searchsorted(distinct_before, distinct_before[:-1] - shared + capacity, side="right")
    by_tokens = np.searchsorted(tokens_before, tokens_before[:-1] + most_tokens, side="right")
    reach = np.minimum(by_distinct, by_tokens) - 1

    def tie(least_shared: int) -> _Bundles:
        firsts = _cut(shared < least_shared, reach)
        ends = np.append(firsts[1:], len(lengths))
        own_distinct = distinct_before[ends] - distinct_before[firsts] + shared[firsts] - common
        # A bundle takes room in proportion to all its tokens too, so that one plan keeps both limits.
        sizes = np.maximum(own_distinct, divide_up((tokens_before[ends] - tokens_before[firsts]) * room, most_tokens))
        rows = best_fit(np.bincount(sizes), room).rows
        return _Bundles(firsts, sizes, rows, int(own_distinct.sum()) + rows * common)

    best = tie(capacity + 1)  # each example alone
    deepest = int(shared.max()) - common
    for power in reversed(range(deepest.bit_length())):
        tried = tie(common + 2**power)
        fewer_tokens = tried.rows <= best.rows and tried.distinct_tokens <= _WORTH_TYING * best.distinct_tokens
        if fewer_tokens or tried.rows <= _WORTH_TYING * best.rows:
            best = tried
    return best


def _cut(starts_family: NDArray[np.bool_], reach: NDArray) -> NDArray[np.int64]:
    """Where bundles start: at each family of examples that share enough, and wherever a family outgrows a row."""
    starts_bundle = starts_family.copy()
    firsts = np.flatnonzero(starts_family)
    ends = np.append(firsts[1:], len(reach))
    too_large = reach[firsts] < ends
    for place, end in zip(firsts[too_large].tolist(), ends[too_large].tolist(), strict=True):
        while (place := reach.item(place)) < end:
            starts_bundle[place] = True
    return np.flatnonzero(starts_bundle)


def _repeated_tokens(tree: PrefixTree, places: NDArray, offsets: NDArray, common: int) -> int:
    """The tokens that an earlier example of their row has too. In the tree's order, that is the one just before."""
    follows = np.ones(len(places), bool)
    follows[offsets[:-1]] = False
    later, earlier = places[follows], places[np.flatnonzero(follows) - 1]
    apart = later != earlier + 1
    between_bundles = tree.common_prefixes(
        tree.order[later[apart]], tree.order[earlier[apart]], np.full(apart.sum(), common)
    )
    return int(tree.shared[later[~apart]].sum() + between_bundles.sum())
