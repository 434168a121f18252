"""The rule for padding.

A slot whose `attention_mask` is 0 is not computed. It returns a copy of the nearest real token of its row (see
`Layout`), so a reader of the first or last slot gets the example's first or last token. Its logits pass no gradient,
so a label there trains nothing, whoever computes the loss, and a loss that depends on padding gets a warning. Where
the model can see the labels, `batch/labels` takes the stray ones out of the loss's value and count too.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...batch.contents import Contents, HostCopies
from ...batch.labels import Loss, without_stray_labels
from ...devices import send
from ...models.parts import bodies
from ...models.trees import tensors
from ...segments import IGNORE
from ..policy import Isolation
from .call import Call
from .head import has_transformers_loss
from .inputs import Request

_IS_READ = (
    "The loss depends on padded slots. They hold a copy of the nearest real token, and their logits pass no gradient, "
    "so the loss is not that of the untouched model. Mask them in your loss, and with them the label of each first "
    "token after left padding. To train on them, call packing.restore(model)."
)


def apply_to_labels(
    isolation: Isolation, inputs: Mapping[str, Any], contents: Contents, host: HostCopies, is_own_loss: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """`without_stray_labels` for this model. `is_own_loss` says that the caller will compute the loss."""
    model = isolation.model
    predicts_next, has_vocabulary = model.can_generate(), model.get_output_embeddings() is not None
    scores_whole_rows = isolation.policy and isolation.policy.why_needs_padded_batch and not predicts_next
    if scores_whole_rows:
        return {}, []
    classes = model.config.get_text_config().vocab_size if has_vocabulary else model.config.num_labels
    loss = Loss(predicts_next, classes, is_known=has_transformers_loss(model) and not is_own_loss)
    return without_stray_labels(inputs, contents, host, loss)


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


def guard_outputs(call: Call, output: Any, warns: bool) -> None:
    """Stop the gradient of padded logits. With `warns`, which costs a wait, also look for readers of any padding."""
    contents = call.contents
    if len(contents.slots) == contents.size or not torch.is_grad_enabled():
        return
    for path, tensor in tensors(output).items():
        if tensor.requires_grad and tensor.ndim == 3 and tensor.shape[:2] == contents.shape:
            blocks = path == ("logits",) or tensor is call.logits
            if blocks or warns:
                tensor.register_hook(_PaddingGradient(call.isolation, contents, blocks, warns))


class _PaddingGradient:
    def __init__(self, isolation: Isolation, contents: Contents, blocks: bool, warns: bool) -> None:
        self.isolation, self.contents, self.blocks, self.warns = isolation, contents, blocks, warns

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        padding = send(torch.from_numpy(~self.contents.real), gradient.device)
        if self.warns and (torch.linalg.vector_norm(gradient, torch.inf, dim=2)[padding] > 0).any():
            self.isolation.warn_once(_IS_READ)
        return gradient.masked_fill(padding[..., None], 0) if self.blocks else None


def zero_loss_without_targets(output: Any, labels: Any) -> None:
    """The mean over no targets is NaN, which would spoil the weights."""
    if torch.is_tensor(labels) and isinstance(output, dict) and torch.is_tensor(output.get("loss")):
        loss = output["loss"]
        no_targets = (labels[..., 1:] == IGNORE).all().to(loss.device)
        output["loss"] = loss.masked_fill(loss.isnan() & no_targets, 0)
