"""Packed attention as one registered operator, for `torch.compile`. Code that is not compiled never calls it.

The compiler does not look inside, so a loop over segments neither breaks its graph nor ties it to one row. The price
is that the backward pass computes the attention again, except for plain causal attention on the CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.segments import Segments
from ...models import internals
from ...models.devices import autocast, manual_seed, random_state_kept
from . import choose
from .kernel import AttentionOptions, AttentionPattern, Spans
from .sdpa import can_split_prefix, empty_prefix_outputs, prefix_backward, prefix_forward

# The operator reads its row on the host. A CUDA graph would record the launches for one row, and replay them for all.
_NOT_IN_CUDA_GRAPHS = (torch.Tag.cudagraph_unsafe,)


def attend(kernel: str, query: Tensor, key: Tensor, value: Tensor, row: Tensor, options: AttentionOptions) -> Tensor:
    seed = torch.randint(1 << 62, (), device="cpu") if options.dropout else None
    numbers = [options.scale, options.dropout, options.softcap, *options.pattern]  # see `_decode`
    inputs = [query, key, value] if options.sinks is None else [query, key, value, options.sinks]
    return _forward(inputs, row, seed, kernel, [float(number or 0) for number in numbers])[0]


@torch.library.custom_op("packing::attention", mutates_args=(), tags=_NOT_IN_CUDA_GRAPHS)
def _forward(inputs: list[Tensor], row: Tensor, seed: Tensor | None, kernel: str, numbers: list[float]) -> list[Tensor]:
    """From the query, the key, the value and any sinks: the output, and what `prefix_backward` needs besides."""
    query, key, value = inputs[:3]
    spans, options = _decode(inputs, row, numbers)
    if kernel == "sdpa" and can_split_prefix(query, value, spans, options):
        return prefix_forward(query, key, value, spans, options.scale)
    with _repeatable(seed, query.device):
        output = choose.KERNELS[kernel].attend(query, key, value, spans, options)
    return [output.contiguous(), empty_prefix_outputs(query, value)[1].zero_()]


@torch.library.custom_op("packing::attention_backward", mutates_args=(), tags=_NOT_IN_CUDA_GRAPHS)
def _backward(
    gradient: Tensor, saved: list[Tensor], row: Tensor, seed: Tensor | None, kernel: str, numbers: list[float]
) -> list[Tensor]:
    """`saved` holds the inputs of `_forward` and then its two results. Returns the gradients of those inputs."""
    inputs = [tensor.detach().requires_grad_() for tensor in saved[:-2]]
    query, key, value = inputs[:3]
    spans, options = _decode(inputs, row, numbers)
    if kernel == "sdpa" and can_split_prefix(query, value, spans, options):
        return prefix_backward(gradient, saved, spans, options.scale)
    with _repeatable(seed, query.device), internals.autograd_inside_operator():
        again = choose.KERNELS[kernel].attend(query, key, value, spans, options)
        return [found.contiguous() for found in torch.autograd.grad(again, inputs, gradient)]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    tensors, row, seed, ctx.kernel, ctx.numbers = inputs
    ctx.save_for_backward(*tensors, *output, row, seed)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple:
    *saved, row, seed = ctx.saved_tensors
    return _backward(gradients[0], saved, row, seed, ctx.kernel, ctx.numbers), None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
_forward.register_fake(lambda inputs, *_: empty_prefix_outputs(inputs[0], inputs[2]))
_backward.register_fake(lambda _, saved, *__: [tensor.new_empty(tensor.shape) for tensor in saved[:-2]])


def _decode(inputs: list[Tensor], row: Tensor, numbers: list[float]) -> tuple[Spans, AttentionOptions]:
    scale, dropout, softcap, causal, window, chunk, _ = numbers
    pattern = AttentionPattern(bool(causal), int(window) or None, int(chunk) or None)
    sinks = inputs[3] if len(inputs) > 3 else None
    return _spans(row.numpy().tobytes(), pattern), AttentionOptions(scale, pattern, dropout, softcap or None, sinks)


@lru_cache(maxsize=8)  # every layer of a call asks for the same few
def _spans(row: bytes, pattern: AttentionPattern) -> Spans:
    return Spans(Segments.from_array(np.frombuffer(row, np.int64)), pattern)


@contextmanager
def _repeatable(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """The same dtypes and the same dropout in the forward and the backward pass."""
    with autocast(device, None), nullcontext() if seed is None else random_state_kept([device]):
        if seed is not None:
            manual_seed(int(seed), [device])
        yield
