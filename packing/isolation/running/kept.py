"""Tensors that outlast the pass that computed them, so that later passes and later calls can read them.

A reader is not linked to the graph of that pass. Its gradient is added up here, and goes back through the pass once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..indexing import Index


class Kept:
    """One tensor of a pass, with the tokens on axis 0."""

    def __init__(self, value: Tensor) -> None:
        self.value: Tensor | None = value.detach()
        self.shape, self.dtype = value.shape, value.dtype
        self._gradient: Tensor | None = None

    def add_gradient(self, index: Tensor, gradient: Tensor) -> None:
        """In fp32, as a prefix may get one from hundreds of examples."""
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        if self._gradient is None:
            self._gradient = wide.new_zeros(self.shape)
        self._gradient.index_add_(0, index, wide)

    def take_gradient(self) -> Tensor | None:
        gradient, self._gradient = self._gradient, None
        return None if gradient is None else gradient.to(self.dtype)

    def pass_on(self, gradient: Tensor) -> Tensor:
        """A hook for the tensor in the graph of its pass, which adds what the readers have left."""
        own = self.take_gradient()
        return gradient if own is None else gradient + own


class Reading:
    """Some tokens of several passes. `passes` and `tokens` say for each one where it is."""

    def __init__(self, passes: NDArray[np.integer], tokens: NDArray[np.integer]) -> None:
        self.passes: list[int] = np.unique(passes).tolist()
        self.indices = [Index(tokens[passes == number]) for number in self.passes]
        by_pass = np.argsort(passes, kind="stable")
        self.order = None if (np.diff(passes) >= 0).all() else Index(np.argsort(by_pass))

    def read(self, kept: Sequence[Kept], with_gradient: bool, on_gradient: Callable[[], None] | None = None) -> Tensor:
        """`kept` has the same tensor of each of `self.passes`."""
        anchor = torch.empty(0, requires_grad=with_gradient)  # gives the result a place in the reader's graph
        parts = [_Read.apply(anchor, own, index, on_gradient) for own, index in zip(kept, self.indices, strict=True)]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined if self.order is None else self.order.pick(joined)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, kept: Kept, index: Index, on_gradient: Callable[[], None] | None) -> Tensor:
        assert kept.value is not None
        ctx.kept, ctx.index, ctx.on_gradient = kept, index, on_gradient
        return index.pick(kept.value)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if ctx.on_gradient is not None:
            ctx.on_gradient()
        ctx.kept.add_gradient(ctx.index.on(gradient.device), gradient)
        return None, None, None, None


KeysAndValues = dict[nn.Module, tuple[Kept, Kept]]  # for each attention module


class AttendsTwice(Exception):
    pass


class Exchange:
    """What attention does in one pass of a step: keep its keys and values for later passes, and read earlier ones."""

    def __init__(self, prefixes: int, reading: Reading | None, earlier: Sequence[KeysAndValues], keeps: bool) -> None:
        self.prefixes = prefixes  # the first segments of the row, which stand for what is read
        self.own: KeysAndValues = {}
        self.seen: set[nn.Module] | None = None  # None outside the forward pass, when checkpointing repeats layers
        self._reading, self._earlier, self._keeps = reading, earlier, keeps

    def __call__(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The row's own keys and values, (T, H, D), followed by those that are read."""
        if self.seen is not None:
            if module in self.seen:
                raise AttendsTwice
            self.seen.add(module)
        if self._keeps:
            if module not in self.own:
                self.own[module] = Kept(key), Kept(value)
            for tensor, kept in zip((key, value), self.own[module], strict=True):
                if tensor.requires_grad:
                    tensor.register_hook(kept.pass_on)
        if self._reading is None:
            return key, value
        keys, values = zip(*(earlier[module] for earlier in self._earlier), strict=True)
        earlier_key = self._reading.read(keys, key.requires_grad)
        earlier_value = self._reading.read(values, value.requires_grad)
        return torch.cat([key, earlier_key]), torch.cat([value, earlier_value])
