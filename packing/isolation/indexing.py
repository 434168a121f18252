"""Taking a row's tensors apart by segment and putting them together again, in linear time."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import send
from ..segments import Segments, ramps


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


class Splitter:
    """A row's segments, with what every layer needs of them worked out once.

    Pieces come from `split`, never from slicing: a slice's backward pass fills a tensor the size of the
    whole row, which is quadratic over all segments.
    """

    def __init__(self, segments: Segments) -> None:
        self.segments = segments
        self._sources, self._distinct_tokens = Index(segments.sources), Index(segments.distinct_tokens)
        lengths, counts = np.unique(segments.lengths, return_counts=True)
        # Stacking equal lengths costs a gather each way, so it has to save many calls.
        self._worth_stacking = 2 * len(lengths) <= len(segments)
        self._stacks = list(zip(counts.tolist(), lengths.tolist(), strict=True))
        self._singles = [(1, length) for length in segments.lengths.tolist()]

    def groups(self, stack: bool) -> list[tuple[int, int]]:
        """(segments, length) of each piece that `split` gives."""
        return self._stacks if stack and self._worth_stacking else self._singles

    def split(self, tensor: Tensor, axis: int, stack: bool) -> list[Tensor]:
        """Cut the row's distinct tokens, along `axis`, into whole examples.

        With `stack`, axis 0 must have size 1, and examples of one length may come as one piece, stacked on it.
        """
        if self.segments.shares:
            tensor = self._sources.repeat(tensor, axis)
        groups = self.groups(stack)
        sizes = [count * length for count, length in groups]
        if groups is self._singles:
            return list(tensor.split(sizes, axis))
        by_length, by_place = (order.on(tensor.device) for order in self._orders)
        pieces = Reorder.apply(tensor, axis, by_length, by_place).split(sizes, axis)
        stacks = [piece.unflatten(axis, group) for piece, group in zip(pieces, groups, strict=True)]
        return [piece.movedim(axis, 0).squeeze(1) for piece in stacks]

    def join(self, pieces: list[Tensor], axis: int, stack: bool) -> Tensor:
        """The reverse of `split`."""
        if self.groups(stack) is self._singles:
            row = torch.cat(pieces, axis)
        else:
            by_length, by_place = (order.on(pieces[0].device) for order in self._orders)
            unstacked = [piece.unsqueeze(1).movedim(0, axis) for piece in pieces]
            row = torch.cat([piece.flatten(axis, axis + 1) for piece in unstacked], axis)
            row = Reorder.apply(row, axis, by_place, by_length)
        return self._distinct_tokens.pick(row, axis) if self.segments.shares else row

    def join_examples(self, pieces: list[Tensor], stack: bool) -> Tensor:
        """Join outputs that have one entry for each example, on axis 0."""
        joined = torch.cat(pieces)
        if self.groups(stack) is self._singles:
            return joined
        return Index(np.argsort(self._examples_by_length)).pick(joined)

    @cached_property
    def _examples_by_length(self) -> np.ndarray:
        return np.argsort(self.segments.lengths, kind="stable")

    @cached_property
    def _orders(self) -> tuple[Index, Index]:
        """The permutation that sorts the tokens by their example's length, and its inverse."""
        order = self._examples_by_length
        lengths = self.segments.lengths[order]
        by_length = np.repeat(self.segments.offsets[order], lengths) + ramps(lengths)
        by_place = np.empty_like(by_length)
        by_place[by_length] = np.arange(len(by_length))
        return Index(by_length), Index(by_place)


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
