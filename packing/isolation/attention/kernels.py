"""Variable-length attention kernels behind one signature.

Each takes query (1, T, H, D), key (1, T, H_kv, D) and value (1, T, H_kv, D_v), and gives (1, T, H, D_v).
The fused ones make one launch for the row, but need a recent GPU and half precision. Per-segment SDPA
makes a launch for each segment or length, and can do anything anywhere.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import choosing
from .spans import Offsets, Sight, Spans


@dataclass(frozen=True)
class Needs:
    """What a layer asks of attention, beyond staying inside each example."""

    scale: float
    sight: Sight
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # (H,): a logit per head that takes attention and gives nothing
    mask: Callable[[int], Tensor] | None = None  # length -> boolean mask, for a custom sight


def attend(kernel: str, query: Tensor, key: Tensor, value: Tensor, spans: Spans, needs: Needs) -> Tensor:
    if spans.segments.shares:
        key, value = spans.key_index.repeat(key, 1), spans.key_index.repeat(value, 1)
    if kernel != "sdpa":
        return fused(kernel, query, key, value, spans.offsets(query.device), needs)
    with without_cudnn(query.device):
        return _per_segment(query, key, value, spans, needs)


def without_cudnn(device: torch.device) -> AbstractContextManager:
    """cuDNN's attention builds a plan for each new length, which takes far longer than the attention itself."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def fused(kernel: str, query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, needs: Needs) -> Tensor:
    function = choosing.LOADED[kernel]
    reach = -1 if needs.sight.window is None else needs.sight.window - 1  # -1 stands for no limit
    window = (reach, 0 if needs.sight.causal else reach)
    options: dict[str, Any] = {}
    if kernel == "torch_varlen":
        if not function.groups_heads:
            key, value = _ungrouped(query, key, value)
        elif query.shape[2] != key.shape[2]:
            options["enable_gqa"] = True
        tensors = [tensor[0].contiguous() for tensor in (query, key, value)]
        return function.call(*tensors, *offsets, scale=needs.scale, window_size=window, **options)[None]

    if needs.dropout:
        options["dropout_p"] = needs.dropout
    output = function.call(  # by keyword: the generations of FlashAttention order these differently
        query[0],
        key[0],
        value[0],
        cu_seqlens_q=offsets.queries,
        cu_seqlens_k=offsets.keys,
        max_seqlen_q=offsets.most_queries,
        max_seqlen_k=offsets.most_keys,
        softmax_scale=needs.scale,
        causal=needs.sight.causal,
        window_size=(-1, -1) if needs.sight.window is None else window,
        softcap=needs.softcap or 0.0,
        **options,
    )
    return (output[0] if isinstance(output, tuple) else output)[None]


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """A key and a value for each of the query's heads."""
    share = query.shape[2] // key.shape[2]
    if share == 1:
        return key, value
    return key.repeat_interleave(share, 2), value.repeat_interleave(share, 2)


def _per_segment(query: Tensor, key: Tensor, value: Tensor, spans: Spans, needs: Needs) -> Tensor:
    # On CUDA, SDPA takes grouped heads only in its flash and its (quadratic) math backend.
    if query.is_cuda or needs.softcap or needs.sinks is not None:
        key, value = _ungrouped(query, key, value)
    if spans.segments.shares:
        sizes = spans.keys.tolist()
        pieces = zip(query.split(spans.queries.tolist(), 1), key.split(sizes, 1), value.split(sizes, 1), strict=True)
        return torch.cat([_attend_once(*piece, needs) for piece in pieces], 1)
    pieces = zip(*(spans.splitter.split(tensor, 1, stack=True) for tensor in (query, key, value)), strict=True)
    return spans.splitter.join([_attend_once(*piece, needs) for piece in pieces], 1, stack=True)


def _attend_once(query: Tensor, key: Tensor, value: Tensor, needs: Needs) -> Tensor:
    """Attention for a stack of spans of one shape: (B, N, H, D)."""
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    queries, keys = query.shape[2], key.shape[2]
    if needs.softcap or needs.sinks is not None:
        return _by_hand(query, key, value, _mask(queries, keys, needs, query.device), needs).transpose(1, 2)
    plain = queries == keys and needs.mask is None and (needs.sight.window or keys) >= keys
    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        None if plain else _mask(queries, keys, needs, query.device),
        needs.dropout,
        is_causal=plain and needs.sight.causal,
        scale=needs.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output.transpose(1, 2)


def _mask(queries: int, keys: int, needs: Needs, device: torch.device) -> Tensor:
    """True where a query may see a key. The last query and the last key are the same token."""
    if needs.mask:
        return needs.mask(keys).to(device)
    diagonal, reach = keys - queries, (needs.sight.window or keys) - 1
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return mask.tril(diagonal if needs.sight.causal else diagonal + reach).triu(diagonal - reach)


def _by_hand(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, needs: Needs) -> Tensor:
    """SDPA takes neither a softcap nor sinks."""
    scores = query @ key.transpose(2, 3) * needs.scale
    if needs.softcap:
        scores = torch.tanh(scores / needs.softcap) * needs.softcap
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).masked_fill(~mask, -torch.inf)
    if needs.sinks is not None:
        sinks = needs.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]]
    return functional.dropout(weights, needs.dropout).to(value.dtype) @ value
