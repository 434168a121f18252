"""The loss of each example in a batch, and training in which every example weighs the same."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..core.batch import HostCopies, read_contents
from ..core.errors import PackingError
from ..core.labels import real_tokens
from ..core.segments import IGNORE
from ..isolation.refusals import without_repeated_rows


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
    if batch.get("labels") is None:
        raise PackingError("The batch has no labels. Pass the whole batch, with unshifted labels.")
    labels, host = batch["labels"], HostCopies(batch["labels"])
    rows, width = labels.shape
    contents = read_contents({"input_ids": labels, **batch}, host)
    owners, examples = np.repeat(np.arange(rows), width), rows
    real = np.ones((rows, width), bool) if contents is None else contents.real
    if contents is not None and contents.packed:
        owners, examples = np.zeros(rows * width, np.int64), len(contents.segments)
        owners[contents.slots] = contents.segments.segment_ids
        is_target = np.roll(real, 1, axis=1)
        is_target.flat[contents.slots[contents.segments.offsets[:-1]]] = False
    else:
        by_row = zip(real, host[labels], strict=True)
        real = np.stack([real_tokens({"attention_mask": mask, "labels": own}) for mask, own in by_row])
        is_target = real & np.roll(real, 1, axis=1)
    is_target[:, 0] = False
    targets = labels.masked_fill(torch.from_numpy(~is_target).to(labels.device), IGNORE)
    return targets.flatten().roll(-1), torch.from_numpy(owners).to(labels.device), examples


class EqualExampleWeight:
    """A mixin for `Trainer` or `SFTTrainer`: every example of an optimiser step counts the same.

    By default every target token does, so long answers weigh more. The weights hold across gradient
    accumulation and processes. The loss is cross-entropy, with the trainer's label smoothing and without
    any auxiliary loss of the model's.

        class MyTrainer(packing.EqualExampleWeight, transformers.Trainer): ...
    """

    accelerator: Any
    args: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self, "compute_loss_func", None) is not None or getattr(self.args, "loss_type", None) == "dft":
            raise PackingError(
                "EqualExampleWeight computes the loss itself, so it would ignore compute_loss_func or loss_type. "
                "Use one or the other, or build your own loss on packing.example_losses."
            )
        self.model_accepts_loss_kwargs = True  # tells Trainer that the loss is scaled for accumulation

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)  # type: ignore[misc]
        examples = torch.tensor(sum(map(examples_with_targets, batches)), device=device)
        # Gradients are averaged over processes, so each divides by the mean count.
        return batches, self.accelerator.gather(examples).sum() / self.accelerator.num_processes

    def compute_loss(
        self, model: Any, inputs: Mapping[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if inputs.get("cu_seq_lens_q") is not None:
            inputs = without_repeated_rows(dict(inputs), model)
        outputs = model(**{name: value for name, value in inputs.items() if name != "labels"})
        losses, targets = example_losses(outputs.logits, inputs, label_smoothing=self.args.label_smoothing_factor)
        in_a_step = model.training and num_items_in_batch is not None  # in evaluation Trainer counts tokens
        examples = torch.as_tensor(num_items_in_batch if in_a_step else (targets > 0).sum())
        loss = losses.sum() / examples.clamp(min=1e-9)
        return (loss, outputs) if return_outputs else loss
