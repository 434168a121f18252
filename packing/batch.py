"""Examples or packed rows -> model inputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .errors import PackingError
from .examples.labels import PER_TOKEN, token_labels
from .segments import IGNORE, Segments

Feature = Mapping[str, Any]
Batch = dict[str, Any]


def collate(features: Iterable[Feature]) -> Batch:
    """Join examples, or rows from `pack_dataset`, into one flat row of model inputs.

    Positions restart at each example, and no example's first token is a target of the one before.
    There is no `attention_mask` and no cache, because either makes transformers ignore the boundaries.

    >>> batch = collate([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> batch["position_ids"], batch["labels"]
    (tensor([[0, 1, 2, 0, 1]]), tensor([[-100,    6,    7, -100,    9]]))
    >>> batch["cu_seq_lens_q"]
    tensor([0, 3, 5], dtype=torch.int32)
    """
    parts = [_read(feature, index) for index, feature in enumerate(features)]
    if not parts:
        raise PackingError("collate got no features. Pass at least one example or packed row.")
    input_ids, labels, lengths = (np.concatenate(column) for column in zip(*parts, strict=True))
    segments = Segments(lengths)
    labels[segments.offsets[:-1]] = IGNORE
    return {
        "input_ids": torch.from_numpy(input_ids)[None],
        "labels": torch.from_numpy(labels)[None],
        "position_ids": torch.from_numpy(segments.position_ids)[None],
        **boundary_inputs(segments),
        "use_cache": False,
    }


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
    parts = [_read(feature, index) for index, feature in enumerate(features)]
    shape = (len(parts), width or max(len(ids) for ids, _, _ in parts))
    input_ids, mask = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.long)
    labels = torch.full(shape, IGNORE)
    for row, (ids, targets, _) in enumerate(parts):
        input_ids[row, : len(ids)] = torch.from_numpy(ids)
        labels[row, 1 : len(ids)] = torch.from_numpy(targets[1:])
        mask[row, : len(ids)] = 1
    return {"input_ids": input_ids, "attention_mask": mask, "labels": labels, "use_cache": False}


def to_device(batch: Mapping[str, Any], device: torch.device | str) -> Batch:
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def _read(feature: Feature, index: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """One feature's tokens, labels and segment lengths."""
    if not isinstance(feature, Mapping) or "input_ids" not in feature:
        raise PackingError(
            f"Feature {index} has no 'input_ids'. Pass a list of tokenised examples; "
            "packing.tokenize(examples, tokenizer) makes one."
        )
    columns = {
        name: np.asarray(value.cpu() if torch.is_tensor(value) else value)
        for name in (*PER_TOKEN, "seq_lengths")
        if (value := feature.get(name)) is not None
    }
    given = columns.pop("seq_lengths", None)
    ids, labels, kept = token_labels(columns, f"Feature {index}")
    if len(ids) == 0:
        raise PackingError(f"Feature {index} has no tokens. Remove empty examples; pack_dataset does so.")
    if given is not None:
        lengths = given.astype(np.int64)
        if lengths.sum() != len(ids) or lengths.min() < 1:
            raise PackingError(
                f"Feature {index} has {len(ids):,} tokens, but its seq_lengths add up to {lengths.sum():,} "
                "or hold a zero. Was the row truncated after packing? With TRL, set max_length=None."
            )
    elif "position_ids" in columns:  # survives Trainer's remove_unused_columns, which seq_lengths may not
        lengths = Segments.from_starts(columns["position_ids"][kept] == 0).lengths
    else:
        lengths = np.array([len(ids)])
    return ids, labels, lengths
