"""Plans in which a row's capacity counts distinct tokens, so that examples which begin alike share a row.

Neighbours in the prefix tree that share enough are tied into *bundles* that fit a row, and `plan_rows` packs the
bundles as if they were examples. How much is "enough" is found by trial: tying examples that share three tokens
gains little, and costs both fullness and randomness.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core.errors import PackingError, Remedy
from ..core.segments import ramps
from .optimal import divide_up
from .placements import best_fit
from .plan import Plan, flat_rows, plan_rows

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
    chosen, widths = flat_rows(plan)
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


ReadTokens = Callable[[NDArray, NDArray], NDArray]  # the runs of tokens with these starts and lengths, end to end

_TOKENS_AT_ONCE = 1 << 20  # tokens read at once
_WINDOW = 8  # tokens that one round sorts by
_WIDEST_COMPARISON = 1024
_END = 2**32 - 1  # stands for the tokens past an example's end


@dataclass(frozen=True)
class PrefixTree:
    """Examples sorted so that those which begin alike are neighbours.

    That order, with each example's common prefix with the one before it, is a flattened prefix tree. Tokens are read
    through a function, a few at a time, so they need not be in memory.

    >>> tree = PrefixTree.of([[1, 2, 3], [7, 8], [1, 2, 4, 5]])
    >>> tree.tokens, tree.distinct_tokens
    (9, 7)
    """

    read: ReadTokens
    starts: NDArray[np.int64]  # for each example, where `read` finds it
    lengths: NDArray[np.int64]
    order: NDArray[np.int64]  # the examples' indices, sorted
    shared: NDArray[np.int64]  # for each place in `order`, the tokens in common with the place before

    @classmethod
    def of(cls, examples: Iterable[ArrayLike], seed: int | None = 0) -> PrefixTree:
        """From each example's token ids, in memory."""
        arrays = [np.asarray(ids, np.int64) for ids in examples]
        tokens = np.concatenate([np.zeros(0, np.int64), *arrays])
        lengths = np.array([len(ids) for ids in arrays], np.int64)

        def read(starts: NDArray, sizes: NDArray) -> NDArray:
            return tokens[np.repeat(starts, sizes) + ramps(sizes)]

        return cls.build(read, np.cumsum(lengths) - lengths, lengths, seed)

    @classmethod
    def build(cls, read: ReadTokens, starts: NDArray, lengths: NDArray, seed: int | None = 0) -> PrefixTree:
        """`seed` chooses the order of the branches at each fork."""
        order = np.arange(len(lengths))
        tree = cls(read, starts.astype(np.int64), lengths.astype(np.int64), order, np.zeros_like(order))
        tree._sort(np.random.default_rng(seed or 0))
        return tree

    @property
    def tokens(self) -> int:
        return int(self.lengths[self.order].sum())

    @property
    def distinct_tokens(self) -> int:
        """If all the examples were in one row."""
        return self.tokens - int(self.shared.sum())

    def common_prefixes(self, ones: NDArray, others: NDArray, known: NDArray) -> NDArray[np.int64]:
        """How many tokens each pair of examples begins with alike, given that it is at least `known`."""
        common = known.astype(np.int64)
        most = np.minimum(self.lengths[ones], self.lengths[others])
        undecided = np.flatnonzero(common < most)
        width = _WINDOW
        while len(undecided):
            still_alike = []
            for pairs in _blocks(undecided, width):
                sizes = np.minimum(most[pairs] - common[pairs], width)
                one = self.read(self.starts[ones[pairs]] + common[pairs], sizes)
                other = self.read(self.starts[others[pairs]] + common[pairs], sizes)
                differences = np.append(np.flatnonzero(one != other), len(one))
                firsts = np.cumsum(sizes) - sizes
                alike = np.minimum(differences[np.searchsorted(differences, firsts)] - firsts, sizes)
                common[pairs] += alike
                still_alike.append(pairs[(alike == sizes) & (common[pairs] < most[pairs])])
            undecided = np.concatenate(still_alike)
            width = min(4 * width, _WIDEST_COMPARISON)
        return common

    def _sort(self, random: np.random.Generator) -> None:
        """A quicksort on all groups at once, where a group is a run of examples that are alike as far as is known.

        Each example is compared with one member of its group, the pivot, which skips a long prefix in one round.
        The group is then sorted by where its examples leave the pivot's path, and by their next few tokens.
        """
        scramble = np.uint32(2 * random.integers(2**31) + 1)  # odd, so that it maps no two tokens to one
        places = np.arange(len(self.order))  # in `order`, of the examples that are still in a group
        group = np.zeros_like(places)
        known = np.zeros_like(places)  # how many tokens each one's group has in common
        while len(places):
            examples = self.order[places]
            sizes = np.bincount(group)
            pivots = examples[np.cumsum(sizes) - sizes + random.integers(sizes)][group]
            known = np.where(examples == pivots, self.lengths[examples], known)
            depth = self.common_prefixes(examples, pivots, known)

            keys = np.empty((len(places), 2 + _WINDOW), ">u4")  # big-endian, so that they sort as bytes
            keys[:, 0], keys[:, 1] = group, depth
            for block in _blocks(np.arange(len(places)), _WINDOW):
                keys[block, 2:] = self._windows(examples[block], depth[block]) * scramble
            by_key = np.argsort(keys.view(f"S{keys.strides[0]}").ravel(), kind="stable")
            examples, depth, keys = examples[by_key], depth[by_key], keys[by_key]
            self.order[places] = examples

            # Compare each example with the one before it.
            equal_keys = np.logical_and.accumulate(keys[1:] == keys[:-1], axis=1).sum(1)
            alike = np.minimum(depth[:-1] + (equal_keys - 2).clip(0), self.lengths[examples[1:]])
            same_group = equal_keys > 0
            self.shared[places[1:][same_group]] = alike[same_group]
            tied = (equal_keys == keys.shape[1]) & (alike == depth[1:] + _WINDOW)
            joins_previous, joins_next = np.append(False, tied), np.append(tied, False)
            stays = joins_previous | joins_next
            places, known = places[stays], depth[stays] + _WINDOW
            group = np.cumsum(~joins_previous[stays]) - 1

    def _windows(self, examples: NDArray, depth: NDArray) -> NDArray[np.uint32]:
        sizes = np.minimum(self.lengths[examples] - depth, _WINDOW)
        windows = np.full((len(examples), _WINDOW), _END, np.uint32)
        windows[np.arange(_WINDOW) < sizes[:, None]] = self.read(self.starts[examples] + depth, sizes)
        return windows


def _blocks(indices: NDArray, tokens_each: int) -> list[NDArray]:
    step = _TOKENS_AT_ONCE // tokens_each
    return [indices[first : first + step] for first in range(0, len(indices), step)]
