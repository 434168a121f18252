"""Comparing all that a call returns, without holding much of it in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...batch.contents import Contents
from ...models.trees import tensors
from ...reference import judge, token_errors
from ..running.logits import LazyLogits
from .subsets import Subset

_VALUES_KEPT = 256  # of each token
_FEW_VALUES = 8


class Output(NamedTuple):
    name: str
    values: Tensor


def summary(output: Any, shape: tuple[int, int]) -> list[Output]:
    """Each floating-point tensor of a model's output, with a sample of each token's values."""
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    found = []
    for path, tensor in tensors(output).items():
        if tensor.is_floating_point():
            name = path[0] if path and isinstance(path[0], str) else "output"
            found.append(Output(name, _sampled(tensor, shape)))
    return found


def _sampled(tensor: Tensor, shape: tuple[int, int]) -> Tensor:
    if isinstance(tensor, LazyLogits):
        return _every_few(tensor.distinct)[tensor.entries].unflatten(0, shape)
    if tensor.ndim == 2 and len(tensor) == shape[0] * shape[1] > shape[0]:  # router logits
        tensor = tensor.unflatten(0, shape)
    elif tensor.ndim == 4 and tensor.shape[1:3] == shape != tensor.shape[:2]:  # Gemma 3n stacks hidden states in front
        tensor = tensor.movedim(0, 2)
    return (_every_few(tensor).flatten(2) if tensor.ndim > 2 else tensor).clone()


def _every_few(tensor: Tensor) -> Tensor:
    return tensor[..., :: max(tensor.shape[-1] // _VALUES_KEPT, 1)]


@dataclass(frozen=True, eq=False)
class Match:
    """Where the values of a subset's examples are in one output of the whole call, and in that of the subset."""

    in_call: Any
    in_subset: Any


EVERYTHING = Match(None, None)  # for a loss, and whatever else belongs to no single example


def match(found: Tensor, wanted: Tensor, contents: Contents, subset: Subset, logits_to_keep: Any) -> Match:
    def has_slots(tensor: Tensor, shape: tuple[int, ...]) -> bool:
        """It may lack the first slot, as next-token scores do, or hold only the last few."""
        widths = (shape[1], shape[1] - 1, min(logits_to_keep or shape[1], shape[1]))
        return tensor.ndim > 1 and len(tensor) == shape[0] and tensor.shape[1] in widths

    if has_slots(found, contents.shape) and has_slots(wanted, subset.slots.shape):
        missing, missing_in_subset = contents.shape[1] - found.shape[1], subset.slots.shape[1] - wanted.shape[1]
        slots, is_in_both = subset.slots[:, missing_in_subset:], subset.real[:, missing_in_subset:]
        rows, columns = np.divmod(slots, contents.shape[1])
        if missing or missing_in_subset:
            is_in_both = is_in_both & contents.follows[slots] & (columns >= missing)
        return Match((rows[is_in_both], columns[is_in_both] - missing), np.nonzero(is_in_both))
    if found.ndim and wanted.ndim and (len(found), len(wanted)) == (len(contents.segments), len(subset.examples)):
        return Match(subset.examples, slice(None))
    return EVERYTHING


def errors(found: Tensor, wanted: Tensor) -> NDArray:
    """`token_errors`, where the untouched model gives a number at all. Axis 0 counts tokens or examples."""
    if found.shape != wanted.shape:
        return np.array([np.inf])
    if wanted.numel() == 0:
        return np.zeros(0)
    found, wanted = found.reshape(len(found), -1), wanted.reshape(len(wanted), -1)
    is_compared = ~wanted.isnan().any(1) & ((found != 0) | (wanted != 0)).any(1)  # ignored targets score exactly 0
    found, wanted = found[is_compared], wanted[is_compared]
    if len(wanted) == 0:
        return np.zeros(0)
    if wanted.shape[1] > _FEW_VALUES:
        return token_errors(found, wanted)
    # A single score may be near 0 by chance, and then its own size says nothing about its rounding.
    scale = wanted.nan_to_num(0, 0, 0).abs().max().clamp(min=1)
    gaps = torch.where(found == wanted, 0, (found.float() - wanted.float()).abs()).amax(1) / scale
    return gaps.nan_to_num(1e9, 1e9).float().cpu().numpy()


def stand_out(found: NDArray, noise: list[NDArray], dtype: torch.dtype) -> bool:
    """Whether these errors are more than the noise of correct runs, and more than a last rounding to `dtype`."""
    if len(found) == 0:
        return False
    measured = np.maximum(np.concatenate([*noise, [0]]), torch.finfo(dtype).eps / 4)
    return bool(judge(found, measured).differs.any())
