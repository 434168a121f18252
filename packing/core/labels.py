"""What a tokenised example's columns say about its targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import PackingError
from .segments import IGNORE

Feature = Mapping[str, Any]  # a tokenised example or a packed row: `input_ids`, and any other columns

MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # 0 where a token carries no loss
PER_TOKEN = ("input_ids", "labels", *MASKS, "attention_mask", "position_ids")


def masked_labels(columns: Mapping[str, NDArray]) -> NDArray[np.int64]:
    labels = (columns["labels"] if "labels" in columns else columns["input_ids"]).astype(np.int64)
    for name in MASKS:
        if name in columns:
            labels[columns[name] == 0] = IGNORE
    return labels


def real_tokens(columns: Mapping[str, NDArray]) -> NDArray[np.bool_]:
    """False for padding.

    Where pad is EOS, a mask that was made with `ids.ne(pad)` takes each EOS for padding too. So a masked token that
    follows a real one and has a label is an EOS. It is real, and so are all between the first token and the last.

    >>> real_tokens({"attention_mask": np.array([1, 1, 0, 0]), "labels": np.array([7, 8, 2, -100])})
    array([ True,  True,  True, False])
    """
    if "attention_mask" not in columns:
        return np.ones(len(columns["input_ids"]), bool)
    real = columns["attention_mask"] != 0
    if real.all() or not columns.keys() & {"labels", *MASKS}:
        return real
    hidden_targets = ~real & np.append(False, real[:-1]) & (masked_labels(columns) >= 0)
    if hidden_targets.any():
        first, last = np.flatnonzero(real | hidden_targets)[[0, -1]]
        real[first : last + 1] = True
    return real


def token_labels(columns: Mapping[str, NDArray], who: str) -> tuple[NDArray, NDArray, NDArray]:
    """The ids and the labels without padding, and a flag for each original token that is true if it was kept.

    Masks are applied to the labels. `who` is what errors call the example.
    """
    ids = columns["input_ids"]
    for name, values in columns.items():
        if values.ndim != 1 or not (_are_whole(values) or (name in MASKS and values.dtype.kind == "f")):
            raise PackingError(f"{who} has a value for {name} that is not a flat list of whole numbers")
        if len(values) != len(ids):
            raise PackingError(f"{who} has {len(ids):,} input_ids but {len(values):,} {name}; they must match")
    if ids.size and ids.min() < 0:
        raise PackingError(f"{who} has a negative token id; only labels may hold {IGNORE}")
    kept = real_tokens(columns)
    return ids.astype(np.int64)[kept], masked_labels(columns)[kept], kept


def _are_whole(values: NDArray) -> bool:
    """pandas and spreadsheets save whole numbers as floats."""
    if values.dtype.kind == "f":
        return bool(((np.abs(values) < 2**53) & (values == values.round())).all())
    return values.dtype.kind in "iub" or not values.size
