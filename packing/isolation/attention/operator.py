"""Packed attention as one registered operator, with the row as a tensor argument.

That serves two ends. `torch.compile` does not look inside, so a loop over segments neither breaks its graph nor
ties it to one row. And only the distinct tokens' keys and values are kept for the backward pass, not the copies
that shared prefixes need. The price is that the backward pass computes the attention again, except on the CPU's
plain path, which keeps what it needs (`two_part`).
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
from . import two_part
from .kernels import Needs, attend
from .spans import Sight, Spans


def encode(segments: Segments) -> Tensor:
    """The row as a CPU tensor, so that the operator can read it without waiting for the device."""
    return torch.from_numpy(np.concatenate([segments.lengths, segments.shared, segments.parents]))


def attend_as_operator(kernel: str, query: Tensor, key: Tensor, value: Tensor, row: Tensor, needs: Needs) -> Tensor:
    seed = torch.randint(1 << 62, (), device="cpu") if needs.dropout else None
    sight = [int(needs.sight.causal), needs.sight.window or 0, needs.sight.chunk or 0]
    options = (kernel, sight, float(needs.scale), float(needs.dropout), float(needs.softcap or 0))
    return _forward(query, key, value, needs.sinks, row, seed, *options)[0]


@torch.library.custom_op("packing::attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    row: Tensor,
    seed: Tensor | None,
    kernel: str,
    sight: list[int],
    scale: float,
    dropout: float,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    """The output, and for `two_part` the logarithm of each query's softmax denominator."""
    spans, needs = _decode(row, sight, scale, dropout, softcap, sinks)
    output, log_sums = _empty_outputs(query, key, value)
    with _repeatable(seed, query.device):
        if kernel == "sdpa" and two_part.can_serve(query, value, needs):
            two_part.forward(query, key, value, spans, scale, output, log_sums)
            return output, log_sums
        return attend(kernel, query, key, value, spans, needs).contiguous(), log_sums.zero_()


@_forward.register_fake
def _empty_outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*query.shape[:3], value.shape[3]), query.new_empty(query.shape[:3], dtype=wide)


@torch.library.custom_op("packing::attention_backward", mutates_args=())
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
    sight: list[int],
    scale: float,
    dropout: float,
    softcap: float,
) -> list[Tensor]:
    """The gradients of the query, the key, the value and any sinks."""
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value, sinks) if tensor is not None]
    spans, needs = _decode(row, sight, scale, dropout, softcap, None if sinks is None else inputs[3])
    with _repeatable(seed, query.device):
        if kernel == "sdpa" and two_part.can_serve(query, value, needs):
            return two_part.backward(gradient, query, key, value, spans, scale, output, log_sums)
        with internals.autograd_inside_operator():
            again = attend(kernel, inputs[0], inputs[1], inputs[2], spans, needs)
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
    row: Tensor, sight: list[int], scale: float, dropout: float, softcap: float, sinks: Tensor | None
) -> tuple[Spans, Needs]:
    causal, window, chunk = sight
    needs = Needs(scale, Sight(bool(causal), window or None, chunk or None), dropout, softcap or None, sinks)
    return _spans(row.numpy().tobytes(), needs.sight), needs


@lru_cache(maxsize=8)  # every layer of a call asks for the same few
def _spans(row: bytes, sight: Sight) -> Spans:
    return Spans(Segments(*np.frombuffer(row, np.int64).reshape(3, -1)), sight)


@contextmanager
def _repeatable(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """The same dtypes and the same dropout in the forward and the backward pass."""
    gpus = [device] if device.type == "cuda" else []
    with torch.autocast(device.type, enabled=False), torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None:
            generator = torch.cuda.default_generators[device.index] if gpus else torch.default_generator
            generator.manual_seed(int(seed))
        yield
