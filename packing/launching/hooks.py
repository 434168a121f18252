"""Stepping into a job's process. This loads as soon as torch has, so it imports nothing else."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import Any

from torch import nn

PATCHES = ExitStack()  # closing it takes off all that watches for a plain loop


def patch(owner: Any, name: str, replacement: Callable[..., Any], *, stays: bool = False) -> None:
    """`replacement` gets the original first, and then the arguments."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))
    if not stays:
        PATCHES.callback(setattr, owner, name, original)


def around_outermost_calls(context: Callable[[nn.Module], AbstractContextManager]) -> None:
    """Of modules that embed tokens."""
    thread = threading.local()

    def call(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(thread, "is_inside", False) or not any(isinstance(each, nn.Embedding) for each in module.modules()):
            return original(module, *args, **kwargs)
        thread.is_inside = True
        try:
            with context(module):
                return original(module, *args, **kwargs)
        finally:
            thread.is_inside = False

    patch(nn.Module, "__call__", call)
