"""Lending a model its weights in fp32, and diverting their gradients, in next to no memory.

Each time a module looks a weight up, it gets a wide copy that lives only for that operation. Where autograd would save
the copy, it saves the original.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from . import internals
from .state import overridden

_ORIGINAL = "packing_original"  # on a wide copy
_NOTHING = torch.empty(0)

Receiver = Callable[[Tensor], None]


def is_narrow(value: Any) -> bool:
    """A subclass, such as a quantised weight, is left to its own module."""
    return type(value) in (Tensor, nn.Parameter) and value.dtype in (torch.bfloat16, torch.float16)


@contextmanager
def lent(model: nn.Module, widens: bool, receivers: Mapping[int, Receiver], for_backward: bool) -> Iterator[None]:
    """
    Args:
        receivers: by a weight's id, what takes its gradient if that cannot go to its `.grad`. Other weights get none.
        for_backward: without it, autograd saves only scalars, which are enough to take a loss apart.
    """
    anchor = torch.zeros((), requires_grad=True)
    # With several ranks, the hooks of FSDP, DDP or DeepSpeed must not see a gradient.
    is_alone = not (distributed.is_available() and distributed.is_initialized())

    def lend(own_receivers: dict[str, Receiver | None], name: str, weight: Any) -> Any:
        is_widened, receiver = widens and is_narrow(weight), own_receivers.get(name)
        if type(weight) not in (Tensor, nn.Parameter):
            return weight
        if not is_widened and ((weight.requires_grad and is_alone) if receiver else not weight.requires_grad):
            return weight
        copy = weight.detach().float() if is_widened else weight.detach()
        copy = _Diverted.apply(anchor, [copy], receiver) if receiver else copy
        if is_widened:
            setattr(copy, _ORIGINAL, weight.detach())
        return copy

    with ExitStack() as stack:
        for module in model.modules():
            for name in internals.WEIGHT_TABLES:
                if table := vars(module)[name]:
                    own_receivers = {key: receivers.get(id(weight)) for key, weight in table.items()}
                    stack.enter_context(overridden([module], **{name: _Table(table, partial(lend, own_receivers))}))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack if for_backward else _drop, _unpack))
        yield


class _Table(dict):
    """A module's table of weights. Only looking one up by name gives what is lent; FSDP's writes reach the real one."""

    def __init__(self, real: dict[str, Any], lend: Callable[[str, Any], Any]) -> None:
        super().__init__(real)
        self._real, self._lend = real, lend

    def __getitem__(self, name: str) -> Any:
        return self._lend(name, self._real[name])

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
