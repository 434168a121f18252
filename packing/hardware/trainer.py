"""Fine-tuning in transformers' Trainer at a batch of 1 x 16, with and without `autopack(trainer)`.

A check passes if both jobs log the same losses. Its speed leaves out the first steps, which examine and measure.
"""

import contextlib
import copy
import io
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers

from ..core.collate import pad
from ..measure.pace import pace_of
from ..measure.throughput import made_up_features
from ..models.devices import pick_dtype, release_memory, wait
from ..reference import is_same_number
from ..steps.api import autopack, explain
from .running import Checks, Outcome
from .setup import Setup
from .step import TOOL_CALLS

_FIRST_STEPS = 2
_SLOW = 1000  # tokens a second, below which the job is made smaller


@dataclass
class _Log(transformers.TrainerCallback):
    device: torch.device
    ends: list[float] = field(default_factory=list)  # of each step
    losses: list[float] = field(default_factory=list)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        wait(self.device)
        self.ends.append(time.perf_counter())

    @property
    def step_seconds(self) -> float:
        steady = self.ends[_FIRST_STEPS - 1 :]
        return statistics.median(end - start for start, end in pairwise(steady))


class _OnOneDevice(transformers.TrainingArguments):
    """By itself, Trainer would take every GPU of the machine."""

    n_gpu = 1

    @property
    def device(self) -> torch.device:
        super().device  # noqa: B018 - reading it sets Accelerate up
        return torch.device(os.environ["ACCELERATE_TORCH_DEVICE"])


def checks(setup: Setup) -> Checks:
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(setup.device)  # this part has a process of its own
    model = setup.load("float32")
    is_slow = setup.is_rehearsal or pace_of(model).rate < _SLOW
    accumulation, steps = (2, 3) if is_slow else (16, 8)
    shapes = {"GSM8K's lengths": {"spec": "gsm8k", "rows": 1}, "tool calls": TOOL_CALLS}
    for name, shape in shapes.items():
        features = made_up_features(model, capacity=512, examples=accumulation * steps, **shape)
        yield f"{name} at 1 x {accumulation}", partial(_check, model, features, accumulation)


def _check(model: Any, features: list[Any], accumulation: int) -> Outcome:
    dtype = pick_dtype("auto", model.device)
    plain, _ = _train(model, features, accumulation, dtype, packs=False)
    packed, how = _train(model, features, accumulation, dtype, packs=True)
    is_right = all(is_same_number(*pair, dtype) for pair in zip(packed.losses, plain.losses, strict=True))
    speed, losses = plain.step_seconds / packed.step_seconds, "the same" if is_right else "OTHER"
    figures = {"speed": speed, "losses": packed.losses, "plain_losses": plain.losses, "explain": str(how)}
    figures |= {"step_seconds": packed.step_seconds, "plain_step_seconds": plain.step_seconds}
    return is_right, f"{speed:.2f}x the plain job, with {losses} losses, at a capacity of {how.capacity:,}", figures


def _train(model: Any, features: list[Any], accumulation: int, dtype: torch.dtype, packs: bool) -> tuple[_Log, Any]:
    release_memory()
    log = _Log(model.device)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation, "num_train_epochs": 1}
        place = {"use_cpu": model.device.type == "cpu", "bf16": dtype == torch.bfloat16, "dataloader_pin_memory": False}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "logging_steps": 1}
        options = _OnOneDevice(folder, **sizes, **place, **quiet)
        trainer = transformers.Trainer(copy.deepcopy(model), options, pad, features, callbacks=[log])
        (autopack(trainer) if packs else trainer).train()
    log.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return log, explain(trainer) if packs else None
