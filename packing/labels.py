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


def token_labels(columns: Mapping[str, NDArray], who: str) -> tuple[NDArray, NDArray, NDArray]:
    """The ids and the labels without padding, and a flag for each original token that is true if it was kept.

    Masks are applied to the labels. `who` is what errors call the example.
    """
    ids = columns["input_ids"]
    for name, values in columns.items():
        if values.ndim != 1 or (values.size and values.dtype.kind not in ("iubf" if name in MASKS else "iub")):
            raise PackingError(f"{who} has a value for {name} that is not a flat list of whole numbers")
        if len(values) != len(ids):
            raise PackingError(f"{who} has {len(ids):,} input_ids but {len(values):,} {name}; they must match")
    if ids.size and ids.min() < 0:
        raise PackingError(f"{who} has a negative token id; only labels may hold {IGNORE}")
    kept = columns["attention_mask"] != 0 if "attention_mask" in columns else np.ones(len(ids), bool)
    return ids.astype(np.int64)[kept], masked_labels(columns)[kept], kept
