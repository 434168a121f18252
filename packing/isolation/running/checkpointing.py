"""Gradient checkpointing runs a layer again in the backward pass, when the call is over. It must see the same row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import PackingError
from ...models import internals
from .call import Row, current_scope, switch

UNFOLLOWED_CHECKPOINT = (
    "A layer is being recomputed outside its packed pass, by a checkpointing wrapper that isolate cannot "
    "follow. Use model.gradient_checkpointing_enable() or torch's checkpoint_wrapper."
)
_backward_passes: dict[int, tuple[Any, ...]] = {}  # each recent backward pass -> the configs of its packed rows


class FollowedCheckpoint:
    """A layer's checkpoint function, made to recompute the layer in the scope in which it first ran."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()

        def in_that_scope(*args: Any, **kwargs: Any) -> Any:
            if current_scope() is scope:  # always so in a compiled graph, which does its own recomputing
                return function(*args, **kwargs)
            previous = switch(scope)
            try:
                return function(*args, **kwargs)
            finally:
                switch(previous)

        return self.checkpoint(in_that_scope, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Other libraries expect a `functools.partial` here, and read options such as `keywords["use_reentrant"]`."""
        if name not in ("func", "args", "keywords"):
            raise AttributeError(name)
        return getattr(self.checkpoint, name)


def watch_backward(output: Tensor, row: Row) -> None:
    """Note which backward pass goes through `output`, for `refuse_unfollowed_checkpoint`."""
    configs = row.configs

    def note(_: Tensor) -> None:
        number = internals.backward_pass_id()
        _backward_passes[number] = _backward_passes.get(number, ()) + configs
        for old in sorted(_backward_passes)[:-8]:
            _backward_passes.pop(old, None)

    output.register_hook(note)


def refuse_unfollowed_checkpoint(config: Any = None) -> None:
    """For a layer that runs in no scope. If a packed row's backward pass is recomputing it, its examples would mix."""
    if torch.compiler.is_compiling():
        return
    configs = _backward_passes.get(internals.backward_pass_id())
    if configs is not None and (config is None or any(own is config for own in configs)):
        raise PackingError(UNFOLLOWED_CHECKPOINT)
