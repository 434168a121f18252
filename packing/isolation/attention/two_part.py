"""Causal attention over a shared prefix on the CPU, with no mask and nothing computed twice.

A span's queries see all of its prefix, and their own tokens causally. PyTorch's flash kernel can do either without
a mask, and reports each softmax's denominator, by which the two results merge exactly. Given the merged output,
the kernel's backward pass on each part yields that part's share of the gradients.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...models import internals
from .kernels import Needs
from .spans import Spans


def can_serve(query: Tensor, value: Tensor, needs: Needs) -> bool:
    plain = needs.sight.causal and not (needs.sight.window or needs.dropout or needs.softcap) and needs.sinks is None
    return plain and query.device.type == "cpu" and query.shape[3] == value.shape[3]


def forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, output: Tensor, log_sums: Tensor
) -> None:
    """Fill `output`, (1, T, H, D), and `log_sums`, (1, T, H)."""
    query, key, value, output, log_sums = _heads_first(query, key, value, output, log_sums)
    for own, prefix in _parts(spans):
        queries = query[:, :, own]
        result, log_sum = internals.cpu_flash_attention(queries, key[:, :, own], value[:, :, own], True, scale)
        if prefix is not None:
            other, other_log_sum = internals.cpu_flash_attention(
                queries, key[:, :, prefix], value[:, :, prefix], False, scale
            )
            prefix_share = torch.sigmoid(other_log_sum - log_sum)[..., None]
            result = torch.lerp(result.to(log_sum.dtype), other.to(log_sum.dtype), prefix_share)
            log_sum = torch.logaddexp(log_sum, other_log_sum)
        output[:, :, own], log_sums[:, :, own] = result, log_sum


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    scale: float,
    output: Tensor,
    log_sums: Tensor,
) -> list[Tensor]:
    totals = [torch.zeros(tensor.shape, dtype=log_sums.dtype) for tensor in (query, key, value)]
    of_query, of_key, of_value = _heads_first(*totals)
    gradient, query, key, value, output, log_sums = _heads_first(gradient, query, key, value, output, log_sums)
    for own, prefix in _parts(spans):
        for keys in (own,) if prefix is None else (own, prefix):
            inputs = (query[:, :, own], key[:, :, keys], value[:, :, keys])
            tensors = (gradient[:, :, own], *inputs, output[:, :, own], log_sums[:, :, own])
            shares = internals.cpu_flash_attention_backward(tensors, keys is own, scale)
            of_query[:, :, own] += shares[0]
            of_key[:, :, keys] += shares[1]
            of_value[:, :, keys] += shares[2]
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


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """As (1, H, T, ...), with the last axis contiguous as the kernel assumes."""
    return [(tensor if tensor.stride(-1) == 1 else tensor.contiguous()).transpose(1, 2) for tensor in tensors]
