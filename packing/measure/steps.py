"""Timing training steps, forward and backward."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from ..core.batch import Batch
from ..core.errors import brief
from ..models.anatomy import ordinary_tokens
from ..models.devices import input_device, is_out_of_memory, keeps_a_peak, wait
from ..steps.loop import step
from .forecast import Job, in_groups

OUT_OF_MEMORY = "out of memory"


def random_features(model: Any, lengths: Sequence[int]) -> list[dict[str, Any]]:
    random, tokens = np.random.default_rng(0), ordinary_tokens(model)
    return [{"input_ids": random.choice(tokens, length)} for length in lengths]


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


def what_the_peak_is(device: torch.device) -> str:
    return "peak memory" if keeps_a_peak(device) else "activations kept for the backward pass"


def why_it_failed(error: Exception) -> str:
    return OUT_OF_MEMORY if is_out_of_memory(error) else brief(error)
