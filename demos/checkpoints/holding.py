"""Keeps the default model loaded, and at most one more. Only a job of the worker may touch a model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import huggingface_hub as hub
import torch

from packing import PackingError, isolate
from packing.batch import Feature
from packing.devices import device_name, dtype_name, pick_device, pick_dtype, release_memory
from packing.models import internals
from packing.models.checkpoints import load_model, load_tokenizer
from packing.models.state import twin
from packing.models.tiny import tiny_model
from packing.reference import Reference

from ..server.hosting import Hosting, on_zero_gpu
from ..server.worker import model_work, stop_if_overdue
from .admitting import on_disk
from .checkpoint import OFFERED, TINY, Checkpoint, named


class Loaded:
    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        if checkpoint.is_tiny:
            self.model = tiny_model(checkpoint.source.removeprefix(TINY)).to(_device_for(checkpoint))
        else:
            self.model = load_model(checkpoint.source, device=str(_device_for(checkpoint)), dtype=dtype)
        if checkpoint.is_untrusted:
            for module in self.model.modules():
                module.register_forward_pre_hook(stop_if_overdue)
        self._reference_of = lru_cache(2)(lambda row: Reference(self.model))

    @cached_property
    def isolated(self) -> Any:
        return isolate(twin(self.model))

    def made_on(self, kernel: str | None = None) -> str:
        """The device, the dtype and the attention kernel, which by default is the model's own."""
        kernel = kernel or internals.attention_implementation(self.model.config) or "its own"
        return f"{device_name(self.model.device)} · {dtype_name(self.model.dtype)} · {kernel} attention"

    def reference(self, features: Sequence[Feature]) -> Reference:
        """The alone runs of the last two rows are kept, so that an edit of the mask costs one pass."""
        return self._reference_of(tuple(tuple(feature["input_ids"]) for feature in features))


_held: dict[tuple[Checkpoint, torch.dtype], Loaded] = {}


def for_training(checkpoint: Checkpoint) -> Loaded:
    """In the precision in which this machine would train it: bf16 on a recent GPU."""
    return _loaded(checkpoint, "auto")


def for_comparing(checkpoint: Checkpoint) -> Loaded:
    """In fp32 if it fits, because the rounding of bf16 can be as large as a leak."""
    if pick_dtype("auto", _device_for(checkpoint)) != torch.float32:
        with suppress(PackingError):  # a fault other than its size is raised again below
            return _loaded(checkpoint, "float32")
    return for_training(checkpoint)


def _device_for(checkpoint: Checkpoint) -> torch.device:
    return pick_device(checkpoint.hosting.device)


def _loaded(checkpoint: Checkpoint, dtype: str) -> Loaded:
    key = checkpoint, pick_dtype(dtype, _device_for(checkpoint))
    if key not in _held:
        if not checkpoint.is_default:
            _release_others()
        _held[key] = Loaded(checkpoint, dtype)
    return _held[key]


def _release_others() -> None:
    for checkpoint, dtype in list(_held):
        if not checkpoint.is_default:
            del _held[checkpoint, dtype]
    release_memory()


@model_work()
def free_memory(_: None) -> Iterator[None]:
    """After running out of it. The app's own model too is loaded again when it is next needed."""
    _held.clear()
    release_memory()
    yield None


@model_work()
def _warm_up(checkpoint: Checkpoint) -> Iterator[None]:
    _ = for_comparing(checkpoint).isolated
    yield None


@lru_cache(8)
def tokenizer_of(checkpoint: Checkpoint) -> Any:
    if checkpoint.is_tiny:
        raise PackingError("A tiny random model has no tokenizer, so it cannot read examples. Choose another model.")
    with on_disk(checkpoint):
        return load_tokenizer(checkpoint.source)


def preload(hosting: Hosting) -> None:
    """A failure is left for the first view that needs the model to meet and explain."""
    if on_zero_gpu():  # a download inside a GPU call would use up the visitor's lease
        for name in (hosting.model, *OFFERED):
            with suppress(Exception):
                hub.snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*"])
    _warm_up.start(named("", hosting))
