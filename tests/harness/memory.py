"""The peak of the memory that tensors take, which a CPU's allocator does not keep."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from packing.models.devices import keeps_a_peak, peak_memory
from packing.models.tensors import tensors


@contextmanager
def peak_bytes(device: torch.device) -> Iterator[Callable[[], int]]:
    """Of the tensors that are made inside. On a CPU this slows every operator down, so time nothing in there."""
    if keeps_a_peak(device):
        with peak_memory(device) as peak:
            yield peak
    else:
        with _LiveTensors() as live:
            yield lambda: live.peak


class _LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        self._seen.update(tensor.untyped_storage() for tensor in tensors((args, kwargs)).values())
        output = function(*args, **(kwargs or {}))
        for tensor in tensors(output).values():
            if (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return output

    def _free(self, size: int) -> None:
        self.now -= size
