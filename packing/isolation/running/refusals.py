"""The calls that cannot be run exactly and have no padded form to fall back on, and what to tell the user."""

from collections.abc import Mapping
from typing import Any

import torch

from ...batch import BOUNDARY_NAMES
from ...batch.contents import HostCopies, read_contents, stated_offsets, tokens_of
from ...batch.features import is_media
from ...errors import PackingError
from ...labels import MASKS
from ...models import internals
from .call import Call
from .head import NoCache
from .inputs import Request, unused_columns

_CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")
_MARKS = ("attention_mask", "position_ids", *BOUNDARY_NAMES)
ADAPTER_BY_ROW = (
    "Activated LoRA and PEFT's adapter_names choose an adapter for each row of a batch, so they cannot tell the "
    "examples of a packed row apart. Use padded batches, or plain LoRA."
)


def no_packed_rows(model: Any, reason: str) -> str:
    return (
        f"{type(model).__name__} cannot be packed exactly into rows of several examples, because {reason}. "
        "Give it padded batches, and call packing.autopack(model) to skip their padding."
    )


def check_packed_call(call: Call, request: Request) -> None:
    """Refuse what a packed row cannot do, and warn of the inputs that will have no effect."""
    isolation = call.isolation
    if caches_of(call.inputs):
        raise PackingError("A packed row cannot fill a cache. Drop the cache, or generate from a padded batch.")
    if isolation.why_needs_padded_batch and not isolation.trial:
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


def refuse_dropped_boundaries(inputs: Mapping[str, Any], host: HostCopies) -> None:
    """A wrapper may get a packed row and pass it on without its boundaries, as PEFT's prompt and prefix tuning do."""
    tokens = tokens_of(inputs)
    if tokens is None:
        return
    for wrapper, given in internals.enclosing_calls():
        own = tokens_of(given)
        is_same_row = own is not None and len(own) == len(tokens) and own.shape[1] <= tokens.shape[1]
        if not is_same_row or all(given.get(name) is inputs.get(name) for name in _MARKS):
            continue
        before = read_contents(given, host)
        if before is None or not before.packed:
            continue
        after = read_contents(inputs, host) if before.shape[1] == tokens.shape[1] else None
        if after is None or len(after.segments) < len(before.segments):
            raise PackingError(
                f"{type(wrapper).__name__} got a packed row, and passed it to the model without its boundaries, so the "
                "examples would read each other. Prompt and prefix tuning do that: use LoRA, or padded batches. A "
                "wrapper of your own must pass on position_ids and cu_seq_lens_q. If another library has patched the "
                "model, call packing.isolate(model) again."
            )


def refuse_to_transform(inputs: Mapping[str, Any]) -> None:
    """Under `torch.func` or a trace, a padded batch runs as it came. A packed row must not."""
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


def caches_of(inputs: Mapping[str, Any]) -> list[Any]:
    return [inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None]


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
