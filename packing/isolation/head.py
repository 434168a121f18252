"""The model's head and loss, which see the batch in its original shape, (B, T).

The body computed only the distinct tokens. In the batch's shape, a shared token is repeated for each example, and a
slot of padding holds a copy of the nearest real token. This file makes use of the repeats, and guards against the
copies.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..core.batch import (
    LABEL_NAMES,
    BatchContents,
    HostCopies,
    LossKind,
    read_contents,
    trains_on_padding,
    without_stray_labels,
)
from ..core.errors import PackingError
from ..core.segments import IGNORE
from ..models import internals
from ..models.anatomy import bodies
from ..models.devices import send
from ..models.experiments import is_experiment, overridden
from ..models.internals import Capability
from ..models.tensors import Gather, gather, map_leaves, tensors
from .call import Call, Layout, Request, current_scope
from .state import Isolation, Patch, isolations_in

# The projection and the loss are a large part of a step, so they too run once for each distinct token.


def patch_head(model: Any) -> None:
    head = model.get_output_embeddings()
    if head is None or DistinctHead.on(head) is not None or model in bodies(model):
        return
    DistinctHead(head)
    if model.can_generate() and internals.is_causal_lm_loss(loss := _loss_function(model)):
        model.loss_function = DistinctLoss(loss)


def _loss_function(model: Any) -> Any:
    """Without the warning that transformers logs for a model that names none."""
    with overridden([model], loss_type=getattr(model, "loss_type", None) or "ForCausalLM"):
        return model.loss_function


def _has_transformers_loss(model: Any) -> bool:
    loss = _loss_function(model)
    homes = (type(model).__module__, getattr(loss, "__module__", ""))
    return all(home.startswith(("transformers.", "torch.", "packing.")) for home in homes)


def hand_to_head(call: Call, layout: Layout, hidden: Any) -> None:
    """Remember the body's output, so that `DistinctHead` can recognise it if it arrives unchanged."""
    call.layout = call.hidden = call.logits = call.distinct_logits = None  # of an earlier run of the body
    if type(hidden) is Tensor and not layout.computes_every_slot and not call.policy.why_needs_padded_batch:
        call.layout, call.hidden, call.hidden_fingerprint = layout, hidden, _fingerprint(hidden)


def _fingerprint(tensor: Tensor) -> tuple:
    """The same for a tensor and for a view of all of it, until either is written to."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, _writes(tensor)


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else internals.write_counts([tensor])[0]


class DistinctHead(Patch):
    """Stands in for the head's `forward`. If it gets the body's output unchanged, it projects each token once."""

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
        if (may_want_only_the_loss or is_experiment()) and internals.has(Capability.LAZY_LOGITS):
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
    """Takes the place of the cache that a packed call does not fill, so that passing it back is an error."""

    PROBLEM = "This cache is from a call that autopack packed, and is empty. Pass use_cache=True there."

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self.PROBLEM)


class LazyLogits(Tensor):
    """Logits in the batch's shape, (B, T, V), which are copied from the distinct tokens only when read.

    A training step that takes the model's own loss never does. The copy would be its largest tensor: 2 GB for 8,192
    slots and a vocabulary of 128,000.
    """

    distinct: Tensor  # (N, V)
    entries: Tensor  # (B * T,): the distinct token in each slot

    @staticmethod
    def __new__(cls: Any, distinct: Tensor, entries: Tensor, shape: Any, dtype: torch.dtype) -> "LazyLogits":
        logits = internals.tensor_without_memory(cls, shape, dtype, distinct.device)
        logits.distinct, logits.entries = distinct, entries
        return logits

    @cached_property
    def dense(self) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            return self.distinct.index_select(0, self.entries).to(self.dtype).view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Accelerate casts every output of the model to fp32, and DDP clones them. Neither needs the values.
        if str(operator) in ("aten._to_copy.default", "aten.clone.default") and "dense" not in vars(args[0]):
            logits, dtype = args[0], kwargs.get("dtype", args[0].dtype)
            if dtype in (logits.dtype, torch.float32) and kwargs.get("device", logits.device) == logits.device:
                return cls(logits.distinct, logits.entries, logits.shape, dtype)
        args, kwargs = map_leaves(lambda _, leaf: leaf.dense if isinstance(leaf, cls) else leaf, (args, kwargs))
        return operator(*args, **kwargs)

    # These methods read a tensor's memory without calling an operator.

    def data_ptr(self) -> int:
        return self.dense.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.dense.untyped_storage()

    def tolist(self) -> list:
        return self.dense.tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


class LazyGather(torch.autograd.Function):
    """Links a `LazyLogits` into the autograd graph of the distinct tokens' logits."""

    @staticmethod
    def forward(ctx: Any, distinct: Tensor, entries: Tensor, batch_shape: tuple[int, int]) -> Tensor:
        ctx.shape, ctx.index = distinct.shape, entries
        ctx.set_materialize_grads(False)  # DDP sends None for an unused output, which would become a tensor of zeros
        return LazyLogits(distinct.detach(), entries, (*batch_shape, distinct.shape[1]), distinct.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if gradient is None else Gather.backward(ctx, gradient.flatten(0, 1))[0], None, None


# Padding. A loss that needs the outputs of padding must not get copies. If the labels show that it does, the batch runs
# unpacked. If only the gradient shows it, the backward pass is refused.


_LABELS_NEED_PADDING = "its padding has labels, so the loss needs its outputs. To skip it, set those labels to -100"
_READS_A_COPY = (
    "The loss reads padding before an example, or the last slot of a padded row. Padding is not computed, so the loss "
    "gets the output of the nearest real token, and no gradient passes through those logits. Leave padding out of your "
    "loss. With padding on the left, also set the label of each example's first token to -100."
)
_TRAINS_ON_PADDING = (
    "The loss depends on the padding after an example, which autopack has not computed, so no gradient was taken. "
    "Mask that padding in your loss. To train on it, pass the labels to the model, or call packing.restore(model)."
)


def _loss_kind(isolation: Isolation, is_own_loss: bool = False) -> LossKind | None:
    """What is known of the loss. None if the labels belong to whole rows, as a classifier's do."""
    model = isolation.model
    predicts_next, has_vocabulary = model.can_generate(), model.get_output_embeddings() is not None
    if isolation.policy and isolation.policy.why_needs_padded_batch and not predicts_next:
        return None
    classes = model.config.get_text_config().vocab_size if has_vocabulary else model.config.num_labels
    return LossKind(predicts_next, classes, is_known=_has_transformers_loss(model) and not is_own_loss)


def leave_out_stray_labels(call: Call) -> list[str]:
    """Mask them in `call.inputs` (see `core/batch`). Returns the warnings that are due if the call is then packed."""
    if (loss := _loss_kind(call.isolation)) is None:
        return []
    changes, warnings = without_stray_labels(call.inputs, call.contents, call.host, loss)
    call.inputs = {**call.inputs, **changes}
    return warnings


def why_labels_need_padding(call: Call) -> str | None:
    loss, contents = _loss_kind(call.isolation), call.contents
    is_foreseen = call.isolation.trains_on_padding and contents.padding_after.any()
    if is_foreseen or (loss and trains_on_padding(call.inputs, contents, call.host, loss)):
        return _LABELS_NEED_PADDING
    return None


@contextmanager
def labels_known_ahead(isolations: list[Isolation], batches: list[Any]) -> Iterator[None]:
    """Look at a step's labels, which a loss of the caller's own may never pass to the model."""
    loss = _loss_kind(isolations[0])
    needs_padding = loss is not None and any(trains_on_padding(*each, loss) for each in _labelled(batches))
    with overridden(isolations, trains_on_padding=needs_padding):
        yield


def before_trainer_counts(trainer: Any, batches: list[Any]) -> None:
    """Mask stray labels before Trainer counts them. With label smoothing, the model would never see them."""
    isolation = next(iter(isolations_in(trainer.model)), None)
    if isolation is None or isolation.removed:
        return
    is_own_loss = trainer.compute_loss_func or not trainer.compute_loss.__module__.startswith(("transformers.", "trl."))
    loss, isolation.trains_on_padding = _loss_kind(isolation, bool(is_own_loss)), False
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


def _labelled(batches: list[Any]) -> Iterator[tuple[Any, BatchContents, HostCopies]]:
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


def why_masked_tokens_matter(call: Call, request: Request) -> str | None:
    """In an encoder, a masked slot still sees the example. ColBERT puts [MASK] tokens there, and scores them."""
    model, ids = call.isolation.model, call.inputs.get("input_ids")
    returns_slots = request.is_body or not call.policy.why_needs_padded_batch
    if ids is None or not returns_slots or model.can_generate():
        return None
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    if pad is None or (call.host[ids][~call.contents.real] == pad).all():
        return None
    if any(getattr(module, "is_causal", None) is True for module in bodies(model)[-1].modules()):
        return None
    return f"its attention_mask is 0 on other tokens than the pad token ({pad}), so their outputs may be wanted"


def guard_padding(call: Call, output: Any, all_outputs: bool) -> None:
    """Watch for a gradient on the padding of the logits, or of `all_outputs`. Each look waits for a GPU."""
    contents = call.contents
    if len(contents.slots) == contents.size or not torch.is_grad_enabled():
        return
    for path, tensor in tensors(output).items():
        if tensor.requires_grad and tensor.ndim == 3 and tensor.shape[:2] == contents.shape:
            are_logits = path == ("logits",) or tensor is call.logits
            if are_logits or all_outputs:
                tensor.register_hook(_PaddingGradient(call.isolation, contents, are_logits))


class _PaddingGradient:
    """A hook that refuses a loss which trains on the padding after an example."""

    def __init__(self, isolation: Isolation, contents: BatchContents, are_logits: bool) -> None:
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
