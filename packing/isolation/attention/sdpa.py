"""Attention by PyTorch's SDPA, which can do anything anywhere. A GPU pays for each call, so spans go in stacks."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...devices import is_accelerator
from . import two_part
from .kernel import AttentionOptions, Kernel, Layer
from .spans import Spans
from .stacks import NO_PADDING, ON_AN_ACCELERATOR, Stack, Stacks, group


class Sdpa(Kernel):
    name = "sdpa"

    def obstacle(self, layer: Layer) -> None:
        return None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        if spans.shares and two_part.can_run(query, value, spans, options):
            return two_part.Attention.apply(query, key, value, spans, options.scale)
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
        return group(spans.queries, spans.keys, ON_AN_ACCELERATOR)
    groups = group(spans.queries, spans.keys, NO_PADDING)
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
