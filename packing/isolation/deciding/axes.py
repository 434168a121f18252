"""Learning which axis of each input and output of a module counts the tokens.

The trial row's length is no other dimension of the model, so any axis of that size is a token axis.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...models.trees import tensors
from ..policy import EACH_EXAMPLE, Cut
from ..running.call import Row, UnsupportedOnPackedRow
from ..running.per_segment import Groups, Pieces, join, token_axis, without_boundaries


def learn_axes(forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], row: Row) -> tuple[Cut, Any]:
    """Run the module once per segment. Returns the cut that does so, and the module's output for the row."""
    inputs = tensors(without_boundaries(args, kwargs))
    counters = frozenset(path for path, tensor in inputs.items() if _is_counter(tensor, row.tokens))
    axes = {path: None if path in counters else _input_axis(tensor, row.tokens) for path, tensor in inputs.items()}
    cut = Cut(input_axes=axes, counters=counters)

    pieces = Pieces(cut, args, kwargs, row)
    outputs = pieces.run(forward)
    by_path = [tensors(output) for output in outputs]
    in_all = [path for path in by_path[0] if all(path in output for output in by_path)]
    axes = {path: _output_axis([each[path] for each in by_path], pieces.groups) for path in in_all}
    cut = replace(cut, output_axes=axes)
    return cut, join(cut, outputs, row, stack=False)


def is_row_index(tensor: Tensor, tokens: int) -> bool:
    """Whether it counts up by one along the row, with an entry for each token and perhaps one for the end."""
    if tensor.numel() not in (tokens, tokens + 1) or tensor.dtype == torch.bool or tensor.is_complex():
        return False
    return bool((tensor.flatten().diff() == 1).all())


def _is_counter(tensor: Tensor, tokens: int) -> bool:
    return tensor.shape[-1:] == (tensor.numel(),) and is_row_index(tensor, tokens)


def _input_axis(tensor: Tensor, tokens: int) -> int | None:
    axes = [axis for axis, size in enumerate(tensor.shape) if size == tokens]
    if len(axes) > 1:
        raise UnsupportedOnPackedRow("it takes a tensor for every pair of tokens")
    return axes[0] if axes else None


def _output_axis(parts: list[Tensor], groups: Groups) -> int | None:
    axis = token_axis(parts, groups)
    is_pooled = parts[0].ndim == 2 and {part.shape for part in parts} == {(1, parts[0].shape[1])}
    return EACH_EXAMPLE if axis is None and is_pooled else axis
