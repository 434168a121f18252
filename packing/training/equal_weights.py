"""Training in which every example weighs the same."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..batch.repeats import without_repeated_rows
from ..errors import PackingError
from .losses import example_losses, examples_with_targets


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
