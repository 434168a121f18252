"""Examples or packed rows -> model inputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..errors import PackingError
from ..labels import Feature
from ..segments import IGNORE, Segments
from .contents import HostCopies, stated_offsets
from .features import Columns, read_columns

Batch = dict[str, Any]

BOUNDARY_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "seq_lengths")
PER_EXAMPLE = "per_example"  # one key for all such columns, since a name like `query` means something to a model


class PackedBatch(dict[str, Any]):
    """A dict that keeps its offsets whole.

    Trainer's loader for a stream cuts each tensor to the number of rows, and builds the dict anew. That leaves [0] of
    the offsets, so they are made again from `seq_idx`, which is one row.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cut = self.get("cu_seq_lens_q")
        if torch.is_tensor(cut) and cut.shape == (1,):
            offsets = torch.as_tensor(stated_offsets(self, HostCopies())).to(cut)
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
    """A list of metadata, such as tags, may be as long as its example by chance."""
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


def to_device(batch: Mapping[str, Any], device: torch.device | str) -> Batch:
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
