"""`packing run -- COMMAND`, in the job's process: autopack a Trainer when it trains, or else the models of a loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..core.errors import PackingError, warn
from .hooks import PATCHES, around_outermost_calls, patch


def attach(request: dict[str, Any]) -> None:
    """A loop's batches cannot be read ahead, so each is packed by itself."""
    seen = set[int]()

    @contextmanager
    def pack(module: torch.nn.Module) -> Iterator[None]:
        from ..models.anatomy import outermost_text_models

        if id(module) not in seen and torch.is_grad_enabled() and outermost_text_models(module):
            seen.add(id(module))
            _autopack(module, request, capacity=None)
        yield

    around_outermost_calls(pack)
    register_optimizer_step_post_hook(lambda *_: PATCHES.close())  # by then it has called all of its models


def attach_to_trainer(kind: type, request: dict[str, Any]) -> None:
    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from ..steps.api import restore
        from ..steps.trainer import savings_of, training

        PATCHES.close()
        if savings_of(trainer) or not _autopack(trainer, request, request["capacity"]):
            Path(request["folder"], "packed").touch()
            return original(trainer, *args, **kwargs)
        try:
            with training(trainer):
                return original(trainer, *args, **kwargs)
        finally:
            restore(trainer)  # so that what the job saves next needs nothing of ours

    patch(kind, "train", train, stays=True)


def _autopack(what: Any, request: dict[str, Any], capacity: int | None) -> bool:
    from ..steps.api import autopack

    Path(request["folder"], "packed").touch()
    if request["capacity"] and not capacity:
        warn("A capacity is for a Trainer. In a plain loop each batch is packed by itself.")
    try:
        autopack(what, capacity=capacity)
    except PackingError as error:
        warn(f"The job runs as it is, with nothing packed. {error}")
        return False
    return True
