"""Calling a module once for each segment, so that it sees each example as it would alone.

This is for modules other than attention that mix tokens, such as convolutions and recurrences. They are said to be
*cut*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.batch import BOUNDARY_NAMES
from ..core.segments import Segments, ramps
from ..models import internals
from ..models.gradients import is_weight
from ..models.tensors import Index, Path, Reorder, leaves, map_leaves, tensors
from .attention.sdpa import without_cudnn
from .call import PackedRow, Passthrough, UnsupportedOnPackedRow, current_row, entered
from .layers import DeferredMask
from .state import CUT, EACH_EXAMPLE, Cut, Patch, cut_of


class PerSegment(Patch):
    """Stands in for a cut module's `forward`. Outside a packed row it changes nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cut, row = cut_of(self.module), current_row()
        if cut is None or row is None or (cut.takes_boundaries and row.gives_boundaries):
            return self.__wrapped__(*args, **kwargs)
        return run_per_segment(cut, self.__wrapped__, args, kwargs, row, row.lockstep.get(self.module))


def set_cut(module: nn.Module, cut: Cut | None) -> None:
    """Keep the cut on the module, so that a copy of the module has it too, and patch or unpatch it to match."""
    vars(module)[CUT] = cut or False  # `preserved` resets attributes that were None, which would erase a new cut
    patch = PerSegment.on(module)
    if cut is not None and patch is None:
        PerSegment(module)
    elif cut is None and patch is not None:
        patch.remove()


def set_cuts(model: nn.Module, cuts: Any) -> None:
    """`cuts` goes by the modules' names. Every other module is marked as probed and not cut."""
    for name, module in model.named_modules():
        set_cut(module, cuts.get(name))


Groups = list[tuple[int, int]]  # for each call of the module: how many segments it takes, and their length


@dataclass(frozen=True)
class EachSegment:
    """An input that is already divided: one value for each segment."""

    values: list[Any]


@torch.compiler.disable
def run_per_segment(
    cut: Cut,
    forward: Callable[..., Any],
    args: tuple,
    kwargs: dict[str, Any],
    row: PackedRow,
    rounds: int | None = None,
) -> Any:
    """With `rounds`, extra calls on one token bring the number of calls up to that, to keep ranks in lockstep."""
    pieces = Pieces(cut, args, kwargs, row, rounds)
    return join(cut, pieces.run(forward), row, pieces.stack)


def without_boundaries(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return args, {name: value for name, value in kwargs.items() if name not in BOUNDARY_NAMES}


class Pieces:
    """A module's inputs, divided by segment."""

    def __init__(
        self, cut: Cut, args: tuple, kwargs: dict[str, Any], row: PackedRow, rounds: int | None = None
    ) -> None:
        self.cut, self.row = cut, row
        self.inputs = without_boundaries(args, kwargs)
        given = tensors(self.inputs)
        axes = {path: cut.input_axes.get(path, _usual_axis(tensor, row.tokens)) for path, tensor in given.items()}
        self.axes = {path: axis for path, axis in axes.items() if axis is not None}
        self.stack = cut.can_stack and rounds is None and self._can_stack()
        self.groups = _splitter(row.segments).groups(self.stack)
        self.idle_calls = max((rounds or 0) - len(self.groups), 0)
        self.parts = {
            path: _splitter(row.segments).split(given[path], axis, self.stack) for path, axis in self.axes.items()
        }

    def run(self, forward: Callable[..., Any]) -> list[Any]:
        """The output of each group of segments, and then that of each idle call."""
        outputs, first_node = [], internals.next_node_number()
        with entered(Passthrough(self.row.isolation)), without_cudnn(self.row.offsets.device):
            for group in [*range(len(self.groups)), *[None] * self.idle_calls]:
                if self.cut.remembers_length:  # dynamic RoPE returns to its first frequencies on a short input
                    self._call(forward, None)
                outputs.append(self._call(forward, group))
            if self.cut.remembers_length:
                self._call(forward, None)
        if not internals.is_in_a_checkpoint():  # which would start again outside the module, on the whole row
            self.row.per_segment_nodes.append(range(first_node, internals.next_node_number()))
        return outputs

    def _call(self, forward: Callable[..., Any], group: int | None) -> Any:
        """With no group, run on the row's first token."""
        count, length = (1, 1) if group is None else self.groups[group]

        def own_part(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, DeferredMask):
                return leaf.native(count, length)
            if isinstance(leaf, EachSegment):
                return None if group is None else leaf.values[group]
            if path in self.cut.counters and isinstance(leaf, Tensor):
                return _restarted(leaf, self.row.tokens, count, length)
            if path not in self.axes:
                return leaf
            part = leaf.narrow(self.axes[path], 0, 1) if group is None else self.parts[path][group]
            return part.clone()  # autograd forbids writing into one of `split`'s views, and some layers do

        args, kwargs = map_leaves(own_part, self.inputs)
        return forward(*args, **kwargs)

    def _can_stack(self) -> bool:
        """Stacked segments go on axis 0, so that must be a batch axis of size 1 in each input."""
        return all(
            not isinstance(leaf, EachSegment) and (path not in self.axes or (self.axes[path] > 0 and len(leaf) == 1))
            for path, leaf in leaves(self.inputs)
        )


def join(cut: Cut, outputs: list[Any], row: PackedRow, stack: bool) -> Any:
    """The outputs of `Pieces.run`, as one output for the row."""
    splitter, groups = _splitter(row.segments), _splitter(row.segments).groups(stack)
    by_path = [dict(leaves(output)) for output in outputs]

    def joined(path: Path, first: Any) -> Any:
        everything: list[Any] = [output.get(path) for output in by_path]
        parts, idle = everything[: len(groups)], everything[len(groups) :]
        present = [isinstance(part, Tensor) for part in parts]
        if not any(present) or is_weight(first):  # a layer may hand its bias on
            return first
        was_learned, axis = path in cut.output_axes, None
        if all(present):
            axis = cut.output_axes[path] if was_learned else token_axis(parts, groups)
        is_inner_module = bool(cut.reason)  # and not the whole body, so a later layer may need the tensor
        if axis is None and is_inner_module and not was_learned:
            raise UnsupportedOnPackedRow("a layer passes on a tensor that appears only for longer examples")
        if axis is None:
            return None

        if axis == EACH_EXAMPLE:
            result = splitter.join_examples(parts, stack)
        elif axis == 0:  # (tokens, ...), like router logits
            parts = [part.unflatten(0, group) for part, group in zip(parts, groups, strict=True)]
            result = splitter.join(parts, 1, stack)[0]
        else:
            result = splitter.join(parts, axis, stack)
        # The backward pass must visit the idle calls too. An empty slice of each links it in, and adds exactly 0.
        links = [part.flatten()[:0] for part in idle if isinstance(part, Tensor) and part.requires_grad]
        return result + torch.cat(links).sum() if links else result

    return map_leaves(joined, outputs[0])


def token_axis(parts: list[Tensor], groups: Groups) -> int | None:
    """The axis of an output that counts its tokens. None if it has none, as attention weights or a final state."""
    dimensions = parts[0].ndim
    likeliest_first = [1, 0, *range(2, dimensions)] if dimensions > 1 else range(dimensions)
    return next((axis for axis in likeliest_first if _counts_tokens(axis, parts, groups)), None)


def _counts_tokens(axis: int, parts: list[Tensor], groups: Groups) -> bool:
    sizes = [length * count if axis == 0 else length for count, length in groups]
    if [part.shape[axis] for part in parts] != sizes:
        return False
    if axis == 1 and len(parts[0]) != groups[0][0]:
        return False
    other_sizes = {part.shape[1:axis] + part.shape[axis + 1 :] for part in parts}
    return len(other_sizes) == 1


def _usual_axis(tensor: Tensor, tokens: int) -> int | None:
    """The token axis of an input that the probe never saw."""
    if tensor.shape[:2] == (1, tokens):
        return 1
    return 2 if tensor.shape[1:] == (1, tokens) else None  # position ids with several planes


def _restarted(counter: Tensor, tokens: int, count: int, length: int) -> Tensor:
    """The start of an input that counts 0, 1, 2, ... It may have one entry more than there are tokens."""
    extra = counter.shape[-1] - tokens
    start = counter[..., : length + extra]
    return start.repeat(count, *[1] * (start.ndim - 1)) if start.ndim > 1 else start


class Splitter:
    """Splits a row's tensors into whole examples, and joins the results.

    Pieces come from `split`, never from slicing: a slice's backward pass fills a tensor the size of the whole row,
    which is quadratic over all segments.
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
        """Split the row's distinct tokens, along `axis`, into whole examples.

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


_splitter = lru_cache(maxsize=4)(Splitter)  # all the layers of a call use the same one
