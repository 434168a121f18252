"""How much of a model can be used here. No weights are read or fetched to find out."""

from collections.abc import Callable
from typing import Any, TypeVar

from packing.lab import Device, ModelFiles, PackingError

from ..server.confining import Limits, confined
from ..server.forgetting import forgettable
from ..server.hosting import on_zero_gpu
from . import admitting, holding
from .checkpoint import Checkpoint
from .safe_copy import require_small

T = TypeVar("T")
_MOST_WHEN_SHRUNK = 50_000_000  # parameters
_ROOM_TO_RUN = 1.2  # times the weights


@forgettable(16)
def architecture_of(checkpoint: Checkpoint) -> Any:
    return _from_its_config(checkpoint, ModelFiles.architecture)


@forgettable(16)
def context_of(checkpoint: Checkpoint) -> int | None:
    """None if it has no limit, or no config to say so."""
    try:
        is_quick = checkpoint.is_the_apps_own
        return ModelFiles(checkpoint.source).context() if is_quick else architecture_of(checkpoint).context
    except PackingError:
        return None


def is_adapter(checkpoint: Checkpoint) -> bool:
    try:
        return not checkpoint.is_the_apps_own and architecture_of(checkpoint).is_adapter
    except PackingError:
        return False


def require_shrinkable(checkpoint: Checkpoint) -> None:
    if checkpoint.is_copy and _from_its_config(checkpoint, ModelFiles.parameters_when_shrunk) > _MOST_WHEN_SHRUNK:
        raise PackingError("This config cannot be shrunk to a small model. Run `packing check` on your machine.")


def why_no_weights(checkpoint: Checkpoint) -> PackingError | None:
    try:
        _require_weights(checkpoint)
    except PackingError as error:
        return error
    return None


@forgettable(16)  # once loaded, they take the memory that was free
def _require_weights(checkpoint: Checkpoint) -> None:
    if checkpoint.is_the_apps_own:
        return
    if checkpoint.is_copy:
        admitting.files_of(checkpoint).weights(checkpoint.hosting)
    elif ModelFiles(checkpoint.source).lacks_weights():
        raise PackingError("Its folder has no weights.")
    parameters = architecture_of(checkpoint).parameters
    require_small(parameters, checkpoint.hosting)
    if on_zero_gpu():  # the server's process has no real GPU to ask
        return
    device = Device(checkpoint.hosting.device)
    needed, free = _ROOM_TO_RUN * device.bytes_for(parameters), device.free_bytes() + holding.bytes_to_release()
    if needed > free:
        raise PackingError(f"It needs {needed / 2**30:,.1f} GB to run, and {free / 2**30:,.1f} GB are free.")


def _from_its_config(checkpoint: Checkpoint, question: Callable[[ModelFiles], T]) -> T:
    """Always in another process, as building even an empty model changes settings of all threads."""
    with admitting.on_disk(copy := checkpoint.only("config")):
        ask = getattr(ModelFiles(copy.source), question.__name__)
        return confined("Reading its config", ask, Limits(seconds=60, hides_tokens=checkpoint.hosting.public))
