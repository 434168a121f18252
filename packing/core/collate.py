"""Examples or packed rows -> one flat row of model inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .batch import BOUNDARY_NAMES, PER_EXAMPLE, Batch, HostCopies, is_media, restarts, stated_offsets
from .errors import PackingError
from .labels import PER_TOKEN, Feature, token_labels
from .segments import IGNORE, Segments, ramps


class PackedBatch(dict[str, Any]):
    """A dict of model inputs that repairs its own offsets.

    On a streamed dataset, Accelerate cuts each tensor to the batch's number of rows, which is 1, and builds the dict
    anew. That leaves only [0] of the offsets, so they are computed again from `seq_idx`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = self.get("cu_seq_lens_q")
        if torch.is_tensor(given) and given.shape == (1,):
            offsets = torch.as_tensor(stated_offsets(self, HostCopies())).to(given)
            self.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def collate(features: Iterable[Feature]) -> Batch:
    """Join examples, or rows from `pack_dataset`, into one flat row of model inputs.

    Positions restart at each example, and no example's first token is a target of the one before.
    There is no `attention_mask` and no cache, because either makes transformers ignore the boundaries.
    Any other column with a number for each token is joined under its own name. The remaining columns
    go to `batch["per_example"]`, each as a list with one value for each example.

    >>> batch = collate([{"input_ids": [5, 6, 7], "source": "a"}, {"input_ids": [8, 9], "source": "b"}])
    >>> batch["position_ids"], batch["labels"]
    (tensor([[0, 1, 2, 0, 1]]), tensor([[-100,    6,    7, -100,    9]]))
    >>> batch["cu_seq_lens_q"], batch["per_example"]
    (tensor([0, 3, 5], dtype=torch.int32), {'source': ['a', 'b']})
    """
    parts = [read_columns(feature, index) for index, feature in enumerate(features)]
    if not parts:
        raise PackingError("collate got no features. Pass at least one example or packed row.")
    segments = Segments(np.concatenate([part.lengths for part in parts]))
    labels = _joined([part.labels for part in parts])
    labels[0, segments.offsets[:-1].tolist()] = IGNORE
    return PackedBatch(
        input_ids=_joined([part.input_ids for part in parts]),
        labels=labels,
        position_ids=_joined([part.position_ids for part in parts]).long(),
        **(_other_columns(parts) | boundary_inputs(segments) | {"use_cache": False}),
    )


def _other_columns(parts: list[Columns]) -> Batch:
    batch: Batch = {}
    names = dict.fromkeys(name for part in parts for name in part.others if name not in BOUNDARY_NAMES)
    for name in names:
        with_tokens = [part for part in parts if name in part.per_token]
        without_column = [index for index, part in enumerate(parts) if part.others.get(name) is None]
        if len(with_tokens) == len(parts):
            batch[name] = _joined([part.per_token[name] for part in parts])
        elif with_tokens and without_column and _bears_on_training(name, with_tokens[0].per_token[name]):
            raise PackingError(
                f"Feature {without_column[0]} has no {name}, which other features have for each token. "
                "Give it to every feature, or remove it from all."
            )
        elif len(without_column) < len(parts):
            batch.setdefault(PER_EXAMPLE, {})[name] = [value for part in parts for value in part.per_example(name)]
    return batch


def _bears_on_training(name: str, values: np.ndarray) -> bool:
    """Whether a column with a value for each token is meant for the loss. Tags may have that length by chance."""
    return values.dtype.kind == "f" or name.endswith(("_ids", "_mask", "labels"))


def _joined(arrays: list[np.ndarray]) -> torch.Tensor:
    joined = torch.from_numpy(np.concatenate(arrays))[None]
    return joined if joined.is_floating_point() or joined.dtype == torch.bool else joined.long()


def boundary_inputs(segments: Segments) -> Batch:
    """The boundaries under the names that transformers hands to its variable-length kernels."""
    offsets = torch.from_numpy(segments.offsets)
    return {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": segments.longest,
        "max_length_k": segments.longest,
        "seq_idx": torch.from_numpy(segments.segment_ids).int()[None],
    }


def pad(features: Iterable[Feature], width: int | None = None) -> Batch:
    """The batch that packing replaces: a row per example, right-padded to `width` or the longest."""
    parts = [read_columns(feature, index) for index, feature in enumerate(features)]
    shape = (len(parts), width or max(len(part.input_ids) for part in parts))
    input_ids, mask, labels = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
    for row, part in enumerate(parts):
        length = len(part.input_ids)
        input_ids[row, :length] = part.input_ids
        labels[row, 1:length] = part.labels[1:]
        mask[row, :length] = 1
    arrays = {"input_ids": input_ids, "attention_mask": mask, "labels": labels}
    return {name: torch.from_numpy(array) for name, array in arrays.items()} | {"use_cache": False}


# One feature's columns. Each has a value for each token, or one for each example, or it is refused.


_MODEL_COLUMNS = ("token_type_ids", "shift_labels")  # models read these, so they must have a value for each token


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
    # `loss_mask` is passed on too, as a loss may weigh tokens by it.
    others = {name: value for name, value in feature.items() if name not in PER_TOKEN or name == "loss_mask"}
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
