"""A backward pass that keeps only a sketch of each gradient, and leaves the user's own gradients alone."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...models import internals
from ...reference import sketch


class Weights:
    """Those whose gradients are compared. A frozen model has none, so its norms and biases get some."""

    def __init__(self, model: nn.Module, only_small: bool) -> None:
        floats = {name: weight for name, weight in model.named_parameters() if weight.is_floating_point()}
        trained = {name: weight for name, weight in floats.items() if weight.requires_grad}
        small = {name: weight for name, weight in (trained or floats).items() if len(internals.full_shape(weight)) == 1}
        self.watched = trained if trained and not only_small else small or trained or floats
        self.receivers = {id(weight): partial(self._add, index) for index, weight in enumerate(self.watched.values())}
        self._sketches: list[Tensor] = []

    def sketch_backward(self, loss: Tensor) -> Tensor:
        """One row for each weight. This is the real `backward()`, as reentrant checkpointing works with no other."""
        self._sketches = [sketch(torch.zeros(1))] * len(self.watched)

        def take(weight: Any) -> None:
            gradient, weight.grad = weight.grad, None
            self.receivers[id(weight)](gradient)

        with _gradients_set_aside([*self.watched.values(), *_leaves(loss)]), ExitStack() as stack:
            for weight in self.watched.values():
                if weight.requires_grad:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(take))
            if loss.requires_grad:
                loss.backward()
        return torch.stack(self._sketches)

    def _add(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None and self._sketches:
            self._sketches[index] = self._sketches[index] + sketch(gradient).cpu()


@contextmanager
def _gradients_set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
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
