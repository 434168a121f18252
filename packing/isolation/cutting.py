"""The second mechanism: calling a module once per segment, so that it sees each example as it would alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..batch import BOUNDARY_NAMES
from .attention.masks import DeferredMask
from .attention.sdpa import without_cudnn
from .context import Call, Frame, NeedsWholeSegments, current_frame, switch
from .trees import Path, leaves, map_leaves, tensors

EACH_EXAMPLE = -1  # in place of a token axis: the output has one entry for a whole example, as a pooler's does


def is_row_index(tensor: Tensor, total: int) -> bool:
    """Whether it holds 0, 1, 2, ... for the row's tokens, or for the fence posts between them."""
    if tensor.numel() not in (total, total + 1) or tensor.dtype == torch.bool or tensor.is_complex():
        return False
    return bool((tensor.flatten().diff() == 1).all())


@dataclass(frozen=True)
class EachSegment:
    """An input that is already divided: one value for each segment."""

    values: list[Any]


@dataclass
class Cut:
    """How to take one module's inputs apart and join its outputs.

    Token axes are learned on a trial row whose length matches no other dimension. They cannot be told from
    sizes later, when a row of 2,048 tokens may well meet a hidden size of 2,048.
    """

    reason: str = ""
    learning: bool = False  # true during the trial
    stack: bool = False  # segments of equal length may share a call, as a batch
    rewind: bool = False  # the module may remember the longest example that it has seen
    takes_boundaries: bool = False  # it has a kernel for them, and needs cutting only where they are not passed
    input_axes: dict[Path, int | None] = field(default_factory=dict)
    counters: set[Path] = field(default_factory=set)  # row indices, which each segment gets from the start
    output_axes: dict[Path, int | None] = field(default_factory=dict)

    @torch.compiler.disable
    def run(
        self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], call: Call, rounds: int | None = None
    ) -> Any:
        """Call `forward` on each segment. With `rounds`, idle calls on one token bring the count up to that."""
        inputs = (args, {name: value for name, value in kwargs.items() if name not in BOUNDARY_NAMES})
        given = tensors(inputs)
        found_axes = {path: self._input_axis(path, tensor, call.tokens) for path, tensor in given.items()}
        axes = {path: axis for path, axis in found_axes.items() if axis is not None}
        stack = self.stack and rounds is None and _can_stack(inputs, axes)
        groups = call.splitter.groups(stack)
        pieces = {path: call.splitter.split(given[path], axis, stack) for path, axis in axes.items()}

        def run_piece(index: int | None) -> Any:
            """With no index, run on the row's first token."""
            count, length = (1, 1) if index is None else groups[index]

            def own_part(path: Path, leaf: Any) -> Any:
                if isinstance(leaf, DeferredMask):
                    return leaf.native(count, length)
                if isinstance(leaf, EachSegment):
                    return None if index is None else leaf.values[index]
                if path in self.counters and isinstance(leaf, Tensor):
                    return _counter_for(leaf, call.tokens, count, length)
                if path not in axes:
                    return leaf
                piece = leaf.narrow(axes[path], 0, 1) if index is None else pieces[path][index]
                return piece.clone()  # autograd forbids writing into one of `split`'s views, and some layers do

            piece_args, piece_kwargs = map_leaves(own_part, inputs)
            return forward(*piece_args, **piece_kwargs)

        frame = current_frame()
        assert frame is not None
        switch(Frame(frame.owner))
        try:
            with without_cudnn(call.offsets.device):
                outputs = []
                for index in [*range(len(groups)), *[None] * max((rounds or 0) - len(groups), 0)]:
                    if self.rewind:  # dynamic RoPE returns to its first frequencies when it sees a short input
                        run_piece(None)
                    outputs.append(run_piece(index))
                if self.rewind:
                    run_piece(None)
        finally:
            switch(frame)
        return self._join(outputs, call, stack)

    def _join(self, outputs: list[Any], call: Call, stack: bool) -> Any:
        splitter, groups = call.splitter, call.splitter.groups(stack)
        columns = [dict(leaves(output)) for output in outputs]

        def join(path: Path, first: Any) -> Any:
            everything: list[Any] = [column.get(path) for column in columns]
            parts, idle = everything[: len(groups)], everything[len(groups) :]
            present = [isinstance(part, Tensor) for part in parts]
            if not any(present) or isinstance(first, Parameter):
                return first
            axis = self._output_axis(path, parts, groups) if all(present) else None
            if axis is None:
                if self.reason and path not in self.output_axes:  # a later layer may need it
                    raise NeedsWholeSegments("a layer passes on a tensor that appears only for longer examples")
                return None
            if axis == EACH_EXAMPLE:
                joined = splitter.join_examples(parts, stack)
            elif axis == 0:  # (tokens, ...), like router logits
                parts = [part.unflatten(0, group) for part, group in zip(parts, groups, strict=True)]
                joined = splitter.join(parts, 1, stack)[0]
            else:
                joined = splitter.join(parts, axis, stack)
            # The backward pass must visit the idle calls too. Summing none of their values adds exactly 0.
            nothing = [part.flatten()[:0] for part in idle if isinstance(part, Tensor) and part.requires_grad]
            return joined + torch.cat(nothing).sum() if nothing else joined

        return map_leaves(join, outputs[0])

    def _input_axis(self, path: Path, tensor: Tensor, total: int) -> int | None:
        if self.learning and tensor.shape[-1:] == (tensor.numel(),) and is_row_index(tensor, total):
            self.counters.add(path)
            self.input_axes[path] = None
        elif self.learning:
            axes = [axis for axis, size in enumerate(tensor.shape) if size == total]
            if len(axes) > 1:
                raise NeedsWholeSegments("it takes a tensor for every pair of tokens")
            self.input_axes[path] = axes[0] if axes else None
        if path in self.input_axes:
            return self.input_axes[path]
        if tensor.shape[:2] == (1, total):
            return 1
        return 2 if tensor.shape[1:] == (1, total) else None  # position ids with several planes

    def _output_axis(self, path: Path, parts: list[Tensor], groups: list[tuple[int, int]]) -> int | None:
        """None for what belongs to no token and no example, such as attention weights or a final state."""
        if path in self.output_axes:
            return self.output_axes[path]
        dimensions = parts[0].ndim
        likeliest_first = [1, 0, *range(2, dimensions)] if dimensions > 1 else range(dimensions)
        found = next((axis for axis in likeliest_first if _is_token_axis(axis, parts, groups)), None)
        if self.learning:
            pooled = dimensions == 2 and {part.shape for part in parts} == {(1, parts[0].shape[1])}
            found = EACH_EXAMPLE if found is None and pooled else found
            self.output_axes[path] = found
        return found


def _can_stack(inputs: Any, axes: dict[Path, int]) -> bool:
    """Stacked segments go on axis 0, so that must be a batch axis of size 1 in each input."""
    return all(
        not isinstance(leaf, EachSegment) and (path not in axes or (axes[path] > 0 and len(leaf) == 1))
        for path, leaf in leaves(inputs)
    )


def _counter_for(counter: Tensor, total: int, count: int, length: int) -> Tensor:
    fence_posts = counter.shape[-1] - total
    start = counter[..., : length + fence_posts]
    return start.repeat(count, *[1] * (start.ndim - 1)) if start.ndim > 1 else start


def _is_token_axis(axis: int, parts: list[Tensor], groups: list[tuple[int, int]]) -> bool:
    sizes = [length * count if axis == 0 else length for count, length in groups]
    if [part.shape[axis] for part in parts] != sizes:
        return False
    if axis == 1 and len(parts[0]) != groups[0][0]:
        return False
    other_sizes = {part.shape[1:axis] + part.shape[axis + 1 :] for part in parts}
    return len(other_sizes) == 1
