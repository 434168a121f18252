"""What the detector tests: examples, and the cases that put several of them in one batch."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..batch import BOUNDARY_NAMES
from ..errors import PackingError
from ..examples.labels import MASKS, PER_TOKEN, masked_labels
from ..segments import IGNORE

_NO_CONTENT = {*PER_TOKEN, *BOUNDARY_NAMES, "shift_labels", "logits_to_keep", "use_cache", "num_items_in_batch"}
_DIMENSIONS_OF_ONE_IMAGE = {"pixel_values": 3, "image_grid_thw": 1, "video_grid_thw": 1, "image_sizes": 1}


@dataclass(frozen=True, eq=False)
class Example:
    ids: tuple[int, ...]
    labels: tuple[int, ...]  # not shifted
    extras: Mapping[str, Any] = field(default_factory=dict)  # further inputs of the model, such as an image
    row: Any = None  # the trainer's row that holds this example and no other

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        return sum(label != IGNORE for label in self.labels[1:])

    @property
    def key(self) -> tuple:
        """Equal for examples that give the same logits."""
        return (self.ids, self) if self.extras else (self.ids,)

    def feature(self) -> dict[str, Any]:
        """As a collator takes it."""
        return {"input_ids": list(self.ids), "labels": list(self.labels), **copy.deepcopy(dict(self.extras))}

    def model_extras(self) -> dict[str, torch.Tensor]:
        """`extras` as a batch of one."""
        tensors = {name: torch.as_tensor(values) for name, values in self.extras.items()}
        for name, tensor in tensors.items():
            if tensor.shape == (len(self),) or tensor.ndim == _DIMENSIONS_OF_ONE_IMAGE.get(name):
                tensors[name] = tensor[None]
        return tensors

    def shortened(self, length: int) -> "Example":
        """It keeps its last token, which a collator may rely on. An example with an image stays whole."""
        if length >= len(self) or self.extras:
            return self
        return Example((*self.ids[: length - 1], self.ids[-1]), (*self.labels[: length - 1], self.labels[-1]))


@dataclass(frozen=True)
class Case:
    name: str  # completes "In ..."
    examples: list[Example]
    batch: Any = None  # as the trainer's loader made it; otherwise the collator makes it
    real: bool = False

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))


def extra_inputs(model: Any) -> set[str]:
    """The names of the model's inputs that carry content besides the tokens."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return set(inspect.signature(type(inner).forward).parameters) - _NO_CONTENT


def examples_in_row(row: Mapping[str, Any], inputs: set[str]) -> list[Example]:
    """The examples of one tokenised row, which may be padded or packed. `inputs` names the extras to keep.

    >>> [example.ids for example in examples_in_row({"input_ids": [5, 6, 7], "seq_lengths": [2, 1]}, set())]
    [(5, 6), (7,)]
    """
    if not isinstance(row, Mapping) or row.get("input_ids") is None:
        raise PackingError("An example has no input_ids. Pass tokenised examples, as packing.tokenize makes them.")
    names = ("input_ids", "labels", *MASKS, "attention_mask", "position_ids", "seq_lengths")
    columns = {name: _array(row[name]) for name in names if row.get(name) is not None}
    ids = columns["input_ids"]
    if columns.get("labels", ids).shape != ids.shape:
        raise PackingError(f"An example has {ids.size:,} input_ids but {columns['labels'].size:,} labels.")
    columns |= {name: columns[name][: len(ids)] for name in PER_TOKEN if name in columns}  # TRL truncates only some
    labels = masked_labels(columns)
    extras = {name: row[name] for name in inputs if row.get(name) is not None}
    spans = example_spans(columns)
    examples = []
    for span in spans:
        own = {}
        for name, values in extras.items():
            if np.shape(values) == ids.shape:
                own[name] = _array(values)[span].tolist()
            elif len(spans) == 1:
                own[name] = values
            else:
                raise PackingError(f"A row holds several examples and one {name}, so no example can be run alone.")
        examples.append(Example(tuple(ids[span].tolist()), tuple(labels[span].tolist()), own))
    return examples


def example_spans(columns: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The indices of each example's tokens in a row, by whatever marks its boundaries and its padding."""
    size = len(columns["input_ids"])
    mask = columns.get("attention_mask", np.ones(size, int))
    real = np.flatnonzero(mask)
    starts = set(np.cumsum(columns.get("seq_lengths", np.zeros(0, int))).tolist())
    if "position_ids" in columns:
        starts |= set(real[1:][np.diff(columns["position_ids"][real]) <= 0].tolist())
    starts |= {after for before, after in pairwise(real.tolist()) if mask[before] != mask[after]}
    spans = np.split(real, np.flatnonzero(np.isin(real, list(starts))))
    return [span for span in spans if len(span)]


def batch_rows(batch: Mapping[str, Any], inputs: set[str]) -> list[dict[str, Any]]:
    """A batch of model inputs, taken apart into rows for `examples_in_row`."""
    shape = batch["input_ids"].shape
    rows: list[dict[str, Any]] = [{} for _ in range(shape[0])]
    for name, values in batch.items():
        if not torch.is_tensor(values) or name not in {*PER_TOKEN, *inputs}:
            continue
        if name in inputs and values.shape != shape and len(rows) == 1:
            rows[0][name] = values
        elif name in inputs and values.shape != shape and len(values) == len(rows):
            for row, own in zip(rows, values.split(1), strict=True):
                row[name] = own
        elif values.shape == shape:
            for row, own in zip(rows, values, strict=True):
                row[name] = own
        elif name in inputs:
            raise PackingError(f"The batch's {name} cannot be divided among its rows, so no example can be run alone.")
    if (offsets := batch.get("cu_seq_lens_q")) is not None:
        for index, row in enumerate(rows):
            row["seq_lengths"] = np.diff((_array(offsets).ravel() - index * shape[1]).clip(0, shape[1]))
    return rows


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if torch.is_tensor(values) else values)
