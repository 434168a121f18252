"""A job's capacity: the most distinct tokens that one pass takes.

The default is the size of the largest micro-batch, which needs no more memory than the plain job. Passes that small
leave an accelerator idle. So there the default is raised once, after the first optimiser step, when the optimiser's
state exists and `memory` has measured what a token takes. It must be right ahead of time, because Windows and macOS
swap where Linux would raise an error.
"""

from typing import Any

from ...devices import accelerators_of
from ...models import sharding
from ..policy import Isolation
from ..running.scan import Scan
from .backward import Backward
from .foresight import Column
from .memory import MemoryMeter

_MOST_TOKENS = 16_384  # a pass of this size keeps an accelerator busy
_MULTIPLE = 256
_NOT_YET = -1
_DEFAULT = "that of the largest micro-batch"


class Capacity:
    """It lasts from step to step. `tokens` and `reason` are those of the latest one."""

    def __init__(self, asked: int | None, never_shrinks: bool = False) -> None:
        """With `never_shrinks`, the default is the largest micro-batch so far, and not that of each step."""
        self.asked, self._never_shrinks = asked, never_shrinks
        self.tokens = asked or 0
        self.meter: MemoryMeter | None = None  # while the first step on an accelerator is measured
        self._job: Any = None  # what the measurement holds for
        self._raised = self._spare_bytes = self._largest = 0

    @property
    def reason(self) -> str:
        if self.asked:
            return "as was asked for"
        if self.meter is not None:
            return f"{_DEFAULT}, until an optimiser step has shown how much memory is spare"
        if self._job is None or self.tokens > _MOST_TOKENS:
            return _DEFAULT
        spare = f"the {self._spare_bytes / 2**20:,.0f} MB that the first optimiser step left spare on the device"
        if self.tokens == self._raised:
            return f"raised to take at most a third of {spare}"
        return f"{_DEFAULT}, as a larger one would take over a third of {spare}"

    def begin_step(self, isolations: list[Isolation], backward: Backward, columns: list[Column]) -> int:
        """The capacity of a training step. Every rank must call this."""
        for isolation in isolations:
            if isolation.capacity not in (None, self):
                isolation.capacity.stop_measuring()
            isolation.capacity = self
        devices = [] if self.asked else accelerators_of(backward.wrapper)
        job = _describe(isolations) if devices else None
        if job != self._job:
            self.stop_measuring()
            self._job, self._raised, self._largest = job, 0, 0
            self.meter = MemoryMeter(devices, len(columns)) if devices else None
        elif self.meter is not None:
            self._raise_if_due(self.meter, backward)
        for isolation in isolations if self.meter else []:
            isolation.is_accounted_for = True  # its gain is still to come
        if self._never_shrinks:
            self._largest = max([self._largest, *(column.largest for column in columns)])
        self.tokens = self.of(columns)
        return self.tokens

    def of(self, columns: list[Column]) -> int:
        return self.asked or max([1, self._largest, self._raised, *(column.largest for column in columns)])

    def stop_measuring(self) -> None:
        if self.meter is not None:
            self.meter.close()
        self.meter = None

    def _raise_if_due(self, meter: MemoryMeter, backward: Backward) -> None:
        fitting = meter.tokens_that_fit() if meter.is_ready else _NOT_YET
        if backward.is_spread:  # the rank with the least room decides
            fitting = -sharding.largest_on_any_rank(-fitting, backward.wrapper)
        if fitting != _NOT_YET:
            self._raised = min(fitting, _MOST_TOKENS) // _MULTIPLE * _MULTIPLE
            self._spare_bytes = min(map(meter.spare_bytes, meter.devices))
            self.stop_measuring()


def _describe(isolations: list[Isolation]) -> Any:
    """A job that changes in one of these ways takes other amounts of memory, and is measured again."""
    models = [isolation.model for isolation in isolations]
    weights = [(weight.device, weight.dtype, weight.requires_grad) for model in models for weight in model.parameters()]
    return weights, [bool(Scan(model).checkpointed) for model in models]
