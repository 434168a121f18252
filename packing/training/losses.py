"""The loss of each example in a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..batch.contents import read_contents
from ..errors import PackingError
from ..segments import IGNORE


def example_losses(logits: Tensor, batch: Mapping[str, Any], *, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """Each example's mean cross-entropy and its number of targets, in the batch's order.

    The batch may be packed or padded. An example without targets has a loss of 0. For equal weight per
    example, train on `losses.sum() / (targets > 0).sum()`.
    """
    targets, owners, examples = _targets(batch)
    if logits.shape[:2] != batch["labels"].shape:
        raise PackingError(f"Logits of shape {tuple(logits.shape)} do not belong to this batch. Pass all of them.")
    targets, owners = targets.to(logits.device), owners.to(logits.device)
    flat = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    by_token = functional.cross_entropy(flat, targets, reduction="none", label_smoothing=label_smoothing)
    counts = targets.new_zeros(examples).index_add(0, owners, (targets != IGNORE).long())
    sums = by_token.new_zeros(examples).index_add(0, owners, by_token)
    return sums / counts.clamp(min=1), counts


def examples_with_targets(batch: Mapping[str, Any]) -> int:
    targets, owners, _ = _targets(batch)
    return len(owners[targets != IGNORE].unique())


def _targets(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, int]:
    """What each slot of the flattened batch should predict, the example that it is in, and how many there are."""
    labels = batch["labels"]
    rows, width = labels.shape
    contents = read_contents({"input_ids": labels, **batch})
    owners, examples = np.repeat(np.arange(rows), width), rows
    follows = np.arange(rows * width) % width > 0 if contents is None else contents.follows
    if contents is not None and contents.packed:
        owners, examples = np.zeros(rows * width, np.int64), len(contents.segments)
        owners[contents.slots] = contents.segments.segment_ids
    targets = labels.flatten().masked_fill(torch.from_numpy(~follows).to(labels.device), IGNORE)
    return targets.roll(-1), torch.from_numpy(owners).to(labels.device), examples
