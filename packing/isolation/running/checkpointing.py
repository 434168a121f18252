"""Gradient checkpointing of compiled layers, which cannot ask autograd for their row as `scopes` does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .scopes import Scope, current_scope, switch

UNFOLLOWED_CHECKPOINT = (
    "A compiled layer is being recomputed outside its packed pass, by a checkpointing wrapper that isolate cannot "
    "follow. Use model.gradient_checkpointing_enable() or torch's checkpoint_wrapper."
)


class FollowedCheckpoint:
    """A layer's checkpoint function, made to recompute the layer in the scope in which it first ran."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # a compiled graph does its own recomputing
            function = _InScope.around(function, current_scope())
        return self.checkpoint(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Other libraries expect a `functools.partial` here, and read options such as `keywords["use_reentrant"]`."""
        if name not in ("func", "args", "keywords"):
            raise AttributeError(name)
        return getattr(self.checkpoint, name)


class _InScope(partial):
    """It has the attributes of the function inside, through which other people's checkpointing finds the layer."""

    scope: Scope

    @classmethod
    def around(cls, function: Any, scope: Scope) -> "_InScope":
        made = cls(function.func, *function.args, **function.keywords) if type(function) is partial else cls(function)
        made.scope = scope
        return made

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        previous = switch(self.scope)
        try:
            return self.func(*self.args, *args, **self.keywords, **kwargs)
        finally:
            switch(previous)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)
