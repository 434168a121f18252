"""Sorting examples so that those which begin alike are neighbours.

The sorted order, with each example's common prefix with the one before it, is a flattened prefix tree.
Tokens are read through a function, a few at a time, so they need not be in memory.

>>> tree = PrefixTree.of([[1, 2, 3], [7, 8], [1, 2, 4, 5]])
>>> tree.tokens, tree.distinct_tokens
(9, 7)
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core.segments import ramps

ReadTokens = Callable[[NDArray, NDArray], NDArray]  # the runs of tokens with these starts and lengths, end to end

_BLOCK = 1 << 20  # tokens read at once
_WINDOW = 8  # tokens that one round sorts by
_WIDEST_COMPARISON = 1024
_END = 2**32 - 1  # stands for the tokens past an example's end


@dataclass(frozen=True)
class PrefixTree:
    read: ReadTokens
    starts: NDArray[np.int64]  # for each example, where `read` finds it
    lengths: NDArray[np.int64]
    order: NDArray[np.int64]  # the examples' indices, sorted
    shared: NDArray[np.int64]  # for each place in `order`, the tokens in common with the place before

    @classmethod
    def of(cls, examples: Iterable[ArrayLike], seed: int | None = 0) -> "PrefixTree":
        """From each example's token ids, in memory."""
        arrays = [np.asarray(ids, np.int64) for ids in examples]
        tokens = np.concatenate([np.zeros(0, np.int64), *arrays])
        lengths = np.array([len(ids) for ids in arrays], np.int64)

        def read(starts: NDArray, sizes: NDArray) -> NDArray:
            return tokens[np.repeat(starts, sizes) + ramps(sizes)]

        return cls.build(read, np.cumsum(lengths) - lengths, lengths, seed)

    @classmethod
    def build(cls, read: ReadTokens, starts: NDArray, lengths: NDArray, seed: int | None = 0) -> "PrefixTree":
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
    step = _BLOCK // tokens_each
    return [indices[first : first + step] for first in range(0, len(indices), step)]
