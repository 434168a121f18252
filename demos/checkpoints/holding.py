"""Keeps the default model loaded, and at most one more. Only a job of the worker may touch a model."""

from collections.abc import Collection, Iterator
from contextlib import suppress

import huggingface_hub as hub

from packing.lab import Device, LiveModel, PackingError

from ..server.hosting import Hosting, on_zero_gpu
from .checkpoint import OFFERED, TINY, Checkpoint, named
from .worker import model_work, stop_if_overdue

_held: dict[tuple[Checkpoint, str], LiveModel] = {}  # by checkpoint and dtype


def for_training(checkpoint: Checkpoint) -> LiveModel:
    """In the precision in which this machine would train it: bf16 on a recent GPU."""
    return _loaded(checkpoint, Device(checkpoint.hosting.device).training_dtype)


def for_comparing(checkpoint: Checkpoint) -> LiveModel:
    """In fp32 if it fits, because the rounding of bf16 can be as large as a leak."""
    if Device(checkpoint.hosting.device).training_dtype != "float32":
        with suppress(PackingError):  # a fault other than its size is raised again below
            return _loaded(checkpoint, "float32")
    return for_training(checkpoint)


def bytes_to_release() -> int:
    """Of the weights that would make room for another model."""
    others = [live for (checkpoint, _), live in list(_held.items()) if not checkpoint.is_default]
    return sum(weight.nbytes for live in others for weight in live.model.parameters())


def _loaded(checkpoint: Checkpoint, dtype: str) -> LiveModel:
    if (checkpoint, dtype) not in _held:
        _release([held for held, _ in _held if not held.is_default] if not checkpoint.is_default else [])
        _release([held for held, _ in _held if held.name == checkpoint.name and held.version != checkpoint.version])
        _held[checkpoint, dtype] = _load(checkpoint, dtype)
    return _held[checkpoint, dtype]


def _load(checkpoint: Checkpoint, dtype: str) -> LiveModel:
    if checkpoint.is_tiny:
        live = LiveModel.tiny(checkpoint.name.removeprefix(TINY), checkpoint.hosting.device)
    elif checkpoint.part == "config":
        live = LiveModel.shrunk(checkpoint.source)
    else:
        live = LiveModel.load(checkpoint.source, checkpoint.hosting.device, dtype)
    for module in live.model.modules() if checkpoint.is_untrusted else ():
        module.register_forward_pre_hook(stop_if_overdue)
    return live


def _release(checkpoints: Collection[Checkpoint]) -> None:
    for key in [key for key in _held if key[0] in checkpoints]:
        del _held[key]
    if checkpoints:
        Device.release_memory()


@model_work()
def free_memory(_: None) -> Iterator[None]:
    """After running out of it. The app's own model too is loaded again when it is next needed."""
    _held.clear()
    Device.release_memory()
    yield None


@model_work()
def forget(_: None, upload_ids: Collection[str]) -> Iterator[None]:
    """The models that were made from these uploads, and the rows that any model has kept."""
    _release([held for held, _ in _held if any(upload.id in upload_ids for upload in held.uploads)])
    for live in _held.values():
        live.forget_rows()
    yield None


@model_work()
def _warm_up(checkpoint: Checkpoint) -> Iterator[None]:
    _ = for_comparing(checkpoint).isolated
    yield None


def preload(hosting: Hosting) -> None:
    """A failure is left for the first view that needs the model to meet and explain."""
    if on_zero_gpu():  # a download inside a GPU call would use up the visitor's lease
        for name in (hosting.model, *OFFERED):
            with suppress(Exception):
                hub.snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*"])
    _warm_up.start(named("", hosting))
