"""The loss of each example in a packed batch, and training that weighs examples equally."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import PackingError
from ..isolation.boundaries import find_boundaries
from ..segments import IGNORE, Segments


def example_losses(logits: Tensor, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Each example's mean cross-entropy and its number of targets, in the batch's order.

    The batch may be packed or padded. An example without targets has a loss of 0. For equal weight per
    example, train on `losses.sum() / (targets > 0).sum()`.
    """
    targets, owners, examples = _targets(batch)
    if logits.shape[:2] != batch["labels"].shape:
        raise PackingError(f"Logits of shape {tuple(logits.shape)} do not belong to this batch. Pass all of them.")
    targets, owners = targets.to(logits.device), owners.to(logits.device)
    flat = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    by_token = functional.cross_entropy(flat, targets, ignore_index=IGNORE, reduction="none")
    counts = targets.new_zeros(examples).index_add(0, owners, (targets != IGNORE).long())
    return by_token.new_zeros(examples).index_add(0, owners, by_token) / counts.clamp(min=1), counts


def _targets(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, int]:
    """What each token of the flattened batch should predict, the example it is in, and how many there are."""
    labels = batch["labels"]
    segments = find_boundaries(batch) or Segments([labels.shape[1]] * len(labels))
    targets = labels.flatten().clone()
    targets[segments.offsets[:-1].tolist()] = IGNORE
    return targets.roll(-1), torch.from_numpy(segments.segment_ids).to(labels.device), len(segments)


def _examples_with_targets(batch: Mapping[str, Any]) -> int:
    targets, owners, _ = _targets(batch)
    return len(owners[targets != IGNORE].unique())


class EqualExampleWeight:
    """A mixin for `Trainer` or `SFTTrainer`: every example of an optimiser step counts the same.

    By default every target token does, so long answers weigh more. The weights hold across gradient
    accumulation and processes. The loss is plain cross-entropy, without any auxiliary loss of the model's.

        class MyTrainer(packing.EqualExampleWeight, transformers.Trainer): ...
    """

    accelerator: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = True  # tells Trainer that the loss is scaled for accumulation

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)  # type: ignore[misc]
        examples = torch.tensor(sum(map(_examples_with_targets, batches)), device=device)
        # Gradients are averaged over processes, so each divides by the mean count.
        return batches, self.accelerator.gather(examples).sum() / self.accelerator.num_processes

    def compute_loss(
        self, model: Any, inputs: Mapping[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = model(**{name: value for name, value in inputs.items() if name != "labels"})
        losses, targets = example_losses(outputs.logits, inputs)
        step = model.training and num_items_in_batch is not None  # in evaluation Trainer counts tokens
        loss = losses.sum() / torch.as_tensor(num_items_in_batch if step else (targets > 0).sum()).clamp(min=1e-9)
        return (loss, outputs) if return_outputs else loss
