"""How much work suits a model on its device.

The host launches a step's operators one by one, and that takes as long for ten tokens as for ten thousand. Until the
device has more to do than that, every way of batching is equally fast, and a benchmark times only the launches.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.batch import to_device
from ..core.collate import pad
from ..models.anatomy import context_length
from ..models.devices import free_memory, input_device, is_accelerator, keeps_a_peak, peak_memory
from ..models.experiments import copy_sharing_weights
from .forecast import Job
from .steps import random_features, seconds_for

_LENGTH = 128  # of each example in the trial steps
_ON_A_CPU = 512  # tokens that keep one busy
_MOST_TOKENS = 65_536
_BUSY = 3  # a step that takes this many times as long as a tiny one is limited by the device
_LONG_STEP = 0.5  # seconds
SHARE_OF_MEMORY = 0.4  # that a benchmark plans to use. Past all of it, a laptop would swap and raise no error.


@dataclass(frozen=True)
class Pace:
    """Of training steps without padding."""

    busy_tokens: int  # a step of this many keeps the device busy, or is as large as time and memory allow
    rate: float  # tokens a second
    slots_in_memory: int  # a batch of this many would fill the free memory
    launch_seconds: float  # what a step takes however small it is; 0 on a CPU, which launches nothing

    def rows_in_a_step(self, lengths: Sequence[int], capacity: int) -> int:
        """Enough to keep the device busy, if the same examples still fit in memory when they are padded."""
        padded_row = capacity * max(lengths) / statistics.mean(lengths)
        return max(min(self.busy_tokens // capacity, int(SHARE_OF_MEMORY * self.slots_in_memory / padded_row)), 1)


def pace_of(model: Any) -> Pace:
    """On an accelerator, double a trial step until the device is busy."""
    device, runner = input_device(model), copy_sharing_weights(model).train()
    gradients = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    room, tokens = max(free_memory(device) - gradients, 0), 2 * _LENGTH
    seconds, activations = _trial_step(runner, tokens, gradients)
    if not is_accelerator(device):
        return Pace(_ON_A_CPU, tokens / seconds, room * tokens // activations, 0.0)

    launch_seconds, _ = _trial_step(runner, 8, gradients)
    while seconds < min(_BUSY * launch_seconds, _LONG_STEP) and tokens < _MOST_TOKENS:
        if 2 * activations > SHARE_OF_MEMORY * room:
            break
        tokens *= 2
        seconds, activations = _trial_step(runner, tokens, gradients)
    return Pace(tokens, tokens / seconds, room * tokens // activations, launch_seconds)


def _trial_step(model: Any, tokens: int, gradient_bytes: int) -> tuple[float, int]:
    """Its seconds, and the bytes of its activations."""
    device, length = input_device(model), min(tokens, _LENGTH, context_length(model.config) or _LENGTH)
    batch = to_device(pad(random_features(model, [length] * (tokens // length))), device)
    # A device's own peak includes gradients. In a second micro-batch all of them exist, so they can be taken off.
    repeats, included = (2, gradient_bytes) if keeps_a_peak(device) else (1, 0)
    with peak_memory(device, model.parameters()) as peak:
        first = seconds_for(model, [batch] * repeats, Job(accumulation=repeats)) / repeats
    activations = max(peak() - included, 1)
    return min(first, seconds_for(model, [batch])), activations
