"""Counting what a step on meta tensors would cost a GPU and its host."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakTensorKeyDictionary

_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "resize_")
_GATHERS = ("index", "index_select", "gather", "embedding")  # they read only what they write
_SCATTERS = ("index_add_", "index_put_", "scatter_add_")  # they change only the entries that they are given
_LOSSES = ("nll_loss_forward", "nll_loss_backward")  # they read one value of their first inputs for each token
# Python calls in these modules are made only because the step is being counted.
_COUNTERS_OWN = (__name__, f"{__package__}.steps", "torch._library.simple_registry", "torch.utils.weak")


@dataclass
class Counts:
    operators: Counter[str] = field(default_factory=Counter)
    custom_operators: int = 0  # those that are written in Python
    python_calls: int = 0
    bytes_moved: Counter[str] = field(default_factory=Counter)  # by operator, without matrix products and attention
    waits: int = 0  # for a value from the device
    idle_calls: int = 0  # Python calls from a wait to the first layer's work, while the device has nothing to do


class StepCounter(TorchDispatchMode):
    """The meta device stands for the GPU.

    Meta tensors hold no values, and a step must read its batch. So each tensor that came from the CPU, or was
    computed from such tensors alone, has its values kept here. Reading them back counts as a wait.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self._values = WeakTensorKeyDictionary()
        self._device_is_idle = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch wraps each operator in Python calls that a real step does not make."""
        return False

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        self.counts = Counts()
        sys.setprofile(self._on_python_event)
        try:
            yield self.counts
        finally:
            sys.setprofile(None)

    def _on_python_event(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_globals.get("__name__") not in _COUNTERS_OWN:
            self.counts.python_calls += 1
            self.counts.idle_calls += self._device_is_idle

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a tensor subclass goes first, and the operators that it calls are counted
        profiler = sys.getprofile()
        sys.setprofile(None)  # meta kernels are written in Python, and a GPU's are not
        try:
            result = self._run(operator, args, kwargs or {})
            self._count(operator, _tensors((args, kwargs)), _tensors(result))
            return result
        finally:
            sys.setprofile(profiler)

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = _tensors((args, kwargs))
        device = kwargs.get("device")
        reads_a_value = operator is torch.ops.aten._local_scalar_dense.default
        leaves_the_device = reads_a_value or (device is not None and device.type == "cpu")
        if leaves_the_device and any(tensor.is_meta for tensor in inputs):
            self.counts.waits += 1
            self._device_is_idle = True
            return self._on_values(operator, args, kwargs)

        result = operator(*args, **kwargs)
        is_known = all(not tensor.is_meta or tensor in self._values for tensor in inputs)
        if is_known and isinstance(result, Tensor) and result.is_meta and not result.is_floating_point():
            self._values[result] = self._on_values(operator, args, kwargs)
        return result

    def _on_values(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda tensor: self._values.get(tensor, tensor), (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        return operator(*args, **kwargs)

    def _count(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = operator.overloadpacket.__name__
        self.counts.operators[name] += 1
        self.counts.custom_operators += operator.namespace not in ("aten", "prim")
        if operator.overloadpacket in flop_registry or "attention" in name or "attn" in name:
            self._device_is_idle = False
        elif not operator.is_view and name not in _ALLOCATIONS:
            self.counts.bytes_moved[name] += _bytes_moved(name, inputs, outputs)


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _GATHERS:
        return 2 * _size(outputs)
    if name in _SCATTERS:
        return 3 * _size(inputs[-1:])
    if name in _LOSSES or name.startswith("new_") or name.endswith("_like"):
        return _size(outputs)
    return _size(inputs) + _size(outputs)


def _size(tensors: list[Tensor]) -> int:
    """Of those on the device. An expanded tensor counts as what it was expanded from."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors if tensor.is_meta)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
