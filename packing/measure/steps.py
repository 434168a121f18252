"""The time and the memory that training steps take, forward and backward."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..batch import Batch
from ..models.properties import input_device


def seconds_for(model: Any, batches: list[Batch]) -> float:
    device = input_device(model)
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    wait(device)
    start = time.perf_counter()
    for batch in batches:
        torch.autograd.grad(model(**batch).loss, weights, allow_unused=True)  # leaves `.grad` alone
    wait(device)
    return time.perf_counter() - start


@contextmanager
def peak_memory(model: Any) -> Iterator[Callable[[], int]]:
    """On a GPU the allocator's peak above the weights. On a CPU, which keeps none, what autograd saves."""
    device = input_device(model)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield lambda: torch.cuda.max_memory_allocated(device) - before
        return
    counted = weakref.WeakSet(parameter.untyped_storage() for parameter in model.parameters())
    sizes = []

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()) not in counted:
            counted.add(storage)
            sizes.append(storage.nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield lambda: sum(sizes)
