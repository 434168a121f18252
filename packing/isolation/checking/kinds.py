"""Kinds of call, and what has become of each way of packing them."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...devices import autocast_dtype
from ...models.hooks import code_of
from ...models.properties import input_device
from ..running.call import Call, Way
from ..running.inputs import Request

_SECOND_CHECK = 200  # calls after the first
_LATER_CHECKS = 1000  # calls between them
_FREE_FAILURES = 3  # a way that raises this often in a row is tried ever more rarely


@dataclass
class Standing:
    """The record of one way of packing one kind of call."""

    calls: int = 0
    checks: int = 0
    next_check: int = 0  # these two count calls
    next_try: float = 0
    failures: int = 0  # in a row
    problem: str | None = None
    has_active_hooks: bool = False  # a hook of the user's computes with the tensors that it is given

    @property
    def is_barred(self) -> bool:
        return self.calls < self.next_try

    @property
    def is_due(self) -> bool:
        return self.calls >= self.next_check

    def passed_a_check(self) -> None:
        self.next_check = self.calls + (_LATER_CHECKS if self.checks else _SECOND_CHECK)
        self.checks += 1

    def gave_a_wrong_result(self) -> None:
        """Another batch may hide the fault, so the way is never tried again."""
        self.next_try = math.inf

    def raised(self) -> None:
        """That is never silent, and the batch may have been an odd one. So the way gets more chances."""
        self.failures += 1
        if self.failures > _FREE_FAILURES:
            self.next_try = self.calls + min(2 ** (self.failures - _FREE_FAILURES), _LATER_CHECKS)

    def worked(self) -> None:
        self.failures, self.problem = 0, None


def standing_of(call: Call, kind: Hashable, way: Way) -> Standing:
    return call.isolation.standings.setdefault((kind, way), Standing())


def kind_of(call: Call, request: Request) -> Hashable:
    """All that can send a call down another path through the model's code, other than its sizes and its values."""
    scan, real = call.scan, call.contents.real
    arguments = frozenset((name, _describe(value, name in request.parameters)) for name, value in call.inputs.items())
    padding = (bool(real[:, 0].all()), bool(real[:, -1].all()))
    weight = next(call.isolation.model.parameters())
    autocast = autocast_dtype(input_device(call.isolation.model))
    mode = (scan.in_training, torch.is_grad_enabled(), autocast, weight.dtype, weight.device)
    hooks = frozenset((id(hook.table), code_of(hook.function)) for hook in scan.hooks)
    wrappers = (frozenset(map(code_of, scan.forwards)), code_of(request.forward))
    return request.is_body, call.caller_packed, call.contents.own_positions, arguments, padding, mode, hooks, wrappers


def _describe(value: Any, is_named: bool) -> Any:
    if isinstance(value, Tensor):
        return value.ndim, value.dtype
    is_an_option = isinstance(value, bool) or (isinstance(value, str) and is_named)
    return value if is_an_option else type(value)
