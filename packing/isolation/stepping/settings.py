"""All about a model, besides its weights, that decides what a pass computes. A loop may change it at any time."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import nn

from ...models import internals

_PLAIN = (bool, int, float, str)


class Settings:
    """Each module's mode, adapters and plain attributes, which weights train, and how often buffers were written."""

    def __init__(self, model: nn.Module, is_sharded: bool) -> None:
        self._model, self._is_sharded = model, is_sharded
        modules = internals.all_modules(model)
        self._attributes = [(vars(module), self._of(vars(module))) for module in modules]
        self._weights = [] if is_sharded else internals.all_in(modules, "_parameters")
        self._trains = [weight.requires_grad for weight in self._weights]
        buffers = [each for each in internals.all_in(modules, "_buffers") if not each.is_inference()]
        self._writes = internals.write_counts(buffers)

    def _of(self, attributes: dict[str, Any]) -> dict[str, Any]:
        own = {name: copy(attributes[name]) for name in ("training", *internals.ADAPTER_STATE) if name in attributes}
        if self._is_sharded:  # DeepSpeed keeps counters of its own on each module
            return own
        return own | {name: value for name, value in attributes.items() if type(value) in _PLAIN and name[0] != "_"}

    @property
    def key(self) -> str:
        return repr(([own for _, own in self._attributes], self._trains, self._writes))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """For a pass's backward, which comes after the call that it served."""
        now = Settings(self._model, self._is_sharded)
        self._apply()
        try:
            yield
        finally:
            now._apply()

    def _apply(self) -> None:
        for attributes, own in self._attributes:
            attributes.update({name: value for name, value in own.items() if attributes.get(name) != value})
        for weight, trains in zip(self._weights, self._trains, strict=True):
            if weight.requires_grad != trains:
                weight.requires_grad_(trains)
