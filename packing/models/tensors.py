"""Tools for tensors: walking the nested inputs and outputs of a module, and picking tokens by index."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .devices import send

Path = tuple[Any, ...]


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """A copy of `tree`, in new containers, with `function(path, leaf)` for each leaf."""
    if isinstance(tree, Mapping):
        items = {key: map_leaves(function, value, (*path, key)) for key, value in tree.items()}
        return type(tree)(**items) if is_dataclass(tree) else items  # a ModelOutput is both
    if isinstance(tree, tuple | list):
        values = [map_leaves(function, value, (*path, index)) for index, value in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    return function(path, tree)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping | tuple | list):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def tensors(tree: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(tree) if isinstance(leaf, Tensor)}


def clone_tensors(tree: Any) -> Any:
    """For a module that may write to its inputs. The copies are in no autograd graph."""
    return map_leaves(lambda _, leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, tree)


class Index:
    """Integers that are worked out on the host, and sent to each device once, without waiting for it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._on_device: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._on_device:
            with torch.inference_mode(False):  # a later call that trains may use it too
                self._on_device[device] = send(torch.from_numpy(self.array), device)
        return self._on_device[device]

    def pick(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """`index_select`, for an index that names no entry twice."""
        if axis:
            return self.pick(tensor.movedim(axis, 0)).movedim(0, axis)
        return tensor.index_select(0, self.on(tensor.device))

    def repeat(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """`index_select`, for an index that may name an entry many times."""
        if axis:
            return self.repeat(tensor.movedim(axis, 0)).movedim(0, axis)
        return gather(tensor, self.on(tensor.device))


class Reorder(torch.autograd.Function):
    """`index_select` whose backward pass is the inverse gather, and not a slower scatter-add."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: int, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.back = (axis, inverse, order)
        return tensor.index_select(axis, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return Reorder.apply(gradient, *ctx.back), None, None, None


class Gather(torch.autograd.Function):
    """`index_select` on axis 0 whose backward pass adds up in fp32: bf16 would lose most of a long sum."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, index: Tensor) -> Tensor:
        ctx.shape, ctx.index = tensor.shape, index
        return tensor.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.index, wide).to(gradient.dtype), None


gather = Gather.apply
