"""The one definition of a row. Offsets, position ids, segment ids, shared prefixes and masks all derive from it.

>>> row = Segments([2, 3])
>>> row.offsets
array([0, 2, 5], dtype=int32)
>>> row.position_ids, row.segment_ids
(array([0, 1, 0, 1, 2]), array([0, 0, 1, 1, 1]))
>>> print(row.mask().astype(int))
[[1 0 0 0 0]
 [1 1 0 0 0]
 [0 0 1 0 0]
 [0 0 1 1 0]
 [0 0 1 1 1]]
>>> row.leaking_pairs
6

Examples that begin alike can share those tokens. The row is then a tree, and only its distinct tokens are computed:

>>> tree = Segments.sharing([[7, 8, 1], [7, 8, 2]])
>>> tree.shared, tree.sources
(array([0, 2]), array([0, 1, 2, 0, 1, 3]))
>>> print(tree.tree_mask().astype(int))
[[1 0 0 0]
 [1 1 0 0]
 [1 1 1 0]
 [1 1 0 1]]
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import PackingError

IGNORE = -100  # the label of a token that is not a target


def ramps(lengths: NDArray[np.integer], dtype: type = np.int64) -> NDArray[np.integer]:
    """`arange(n)` for each n of `lengths`, end to end."""
    result: NDArray[np.integer] = np.arange(lengths.sum(), dtype=dtype)
    result -= np.repeat((np.cumsum(lengths) - lengths).astype(dtype), lengths)
    return result


class Segments:
    """The places of the examples in one row.

    Args:
        lengths: of the whole examples.
        shared: for each example, how many of its first tokens an earlier example has too. By default none.
        parents: for each example, which earlier example that is.
    """

    def __init__(self, lengths: ArrayLike, shared: ArrayLike | None = None, parents: ArrayLike | None = None) -> None:
        given = np.asarray(lengths)
        if given.ndim != 1 or given.size == 0 or given.dtype.kind not in "iu" or given.min() < 1:
            raise PackingError(f"A row needs one or more whole, positive segment lengths; got {given}.")
        self.lengths: NDArray[np.int64] = given.astype(np.int64)
        self.total = int(self.lengths.sum())
        self.longest = int(self.lengths.max())
        if self.total > np.iinfo(np.int32).max:
            raise PackingError(f"A row of {self.total:,} tokens overflows int32 offsets. Use shorter rows.")
        self.shared: NDArray[np.int64] = np.zeros_like(self.lengths) if shared is None else np.asarray(shared)
        self.parents: NDArray[np.int64] = np.zeros_like(self.lengths) if parents is None else np.asarray(parents)
        self.distinct = self.total - int(self.shared.sum())

    @classmethod
    def sharing(cls, examples: Sequence[ArrayLike]) -> "Segments":
        """From the examples' tokens: each shares the longest prefix that it has in common with an earlier one.

        A token may be a row of several integers, such as its id and its position. All of them must then match.
        """
        tokens = [np.asarray(example, np.int64) for example in examples]
        shared, parents = np.zeros((2, len(tokens)), np.int64)
        earlier: list[tuple[bytes, int]] = []  # kept sorted, so the longest common prefix is with a neighbour
        for index, own in enumerate(tokens):
            entry = (own.tobytes(), index)
            place = bisect_left(earlier, entry)
            for its_bytes, neighbour in earlier[max(place - 1, 0) : place + 1]:
                if its_bytes[: own.itemsize] != entry[0][: own.itemsize]:
                    continue  # their first tokens differ
                common = _common_length(own, tokens[neighbour])
                if common > shared[index]:
                    shared[index], parents[index] = common, neighbour
            earlier.insert(place, entry)
        return cls([len(own) for own in tokens], shared, parents)

    @classmethod
    def from_starts(cls, starts: ArrayLike) -> "Segments":
        """From one flag per token, true where a segment starts. The first token always starts one."""
        flags = np.asarray(starts).ravel()
        return cls(np.diff(np.flatnonzero(flags[1:]) + 1, prepend=0, append=flags.size))

    @classmethod
    def from_array(cls, array: NDArray[np.int64]) -> "Segments":
        return cls(*array.reshape(3, -1))

    def to_array(self) -> NDArray[np.int64]:
        return np.concatenate([self.lengths, self.shared, self.parents])

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> NDArray[np.int32]:
        """Where each segment starts, then where the row ends: FlashAttention's `cu_seqlens`."""
        return np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int32)

    @cached_property
    def position_ids(self) -> NDArray[np.integer]:
        return ramps(self.lengths)

    @cached_property
    def segment_ids(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def shares(self) -> bool:
        return self.distinct < self.total

    @cached_property
    def distinct_tokens(self) -> NDArray[np.int64]:
        """The index in the row of each token that no earlier example has after the same prefix."""
        return np.flatnonzero(self.position_ids >= self.shared[self.segment_ids])

    @cached_property
    def sources(self) -> NDArray[np.int64]:
        """For each token of the row, which of the distinct tokens stands for it."""
        sources = np.empty(self.total, np.int64)
        sources[self.distinct_tokens] = np.arange(self.distinct)
        for index in np.flatnonzero(self.shared):
            own, parent = self.offsets[index], self.offsets[self.parents[index]]
            sources[own : own + self.shared[index]] = sources[parent : parent + self.shared[index]]
        return sources

    def tree_mask(self, tokens: ArrayLike | None = None) -> NDArray[np.bool_]:
        """`mask` among all the distinct tokens or the given ones: each sees itself and what its example has before."""
        index = np.arange(self.distinct) if tokens is None else np.asarray(tokens)
        in_row = self.distinct_tokens[index]
        positions = self.position_ids[in_row]
        starts = in_row - positions
        earlier = positions <= positions[:, None]
        at_that_position = self.sources[starts[:, None] + positions * earlier]
        return earlier & (at_that_position == index)

    @property
    def slices(self) -> list[slice]:
        return [slice(a, b) for a, b in zip(self.offsets[:-1].tolist(), self.offsets[1:].tolist(), strict=True)]

    def mask(self, tokens: ArrayLike | None = None, *, isolated: bool = True) -> NDArray[np.bool_]:
        """True where a query (row) may attend to a key (column), among all tokens or the given ones.

        `isolated=False` gives the naive mask, which is causal and knows no boundaries.
        """
        index = np.arange(self.total) if tokens is None else np.asarray(tokens)
        causal = index[:, None] >= index
        owner = self.segment_ids[index]
        return causal & (owner[:, None] == owner) if isolated else causal

    @property
    def allowed_pairs(self) -> int:
        """Cells that are true in the block-diagonal mask."""
        return int((self.lengths * (self.lengths + 1) // 2).sum())

    @property
    def leaking_pairs(self) -> int:
        """Cells that are true in the naive mask and cross a boundary."""
        return self.total * (self.total + 1) // 2 - self.allowed_pairs

    def tiles(self, size: int) -> NDArray[np.bool_]:
        """Which `size` x `size` tiles of the attention matrix hold an allowed pair."""
        first = np.arange(0, self.total, size)
        earliest_key = first - self.position_ids[first]
        return (first[:, None] >= first) & (first + size > earliest_key[:, None])


def _common_length(first: NDArray, second: NDArray) -> int:
    length = min(len(first), len(second))
    unlike = (first[:length] != second[:length]).reshape(length, -1).any(1)
    return int(unlike.argmax()) if unlike.any() else length


def valid_capacity(capacity: Any, most: int = 2**30) -> int:
    """The number as a Python integer, which may have come as NumPy's."""
    if isinstance(capacity, bool) or not isinstance(capacity, Integral) or not 1 <= int(capacity) <= most:
        raise PackingError(f"The capacity must be a whole number of tokens from 1 to {most:,}; got {capacity!r}.")
    return int(capacity)
