"""Noticing that a loop reads or writes `.grad` in the middle of a step, as clipping and `zero_grad` do.

A step's passes have their backward pass late, so until then the gradients are incomplete. torch has no hook for this,
so while a step is open, `grad` is a property of the weights' class.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_watches: list[tuple[set[int], Callable[[], None]]] = []
_watched_classes: set[type] = set()
_lock = threading.Lock()
_TORCHS_OWN: Any = Tensor.grad


@contextmanager
def before_each_use_of_grad(weights: Iterable[Tensor], callback: Callable[[], None]) -> Iterator[None]:
    weights = list(weights)
    watch = ({id(weight) for weight in weights}, callback)
    with _lock:
        _watches.append(watch)
        classes = {nn.Parameter if issubclass(type(each), nn.Parameter) else type(each) for each in weights}
        for kind in classes - _watched_classes - {Tensor}:
            setattr(kind, "grad", property(_get, _set, _TORCHS_OWN.__delete__))  # noqa: B010
            _watched_classes.add(kind)
    try:
        yield
    finally:
        with _lock:
            _watches.remove(watch)
            while _watched_classes and not _watches:
                delattr(_watched_classes.pop(), "grad")


def _notify(weight: Tensor) -> None:
    for ids, callback in tuple(_watches):
        if id(weight) in ids:
            callback()


def _get(weight: Tensor) -> Tensor | None:
    _notify(weight)
    return _TORCHS_OWN.__get__(weight)


def _set(weight: Tensor, gradient: Tensor | None) -> None:
    _notify(weight)
    _TORCHS_OWN.__set__(weight, gradient)
