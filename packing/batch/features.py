"""What becomes of each column of a feature: it has a value for each token, or for each example, or it is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import PackingError
from ..labels import PER_TOKEN, Feature, token_labels
from ..segments import Segments, ramps

_MODEL_COLUMNS = ("token_type_ids", "shift_labels")  # models read these, so they must have a value for each token
_MEDIA = re.compile("pixel_values|input_features|input_values")
_MEDIA_IF_ARRAY = re.compile("image|video|audio")


def is_media(name: str, value: Any) -> bool:
    """Whether it is a processor's output for images, video or audio. A file name or an id is not."""
    if value is None:
        return False
    return bool(_MEDIA.search(name) or (_MEDIA_IF_ARRAY.search(name) and getattr(value, "ndim", 0) >= 2))


def restarts(positions: NDArray) -> NDArray[np.bool_]:
    """True where the positions start again, whatever number the examples start at.

    That is where they fall. A repeat counts only straight after a start, where it is an example of one token.

    >>> restarts(np.array([2, 3, 3, 4, 2, 2, 3])).astype(int)
    array([1, 0, 0, 0, 1, 1, 0])
    """
    falls = np.append(True, positions[1:] < positions[:-1])
    changes = np.append(True, positions[1:] != positions[:-1])
    return falls[changes][changes.cumsum() - 1]


@dataclass
class Columns:
    """One example or packed row, without its padding."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    position_ids: NDArray[np.integer]
    lengths: NDArray[np.int64]  # of its examples
    per_token: dict[str, NDArray]  # each other column that has a number for every token
    others: dict[str, Any]  # every column but the standard ones, as it came

    def per_example(self, name: str) -> list[Any]:
        """A column's value for each example. A packed row holds them as a list; any other value is repeated."""
        value = self.others.get(name)
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            value = value.tolist()
        if self.is_row and isinstance(value, list) and len(value) == len(self.lengths):
            return value
        return [value] * len(self.lengths)

    @property
    def is_row(self) -> bool:
        return len(self.lengths) > 1 or self.others.get("seq_lengths") is not None


def read_columns(feature: Feature, index: int) -> Columns:
    who = f"Feature {index}"
    if not isinstance(feature, Mapping) or "input_ids" not in feature:
        raise PackingError(
            f"{who} has no 'input_ids'. Pass a list of tokenised examples; "
            "packing.tokenize(examples, tokenizer) makes one."
        )
    for name, value in feature.items():
        if is_media(name, value):
            raise PackingError(
                f"{who} has {name}, and only text can be packed into rows. Keep the processor's own padded "
                "batches, and let packing.autopack(model) remove their padding."
            )
    known = {name: _array(feature[name]) for name in (*PER_TOKEN, *_MODEL_COLUMNS) if feature.get(name) is not None}
    input_ids, labels, kept = token_labels(known, who)
    if len(input_ids) == 0:
        raise PackingError(f"{who} has no tokens. Remove empty examples; pack_dataset does so.")
    known = {name: values[kept] for name, values in known.items()}

    lengths = _example_lengths(feature.get("seq_lengths"), known, who)
    positions = known["position_ids"] if "position_ids" in known else ramps(lengths)
    others = {
        name: value for name, value in feature.items() if name not in PER_TOKEN or name == "loss_mask"
    }  # a loss may weigh by it
    numbers = {name: _token_values(value, len(kept)) for name, value in others.items() if name != "seq_lengths"}
    per_token = {name: values[kept] for name, values in numbers.items() if values is not None}
    return Columns(input_ids, labels, positions, lengths, per_token, others)


def _example_lengths(seq_lengths: Any, known: dict[str, NDArray], who: str) -> NDArray[np.int64]:
    total = len(known["input_ids"])
    if seq_lengths is not None:
        lengths = _array(seq_lengths).astype(np.int64)
        if lengths.sum() != total or lengths.min() < 1:
            raise PackingError(
                f"{who} has {total:,} tokens, but its seq_lengths add up to {lengths.sum():,} "
                "or hold a zero. Was the row truncated after packing? With TRL, set max_length=None."
            )
        return lengths
    starts = np.zeros(total, bool)
    if "position_ids" in known:  # these survive Trainer's remove_unused_columns, which seq_lengths may not
        starts |= restarts(known["position_ids"])
    if "attention_mask" in known:  # it may number the examples: 1, 1, 2, 2
        unmasked = np.flatnonzero(known["attention_mask"])  # a masked EOS belongs to the example before it
        numbers = known["attention_mask"][unmasked]
        starts[unmasked[1:]] |= numbers[1:] != numbers[:-1]
    return Segments.from_starts(starts).lengths if starts[1:].any() else np.array([total])


def _token_values(value: Any, tokens: int) -> NDArray | None:
    """`value` as an array, if it has a number, or a row of numbers, for each token."""
    if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) == 0:
        return None
    if len(value) != tokens:
        return None
    try:
        values = _array(value)
    except ValueError:  # lists of unequal lengths
        return None
    if values.dtype.kind == "f" and isinstance(value, list | tuple):
        return values.astype(np.float32)  # as torch.tensor would make them
    return values if values.dtype.kind in "iubf" else None


def _array(value: Any) -> NDArray:
    if not torch.is_tensor(value):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
