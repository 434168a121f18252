"""The set-up under test, and one observed call of its model."""

import copy
import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..batch import Batch, to_device
from ..errors import PackingError
from ..models.properties import input_device
from ..models.state import preserved
from .probes import Probe

_COLUMNS = 64  # of each layer's output; enough to see it change
_LOGITS = 1024  # columns kept of a long probe's logits


def call_model(model: Any, batch: Batch) -> Any:
    return model(**batch)


@dataclass(frozen=True)
class Subject:
    model: Any
    collate: Callable[[list[Probe]], Any]
    forward: Callable[[Any, Batch], Any] = call_model
    eos: int | None = None
    longest: int | None = None  # it is known not to take longer examples
    equal_examples: bool = False  # its loss is meant to weigh examples equally
    prompts: bool = True  # its data has a way to mask them

    def batch(self, probes: list[Probe]) -> Any:
        _seed(self.model, 0)
        return self.collate(copy.deepcopy(probes))

    def run(self, batch: Mapping[str, Any], **options: Any) -> "Run":
        return observe(self.model, self.forward, batch, **options)


@dataclass
class Run:
    """Tensors have one row for each token of the flattened batch."""

    logits: Tensor = field(default_factory=torch.Tensor)
    loss: float | None = None
    aux_loss: float | None = None
    layers: dict[str, Tensor] = field(default_factory=dict)  # in the order that they ran
    inputs: Batch = field(default_factory=dict)  # what the model was called with
    autocast: torch.dtype | None = None
    from_hidden: bool = False  # the call gave no logits, so they were made from the last hidden states
    embeddings: list[Tensor] = field(default_factory=list)  # only with `graph`


def observe(
    model: Any,
    forward: Callable[[Any, Batch], Any],
    batch: Mapping[str, Any],
    *,
    seed: int = 0,
    graph: bool = False,
    from_hidden: bool = False,
    whole: bool = False,
) -> Run:
    """Call the model with gradients on, as in training. Unless `graph`, nothing is kept for a backward pass.

    The logits of a long batch are `thinned`, unless `whole`.
    """
    run, last = Run(), dict[str, Any]()
    device = input_device(model)
    batch = {
        name: value.clone() if torch.is_tensor(value) else value for name, value in to_device(batch, device).items()
    }
    run.inputs = dict(batch)

    def on_call(_: nn.Module, args: tuple, kwargs: Batch) -> None:
        run.inputs = {**({"input_ids": args[0]} if args else {}), **kwargs}

    def on_embedding(_: nn.Module, __: Any, output: Tensor) -> Tensor | None:
        run.autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        if graph:
            run.embeddings.append(output.detach().requires_grad_())
        return run.embeddings[-1].clone() if graph else None

    def on_layer(name: str, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if torch.is_tensor(first) and first.ndim >= 3 and first.is_floating_point():
            flat = first.detach().flatten(0, 1).flatten(1)
            run.layers.setdefault(name, flat[:, :: max(flat.shape[1] // _COLUMNS, 1)].float().cpu())

    with ExitStack() as stack:
        stack.enter_context(preserved(model))
        stack.enter_context(torch.enable_grad())
        if not graph:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
        body = _body(model)
        stack.enter_context(model.register_forward_pre_hook(on_call, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(lambda _, __, output: last.update(model=output)))
        stack.enter_context(body.register_forward_hook(lambda _, __, output: last.update(body=output)))
        stack.enter_context(model.get_input_embeddings().register_forward_hook(on_embedding))
        for name, module in watched_modules(model).items():
            stack.enter_context(module.register_forward_hook(lambda _, __, out, name=name: on_layer(name, out)))
        _seed(model, seed)
        output = forward(model, batch)

        logits = _logits(output) if _logits(output) is not None else _logits(last.get("model"))
        run.from_hidden = from_hidden or logits is None
        if run.from_hidden and "body" not in last:
            raise PackingError("The forward call returned no logits. Return the model's output.")
        logits = model.get_output_embeddings()(last["body"][0]) if run.from_hidden else logits
    assert logits is not None
    logits = logits.flatten(0, -2)
    logits = thinned(logits) if len(logits) > 256 and not whole else logits
    run.logits = logits.float() if graph else logits.detach().float().cpu().contiguous()
    run.loss, run.aux_loss = _scalar(output, "loss"), _scalar(last.get("model"), "aux_loss")
    return run


def thinned(logits: Tensor) -> Tensor:
    """Every n-th column, so that a long probe's logits take little memory. Thinning twice changes nothing."""
    return logits[:, :: -(-logits.shape[1] // _LOGITS)]


def watched_modules(model: Any) -> dict[str, nn.Module]:
    """The decoder layers and their parts."""
    names = {module: name for name, module in model.named_modules()}
    stacks = [module for module in _body(model).modules() if isinstance(module, nn.ModuleList)]
    layers: Any = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[])
    return {names[part]: part for layer in layers for part in (*layer.children(), layer)}


def _body(model: Any) -> nn.Module:
    """The innermost transformers model that holds the embeddings."""
    embeddings = model.get_input_embeddings()
    return [m for m in model.modules() if "config" in vars(m) and embeddings in m.modules() and m is not embeddings][-1]


def _logits(output: Any) -> Tensor | None:
    if isinstance(output, tuple | list):
        return next((found for found in map(_logits, output) if found is not None), None)
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    return found if torch.is_tensor(found) and found.ndim >= 2 else None


def _scalar(output: Any, name: str) -> float | None:
    if name == "loss" and isinstance(output, tuple | list) and output:
        output = output[0]
    found = output.get(name) if isinstance(output, Mapping) else getattr(output, name, output)
    return float(found.detach()) if torch.is_tensor(found) and found.numel() == 1 else None


def _seed(model: Any, seed: int) -> None:
    """Without this, dropout and shuffling collators would look like leaks."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for index in {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}:
        torch.cuda.default_generators[index].manual_seed(seed)
