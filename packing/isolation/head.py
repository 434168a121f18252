"""The model's outer part: its head and its loss, which see the batch in the shape in which it came.

After `autopack`, many slots of that shape hold the same distinct token, or padding. The head's projection and the
usual loss are a large part of a step, so they too work on each distinct token once, when they can tell that is safe.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss

from ..batch.contents import Contents, HostCopies
from ..errors import PackingError
from ..models import internals
from ..segments import IGNORE, Segments
from .context import current_frame
from .guard import BYPASSED
from .logits import LazyLogits
from .patches import Patch
from .policy import Isolation, bodies
from .splitting import Index, gather, send

if TYPE_CHECKING:
    from .upkeep import Fit


class NoCache:
    """Stands where the caller may expect a cache, so that passing it back is an error and not a fresh start."""

    PROBLEM = "This cache is from a call that autopack packed, and is empty. Pass use_cache=True there."

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self.PROBLEM)


class Spread:
    """From the tokens that were computed to the slots of the batch.

    Padding repeats the nearest real token of its row. So a head that reads a row's first or last slot gets the
    example's first or last token, on whichever side the padding is.
    """

    def __init__(self, contents: Contents, segments: Segments) -> None:
        self.shape = contents.shape
        self.is_identity = segments.distinct == contents.size
        self.computed_slots = Index(contents.slots[segments.distinct_tokens])
        slots, width = np.arange(contents.size), contents.shape[1]
        before = np.maximum(np.searchsorted(contents.slots, slots, "right") - 1, 0)
        after = np.minimum(np.searchsorted(contents.slots, slots, "left"), len(contents.slots) - 1)
        nearest = np.where(contents.slots[before] // width == slots // width, before, after)
        self.entries = Index(segments.sources[nearest])

    def collect(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """The batch's (B, T) at `axis` -> the row's (1, N)."""
        flat = tensor.flatten(axis, axis + 1)
        return (flat if self.is_identity else self.computed_slots.pick(flat, axis)).unsqueeze(axis)

    def spread(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """N at `axis` -> B * T."""
        return tensor if self.is_identity else self.entries.repeat(tensor, axis)


class _Unchanged:
    """Recognises a tensor, or a view of all of it, as long as nothing has been written to it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._facts = tensor, self._facts_of(tensor)

    def matches(self, other: Any) -> bool:
        return type(other) is Tensor and self._facts_of(other) == self._facts

    @staticmethod
    def _facts_of(tensor: Tensor) -> tuple:
        writes = 0 if tensor.is_inference() else internals.write_count(tensor)
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, writes


@dataclass
class Outer:
    """What the outermost entry learned of one call, and what the body and the head leave for each other."""

    fit: "Fit"
    host: HostCopies
    contents: Contents
    packed: bool  # the caller marked boundaries, so the body must not run as it came
    inputs: Mapping[str, Any]
    body_ran: bool = False
    spread: Spread | None = None
    hidden: _Unchanged | None = None  # the body's output, in the batch's shape
    logits: LazyLogits | None = None  # the head's output, in the batch's shape
    distinct_logits: Tensor | None = None

    def expect_head(self, spread: Spread, hidden: Any) -> None:
        if type(hidden) is Tensor and not spread.is_identity and not self.fit.policy.no_packed_rows:
            self.spread, self.hidden = spread, _Unchanged(hidden)


def _current_outer() -> Outer | None:
    frame = current_frame()
    return None if frame is None else frame.outer


class DistinctHead(Patch):
    """On the output embeddings: if they get the body's output as it is, each distinct token is projected once."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = _current_outer()
        if outer is None or outer.hidden is None or len(args) != 1 or kwargs:
            return self.__wrapped__(*args, **kwargs)
        return self._project(args[0], outer)

    @torch.compiler.disable
    def _project(self, hidden: Tensor, outer: Outer) -> Tensor:
        spread = outer.spread
        if spread is None or outer.hidden is None or not outer.hidden.matches(hidden):
            return self.__wrapped__(hidden)
        distinct = self.__wrapped__(spread.collect(hidden)).squeeze(0)
        if outer.inputs.get("labels") is None or not distinct.requires_grad:  # the caller has come for the logits
            return spread.spread(distinct).unflatten(0, spread.shape)
        outer.logits = LazyLogits.of(distinct, spread.entries.on(distinct.device), spread.shape)
        outer.distinct_logits = distinct
        return outer.logits


class DistinctLoss:
    """transformers' next-token loss. On logits straight from a `DistinctHead`, each softmax is taken once."""

    def __init__(self, loss_function: Callable[..., Tensor]) -> None:
        self.loss_function = loss_function

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        outer = _current_outer()
        if outer is None or outer.logits is None:
            return self.loss_function(logits, labels, *args, **kwargs)
        return self._loss(outer, logits, labels, *args, **kwargs)

    @torch.compiler.disable
    def _loss(
        self,
        outer: Outer,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = IGNORE,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        assert outer.logits is not None and outer.distinct_logits is not None
        if logits is not outer.logits or internals.write_count(logits):
            options = (vocab_size, num_items_in_batch, ignore_index, shift_labels)
            return self.loss_function(logits, labels, *options, **kwargs)
        if shift_labels is None:
            shift_labels = functional.pad(labels[:, 1:], (0, 1), value=ignore_index)
        targets = shift_labels.flatten().to(logits.device)
        ignored = targets == ignore_index
        log_probabilities = outer.distinct_logits.float().log_softmax(-1)
        tokens, vocabulary = log_probabilities.shape
        places = outer.logits.entries * vocabulary + targets
        # A label outside the vocabulary gets a place past the end, and so raises as it does in transformers.
        places = places.masked_fill((targets < 0) | (targets >= vocabulary), tokens * vocabulary)
        picked = gather(log_probabilities.flatten(), places.masked_fill(ignored, 0))
        items = (~ignored).sum() if num_items_in_batch is None else num_items_in_batch
        return -picked.masked_fill(ignored, 0).sum() / (items.to(logits.device) if torch.is_tensor(items) else items)


def patch_head(model: Any) -> None:
    head = model.get_output_embeddings()
    if head is None or DistinctHead.on(head) is not None or model in bodies(model):
        return
    DistinctHead(head)
    if model.can_generate() and internals.loss_function(model) is ForCausalLMLoss:
        model.loss_function = DistinctLoss(ForCausalLMLoss)


def labels_as_alone(inputs: dict[str, Any], outer: Outer, isolation: Isolation) -> dict[str, Any]:
    """Without the targets that are padding, or that padding would have to predict, such as a first token."""
    labels, contents = inputs.get("labels"), outer.contents
    if not torch.is_tensor(labels) or labels.shape != contents.shape or len(contents.slots) == contents.size:
        return inputs
    padding = np.ones(contents.shape, bool)
    padding.flat[contents.slots] = False
    if (outer.host[labels][padding] != IGNORE).any():
        isolation.say_once(
            "Some padding has labels. They are left out of the loss, as an example alone has no padding. "
            "If they were meant to teach EOS, append EOS to each example."
        )
    after_padding = np.pad(padding[:, :-1], ((0, 0), (1, 0)))
    ignored = send(torch.from_numpy(padding | after_padding), labels.device)
    return {**inputs, "labels": labels.masked_fill(ignored, IGNORE)}


def finish_outer(outer: Outer, inputs: Mapping[str, Any], output: Any) -> Any:
    if outer.packed and not outer.body_ran:
        raise PackingError(BYPASSED)
    labels = inputs.get("labels")
    if outer.packed and torch.is_tensor(labels) and isinstance(output, dict) and torch.is_tensor(output.get("loss")):
        loss = output["loss"]
        no_targets = (labels[..., 1:] == IGNORE).all().to(loss.device)
        output["loss"] = loss.masked_fill(loss.isnan() & no_targets, 0)  # the mean of nothing
    return output
