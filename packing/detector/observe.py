"""One observed call of the set-up: what reached the model, and what came out."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..batch import Batch, to_device
from ..errors import PackingError
from ..models.properties import input_device
from ..models.state import preserved
from .guards import refuse_unsafe_inputs
from .subject import Subject, reseed

_LOGIT_COLUMNS = 1024  # of each token's logits, so that a long row takes little memory
_LAYER_COLUMNS = 64  # of each layer's output; enough to see it change
_LAYER_TOKENS = 4096  # the layers of a larger batch are not recorded
_NOTHING = torch.empty(0)
_CHUNK = 128  # tokens whose logits are held in fp32 at a time


@dataclass
class Run:
    """Tensors have one row for each token of the flattened batch, and are on the CPU."""

    logits: Tensor = field(default_factory=torch.Tensor)  # every n-th column; hidden states if there is no head
    whole_logits: Tensor = field(default_factory=torch.Tensor)  # all columns, of the places asked for
    token_losses: dict[str, Tensor] = field(default_factory=dict)  # cross-entropy, for each set of targets asked for
    loss: Tensor | None = None  # without the experts' auxiliary loss
    has_auxiliary_loss: bool = False
    layers: dict[str, Tensor] = field(default_factory=dict)  # in the order that they ran
    inputs: Batch = field(default_factory=dict)  # what the model was called with
    autocast: torch.dtype | None = None
    dtype: torch.dtype = torch.float32  # of the logits as they were computed
    grad_enabled: bool = True
    from_hidden: bool = False  # the call gave no logits, so they were made from the last hidden states


@dataclass(frozen=True)
class Graph:
    """A call's results while their graph is alive."""

    sources: list[Tensor]  # of each call of the model: the logits, or the last hidden states if `from_hidden`
    loss: Tensor | None  # without the experts' auxiliary loss
    from_hidden: bool

    @cached_property
    def outputs(self) -> Tensor:
        """The sources, with one row for each token."""
        rows = [source.flatten(0, -2) for source in self.sources]
        return rows[0] if len(rows) == 1 else torch.cat(rows)


def observe(
    subject: Subject,
    batch: Mapping[str, Any],
    *,
    seed: int = 0,
    from_hidden: bool = False,
    targets: Mapping[str, np.ndarray] | None = None,
    whole: np.ndarray | None = None,
    backward: Callable[[Graph], None] | None = None,
) -> Run:
    """Call the set-up with gradients on, as in training.

    Args:
        from_hidden: make the logits from the last hidden states, even if the call returns some.
        targets: sets of next tokens, one for each place, to compute `token_losses` for.
        whole: the places whose logits are kept whole.
        backward: is called where the backward pass would run. Without it, nothing is saved for one.
    """
    model, device = subject.model, input_device(subject.model)
    batch = {name: value.clone() if torch.is_tensor(value) else value for name, value in batch.items()}
    batch = to_device(batch, device)
    refuse_unsafe_inputs(model, {name: batch.get(name) for name in ("input_ids", "labels")})
    recorder = _Recorder(model, batch)

    def finish(output: Any) -> None:
        graph = recorder.graph(output, from_hidden)
        if backward:
            backward(graph)
        else:
            recorder.keep(graph, targets or {}, whole)

    with ExitStack() as stack:
        stack.enter_context(preserved(model))
        stack.enter_context(torch.enable_grad())
        if not backward:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_only_scalars, lambda saved: saved))
        recorder.attach(stack, layers=not backward)
        reseed(model, seed)
        subject.step(batch, finish)
    return recorder.run


def _only_scalars(tensor: Tensor) -> Tensor:
    """What is saved for a backward pass that will not run. Scalars are needed to take the loss apart."""
    return tensor.detach() if tensor.numel() == 1 else _NOTHING


class _Recorder:
    def __init__(self, model: Any, batch: Batch) -> None:
        self.model, self.run = model, Run(inputs=dict(batch))
        self.model_outputs: list[Any] = []
        self.hidden_states: list[Tensor] = []

    def attach(self, stack: ExitStack, layers: bool) -> None:
        model = self.model
        stack.enter_context(model.register_forward_pre_hook(self._on_call, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(lambda _, __, output: self.model_outputs.append(output)))
        stack.enter_context(body_of(model).register_forward_hook(self._on_body))
        stack.enter_context(model.get_input_embeddings().register_forward_hook(self._on_embedding))
        for name, module in decoder_modules(model).items() if layers else ():
            stack.enter_context(module.register_forward_hook(partial(self._on_layer, name)))
        stack.callback(self.model_outputs.clear)
        stack.callback(self.hidden_states.clear)

    def _on_call(self, _: nn.Module, args: tuple, kwargs: Batch) -> None:
        inputs = {"input_ids": args[0], **kwargs} if args else dict(kwargs)
        refuse_unsafe_inputs(self.model, inputs)
        if not self.model_outputs:
            self.run.inputs = inputs

    def _on_body(self, _: nn.Module, __: Any, output: Any) -> None:
        self.hidden_states.append(output[0])

    def _on_embedding(self, _: nn.Module, __: Any, output: Tensor) -> None:
        if not self.model_outputs:
            kind = output.device.type
            self.run.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            self.run.grad_enabled = torch.is_grad_enabled()

    def _on_layer(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if name in self.run.layers or not torch.is_tensor(first) or first.ndim < 3 or not first.is_floating_point():
            return
        flat = first.detach().flatten(0, 1).flatten(1)
        if len(flat) <= _LAYER_TOKENS:
            self.run.layers[name] = _thinned(flat, _LAYER_COLUMNS)

    def graph(self, output: Any, from_hidden: bool) -> Graph:
        logits = _main_calls([_logits(output)]) or _main_calls([_logits(each) for each in self.model_outputs])
        self.run.from_hidden = from_hidden or not logits or self.model.get_output_embeddings() is None
        sources = _main_calls(self.hidden_states) if self.run.from_hidden else logits
        if not sources:
            raise PackingError("The forward call returned no logits. Return the model's output.")
        return Graph(sources, self._without_auxiliary_loss(_loss(output)), self.run.from_hidden)

    def _without_auxiliary_loss(self, loss: Tensor | None) -> Tensor | None:
        """The experts' load-balancing loss belongs to the whole batch, so no alone run can match it."""
        first = self.model_outputs[0] if self.model_outputs else None
        auxiliary = first.get("aux_loss") if isinstance(first, Mapping) else None
        if loss is None or not torch.is_tensor(auxiliary):
            return loss
        self.run.has_auxiliary_loss = True
        if not (auxiliary.requires_grad and loss.requires_grad):
            return loss - getattr(self.model.config.get_text_config(), "router_aux_loss_coef", 0.0) * auxiliary
        (weight,) = torch.autograd.grad(loss, auxiliary, retain_graph=True, allow_unused=True)
        return loss if weight is None else loss - weight * auxiliary

    @torch.no_grad()
    def keep(self, graph: Graph, targets: Mapping[str, np.ndarray], whole: np.ndarray | None) -> None:
        run, head = self.run, self.model.get_output_embeddings()
        run.loss = None if graph.loss is None else graph.loss.detach().cpu().reshape(())
        size = len(graph.outputs)
        targets = {name: ids for name, ids in targets.items() if len(ids) == size and head is not None}
        kept = torch.from_numpy(np.isin(np.arange(size), [] if whole is None else whole))
        thinned, wholes, losses = [], [], {name: list[Tensor]() for name in targets}
        for start in range(0, size, _CHUNK):
            part = slice(start, start + _CHUNK)
            logits = graph.outputs[part]
            if graph.from_hidden and head is not None:
                with torch.autocast(logits.device.type, run.autocast, enabled=bool(run.autocast)):
                    logits = head(logits)
            run.dtype = run.autocast or logits.dtype
            thinned.append(_thinned(logits, _LOGIT_COLUMNS))
            wholes.append(logits[kept[part]].float().cpu())
            log_probabilities = logits.float().log_softmax(-1) if targets else logits
            for name, ids in targets.items():
                wanted = torch.from_numpy(ids[part]).long().to(logits.device)
                losses[name].append(functional.nll_loss(log_probabilities, wanted, reduction="none").cpu())
        run.logits, run.whole_logits = torch.cat(thinned), torch.cat(wholes)
        run.token_losses = {name: torch.cat(parts) for name, parts in losses.items()}


def body_of(model: Any) -> nn.Module:
    """The innermost transformers model that holds the embeddings."""
    embeddings = model.get_input_embeddings()
    models = [module for module in model.modules() if "config" in vars(module) and module is not embeddings]
    return [module for module in models if embeddings in module.modules()][-1]


def decoder_modules(model: Any) -> dict[str, nn.Module]:
    """The decoder layers and their parts."""
    names = {module: name for name, module in model.named_modules()}
    return {names[part]: part for layer in decoder_layers(model) for part in (*layer.children(), layer)}


def decoder_layers(model: Any) -> list[nn.Module]:
    stacks = [module for module in body_of(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))


def _thinned(values: Tensor, columns: int) -> Tensor:
    """A copy of every n-th column. A view would keep all the columns in memory."""
    step = math.ceil(values.shape[1] / columns)
    return values[:, ::step].to("cpu", torch.float32, copy=True)


def _main_calls(results: list[Any]) -> list[Tensor]:
    """A step may run its batch in parts, which all count, or again without gradients for a metric, which does not."""
    tensors = [result for result in results if result is not None]
    return [tensor for tensor in tensors if tensor.requires_grad] or tensors[:1]


def _logits(output: Any) -> Tensor | None:
    if isinstance(output, tuple | list):
        return next((found for found in map(_logits, output) if found is not None), None)
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    return found if torch.is_tensor(found) and found.ndim >= 2 else None


def _loss(output: Any) -> Tensor | None:
    if isinstance(output, tuple | list) and output:
        output = output[0]
    found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return found if torch.is_tensor(found) and found.numel() == 1 else None
