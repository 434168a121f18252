"""A few examples of a call, as a small batch of their own.

The untouched model never gets more slots at once than the packed call has tokens, so the check needs no more memory.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...batch import BOUNDARY_NAMES, PER_EXAMPLE
from ...batch.contents import Contents
from ...batch.labels import LABEL_NAMES
from ...segments import IGNORE, ramps
from ..running.call import Call

_MARGIN = 2  # slots of padding that are kept beside the examples, so that a loss which reads them shows it


@dataclass(frozen=True)
class Subset:
    """One example in each row."""

    examples: NDArray[np.int64]  # their numbers in the call
    slots: NDArray[np.int64]  # (rows, width): the slot of the call that each place stands for
    real: NDArray[np.bool_]
    inputs: dict[str, Any]  # for the untouched model
    packed_inputs: dict[str, Any] | None  # the same in the caller's form; None if that is the whole call


def groups_that_fit(contents: Contents, room: int) -> list[NDArray[np.int64]]:
    """All the examples, in groups of like length that each fit `room` slots when padded. The longest come first."""
    lengths = contents.segments.lengths
    rest, groups = np.argsort(-lengths, kind="stable"), []
    while len(rest):
        size = max(room // min(lengths[rest[0]] + 2 * _MARGIN, contents.shape[1]), 1)
        groups.append(np.sort(rest[:size]))
        rest = rest[size:]
    return groups


def whole(call: Call) -> Subset:
    """A padded batch as it came."""
    contents = call.contents
    slots = np.arange(contents.size).reshape(contents.shape)
    return Subset(np.arange(len(slots)), slots, contents.real, dict(call.inputs), None)


def some(call: Call, examples: NDArray[np.int64], keeps_padding: bool = True) -> Subset:
    if call.caller_packed:
        return _from_packed_rows(call, examples)
    real, width = call.contents.real, call.contents.shape[1]
    margin = _MARGIN * keeps_padding
    first, last = np.flatnonzero(real[examples].any(0))[[0, -1]].tolist()
    slots = examples[:, None] * width + np.arange(max(first - margin, 0), min(last + margin + 1, width))
    inputs = _take(call, examples, slots)
    return Subset(examples, slots, real.ravel()[slots], inputs, None if slots.size == real.size else inputs)


def _from_packed_rows(call: Call, examples: NDArray[np.int64]) -> Subset:
    """The untouched model gets them padded on the right."""
    contents, segments = call.contents, call.contents.segments
    lengths, starts = segments.lengths[examples], segments.offsets[examples]
    columns = np.arange(lengths.max())
    real = columns < lengths[:, None]
    slots = contents.slots[starts[:, None] + np.minimum(columns, lengths[:, None] - 1)]

    inputs = _take(call, examples, slots)
    for name, value in inputs.items():
        if name not in ("input_ids", "position_ids") and torch.is_tensor(value) and value.shape[:2] == slots.shape:
            filler = call.inputs.get("ignore_index", IGNORE) if name in LABEL_NAMES else 0
            value[torch.from_numpy(~real).to(value.device)] = filler
    device = next(value.device for value in inputs.values() if torch.is_tensor(value))
    inputs.pop("attention_mask", None)
    if not real.all():
        inputs["attention_mask"] = torch.from_numpy(real).long().to(device)
    if not (contents.own_positions or call.policy.passes_positions):  # they only marked the boundaries
        inputs.pop("position_ids", None)

    packed = _take(call, examples, contents.slots[np.repeat(starts, lengths) + ramps(lengths)][None])
    packed.pop("attention_mask", None)
    if contents.own_masks is not None:  # the subset is then a single example
        inputs["attention_mask"] = packed["attention_mask"] = contents.own_masks[examples[0]]
    return Subset(examples, slots, real, inputs, packed | {"seq_lengths": torch.from_numpy(lengths)})


def _take(call: Call, examples: NDArray[np.int64], slots: NDArray[np.int64]) -> dict[str, Any]:
    shape, count = call.contents.shape, len(call.contents.segments)
    index = torch.from_numpy(slots)

    def part(name: str, value: Any) -> Any:
        if name == PER_EXAMPLE:
            return {column: [values[example] for example in examples] for column, values in value.items()}
        if not isinstance(value, Tensor) or value.ndim == 0:
            return value
        if name == "position_ids":
            return value.expand(*value.shape[:-2], *shape).flatten(-2)[..., index]
        if value.shape[:2] == shape:
            return value.flatten(0, 1)[index]
        return value[torch.from_numpy(examples)] if len(value) == count else value

    left_out = ("cache_position", *BOUNDARY_NAMES)
    return {name: part(name, value) for name, value in call.inputs.items() if name not in left_out}
