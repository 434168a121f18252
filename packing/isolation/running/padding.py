"""The rule for padding.

A slot whose `attention_mask` is 0 is not computed. It returns a copy of the nearest real token of its row (see
`Layout`), so a reader of the first or last slot gets the example's first or last token. Any other loss that needs the
padding after an example must not get those copies. If its labels show that (see `batch/labels`), the batch runs as it
came. If only its gradient shows it, the backward pass is refused.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...batch.contents import Contents, HostCopies, read_contents
from ...batch.labels import LABEL_NAMES, Loss, trains_on_padding, without_stray_labels
from ...devices import send
from ...errors import PackingError
from ...models.parts import bodies
from ...models.state import overridden
from ...models.trees import tensors
from ...segments import IGNORE
from ..policy import Isolation, isolations_in
from .call import Call
from .head import has_transformers_loss
from .inputs import Request

_LABELS_NEED_PADDING = "its padding has labels, so the loss needs its outputs. To skip it, set those labels to -100"
_READS_A_COPY = (
    "The loss reads padding before an example, or the last slot of a padded row. It gets a copy of the nearest real "
    "token, whose logits pass no gradient there. Mask padding in your loss, and the label of each first token after it."
)
_TRAINS_ON_PADDING = (
    "The loss depends on the padding after an example, which autopack has not computed, so no gradient was taken. "
    "Mask that padding in your loss. To train on it, pass the labels to the model, or call packing.restore(model)."
)


# Labels.


def _loss_of(isolation: Isolation, is_own_loss: bool = False) -> Loss | None:
    """None if the labels belong to whole rows. `is_own_loss` says that the caller will compute the loss."""
    model = isolation.model
    predicts_next, has_vocabulary = model.can_generate(), model.get_output_embeddings() is not None
    if isolation.policy and isolation.policy.why_needs_padded_batch and not predicts_next:
        return None
    classes = model.config.get_text_config().vocab_size if has_vocabulary else model.config.num_labels
    return Loss(predicts_next, classes, is_known=has_transformers_loss(model) and not is_own_loss)


def leave_out_stray_labels(call: Call) -> list[str]:
    """Changes `call.inputs`. Returns the warnings that are due if the call is then packed."""
    if (loss := _loss_of(call.isolation)) is None:
        return []
    changes, warnings = without_stray_labels(call.inputs, call.contents, call.host, loss)
    call.inputs = {**call.inputs, **changes}
    return warnings


def why_labels_need_padding(call: Call) -> str | None:
    loss, contents = _loss_of(call.isolation), call.contents
    is_foreseen = call.isolation.trains_on_padding and contents.padding_after.any()
    if is_foreseen or (loss and trains_on_padding(call.inputs, contents, call.host, loss)):
        return _LABELS_NEED_PADDING
    return None


@contextmanager
def labels_foreseen(isolations: list[Isolation], batches: list[Any]) -> Iterator[None]:
    """For a step's micro-batches, whose labels a loss of the caller's own may keep from the model."""
    loss = _loss_of(isolations[0])
    needs_padding = loss is not None and any(trains_on_padding(*each, loss) for each in _labelled(batches))
    with overridden(isolations, trains_on_padding=needs_padding):
        yield


def before_trainer_counts(trainer: Any, batches: list[Any]) -> None:
    """Trainer counts a step's labels before the model sees one, and keeps them from it for label smoothing."""
    isolation = next(iter(isolations_in(trainer.model)), None)
    if isolation is None or isolation.removed:
        return
    is_own_loss = trainer.compute_loss_func or not trainer.compute_loss.__module__.startswith(("transformers.", "trl."))
    loss, isolation.trains_on_padding = _loss_of(isolation, bool(is_own_loss)), False
    for batch, contents, host in _labelled(batches):
        if loss is None or not (contents.packed or isolation.options.remove_padding):
            continue
        if trains_on_padding(batch, contents, host, loss):
            isolation.trains_on_padding = True
            continue
        changes, warnings = without_stray_labels(batch, contents, host, loss)
        batch.update(changes)
        for message in warnings:
            isolation.warn_once(message)


def _labelled(batches: list[Any]) -> Iterator[tuple[Any, Contents, HostCopies]]:
    batches = [
        each for each in batches if isinstance(each, MutableMapping) and any(map(each.__contains__, LABEL_NAMES))
    ]
    names = ("input_ids", "attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx", *LABEL_NAMES)
    host = HostCopies(*(batch.get(name) for batch in batches for name in names))  # one wait for all of them
    for batch in batches:
        has_dense_mask = getattr(batch.get("attention_mask"), "ndim", 2) != 2
        if has_dense_mask and "position_ids" not in batch:
            continue
        if contents := read_contents({**batch, "attention_mask": None} if has_dense_mask else batch, host):
            yield batch, contents, host


# Outputs.


def why_masked_tokens_matter(call: Call, request: Request) -> str | None:
    """In an encoder, a masked slot still sees the whole example. ColBERT puts [MASK] tokens there, and scores them."""
    model, ids = call.isolation.model, call.inputs.get("input_ids")
    returns_slots = request.is_body or not call.policy.why_needs_padded_batch
    if ids is None or not returns_slots or model.can_generate():
        return None
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    if pad is None or (call.host[ids][~call.contents.real] == pad).all():
        return None
    if any(getattr(module, "is_causal", None) is True for module in bodies(model)[-1].modules()):
        return None
    return f"its masked slots hold other tokens than the pad token ({pad}), so their outputs may be wanted"


def guard_outputs(call: Call, output: Any, is_checked: bool) -> None:
    """Watch the gradient of padded logits, and in a checked call that of all padded outputs. Each look costs a wait."""
    contents = call.contents
    if len(contents.slots) == contents.size or not torch.is_grad_enabled():
        return
    for path, tensor in tensors(output).items():
        if tensor.requires_grad and tensor.ndim == 3 and tensor.shape[:2] == contents.shape:
            are_logits = path == ("logits",) or tensor is call.logits
            if are_logits or is_checked:
                tensor.register_hook(_PaddingGradient(call.isolation, contents, are_logits))


class _PaddingGradient:
    def __init__(self, isolation: Isolation, contents: Contents, are_logits: bool) -> None:
        self.isolation, self.contents, self.are_logits = isolation, contents, are_logits

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        contents = self.contents
        sizes = torch.linalg.vector_norm(gradient.detach(), torch.inf, dim=2)
        is_read = ((sizes > 0) & sizes.isfinite()).cpu().numpy() & ~contents.real
        needs_padding = is_read & contents.padding_after
        needs_padding[:, -1] &= self.are_logits  # a hidden state there is that of the example's last token
        if needs_padding.any() and not contents.packed:
            raise PackingError(_TRAINS_ON_PADDING)
        if is_read.any():
            self.isolation.warn_once(_READS_A_COPY)
        padding = send(torch.from_numpy(~contents.real), gradient.device)
        return gradient.masked_fill(padding[..., None], 0) if self.are_logits else None


def zero_loss_without_targets(output: Any, labels: Any) -> None:
    """The mean over no targets is NaN, which would spoil the weights."""
    if torch.is_tensor(labels) and isinstance(output, dict) and torch.is_tensor(output.get("loss")):
        loss = output["loss"]
        no_targets = (labels[..., 1:] == IGNORE).all().to(loss.device)
        output["loss"] = loss.masked_fill(loss.isnan() & no_targets, 0)
