"""How many tokens a pass has memory for, measured in a job's first optimiser step.

It only reads the allocator's counters. It resets none, as the job may log them, and it does not wait for the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...devices import allocated_memory, free_memory, highest_memory
from ...planning.steps import Widths
from ..policy import Isolation

_SHARE_OF_SPARE = 1 / 3  # the rest is a margin for longer examples, fragmentation and errors of the estimate
_FP32 = 4  # bytes


class _Call(NamedTuple):
    tokens: int  # that it computed
    held: dict[torch.device, int]  # the bytes that it left for its backward pass


class MemoryMeter:
    def __init__(self, devices: list[torch.device], columns: int) -> None:
        self.devices, self._columns = devices, max(columns, 1)
        self._at_start = self._allocated()
        self._highest = dict(self._at_start)
        self._largest_calls: dict[Isolation, _Call] = {}
        self._with_gradients: dict[torch.device, int] = {}  # the memory in use as the optimiser has stepped
        self._hook = register_optimizer_step_post_hook(lambda *_: self._with_gradients.update(self._allocated()))

    def close(self) -> None:
        self._hook.remove()

    @property
    def is_ready(self) -> bool:
        """Not before an optimiser has made its state, which loss scaling may put off for a few steps."""
        return bool(self._with_gradients and self._largest_calls)

    @contextmanager
    def measuring(self, isolation: Isolation) -> Iterator[None]:
        """Around a call that trains."""
        tokens_before = isolation.totals.computed_tokens
        before = self._allocated()
        yield
        tokens = isolation.totals.computed_tokens - tokens_before
        after = self._allocated()
        self._highest = {device: max(self._highest[device], after[device]) for device in self.devices}
        if tokens > self._largest_calls.get(isolation, _Call(0, {})).tokens:
            held = {device: max(after[device] - before[device], 0) for device in self.devices}
            self._largest_calls[isolation] = _Call(tokens, held)

    def tokens_that_fit(self) -> int:
        """In one pass. What the job needs anyway is left to it, so these come on top."""
        return min(int(_SHARE_OF_SPARE * self.spare_bytes(each) / self._bytes_a_token(each)) for each in self.devices)

    def spare_bytes(self, device: torch.device) -> int:
        """Between two steps: what is free now, less what a step adds for its gradients and activations."""
        in_calls = self._highest[device] - self._at_start[device]
        at_its_peak = max(self._with_gradients[device], highest_memory(device)) - allocated_memory(device)
        return max(free_memory(device) - max(in_calls, at_its_peak), 0)

    def _allocated(self) -> dict[torch.device, int]:
        return {device: allocated_memory(device) for device in self.devices}

    def _bytes_a_token(self, device: torch.device) -> float:
        """Each model may hold one pass for each column at the same time."""
        calls = self._largest_calls.items()
        each_model = [call.held[device] / call.tokens + self._unseen_bytes(isolation) for isolation, call in calls]
        return sum(each_model) * self._columns

    def _unseen_bytes(self, isolation: Isolation) -> float:
        """What a token takes that the end of a call does not show, estimated from the config."""
        config = isolation.model.config.get_text_config()
        backward_pass = 2 * Widths.of(config).saved_in_a_layer  # one recomputed layer, and its gradients
        logits = 3 * getattr(config, "vocab_size", 0)  # with their softmax and their gradient
        return _FP32 * (backward_pass + logits)
