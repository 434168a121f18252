"""A backward pass that keeps only a sketch of each gradient, and leaves the user's own gradients alone."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...models import internals
from ...reference import sketch


def trained_parameters(model: Any) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@contextmanager
def with_something_to_train(model: Any) -> Iterator[None]:
    """A frozen model has no gradients to compare, so its smallest parameters, the norms and biases, get some."""
    frozen = [] if trained_parameters(model) else [p for p in model.parameters() if p.is_floating_point()]
    thawed = [parameter for parameter in frozen if parameter.ndim == 1] or frozen
    for parameter in thawed:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in thawed:
            parameter.requires_grad_(False)


def sketch_backward(loss: Tensor, parameters: list[nn.Parameter]) -> Tensor:
    """One row for each parameter. Each gradient is freed as soon as it is complete.

    This is the real `backward()`, since reentrant checkpointing and FSDP work with no other.
    """
    empty = sketch(torch.zeros(1))
    sketches = [empty] * len(parameters)

    def take(index: int, parameter: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:
            whole = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient  # FSDP2 shards it
            sketches[index] = sketches[index] + sketch(whole).cpu()

    with gradients_set_aside([*parameters, *_leaves(loss)]), ExitStack() as stack:
        for index, parameter in enumerate(parameters):
            stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, index)))
        if loss.requires_grad:
            loss.backward()
        for index, parameter in enumerate(parameters):  # FSDP2 writes its gradients without calling the hooks
            take(index, parameter)
    return torch.stack(sketches)


@contextmanager
def gradients_set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Also suspends the hooks on finished gradients, which may be an optimiser that steps in the backward pass."""
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    saved = [(tensor, tensor.grad, dict(internals.accumulation_hooks(tensor))) for tensor in distinct]
    for tensor in distinct:
        tensor.grad = None
        internals.accumulation_hooks(tensor).clear()
    try:
        yield
    finally:
        for tensor, gradient, hooks in saved:
            tensor.grad = gradient
            internals.accumulation_hooks(tensor).update(hooks)


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """Every tensor that the backward pass would write a gradient to, in the model or outside it."""
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
