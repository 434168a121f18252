"""Attention by PyTorch's `scaled_dot_product_attention` (SDPA), which runs on any device and in any dtype.

SDPA knows no boundaries, so it is called on one span, or on one stack of spans, at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...models import internals
from ...models.devices import is_accelerator
from ...models.internals import Capability
from ...models.tensors import Index, Reorder
from .kernel import AttentionOptions, AttentionPattern, Kernel, LayerFacts, Spans


class Sdpa(Kernel):
    name = "sdpa"

    def obstacle(self, layer: LayerFacts) -> None:
        return None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        if spans.shares and can_split_prefix(query, value, spans, options):
            return _PrefixAttention.apply(query, key, value, spans, options.scale)
        # On a GPU, SDPA takes grouped heads only in its flash and its (quadratic) math backend.
        on_accelerator = is_accelerator(query.device)
        if on_accelerator:
            key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
        if on_accelerator not in spans.stacks:
            spans.stacks[on_accelerator] = Stacks(spans, _groups(spans, on_accelerator))
        stacks: Stacks = spans.stacks[on_accelerator]
        with without_cudnn(query.device):
            return stacks.join([_attend_once(*piece, options) for piece in stacks.split(query, key, value)])


def _groups(spans: Spans, on_accelerator: bool) -> list[list[int]] | None:
    """A call costs a CPU little. There spans get no padding, and are stacked only if that saves half of the calls."""
    if on_accelerator and not spans.pattern.custom:
        return group_by_length(spans.queries, spans.keys, ON_AN_ACCELERATOR)
    groups = group_by_length(spans.queries, spans.keys, NO_PADDING)
    return groups if 2 * len(groups) <= len(spans.queries) else None


def without_cudnn(device: torch.device) -> AbstractContextManager:
    """cuDNN's attention builds a plan for each new length, which takes far longer than the attention itself."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _attend_once(query: Tensor, key: Tensor, value: Tensor, stack: Stack, options: AttentionOptions) -> Tensor:
    """All are (B, H, N, D)."""

    def mask() -> Tensor:
        return options.mask(stack.width).to(query.device) if options.mask else stack.mask(query.device)

    if options.softcap or options.sinks is not None:  # SDPA takes neither
        return plain_attention(query, key, value, mask(), options)
    return functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask() if stack.needs_mask else None,
        options.dropout,
        is_causal=options.pattern.causal and not stack.needs_mask,
        scale=options.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )


def plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """The formula itself, on tensors of (B, H, N, D)."""
    key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
    scores = query @ key.transpose(2, 3) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).masked_fill(~mask, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]]
    return functional.dropout(weights, options.dropout).to(value.dtype) @ value


def _for_each_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    """Repeat grouped heads, which are on axis 1."""
    group_size = query.shape[1] // tensor.shape[1]
    return tensor.repeat_interleave(group_size, 1) if group_size > 1 else tensor


# Stacks. A GPU pays for each call, so spans of similar length are padded and stacked. A span is padded with copies of
# its own last token, so no value reaches another example, not even a NaN.
#
#     spans        [a b c d]  [e]  [f g h]
#     stacks       [a b c d]       [e]
#                  [f g h h]


class PaddingBudget(NamedTuple):
    """A stack may compute `factor` times the query-key pairs that its spans need, and `spare` pairs more."""

    factor: float
    spare: int


NO_PADDING = PaddingBudget(1, 0)
ON_AN_ACCELERATOR = PaddingBudget(1.3, 1 << 16)  # there, a launch takes longer than computing many thousand pairs


def group_by_length(queries: NDArray, keys: NDArray, padding: PaddingBudget) -> list[list[int]]:
    """From the longest span down, each joins the latest stack unless that would take too much padding.

    >>> lengths = np.array([4, 1, 3])
    >>> group_by_length(lengths, lengths, PaddingBudget(1.5, 0))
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


# Shared prefixes on the CPU, with no mask and no copy of the prefix. A span's queries see all of the prefix, and their
# own tokens causally. PyTorch's flash kernel does either without a mask, and reports each softmax's denominator, by
# which the two results merge exactly. The backward pass likewise runs on each part, given the merged output.


Tokens = slice | Tensor


def can_split_prefix(query: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> bool:
    pattern = options.pattern
    sees_all_before = pattern.causal and (pattern.window is None or pattern.window >= spans.keys.max())
    has_extras = options.dropout or options.softcap or options.sinks is not None
    has_kernel = query.is_cpu and query.shape[2] == value.shape[2] and internals.has(Capability.PREFIX_KERNEL)
    return sees_all_before and has_kernel and not has_extras


class _PrefixAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
        output, log_sums = prefix_forward(query, key, value, spans, scale)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.spans, ctx.scale = spans, scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *prefix_backward(gradient, ctx.saved_tensors, ctx.spans, ctx.scale), None, None


def empty_prefix_outputs(query: Tensor, value: Tensor) -> list[Tensor]:
    """The output, (T, H, D), and the logarithm of each softmax's denominator, (T, H)."""
    wide = torch.promote_types(query.dtype, torch.float32)
    return [query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2], dtype=wide)]


def prefix_forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> list[Tensor]:
    results = empty_prefix_outputs(query, value)
    query, key, value, output, log_sums = _by_group(key.shape[1], query, key, value, *results)
    for own, prefix in _parts(spans):
        queries = query[:, :, own]
        result, log_sum = internals.cpu_flash_attention(queries, *_keys(queries, key, value, own, prefix), True, scale)
        if prefix is not None:
            prefix_result, prefix_log_sum = internals.cpu_flash_attention(
                queries, *_keys(queries, key, value, prefix, prefix), False, scale
            )
            prefix_share = torch.sigmoid(prefix_log_sum - log_sum)[..., None]
            result = torch.lerp(result.to(log_sum.dtype), prefix_result.to(log_sum.dtype), prefix_share)
            log_sum = torch.logaddexp(log_sum, prefix_log_sum)
        output[:, :, own], log_sums[:, :, own] = result, log_sum
    return results


def prefix_backward(gradient: Tensor, saved: Sequence[Tensor], spans: Spans, scale: float) -> list[Tensor]:
    """The gradients of the query, the key and the value."""
    query, key, value, output, log_sums = saved
    groups, wide = key.shape[1], log_sums.dtype
    totals = [torch.zeros(tensor.shape, dtype=wide) for tensor in (query, key, value)]
    of_query, of_key, of_value = _by_group(groups, *totals)
    gradient, query, key, value, output, log_sums = _by_group(groups, gradient, query, key, value, output, log_sums)
    for own, prefix in _parts(spans):
        queries = query[:, :, own]
        for keys in (own,) if prefix is None else (own, prefix):
            inputs = (queries, *_keys(queries, key, value, keys, prefix))
            tensors = (gradient[:, :, own], *inputs, output[:, :, own], log_sums[:, :, own])
            shares = internals.cpu_flash_attention_backward(tensors, keys is own, scale)
            of_query[:, :, own] += shares[0]
            of_key[:, :, keys] += shares[1].sum(1, keepdim=True, dtype=wide)
            of_value[:, :, keys] += shares[2].sum(1, keepdim=True, dtype=wide)
    return [total.to(query.dtype) for total in totals]


def _parts(spans: Spans) -> Iterator[tuple[slice, Tokens | None]]:
    """Each span's own tokens, and those of its prefix: a slice where they lie together, as that needs no copy."""
    first_query = first_key = 0
    for queries, keys in zip(spans.queries.tolist(), spans.keys.tolist(), strict=True):
        own = slice(first_query, first_query + queries)
        prefix = spans.key_index.array[first_key : first_key + keys - queries]
        if len(prefix) == 0:
            yield own, None
        elif prefix[-1] - prefix[0] == len(prefix) - 1:
            yield own, slice(prefix[0], prefix[-1] + 1)
        else:
            yield own, torch.from_numpy(prefix)
        first_query, first_key = first_query + queries, first_key + keys


def _by_group(groups: int, *tensors: Tensor) -> list[Tensor]:
    """(T, H, ...) -> (groups, heads in a group, T, ...), with the last axis contiguous as the kernel assumes.

    The kernel gets each group of heads as one example of a batch. Before torch 2.9 it knows no grouped heads, and
    reads past the end of the keys if it is given them.
    """
    contiguous = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]
    return [tensor.unflatten(1, (groups, -1)).movedim(0, 2) for tensor in contiguous]


def _keys(queries: Tensor, key: Tensor, value: Tensor, tokens: Tokens, prefix: Tokens | None) -> tuple[Tensor, Tensor]:
    """The keys and values of these tokens, as views that have a head for each of the queries'.

    After a prefix, its last key is subtracted from all keys, which changes no softmax. Keys with a large part in
    common, as Pythia's have, would otherwise give scores so large that the two denominators are too coarse to merge.
    """
    keys, shape = key[:, :, tokens], (-1, queries.shape[1], -1, -1)
    if prefix is not None:
        last = prefix.stop - 1 if isinstance(prefix, slice) else int(prefix[-1])
        keys = keys - key[:, :, last, None]
    return keys.expand(shape), value[:, :, tokens].expand(shape)
