"""The time and the memory that training steps take, forward and backward."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch

from ..batch import Batch
from ..models.properties import input_device
from ..training.loop import step
from .forecast import Job, in_groups


def seconds_for(model: Any, batches: list[Batch], job: Job | None = None, whole_steps: bool = False) -> float:
    """Gradients add up over the job's accumulation. The model's own `.grad`s are left as they were."""
    job, device = job or Job(), input_device(model)
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    weights = list(model.parameters())
    before = [weight.grad for weight in weights]
    wait(device)
    start = time.perf_counter()
    try:
        for micro_batches in in_groups(batches, job.accumulation):
            model.zero_grad()
            with step(model, micro_batches, job.capacity) if whole_steps else nullcontext():
                for batch in micro_batches:
                    model(**batch).loss.backward()
        wait(device)
        return time.perf_counter() - start
    finally:
        for weight, gradient in zip(weights, before, strict=True):
            weight.grad = gradient


@contextmanager
def peak_memory(model: Any) -> Iterator[Callable[[], int]]:
    """On a GPU the allocator's peak above the weights. On a CPU, which keeps none, the most that autograd holds."""
    device = input_device(model)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield lambda: torch.cuda.max_memory_allocated(device) - before
        return
    counted = weakref.WeakSet(parameter.untyped_storage() for parameter in model.parameters())
    changes = [0]  # in bytes, as tensors are saved and freed

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()) not in counted:
            counted.add(storage)
            changes.append(storage.nbytes())
            weakref.finalize(storage, changes.append, -storage.nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield lambda: max(accumulate(changes))
