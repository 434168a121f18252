"""Packed attention as one registered operator, for `torch.compile`. Code that is not compiled never calls it.

The compiler does not look inside, so a loop over segments neither breaks its graph nor ties it to one row. The price
is that the backward pass computes the attention again, except where `two_part` can run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models import internals
from ...segments import Segments
from . import choosing, two_part
from .kernel import AttentionOptions
from .spans import AttentionPattern, Spans

# The operator reads its row on the host. A CUDA graph would record the launches for one row, and replay them for all.
_NOT_IN_CUDA_GRAPHS = (torch.Tag.cudagraph_unsafe,)


def encode(segments: Segments) -> Tensor:
    """The row as a CPU tensor, so that the operator can read it without waiting for the device."""
    return torch.from_numpy(np.concatenate([segments.lengths, segments.shared, segments.parents]))


def attend(kernel: str, query: Tensor, key: Tensor, value: Tensor, row: Tensor, options: AttentionOptions) -> Tensor:
    seed = torch.randint(1 << 62, (), device="cpu") if options.dropout else None
    pattern = [int(options.pattern.causal), options.pattern.window or 0, options.pattern.chunk or 0]
    numbers = (float(options.scale), float(options.dropout), float(options.softcap or 0))
    return _forward(query, key, value, options.sinks, row, seed, kernel, pattern, *numbers)[0]


@torch.library.custom_op("packing::attention", mutates_args=(), tags=_NOT_IN_CUDA_GRAPHS)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    row: Tensor,
    seed: Tensor | None,
    kernel: str,
    pattern: list[int],
    scale: float,
    dropout: float,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    """The output, and a second result that only `two_part` fills in."""
    spans, options = _decode(row, pattern, scale, dropout, softcap, sinks)
    if kernel == "sdpa" and two_part.can_run(query, value, spans, options):
        return two_part.forward(query, key, value, spans, scale)
    with _repeatable(seed, query.device):
        output = choosing.KERNELS[kernel].attend(query, key, value, spans, options)
    return output.contiguous(), two_part.empty_outputs(query, value)[1].zero_()


@_forward.register_fake
def _empty_outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return two_part.empty_outputs(query, value)


@torch.library.custom_op("packing::attention_backward", mutates_args=(), tags=_NOT_IN_CUDA_GRAPHS)
def _backward(
    gradient: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    row: Tensor,
    seed: Tensor | None,
    kernel: str,
    pattern: list[int],
    scale: float,
    dropout: float,
    softcap: float,
) -> list[Tensor]:
    """The gradients of the query, the key, the value and any sinks."""
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value, sinks) if tensor is not None]
    spans, options = _decode(row, pattern, scale, dropout, softcap, None if sinks is None else inputs[3])
    if kernel == "sdpa" and two_part.can_run(query, value, spans, options):
        return two_part.backward(gradient, query, key, value, spans, scale, output, log_sums)
    with _repeatable(seed, query.device), internals.autograd_inside_operator():
        again = choosing.KERNELS[kernel].attend(inputs[0], inputs[1], inputs[2], spans, options)
        return [found.contiguous() for found in torch.autograd.grad(again, inputs, gradient)]


@_backward.register_fake
def _empty_gradients(gradient: Tensor, output: Tensor, log_sums: Tensor, *inputs: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:4] if tensor is not None]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple:
    gradients = _backward(gradient, *ctx.saved_tensors, *ctx.options)
    return (*gradients, *[None] * (6 + len(ctx.options) - len(gradients)))


_forward.register_autograd(_differentiate, setup_context=_save)


def _decode(
    row: Tensor, pattern: list[int], scale: float, dropout: float, softcap: float, sinks: Tensor | None
) -> tuple[Spans, AttentionOptions]:
    causal, window, chunk = pattern
    decoded = AttentionPattern(bool(causal), window or None, chunk or None)
    return _spans(row.numpy().tobytes(), decoded), AttentionOptions(scale, decoded, dropout, softcap or None, sinks)


@lru_cache(maxsize=8)  # every layer of a call asks for the same few
def _spans(row: bytes, pattern: AttentionPattern) -> Spans:
    return Spans(Segments(*np.frombuffer(row, np.int64).reshape(3, -1)), pattern)


@contextmanager
def _repeatable(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """The same dtypes and the same dropout in the forward and the backward pass."""
    gpus = [device] if device.type == "cuda" else []
    with torch.autocast(device.type, enabled=False), torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None:
            generator = torch.cuda.default_generators[device.index] if gpus else torch.default_generator
            generator.manual_seed(int(seed))
        yield
