"""Spans of like length, padded into a few stacks, so that one call of SDPA serves many of them.

Only attention sees this padding. A span is padded with copies of its own last token, so no value ever reaches
another example, not even a NaN.

    spans        [a b c d]  [e]  [f g h]
    stacks       [a b c d]       [e]
                 [f g h h]
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..indexing import Index, Reorder
from .spans import AttentionPattern, Spans


class Padding(NamedTuple):
    """A stack may compute `factor` times the query-key pairs that its spans need, and `spare` pairs more."""

    factor: float
    spare: int


NO_PADDING = Padding(1, 0)
ON_AN_ACCELERATOR = Padding(1.3, 1 << 16)  # there, a launch takes longer than computing many thousand pairs


def group(queries: NDArray, keys: NDArray, padding: Padding) -> list[list[int]]:
    """From the longest span down, each joins the latest stack unless that would take too much padding.

    >>> lengths = np.array([4, 1, 3])
    >>> group(lengths, lengths, Padding(1.5, 0))
    [[0, 2], [1]]
    """
    groups: list[list[int]] = []
    height = width = needed = 0
    sizes = list(zip(queries.tolist(), keys.tolist(), strict=True))
    for span in np.lexsort((-keys, -queries)).tolist():
        own_height, own_width = sizes[span]
        width, needed = max(width, own_width), needed + own_height * own_width
        if groups and (len(groups[-1]) + 1) * height * width <= padding.factor * needed + padding.spare:
            groups[-1].append(span)
        else:
            groups.append([span])
            height, width, needed = own_height, own_width, own_height * own_width
    return groups


class Stack:
    """Spans with these numbers of queries and keys, padded on the right to (count, height, width)."""

    def __init__(self, queries: NDArray, keys: NDArray, pattern: AttentionPattern) -> None:
        self.queries, self.keys, self.pattern = queries, keys, pattern
        self.count, self.height, self.width = len(queries), int(queries.max()), int(keys.max())
        self._masks: dict[torch.device, Tensor] = {}

        # Under a causal mask, padding on the right comes after every real query, so none sees it.
        hides_padding = (queries == keys).all() if pattern.causal else (keys == self.width).all()
        self.needs_mask = pattern.custom or not hides_padding or (pattern.window or self.width) < self.width

    def mask(self, device: torch.device) -> Tensor:
        """(count, 1, height, width): true where a query may see a key. All layers use the same one."""
        if device not in self._masks:
            with torch.inference_mode(False):
                self._masks[device] = self._make_mask(device)
        return self._masks[device]

    def _make_mask(self, device: torch.device) -> Tensor:
        # A span's last query and its last key are the same token.
        keys = self.keys[:, None]
        own_key = _padded_ramps(self.queries) + keys - self.queries[:, None]
        reach = (self.pattern.window or self.width) - 1
        last_key = own_key if self.pattern.causal else np.minimum(own_key + reach, keys - 1)
        first, last = Index(np.stack([own_key - reach, last_key])[:, :, None, :, None]).on(device)
        key = torch.arange(self.width, device=device)
        return (first <= key) & (key <= last)


class Stacks:
    """All the spans of a row. `groups` says which go together; by default each is a stack of its own."""

    def __init__(self, spans: Spans, groups: list[list[int]] | None = None) -> None:
        self._shares, self._are_in_place = spans.shares, groups is None
        groups = groups or [[span] for span in range(len(spans.queries))]
        self._stacks = [Stack(spans.queries[own], spans.keys[own], spans.pattern) for own in groups]

        # The token in each slot of the stacks, and the reverse: each token's own slot, which is its first.
        self._query_tokens = Index(_with_padding(spans.queries, groups))
        self._key_tokens = Index(spans.key_index.array[_with_padding(spans.keys, groups)])
        self._real_slots = Index(np.unique(self._query_tokens.array, return_index=True)[1])

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor, Tensor, Stack]]:
        """The row's (T, H, D) -> each stack's query, key and value, (count, H, height or width, D), and the stack."""
        query = self._pad(query)
        if self._shares:  # each span gets a copy of its prefix
            key, value = self._key_tokens.repeat(key), self._key_tokens.repeat(value)
        else:
            key, value = self._pad(key), self._pad(value)
        of_queries = [(stack.count, stack.height) for stack in self._stacks]
        of_keys = [(stack.count, stack.width) for stack in self._stacks]
        return list(zip(_cut(query, of_queries), _cut(key, of_keys), _cut(value, of_keys), self._stacks, strict=True))

    def join(self, outputs: list[Tensor]) -> Tensor:
        """Each stack's output -> the row's, (T, H, D)."""
        padded = torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs])
        return padded if self._are_in_place else self._real_slots.pick(padded)

    def _pad(self, tensor: Tensor) -> Tensor:
        """Padding gets no gradient, so the backward pass need only take the real slots."""
        if self._are_in_place:
            return tensor
        return Reorder.apply(tensor, 0, self._query_tokens.on(tensor.device), self._real_slots.on(tensor.device))


def _with_padding(lengths: NDArray, groups: list[list[int]]) -> NDArray:
    """For runs of these lengths that lie end to end: the index that puts them into stacks.

    >>> _with_padding(np.array([4, 1, 3]), [[0, 2], [1]]).tolist()
    [0, 1, 2, 3, 5, 6, 7, 7, 4]
    """
    starts = np.cumsum(lengths) - lengths
    return np.concatenate([(starts[own, None] + _padded_ramps(lengths[own])).ravel() for own in groups])


def _padded_ramps(lengths: NDArray) -> NDArray:
    """A line 0, 1, 2, ... for each length. A shorter one repeats its last number."""
    return np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)


def _cut(tensor: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """By `split`, as the backward pass of a slice would fill a tensor the size of the whole row."""
    pieces = tensor.split([count * length for count, length in shapes])
    return [piece.unflatten(0, shape).transpose(1, 2) for piece, shape in zip(pieces, shapes, strict=True)]
