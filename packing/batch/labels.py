"""The rule for labels on padding and at boundaries.

Each label is scored against the output of one slot: the slot before it in next-token training, and otherwise its own.

    that slot is                      the label
    a token of the same example       counts. So does an EOS that the mask took for padding
    padding after an example          counts, so a padded batch must run with its padding
    padding before an example,        is *stray*. An example alone has no such label, so it is left out of the loss
    or the example before it          and of its count

A label that is no class is never touched: it is the caller's ignore index, or an error that the loss must raise.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import PackingError
from ..segments import IGNORE
from .contents import Contents, HostCopies

LABEL_NAMES = ("labels", "shift_labels")
_ON_PADDING = "Some padding before or between examples has labels. They are left out, as an example alone has none."
_INSIDE_AN_EXAMPLE = (
    "An example of this packed row has an attention_mask of 0 in its middle, and a label that this slot must predict. "
    "If the mask was made with ids.ne(pad), and pad is also EOS, make it from the examples' lengths instead."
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


@dataclass(frozen=True)
class _Labels:
    """One input that holds labels. Each array is (B, T), and true at the labels of one kind."""

    name: str
    ignore_index: int | None  # None if the loss may well ignore the one label that all the padding has
    counted: NDArray[np.bool_]
    from_padding_after: NDArray[np.bool_]
    from_padding_before: NDArray[np.bool_]
    across_a_boundary: NDArray[np.bool_]


def trains_on_padding(inputs: Mapping[str, Any], contents: Contents, host: HostCopies, loss: Loss) -> bool:
    """Whether a padded batch has a label that only the output of its padding can be scored against."""
    return not contents.packed and any(each.from_padding_after.any() for each in _read(inputs, contents, host, loss))


def without_stray_labels(
    inputs: Mapping[str, Any], contents: Contents, host: HostCopies, loss: Loss
) -> tuple[dict[str, Any], list[str]]:
    """The inputs that must change, and what to warn the user of."""
    changes: dict[str, Any] = {}
    warnings, counts = [], None
    for labels in _read(inputs, contents, host, loss):
        if contents.packed and (labels.from_padding_after & _inside_examples(contents)).any():
            raise PackingError(_INSIDE_AN_EXAMPLE)
        stray, counts = labels.from_padding_after | labels.from_padding_before | labels.across_a_boundary, None
        if labels.ignore_index is None or not stray.any():
            continue
        given = inputs[labels.name]
        changes[labels.name] = given.masked_fill(torch.from_numpy(stray).to(given.device), labels.ignore_index)
        counts = int(labels.counted.sum()), int((labels.counted & ~stray).sum())
        warnings += [_ON_PADDING] if (stray & ~contents.real).any() else [_AT_A_BOUNDARY] if contents.packed else []

    items = inputs.get("num_items_in_batch")
    if counts is not None and items is not None:
        with_strays, without = counts
        if items == with_strays:
            changes["num_items_in_batch"] = items - (with_strays - without)
        elif items != without:  # it counts other micro-batches too
            warnings.append(_STILL_COUNTED)
    return changes, warnings


def _read(inputs: Mapping[str, Any], contents: Contents, host: HostCopies, loss: Loss) -> Iterator[_Labels]:
    if len(contents.slots) == contents.size and not contents.packed:
        return
    ids = host[inputs["input_ids"]] if inputs.get("input_ids") is not None else None
    first_tokens = np.zeros(contents.size, bool)
    first_tokens[contents.slots[contents.segments.offsets[:-1]]] = True
    ends_at_a_boundary = contents.real & _from_the_right(first_tokens.reshape(contents.shape))

    for name in LABEL_NAMES:
        given = inputs.get(name)
        if not torch.is_tensor(given) or given.shape != contents.shape or given.is_floating_point():
            continue
        labels = host[given]
        ignore_index = _ignore_index(inputs, labels, contents, loss)
        counted = (labels >= 0) & (labels < loss.classes) & (labels != ignore_index)
        slots = [contents.padding_after, contents.padding_before, ends_at_a_boundary]
        if not loss.predicts_next:
            slots[-1] = np.zeros_like(counted)
        elif name != "shift_labels" and not _are_shifted(labels, ids, counted):
            counted[:, 0] = False  # the loss itself drops this column
            slots = [np.roll(each, 1, axis=1) for each in slots]
        elif ids is not None:  # a last token's shifted label is its own target, unless it is the next example's token
            slots[-1] = ends_at_a_boundary & (labels == _from_the_right(ids))
        yield _Labels(name, ignore_index, counted, *(counted & each for each in slots))


def _from_the_right(values: NDArray) -> NDArray:
    """Each slot gets the value of the next slot in its row."""
    return np.pad(values[:, 1:], ((0, 0), (0, 1)))


def _inside_examples(contents: Contents) -> NDArray[np.bool_]:
    """True from each example's second slot to its last, with any padding between them."""
    offsets, edges = contents.segments.offsets, np.zeros(contents.size + 1, np.int64)
    edges[contents.slots[offsets[:-1]] + 1] += 1
    edges[contents.slots[offsets[1:] - 1] + 1] -= 1
    return edges.cumsum()[:-1].reshape(contents.shape) > 0


def _ignore_index(inputs: Mapping[str, Any], labels: NDArray, contents: Contents, loss: Loss) -> int | None:
    if inputs.get("ignore_index") is not None:
        return int(inputs["ignore_index"])
    if labels.min() < 0:
        return int(labels.min())
    return IGNORE if loss.is_known or len(np.unique(labels[~contents.real])) != 1 else None


def _are_shifted(labels: NDArray, ids: NDArray | None, has_label: NDArray[np.bool_]) -> bool:
    """Whether the collator has already moved each label to the slot that predicts it."""
    if ids is None:
        return False
    as_next = (has_label[:, :-1] & (labels[:, :-1] == ids[:, 1:])).sum()
    as_own = (has_label & (labels == ids)).sum()
    return bool(as_next > max(as_own, has_label.sum() / 2))
