"""One observed call of the job: what reached the model, and what came out."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..core.batch import Batch, to_device
from ..core.errors import PackingError
from ..core.segments import IGNORE
from ..isolation.state import is_isolated
from ..models import internals
from ..models.anatomy import (
    body_of,
    config_of,
    embeddings_of,
    head_of,
    is_plain,
    layers_of,
    special_tokens,
    uses_flash_attention,
    vocabulary_size,
)
from ..models.devices import autocast, autocast_dtype, input_device, raise_if_out_of_memory, uses_tf32, without_tf32
from ..models.experiments import all_random_states, overridden, preserved, reseed
from ..models.gradients import GradientSketches, is_half_precision, substituted_weights
from ..reference import other_order
from .job import Job

_LOGIT_COLUMNS = 1024  # of each token's logits, so that a long row takes little memory
_LAYER_COLUMNS = 64  # of each layer's output; enough to see it change
_LAYER_TOKENS = 4096  # the layers of a larger batch are not recorded
_CHUNK = 128  # tokens whose logits are held in fp32 at a time

Targets = NDArray[np.int64]  # (2, n): slots of the flattened batch, and a token that each is to predict


@dataclass
class Observation:
    """What one call gave. Tensors have one row for each slot of the flattened batch, and are on the CPU."""

    logits: Tensor = field(default_factory=torch.Tensor)  # every n-th column; hidden states if there is no head
    whole_logits: Tensor = field(default_factory=torch.Tensor)  # all columns, of the slots asked for
    scores: Tensor | None = None  # a classifier's logits, which belong to whole examples
    token_losses: dict[str, NDArray] = field(default_factory=dict)  # cross-entropy, for each set of targets asked for
    rerun_losses: dict[str, NDArray] = field(default_factory=dict)  # the same under `other_order`: their noise
    loss: Tensor | None = None  # without the experts' auxiliary loss
    has_auxiliary_loss: bool = False
    layers: dict[str, Tensor] = field(default_factory=dict)  # in the order that they ran
    inputs: Batch = field(default_factory=dict)  # what the model was called with
    autocast: torch.dtype | None = None
    dtype: torch.dtype = torch.float32  # of the logits as they were computed
    grad_enabled: bool = True
    is_random: bool = False  # it drew random numbers
    from_hidden: bool = False  # the call gave no logits for each token, so they were made from the last hidden states


@dataclass(frozen=True)
class Graph:
    """A call's results while their autograd graph is alive."""

    sources: list[Tensor]  # of each call of the model: the logits, or else the last hidden states
    loss: Tensor | None  # without the experts' auxiliary loss
    auxiliary_loss: Tensor | None
    weights: GradientSketches

    @cached_property
    def outputs(self) -> Tensor:
        """The sources, with one row for each slot."""
        rows = [source.flatten(0, -2) for source in self.sources]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def grad_wrt_outputs(self, loss: Tensor) -> Tensor | None:
        """The gradient of a loss with respect to `outputs`. None if the loss was computed from something else."""
        if not (loss.requires_grad and all(source.requires_grad for source in self.sources)):
            return None
        try:
            gradients = torch.autograd.grad(loss, self.sources, retain_graph=True, allow_unused=True)
        except RuntimeError as error:  # a head under reentrant checkpointing allows no partial backward pass
            raise_if_out_of_memory(error)
            return None
        if any(gradient is None for gradient in gradients):
            return None
        return torch.cat([gradient.flatten(0, -2) for gradient in gradients])


def observe(
    job: Job,
    batch: Mapping[str, Any],
    slots: int,
    *,
    seed: int = 0,
    from_hidden: bool = False,
    targets: Mapping[str, Targets] | None = None,
    whole: NDArray | None = None,
    backward: Callable[[Graph], None] | None = None,
) -> Observation:
    """Call the job with gradients on, as in training.

    Args:
        slots: how many the batch has.
        from_hidden: make the logits from the last hidden states, even if the call returns some.
        targets: to compute `token_losses` for.
        whole: the slots whose logits are kept whole.
        backward: is called where the backward pass would run. Without it, nothing is saved for one.
    """
    model = job.model
    batch = {name: value.clone() if torch.is_tensor(value) else value for name, value in batch.items()}
    batch = {name: widened(value) for name, value in batch.items()} if job.upcast else batch
    batch = to_device(batch, input_device(model))
    refuse_unsafe_inputs(model, {"input_ids": batch.get("input_ids")})
    weights = GradientSketches(model, job.only_small_gradients)
    recorder = _Recorder(job, batch)

    def finish(output: Any) -> None:
        graph = recorder.graph(output, slots, from_hidden, weights)
        if backward:
            backward(graph)
        else:
            recorder.keep(graph, targets or {}, whole)

    with ExitStack() as stack:
        stack.enter_context(preserved(model))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(
            substituted_weights(model, weights.receivers, job.upcast, for_backward=backward is not None)
        )
        if job.upcast:
            stack.enter_context(computing_in_fp32(model))
        recorder.attach(stack, layers=not backward)
        reseed(model, seed)
        before = all_random_states(model)
        job.step(batch, finish)
        recorder.run.is_random = before != all_random_states(model)
    return recorder.run


class _Recorder:
    def __init__(self, job: Job, batch: Batch) -> None:
        self.model, self.vocabulary, self.run = job.model, job.vocabulary, Observation(inputs=dict(batch))
        self.model_outputs: list[Any] = []
        self.hidden_states: list[Tensor] = []

    def attach(self, stack: ExitStack, layers: bool) -> None:
        model = self.model
        stack.enter_context(model.register_forward_pre_hook(self._on_call, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(lambda _, __, output: self.model_outputs.append(output)))
        stack.enter_context(embeddings_of(model).register_forward_hook(self._on_embedding))
        if not is_plain(model):
            stack.enter_context(body_of(model).register_forward_hook(self._on_body))
        names = {module: name for name, module in model.named_modules()}
        for part in (part for layer in layers_of(model) for part in (*layer.children(), layer)) if layers else ():
            stack.enter_context(part.register_forward_hook(partial(self._on_layer, names[part])))
        stack.callback(self.model_outputs.clear)
        stack.callback(self.hidden_states.clear)

    def _on_call(self, _: nn.Module, args: tuple, kwargs: Batch) -> None:
        inputs = {"input_ids": args[0], **kwargs} if args else dict(kwargs)
        refuse_unsafe_inputs(self.model, inputs, is_isolated(self.model))
        if not self.model_outputs:
            self.run.inputs = inputs

    def _on_body(self, _: nn.Module, __: Any, output: Any) -> None:
        self.hidden_states.append(output[0])

    def _on_embedding(self, _: nn.Module, __: Any, output: Tensor) -> None:
        if not self.model_outputs:
            self.run.autocast = autocast_dtype(output.device)
            self.run.grad_enabled = torch.is_grad_enabled()

    def _on_layer(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if name in self.run.layers or not torch.is_tensor(first) or first.ndim < 3 or not first.is_floating_point():
            return
        flat = first.detach().flatten(0, 1).flatten(1)
        if len(flat) <= _LAYER_TOKENS:
            self.run.layers[name] = _thinned(flat, _LAYER_COLUMNS)

    def graph(self, output: Any, slots: int, from_hidden: bool, weights: GradientSketches) -> Graph:
        """Find the outputs for each slot: in what the call returns, else in the model's logits, else in its body's."""
        own, hidden = _main_calls([logits_of(each) for each in self.model_outputs]), _main_calls(self.hidden_states)
        has_head = is_plain(self.model) or head_of(self.model) is not None
        candidates = [_main_calls([logits_of(output)]), own, hidden] if has_head and not from_hidden else [hidden]
        sizes = [sum(math.prod(source.shape[:-1]) for source in sources) for sources in candidates]
        if slots not in sizes:
            raise PackingError(
                f"The call gave logits for {max(sizes):,} of the batch's {slots:,} tokens. Return those of every token."
            )
        sources = candidates[sizes.index(slots)]
        self.run.from_hidden = sources is hidden
        if not has_head and own and own[0].ndim == 2:
            self.run.scores = torch.cat(own).detach().float().cpu()
        return Graph(sources, *self._without_auxiliary_loss(_loss(output)), weights)

    def _without_auxiliary_loss(self, loss: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The experts' load-balancing loss belongs to the whole batch, so no alone run can match it."""
        first = self.model_outputs[0] if self.model_outputs else None
        auxiliary = first.get("aux_loss") if isinstance(first, Mapping) else None
        if loss is None or not torch.is_tensor(auxiliary):
            return loss, None
        self.run.has_auxiliary_loss = True
        weight = getattr(config_of(self.model).get_text_config(), "router_aux_loss_coef", 0.0)
        if auxiliary.requires_grad and loss.requires_grad:
            (weight,) = torch.autograd.grad(loss, auxiliary, retain_graph=True, materialize_grads=True)
        return loss - weight * auxiliary, auxiliary

    @torch.no_grad()
    def keep(self, graph: Graph, targets: Mapping[str, Targets], whole: NDArray | None) -> None:
        run, head = self.run, head_of(self.model)
        run.loss = None if graph.loss is None else graph.loss.detach().cpu().reshape(())
        kept = torch.from_numpy(np.isin(np.arange(len(graph.outputs)), [] if whole is None else whole))
        thinned, wholes = [], []
        for start in range(0, len(graph.outputs), _CHUNK):
            logits = graph.outputs[start : start + _CHUNK]
            if run.from_hidden and head is not None:
                with autocast(logits.device, run.autocast):
                    logits = head(logits)
            run.dtype = run.autocast or logits.dtype
            thinned.append(_thinned(logits, _LOGIT_COLUMNS))
            wholes.append(logits[kept[start : start + _CHUNK]].float().cpu())
            if targets and (head is not None or not run.from_hidden) and logits.shape[1] >= self.vocabulary.size:
                self._add_token_losses(logits.float(), start, targets)
        run.logits, run.whole_logits = torch.cat(thinned), torch.cat(wholes)

    def _add_token_losses(self, logits: Tensor, start: int, targets: Mapping[str, Targets]) -> None:
        for stored, order in ((self.run.token_losses, nullcontext()), (self.run.rerun_losses, other_order())):
            with order:
                log_probabilities = logits.log_softmax(-1)
            for name, (slots, tokens) in targets.items():
                here = (slots >= start) & (slots < start + len(logits))
                known = tokens[here].clip(max=logits.shape[1] - 1)
                losses = stored.setdefault(name, np.zeros(len(slots)))
                losses[here] = -log_probabilities[slots[here] - start, known].cpu().numpy()


def _thinned(values: Tensor, columns: int) -> Tensor:
    """A copy of every n-th column. A view would keep all the columns in memory."""
    step = math.ceil(values.shape[1] / columns)
    return values[:, ::step].to("cpu", torch.float32, copy=True)


def _main_calls(results: list[Any]) -> list[Tensor]:
    """A step may call the model several times. Calls with gradients count; one for a metric does not."""
    tensors = [result for result in results if result is not None]
    return [tensor for tensor in tensors if tensor.requires_grad] or tensors[:1]


def logits_of(output: Any) -> Tensor | None:
    if isinstance(output, tuple | list):
        return next((found for found in map(logits_of, output) if found is not None), None)
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    return found if torch.is_tensor(found) and found.ndim >= 2 else None


def _loss(output: Any) -> Tensor | None:
    if isinstance(output, tuple | list):
        return next((each for each in output if torch.is_tensor(each) and each.ndim == 0), None)
    found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return found if torch.is_tensor(found) and found.numel() == 1 and found.ndim < 2 else None


def refuse_unsafe_inputs(model: Any, inputs: Mapping[str, Any], is_isolated: bool = False) -> None:
    _refuse_unknown_tokens(model, inputs)
    if not uses_flash_attention(model):
        return
    mask, tokens = inputs.get("attention_mask"), inputs.get("input_ids")
    isolate_takes_over = is_isolated and inputs.get("cu_seq_lens_q") is not None
    if torch.is_tensor(mask) and mask.ndim > 2 and not isolate_takes_over:
        raise PackingError("Flash attention cannot take a 4D mask, so this was not run. Use sdpa, or drop the mask.")
    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        if inputs.get(name) is not None and tokens is not None:
            offsets = np.asarray(torch.as_tensor(inputs[name]).cpu()).ravel()
            if offsets.min() < 0 or offsets.max() > tokens.numel() or (np.diff(offsets) < 0).any():
                raise PackingError(f"{name} points outside the batch, so flash attention was not run on it.")


def _refuse_unknown_tokens(model: Any, inputs: Mapping[str, Any]) -> None:
    size = max(getattr(embeddings_of(model), "num_embeddings", 0), vocabulary_size(model))
    for name in ("input_ids", "labels", "shift_labels"):
        values = inputs.get(name)
        if not torch.is_tensor(values) or values.is_floating_point():
            continue
        outside = set(values[(values < 0) | (values >= size)].tolist())
        # A model replaces its image tokens before it embeds them, so their ids may lie past the vocabulary.
        outside -= set(special_tokens(model)) if name == "input_ids" else {IGNORE}
        if outside:
            raise PackingError(
                f"The batch's {name} hold {min(outside)}, and the model knows {size:,} tokens. "
                f"Use the model's own tokenizer, and {IGNORE} for labels without a loss."
            )


# Keeping a call in fp32, once its weights are: no autocast, no TF32, and no half-precision inputs.


@contextmanager
def computing_in_fp32(model: Any) -> Iterator[None]:
    device, body = input_device(model), body_of(model)
    with ExitStack() as stack:
        stack.enter_context(autocast(device, None))
        stack.enter_context(_autocast_ignored())
        if uses_tf32(device):
            stack.enter_context(without_tf32())
        if uses_flash_attention(model):
            stack.enter_context(_narrow_only_in_attention(model))
        for module in model.modules():
            if change := internals.without_fsdp_casts(module):
                stack.enter_context(overridden(change[:1], **change[1]))
            if module is body or internals.has_pre_hooks(module):  # a hook may put a narrow mask in
                stack.enter_context(module.register_forward_pre_hook(_widen_inputs, with_kwargs=True))
        yield


def widened(value: Any) -> Any:
    return value.float() if is_half_precision(value) else value


def _widen_inputs(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return tuple(map(widened, args)), {name: widened(value) for name, value in kwargs.items()}


def _autocast_ignored() -> Any:
    """The job's own code enters autocast, so switching it off from outside is not enough."""
    switch: Any = torch.set_autocast_enabled
    thread = threading.get_ident()

    def switch_off(*args: Any) -> None:
        switch(*args[:-1], args[-1] and threading.get_ident() != thread)

    return overridden([torch], set_autocast_enabled=switch_off)


@contextmanager
def _narrow_only_in_attention(model: Any) -> Iterator[None]:
    """Flash attention has no fp32, and another kernel would find other boundaries. So it stays, with its noise."""
    name = str(internals.own_attention_implementation(config_of(model)))
    functions = internals.require("transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS", "Checking flash attention")
    attend = functions[name]

    def narrowly(module: nn.Module, *args: Any, **kwargs: Any) -> tuple:
        output, *rest = attend(module, *(tensor.bfloat16() for tensor in args[:3]), *args[3:], **kwargs)
        return output.float(), *rest

    functions[name] = narrowly
    try:
        yield
    finally:
        del functions[name]
        if functions.get(name) is not attend:
            functions[name] = attend
