"""Taking a model's gradients in an experiment, in almost no memory and without touching the job's own.

Each weight's gradient is reduced to a *sketch* of 256 numbers as soon as it exists, and is then freed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from . import internals
from .devices import autocast
from .experiments import overridden

_SKETCH_SIDE = 16
_SKETCH_CHUNK = 1 << 22  # values of a gradient that are widened to fp32 at a time


class GradientSketches:
    """Sketches the gradients of the trained weights. A frozen model has none, so its norms and biases stand in."""

    def __init__(self, model: nn.Module, only_small: bool = False) -> None:
        floats = {name: weight for name, weight in model.named_parameters() if weight.is_floating_point()}
        trained = {name: weight for name, weight in floats.items() if weight.requires_grad}
        small = {name: weight for name, weight in (trained or floats).items() if len(internals.full_shape(weight)) == 1}
        self.watched = trained if trained and not only_small else small or trained or floats
        self.receivers = {id(weight): partial(self._add, index) for index, weight in enumerate(self.watched.values())}
        self._sketches: list[Tensor] = []
        self._signs = cache(_random_signs)

    def sketch_backward(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        """Run the backward pass of `loss`, within `substituted_weights`. Returns a sketch for each weight.

        It is a real `backward()`, because reentrant checkpointing does not work with `autograd.grad`.
        """
        self._sketches = [torch.zeros(_SKETCH_SIDE**2)] * len(self.watched)

        def take(weight: Any) -> None:
            """For a weight that got no stand-in: it is a tensor subclass, or a module holds its own reference."""
            gradient, weight.grad = weight.grad, None
            self.receivers[id(weight)](gradient)

        with gradients_set_aside([*self.watched.values(), *_leaves(loss)]), ExitStack() as stack:
            for weight in self.watched.values():
                if weight.requires_grad:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(take))
            if loss.requires_grad:
                loss.backward(retain_graph=retain_graph)
        self._signs.cache_clear()
        sketches, self._sketches = self._sketches, []
        return torch.stack(sketches)

    def _add(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None and self._sketches:
            self._sketches[index] = self._sketches[index] + self._sketch(gradient).cpu()

    def _sketch(self, gradient: Tensor) -> Tensor:
        """Fixed random projections. Sketches add up as gradients do, and lie about as far apart."""
        matrix = gradient.to_dense().reshape(-1, gradient.shape[-1] if gradient.ndim else 1)
        left, right = (self._signs(size, side).to(matrix.device).float() for side, size in enumerate(matrix.shape))
        rows = max(_SKETCH_CHUNK // matrix.shape[1], 1)
        with autocast(matrix.device, None):
            parts = [signs.T @ part.float() for signs, part in zip(left.split(rows), matrix.split(rows), strict=True)]
            return (torch.stack(parts).sum(0) @ right).flatten()


def _random_signs(size: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, (size, _SKETCH_SIDE), generator=generator, dtype=torch.int8) * 2 - 1


@contextmanager
def gradients_set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Afterwards each `.grad` is as it was. Meanwhile, hooks such as a fused optimiser's do not run."""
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


# Giving the modules stand-ins for their weights.


_IS_STAND_IN = "packing_is_stand_in"
_ORIGINAL = "packing_original"  # the attribute of an fp32 copy that holds the half-precision weight
_NOTHING = torch.empty(0)

Receiver = Callable[[Tensor], None]


def is_weight(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or hasattr(value, _IS_STAND_IN)


def is_half_precision(value: Any) -> bool:
    """A subclass, such as a quantised weight, is left to its own module."""
    return type(value) in (Tensor, nn.Parameter) and value.dtype in (torch.bfloat16, torch.float16)


@contextmanager
def substituted_weights(
    model: nn.Module, receivers: Mapping[int, Receiver], upcast: bool = False, for_backward: bool = True
) -> Iterator[None]:
    """Within it, a module that looks a weight up gets a stand-in, which lives only for that operation.

    So no gradient reaches `.grad`, or a hook of DDP's or of an optimiser's.

    Args:
        upcast: half-precision weights get an fp32 copy. Autograd saves the original, and widens it again when needed.
        receivers: by a weight's id, the function that takes its gradient. Other weights get no gradient.
        for_backward: without it, autograd saves only scalars, which are enough to take a loss apart.
    """
    anchor = torch.zeros((), requires_grad=True)

    def substitute(own_receivers: dict[str, Receiver | None], name: str, weight: Any) -> Any:
        is_widened, receiver = upcast and is_half_precision(weight), own_receivers.get(name)
        if type(weight) not in (Tensor, nn.Parameter):
            return weight
        if not (is_widened or receiver or weight.requires_grad):
            return weight
        copy = weight.detach().float() if is_widened else weight.detach()
        copy = _Diverted.apply(anchor, [copy], receiver) if receiver else copy
        setattr(copy, _IS_STAND_IN, True)
        if is_widened:
            setattr(copy, _ORIGINAL, weight.detach())
        return copy

    with ExitStack() as stack:
        for module in model.modules():
            for name in internals.WEIGHT_TABLES:
                if table := vars(module)[name]:
                    own_receivers = {key: receivers.get(id(weight)) for key, weight in table.items()}
                    stack.enter_context(
                        overridden([module], **{name: _WeightTable(table, partial(substitute, own_receivers))})
                    )
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack if for_backward else _drop, _unpack))
        yield


class _WeightTable(dict):
    """A module's table of weights, in which a lookup by name gives the stand-in. Writes reach the real table."""

    def __init__(self, real: dict[str, Any], substitute: Callable[[str, Any], Any]) -> None:
        super().__init__(real)
        self._real, self._substitute = real, substitute

    def __getitem__(self, name: str) -> Any:
        return self._substitute(name, self._real[name])

    def __setitem__(self, name: str, value: Any) -> None:
        value = getattr(value, _ORIGINAL, value)
        super().__setitem__(name, value)
        self._real[name] = value


class _Diverted(torch.autograd.Function):
    """A weight whose gradient goes to a function, and not to the parameter."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, weight: list[Tensor], receive: Receiver) -> Tensor:
        context.receive = receive
        return weight.pop()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        context.receive(gradient)
        return None, None, None


def _pack(tensor: Tensor) -> Any:
    original = getattr(internals.viewed_tensor(tensor), _ORIGINAL, None)
    return tensor.detach() if original is None else (original, tensor.shape, tensor.stride(), tensor.storage_offset())


def _drop(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.numel() == 1 else _NOTHING


def _unpack(saved: Any) -> Tensor:
    return saved[0].float().as_strided(*saved[1:]) if isinstance(saved, tuple) else saved
