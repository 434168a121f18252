"""The time that training steps take, forward and backward."""

import time
from contextlib import nullcontext
from typing import Any

from ..batch import Batch
from ..devices import wait
from ..models.properties import input_device
from ..training.loop import step
from .forecast import Job, in_groups


def seconds_for(model: Any, batches: list[Batch], job: Job | None = None, whole_steps: bool = False) -> float:
    """Gradients add up over the job's accumulation. The model's own `.grad`s are left as they were."""
    job, device = job or Job(), input_device(model)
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
