"""Causal attention over a shared prefix on the CPU, with no mask, no copy of the prefix and nothing computed twice.

A span's queries see all of its prefix, and their own tokens causally. PyTorch's flash kernel can do either without
a mask, and reports each softmax's denominator, by which the two results merge exactly. Given the merged output,
the kernel's backward pass on each part yields that part's share of the gradients.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...models import internals
from .kernel import AttentionOptions
from .spans import Spans


def can_run(query: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> bool:
    pattern = options.pattern
    sees_all_before = pattern.causal and (pattern.window is None or pattern.window >= spans.keys.max())
    has_extras = options.dropout or options.softcap or options.sinks is not None
    return sees_all_before and not has_extras and query.is_cpu and query.shape[2] == value.shape[2]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
        output, log_sums = forward(query, key, value, spans, scale)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.spans, ctx.scale = spans, scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(gradient, ctx.saved_tensors, ctx.spans, ctx.scale), None, None


def empty_outputs(query: Tensor, value: Tensor) -> list[Tensor]:
    """The output, (T, H, D), and the logarithm of each softmax's denominator, (T, H)."""
    wide = torch.promote_types(query.dtype, torch.float32)
    return [query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2], dtype=wide)]


def forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> list[Tensor]:
    results = empty_outputs(query, value)
    query, key, value, output, log_sums = _by_group(key.shape[1], query, key, value, *results)
    for own, prefix in _parts(spans):
        queries = query[:, :, own]
        result, log_sum = internals.cpu_flash_attention(queries, *_keys(queries, key, value, own), True, scale)
        if prefix is not None:
            prefix_result, prefix_log_sum = internals.cpu_flash_attention(
                queries, *_keys(queries, key, value, prefix), False, scale
            )
            prefix_share = torch.sigmoid(prefix_log_sum - log_sum)[..., None]
            result = torch.lerp(result.to(log_sum.dtype), prefix_result.to(log_sum.dtype), prefix_share)
            log_sum = torch.logaddexp(log_sum, prefix_log_sum)
        output[:, :, own], log_sums[:, :, own] = result, log_sum
    return results


def backward(gradient: Tensor, saved: Sequence[Tensor], spans: Spans, scale: float) -> list[Tensor]:
    """The gradients of the query, the key and the value."""
    query, key, value, output, log_sums = saved
    groups, wide = key.shape[1], log_sums.dtype
    totals = [torch.zeros(tensor.shape, dtype=wide) for tensor in (query, key, value)]
    of_query, of_key, of_value = _by_group(groups, *totals)
    gradient, query, key, value, output, log_sums = _by_group(groups, gradient, query, key, value, output, log_sums)
    for own, prefix in _parts(spans):
        queries = query[:, :, own]
        for keys in (own,) if prefix is None else (own, prefix):
            inputs = (queries, *_keys(queries, key, value, keys))
            tensors = (gradient[:, :, own], *inputs, output[:, :, own], log_sums[:, :, own])
            shares = internals.cpu_flash_attention_backward(tensors, keys is own, scale)
            of_query[:, :, own] += shares[0]
            of_key[:, :, keys] += shares[1].sum(1, keepdim=True, dtype=wide)
            of_value[:, :, keys] += shares[2].sum(1, keepdim=True, dtype=wide)
    return [total.to(query.dtype) for total in totals]


def _parts(spans: Spans) -> Iterator[tuple[slice, slice | Tensor | None]]:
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


def _keys(queries: Tensor, key: Tensor, value: Tensor, tokens: slice | Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values of these tokens, as views that have a head for each of the queries'."""
    shape = (-1, queries.shape[1], -1, -1)
    return key[:, :, tokens].expand(shape), value[:, :, tokens].expand(shape)
