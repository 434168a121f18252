"""What a packed row cannot do, and what to tell the user. Unlike a padded batch, it cannot just run unpacked."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.state import GradientState, PartialState
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ..core.batch import BOUNDARY_NAMES, PER_EXAMPLE, HostCopies, is_media, read_contents, stated_offsets, tokens_of
from ..core.errors import PackingError
from ..core.labels import MASKS
from ..core.segments import IGNORE
from ..models import internals
from ..models.sharding import is_distributed
from ..models.tensors import leaves
from .call import _FROM_TOKENIZERS, _REBUILT, _TEXT, Call, Request
from .head import NoCache

ADAPTER_BY_ROW = (
    "Activated LoRA and PEFT's adapter_names choose an adapter for each row of a batch, so they cannot tell the "
    "examples of a packed row apart. Use padded batches, or plain LoRA."
)


def no_packed_rows(model: Any, reason: str) -> str:
    return (
        f"{type(model).__name__} cannot be packed exactly into rows of several examples, because {reason}. "
        "Give it padded batches, and call packing.autopack(model) to skip their padding."
    )


def refuse_if_unsupported(call: Call, request: Request) -> None:
    """Refuse what a packed row cannot do, and warn of the inputs that will have no effect."""
    isolation = call.isolation
    if request.caches:
        raise PackingError("A packed row cannot fill a cache. Drop the cache, or generate from a padded batch.")
    if isolation.why_needs_padded_batch:
        raise PackingError(no_packed_rows(isolation.model, isolation.why_needs_padded_batch))
    for name, value in call.inputs.items():
        if is_media(name, value):
            raise PackingError(
                f"This packed batch has {name}, and only text can be packed into rows. Send examples with "
                "images, video or audio as padded batches; packing.autopack(model) removes their padding."
            )
    for name in unused_columns(request, call.contents.shape):
        if name in MASKS:  # `collate` has applied it to the labels
            continue
        isolation.warn_once(
            f"The batch has the column {name!r}, which neither the model nor its own loss uses. If a loss of "
            "yours does, take it out of the batch before you call the model. Otherwise remove the column."
        )
    if call.inputs.get("output_attentions"):
        isolation.warn_once("A packed row gives no attention weights. For those, use a padded batch.")


def refuse_to_transform(inputs: Mapping[str, Any]) -> None:
    """Under `torch.func` or a trace, a padded batch runs unpacked. A packed row must not."""
    try:
        with internals.outside_transforms():
            contents = read_contents(inputs)
        is_packed = contents is not None and contents.packed
    except RuntimeError:  # `vmap` hides the values
        is_packed = any(inputs.get(name) is not None for name in ("position_ids", *BOUNDARY_NAMES))
    if is_packed:
        raise PackingError(
            "A packed row cannot run under torch.func or torch.jit.trace. Use padded batches, without position_ids."
        )


def is_empty(cache: Any) -> bool:
    try:
        return bool(cache.get_seq_length() == 0)
    except (AttributeError, TypeError, ValueError):  # recurrent and paged caches have no single length
        return False


def refuse_to_continue(inputs: Mapping[str, Any], caches: list[Any], host: HostCopies) -> None:
    """For a call whose cache already holds tokens. It may go on, unless the cache is a fake or the row is packed."""
    if any(isinstance(cache, NoCache) for cache in caches):
        raise PackingError(NoCache.PROBLEM)
    # Continuous batching states boundaries too, but has its own kind of cache and handles them itself.
    tokens, mask = tokens_of(inputs), inputs.get("attention_mask")
    if tokens is None or tokens.shape[1] == 1 or any("Paged" in type(cache).__name__ for cache in caches):
        return
    offsets = stated_offsets(inputs, host)
    if offsets is not None:
        is_packed = len(offsets) > 2
    elif mask is None or (torch.is_tensor(mask) and mask.ndim == 2):
        own_mask = None if mask is None else mask[:, -tokens.shape[1] :]  # without the cache's tokens
        contents = read_contents({**inputs, "attention_mask": own_mask}, host)
        is_packed = contents is not None and contents.packed
    else:  # any other mask decides by itself, as in speculative decoding
        is_packed = False
    if is_packed:
        raise PackingError("A packed row cannot follow a cache or a tuned prefix. Use padded batches, or LoRA.")


def unused_columns(request: Request, shape: tuple[int, int]) -> Iterator[str]:
    """The columns that look meant for a loss, and that the model will ignore. Ids and other metadata do not count."""
    for name, value in request.inputs.items():
        per_token = isinstance(value, Tensor) and value.shape[:2] == shape
        if per_token and name not in (*_REBUILT, *_TEXT, *_FROM_TOKENIZERS) and not request.may_read(name):
            yield name
    if PER_EXAMPLE not in request.parameters:
        for name, values in request.inputs.get(PER_EXAMPLE, {}).items():
            numbers = [value for _, value in leaves(values) if isinstance(value, int | float)]
            if any(isinstance(number, float) or "weight" in name for number in numbers):
                yield name


def without_repeated_rows(inputs: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """In a distributed evaluation, mask the labels of rows that would count twice.

    Accelerate fills the last batch with rows from the start of the dataset, and later drops their results along the
    batch's first axis. That fails once `collate` has joined all rows into one. The labels change in place, as Trainer
    gathers this very tensor for its metrics.
    """
    labels = inputs.get("labels")
    evaluating = not model.training and not torch.is_grad_enabled()
    if not (evaluating and torch.is_tensor(labels) and is_distributed()):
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
