"""The models that the app holds: its own for good, and one other at a time. Only model work may touch them."""

import gc
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch

from packing import PackingError, isolate
from packing.models.checkpoints import device_name, load_model, load_tokenizer, pick_device
from packing.models.state import twin
from packing.models.tiny import tiny_model

from ..server.hosting import Hosting, on_zero_gpu
from ..server.worker import THREAD, stop_if_overdue

OFFERED = {"distilbert/distilgpt2": "learned positions", "EleutherAI/pythia-70m": "partial RoPE"}
TINY = "tiny:"  # followed by an architecture: a random model that needs no download


@dataclass(frozen=True)
class Checkpoint:
    name: str
    source: str
    resident: bool = False  # the app's own model
    stranger: bool = False
    stamp: float = 0.0  # when a folder last changed, so that new weights are loaded anew

    def located(self) -> str:
        if self.source != self.name and not os.path.isdir(self.source):
            raise PackingError(f"The copy of {self.name} made room for others. Load it in the Detector again.")
        return self.source


def default(hosting: Hosting) -> Checkpoint:
    return Checkpoint(hosting.model, hosting.model, resident=True)


class Loaded:
    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.source.startswith(TINY):
            self.model = tiny_model(checkpoint.source.removeprefix(TINY)).to(pick_device())
        else:
            self.model = load_model(checkpoint.located())
        for module in self.model.modules() if checkpoint.stranger else ():
            module.register_forward_pre_hook(stop_if_overdue)

    @cached_property
    def isolated(self) -> Any:
        return isolate(twin(self.model))

    @property
    def made_on(self) -> str:
        return f"{device_name(self.model.device)} · {str(self.model.dtype).removeprefix('torch.')}"


_held: dict[Checkpoint, Loaded] = {}


def loaded(checkpoint: Checkpoint) -> Loaded:
    if checkpoint not in _held:
        if not checkpoint.resident:
            release()
        _held[checkpoint] = Loaded(checkpoint)
    return _held[checkpoint]


def release() -> None:
    for checkpoint in [each for each in _held if not each.resident]:
        del _held[checkpoint]
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@lru_cache(8)
def tokenizer_of(checkpoint: Checkpoint) -> Any:
    if checkpoint.source.startswith(TINY):
        raise PackingError("A tiny random model has no tokenizer, so it cannot read examples. Check a real checkpoint.")
    return load_tokenizer(checkpoint.located())


def preload(hosting: Hosting) -> None:
    """A failure is left for the first view that needs the model to meet and explain."""
    if on_zero_gpu():  # models must go to the GPU at start-up, and cannot run until a job has it
        with suppress(PackingError):
            loaded(default(hosting))
    else:
        THREAD.submit(lambda: loaded(default(hosting)).isolated)
