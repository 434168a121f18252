"""The model's head and loss, which see the batch in the shape in which it came.

After `autopack`, many slots of that shape hold the same distinct token, or padding. The head's projection and the
usual loss are a large part of a step, so they too work on each distinct token once, when they can tell that is safe.
The body's output must still have the batch's shape, because the model's own code between the two expects it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss

from ...models import internals
from ...models.parts import bodies
from ...segments import IGNORE
from ..indexing import gather
from ..patch import Patch
from .call import Call
from .layout import Layout
from .logits import LazyGather
from .scopes import current_scope


def patch_head(model: Any) -> None:
    head = model.get_output_embeddings()
    if head is None or DistinctHead.on(head) is not None or model in bodies(model):
        return
    DistinctHead(head)
    if model.can_generate() and internals.loss_function(model) is ForCausalLMLoss:
        model.loss_function = DistinctLoss(ForCausalLMLoss)


def has_transformers_loss(model: Any) -> bool:
    loss = internals.loss_function(model)
    homes = (type(model).__module__, getattr(loss, "__module__", ""))
    return all(home.startswith(("transformers.", "torch.", "packing.")) for home in homes)


def hand_to_head(call: Call, layout: Layout, hidden: Any) -> None:
    """The body calls this with its output, in the batch's shape."""
    call.layout = call.hidden = call.logits = call.distinct_logits = None  # of an earlier run of the body
    if type(hidden) is Tensor and not layout.computes_every_slot and not call.policy.why_needs_padded_batch:
        call.layout, call.hidden, call.hidden_fingerprint = layout, hidden, _fingerprint(hidden)


def _fingerprint(tensor: Tensor) -> tuple:
    """The same for a tensor and for a view of all of it, until either is written to."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, _writes(tensor)


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else internals.write_count(tensor)


class DistinctHead(Patch):
    """On the output embeddings. If they get the body's output unchanged, each distinct token is projected once."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = current_scope()
        if not isinstance(call, Call) or call.layout is None or len(args) != 1 or kwargs:
            return self.__wrapped__(*args, **kwargs)
        return self._project(args[0], call, call.layout)

    @torch.compiler.disable
    def _project(self, hidden: Tensor, call: Call, layout: Layout) -> Tensor:
        if type(hidden) is not Tensor or _fingerprint(hidden) != call.hidden_fingerprint:
            return self.__wrapped__(hidden)
        distinct = self.__wrapped__(layout.to_row(hidden)).squeeze(0)
        may_want_only_the_loss = distinct.requires_grad and call.inputs.get("labels") is not None
        if may_want_only_the_loss or call.is_check:
            logits = LazyGather.apply(distinct, layout.sources.on(distinct.device), layout.shape)
        else:
            logits = layout.to_slots(distinct).unflatten(0, layout.shape)
        call.logits, call.distinct_logits = logits, distinct
        return logits


class DistinctLoss:
    """transformers' next-token loss. On logits straight from a `DistinctHead`, each softmax is taken once."""

    def __init__(self, loss_function: Callable[..., Tensor]) -> None:
        self.loss_function = loss_function

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **options: Any) -> Tensor:
        call = current_scope()
        if not isinstance(call, Call) or call.layout is None or len(args) > 1:  # the one is `vocab_size`
            return self.loss_function(logits, labels, *args, **options)
        return self._loss(call, call.layout, logits, labels, args, options)

    @torch.compiler.disable
    def _loss(self, call: Call, layout: Layout, logits: Tensor, labels: Tensor, args: tuple, options: Any) -> Tensor:
        if call.distinct_logits is None or logits is not call.logits or _writes(logits):
            return self.loss_function(logits, labels, *args, **options)
        ignore_index, shift_labels = options.get("ignore_index", IGNORE), options.get("shift_labels")
        if shift_labels is None:
            shift_labels = functional.pad(labels[:, 1:], (0, 1), value=ignore_index)
        targets = shift_labels.flatten().to(logits.device)
        ignored = targets == ignore_index

        # Slots that hold the same token share its softmax, but each has its own target.
        log_probabilities = call.distinct_logits.float().log_softmax(-1)
        tokens, vocabulary = log_probabilities.shape
        flat_index = layout.sources.on(logits.device) * vocabulary + targets
        # A label outside the vocabulary gets an index past the end, and so raises as it does in transformers.
        flat_index = flat_index.masked_fill((targets < 0) | (targets >= vocabulary), tokens * vocabulary)
        picked = gather(log_probabilities.flatten(), flat_index.masked_fill(ignored, 0))
        items = (~ignored).sum() if options.get("num_items_in_batch") is None else options["num_items_in_batch"]
        return -picked.masked_fill(ignored, 0).sum() / (items.to(logits.device) if torch.is_tensor(items) else items)


class NoCache:
    """Stands where the caller may expect a cache, so that passing it back is an error and not a fresh start."""

    PROBLEM = "This cache is from a call that autopack packed, and is empty. Pass use_cache=True there."

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self.PROBLEM)
