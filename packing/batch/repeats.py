"""Evaluating packed rows on several processes, with each row counted once.

Accelerate fills the last batch up with rows from the start of the dataset, so that no rank waits. It later drops
their results by counting along the batch's first axis, which cannot work once `collate` has joined all rows into one.
So the repeated rows lose their targets here instead.
"""

from typing import Any

import torch
from accelerate.state import GradientState, PartialState
from torch import distributed, nn
from torch.utils.data import IterableDataset

from ..errors import PackingError
from ..segments import IGNORE


def without_repeated_rows(inputs: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Mask the repeated rows' labels. That is done in place, as Trainer gathers this very tensor for its metrics."""
    labels = inputs.get("labels")
    evaluating = not model.training and not torch.is_grad_enabled()
    if not (evaluating and torch.is_tensor(labels) and distributed.is_available() and distributed.is_initialized()):
        return inputs
    state = GradientState()
    if not state.end_of_dataloader or state.remainder <= 0 or len(labels) > 1:
        return inputs

    width = _width_of_new_rows(state.active_dataloader, state.remainder, inputs.get("input_ids"))
    if width is None:
        raise PackingError(
            "Accelerate repeats rows to fill the last evaluation batch. They cannot be found in it, and would count "
            "twice. Evaluate a dataset that is not shuffled, or set per_device_eval_batch_size=1."
        )
    labels[:, width:] = IGNORE
    if inputs.get("num_items_in_batch") is None:
        return inputs
    # Trainer counted the targets of all ranks, repeats included, and multiplies each rank's loss by their number.
    own_targets = (labels[:, 1:] != IGNORE).sum()
    return {**inputs, "num_items_in_batch": own_targets * PartialState().num_processes}


def _width_of_new_rows(loader: Any, remainder: int, input_ids: Any) -> int | None:
    """How many of the batch's first tokens are not repeats. `remainder` counts the new rows of all ranks."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None or input_ids is None:
        return None
    *_, indices = loader.batch_sampler
    new_rows = max(remainder - PartialState().process_index * len(indices), 0)
    if new_rows == 0:
        return 0
    new_ids = loader.collate_fn([loader.dataset[index] for index in indices[:new_rows]])["input_ids"]
    width = new_ids.shape[1]
    return width if torch.equal(new_ids, input_ids[:, :width].cpu()) else None
