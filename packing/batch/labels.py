"""The rule for labels on padding and at boundaries.

An example alone has no padding, and nothing predicts its first token. So a label on padding, or on a first token that
padding or another example would have to predict, is a *stray* label, and is left out of the loss and of its count.
A label that is no class is never touched: it is the caller's ignore index, or an error that the loss must raise.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..segments import IGNORE
from .contents import Contents, HostCopies

LABEL_NAMES = ("labels", "shift_labels")
_ON_PADDING = (
    "Some padding has labels. They are left out of the loss, as an example alone has no padding. "
    "If they were meant to teach EOS, append EOS to each example."
)
_AT_A_BOUNDARY = (
    "A packed row has a label on the first token of an example, which would train the example before it to predict "
    "that token. Such labels are left out of the loss. packing.collate masks them."
)
_STILL_COUNTED = (
    "Labels on padding or on first tokens are left out of the loss, but num_items_in_batch may still count them, "
    "which makes the loss too small. Set those labels to -100 before you count."
)


@dataclass(frozen=True)
class Loss:
    """What is known about the loss that will read the labels."""

    predicts_next: bool  # the output in one slot is scored against the label in the next
    classes: int
    is_known: bool  # it is transformers' own, so it ignores -100 unless the call names another index


def without_stray_labels(
    inputs: Mapping[str, Any], contents: Contents, host: HostCopies, loss: Loss
) -> tuple[dict[str, Any], list[str]]:
    """The inputs that must change, and what to warn the user of."""
    changes: dict[str, Any] = {}
    warnings = []
    if len(contents.slots) == contents.size and not contents.packed:
        return changes, []
    counts = None
    for name in LABEL_NAMES:
        given = inputs.get(name)
        if not torch.is_tensor(given) or given.shape != contents.shape or given.is_floating_point():
            continue
        labels, counts = host[given], None
        ignore_index = _ignore_index(inputs, labels, contents, loss)
        if ignore_index is None:
            continue
        has_label = (labels >= 0) & (labels < loss.classes) & (labels != ignore_index)
        on_padding = has_label & ~contents.real
        stray = on_padding.copy()
        if loss.predicts_next:
            ids = host[inputs["input_ids"]] if inputs.get("input_ids") is not None else None
            if name == "shift_labels" or _are_shifted(labels, ids, has_label):
                at_an_edge = _taken_from_the_next_slot(labels, ids, contents, on_padding.any())
            else:
                at_an_edge = _first_tokens(contents)
                has_label[:, 0] = False  # the loss itself drops this column
            stray |= has_label & at_an_edge
        if stray.any():
            changes[name] = given.masked_fill(torch.from_numpy(stray).to(given.device), ignore_index)
            counts = int(has_label.sum()), int((has_label & ~stray).sum())
            warnings += [_ON_PADDING] if on_padding.any() else [_AT_A_BOUNDARY] if contents.packed else []

    items = inputs.get("num_items_in_batch")
    if counts is not None and items is not None:
        with_strays, without = counts
        if items == with_strays:
            changes["num_items_in_batch"] = items - (with_strays - without)
        elif items != without:  # it counts other micro-batches too
            warnings.append(_STILL_COUNTED)
    return changes, warnings


def _ignore_index(inputs: Mapping[str, Any], labels: NDArray, contents: Contents, loss: Loss) -> int | None:
    """None if someone else's loss may well ignore the one label that all the padding has, such as the pad token."""
    if inputs.get("ignore_index") is not None:
        return int(inputs["ignore_index"])
    if labels.min() < 0:
        return int(labels.min())
    return IGNORE if loss.is_known or len(np.unique(labels[~contents.real])) != 1 else None


def _first_tokens(contents: Contents) -> NDArray[np.bool_]:
    return contents.real & ~contents.follows.reshape(contents.shape)


def _are_shifted(labels: NDArray, ids: NDArray | None, has_label: NDArray[np.bool_]) -> bool:
    """Whether the collator has already moved each label to the slot that predicts it."""
    if ids is None:
        return False
    as_next = (has_label[:, :-1] & (labels[:, :-1] == ids[:, 1:])).sum()
    as_own = (has_label & (labels == ids)).sum()
    return bool(as_next > max(as_own, has_label.sum() / 2))


def _taken_from_the_next_slot(
    labels: NDArray, ids: NDArray | None, contents: Contents, padding_has_labels: bool
) -> NDArray[np.bool_]:
    """The last tokens whose shifted label came from across the edge. Any other is the example's own target."""
    beyond = _first_tokens(contents) | (~contents.real & padding_has_labels)
    taken = np.zeros_like(beyond)
    taken[:, :-1] = beyond[:, 1:] if ids is None else beyond[:, 1:] & (labels[:, :-1] == ids[:, 1:])
    return taken
