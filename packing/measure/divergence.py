"""How far a recipe moves a model's predictions on real examples, against each example alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.batch import Batch, to_device
from ..core.collate import collate
from ..core.labels import Feature
from ..models.devices import input_device
from ..models.experiments import preserved
from ..steps.losses import example_losses

TOP = 5


@dataclass(frozen=True)
class Divergence:
    """Plain arrays, one entry per token of the row unless noted."""

    gap: np.ndarray  # largest difference from an alone logit
    kl: np.ndarray  # KL(alone || this), in nats
    top_ids: np.ndarray  # (T, TOP) likeliest next tokens
    top_probabilities: np.ndarray
    losses: np.ndarray  # per example; NaN for one without targets
    targets: np.ndarray  # per example, how many


@torch.no_grad()
def packed_logits(model: Any, features: Sequence[Feature], collator: Callable[[Sequence[Feature]], Batch]) -> Tensor:
    batch = to_device(collator(features), input_device(model))
    del batch["labels"]
    with preserved(model):
        return model(**batch).logits[0]


def diverge(logits: Tensor, alone: Tensor, features: Sequence[Feature]) -> Divergence:
    columns: list[tuple[Tensor, ...]] = []
    for found, wanted in zip(logits.split(128), alone.split(128), strict=True):  # bounds the temporaries
        found, wanted = found.float(), wanted.float()
        log_q, log_p = found.log_softmax(-1), wanted.log_softmax(-1)
        kl = (log_p.exp() * (log_p - log_q)).nansum(-1).clamp(min=0)
        top = log_q.topk(min(TOP, log_q.shape[-1]))
        columns.append(((found - wanted).nan_to_num().abs().amax(-1), kl, top.indices, top.values.exp()))
    losses, targets = example_losses(logits[None], collate(features))
    gap, kl, ids, probabilities = (torch.cat(column).cpu().numpy() for column in zip(*columns, strict=True))
    losses = losses.masked_fill(targets == 0, torch.nan)
    return Divergence(gap, kl, ids, probabilities, losses.cpu().numpy(), targets.cpu().numpy())
