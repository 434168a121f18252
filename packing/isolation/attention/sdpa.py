"""Attention by one call of SDPA for each segment. It can do anything anywhere, but a GPU pays for each launch."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import two_part
from .kernel import AttentionOptions, Kernel, Layer
from .spans import Spans


class PerSegmentSdpa(Kernel):
    name = "sdpa"

    def obstacle(self, layer: Layer) -> None:
        return None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        if spans.shares and two_part.can_run(query, value, spans, options):
            return two_part.Attention.apply(query, key, value, spans, options.scale)
        key, value = spans.keys_of_each_span(key, value)
        # On CUDA, SDPA takes grouped heads only in its flash and its (quadratic) math backend.
        group = query.shape[1] // key.shape[1]
        if group > 1 and (query.is_cuda or options.softcap or options.sinks is not None):
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        with without_cudnn(query.device):
            return _each_span(query[None], key[None], value[None], spans, options).squeeze(0)


def without_cudnn(device: torch.device) -> AbstractContextManager:
    """cuDNN's attention builds a plan for each new length, which takes far longer than the attention itself."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _each_span(query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
    """All are (1, T, H, D)."""
    if spans.shares:
        sizes = spans.keys.tolist()
        pieces = zip(query.split(spans.queries.tolist(), 1), key.split(sizes, 1), value.split(sizes, 1), strict=True)
        return torch.cat([_attend_once(*piece, options) for piece in pieces], 1)
    pieces = zip(*(spans.splitter.split(tensor, 1, stack=True) for tensor in (query, key, value)), strict=True)
    return spans.splitter.join([_attend_once(*piece, options) for piece in pieces], 1, stack=True)


def _attend_once(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Attention for a stack of spans of one shape: (B, N, H, D)."""
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    queries, keys = query.shape[2], key.shape[2]
    if options.softcap or options.sinks is not None:
        return _by_hand(query, key, value, _mask(queries, keys, options, query.device), options).transpose(1, 2)
    needs_no_mask = queries == keys and options.mask is None and (options.pattern.window or keys) >= keys
    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        None if needs_no_mask else _mask(queries, keys, options, query.device),
        options.dropout,
        is_causal=needs_no_mask and options.pattern.causal,
        scale=options.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output.transpose(1, 2)


def _mask(queries: int, keys: int, options: AttentionOptions, device: torch.device) -> Tensor:
    """True where a query may see a key. The last query and the last key are the same token."""
    if options.mask:
        return options.mask(keys).to(device)
    diagonal = keys - queries
    reach = (options.pattern.window or keys) - 1
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return mask.tril(diagonal if options.pattern.causal else diagonal + reach).triu(diagonal - reach)


def _by_hand(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """SDPA takes neither a softcap nor sinks."""
    scores = query @ key.transpose(2, 3) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).masked_fill(~mask, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]]
    return functional.dropout(weights, options.dropout).to(value.dtype) @ value
