"""Training steps in several ways, in a size that suits the device, and a profile of the sharing step.

A check passes if its arms ran and none is wrong. A target for speed is reported as met or missed, and fails nothing.
"""

from functools import partial
from typing import Any

from ..core.batch import to_device
from ..core.collate import pad
from ..isolation.attention.choose import KERNEL_NAMES
from ..measure.curve import CURVE_ARMS, curve, first_row_length
from ..measure.pace import pace_of
from ..measure.steps import OUT_OF_MEMORY
from ..measure.throughput import made_up_features, race
from ..measure.timings import Race
from ..models.experiments import copy_sharing_weights
from ..steps.api import autopack, explain
from .profiling import profile_step
from .running import Checks, Outcome, Skipped, against_target
from .setup import Setup

# The shape of a file of 86 conversations with tools: one system prompt, and a short exchange after it.
TOOL_CALLS: dict[str, Any] = {"spec": "uniform:25,84", "prefix": 238, "group": 1 << 16, "rows": 1}
_CONVERSATIONS, _LONGEST = 86, 512
_OVER_PADDING, _OVER_ISOLATE = 1.5, 2.5  # the targets


class Work:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.model = setup, setup.load()
        self.pace = pace_of(self.model)
        self.rounds = 5 if self.pace.busy_tokens / self.pace.rate < 0.5 and not setup.is_rehearsal else 1

    def unrelated(self, tokens: int) -> list[Any]:
        return made_up_features(self.model, "gsm8k", tokens, rows=1)

    def step_tokens(self) -> int:
        lengths = [len(feature["input_ids"]) for feature in self.unrelated(1 << 15)]
        return _LONGEST * max(self.pace.rows_in_a_step(lengths, _LONGEST), 2)

    def tool_calls(self) -> list[Any]:
        """All of the file if the device can take it."""
        examples = min(_CONVERSATIONS, 4 * self.pace.busy_tokens // 300, self.pace.slots_in_memory // 2 // 322)
        return made_up_features(self.model, capacity=_LONGEST, examples=max(examples, 2), **TOOL_CALLS)

    def race(self, features: list[Any], arms: list[str]) -> Race:
        """On one batch of them all."""
        tokens = sum(len(feature["input_ids"]) for feature in features)
        *_, result = race(self.model, features, tokens, arms=arms, rounds=self.rounds, pace=self.pace)
        return result


def checks(setup: Setup) -> Checks:
    work = Work(setup)
    yield "each kernel against padding", partial(_each_kernel, work)
    yield "sharing against isolate", partial(_sharing, work)
    yield "ever longer rows", partial(_curve, work)
    yield "profile of the sharing step", partial(_profile, work)


def _each_kernel(work: Work) -> Outcome:
    arms = ["padded_to_longest", *(f"isolate_{kernel}" for kernel in KERNEL_NAMES), "autopack"]
    result = work.race(work.unrelated(work.step_tokens()), arms)
    result.timings = [timing for timing in result.timings if "cannot run here" not in (timing.skipped or "")]
    gains = {timing.kernel: result.measured_gain(timing) for timing in result.timings[1:-1]}
    return _outcome(work, result, gains, _OVER_PADDING)


def _sharing(work: Work) -> Outcome:
    result = work.race(work.tool_calls(), ["isolate", "autopack"])
    return _outcome(work, result, {"autopack": result.measured_gain(result.timings[1])}, _OVER_ISOLATE)


def _outcome(work: Work, result: Race, gains: dict[str, Any], target: float) -> Outcome:
    figures = {"model": work.setup.model_name, **result.to_dict()}
    if any(timing.skipped == OUT_OF_MEMORY for timing in result.timings):
        raise Skipped("this device has too little memory")
    if broken := [timing for timing in result.timings if timing.correct is False or timing.skipped]:
        return False, f"{broken[0].arm}: {broken[0].skipped or 'not as the examples alone'}", figures
    said = ", ".join(f"{name} {gain:.2f}x" for name, gain in gains.items())
    verdict = against_target(min(gains.values()), target, work.setup)
    return True, f"{said} on {result.baseline.tokens:,} tokens; {verdict}", figures


def _curve(work: Work) -> Outcome:
    seconds = 2 if work.setup.is_rehearsal else 20
    *_, result = curve(work.model, work.unrelated, first_row_length(work.model, _LONGEST), work.pace, seconds)
    ends = [
        f"{CURVE_ARMS[line.arm]} to {line.points[-1].row_length:,}" if line.points else f"{line.arm}: {line.stopped}"
        for line in result.lines
    ]
    has_run = all(line.stopped in (None, OUT_OF_MEMORY) for line in result.lines)
    return has_run, ", ".join(ends), {"model": work.setup.model_name, **result.to_dict()}


def _profile(work: Work) -> Outcome:
    model = autopack(copy_sharing_weights(work.model)).train()
    figures = profile_step(model, to_device(pad(work.tool_calls()), model.device))
    how = explain(model)
    figures |= {"real_tokens": how.real_tokens, "computed_tokens": how.computed_tokens, "kernels": how.kernels}
    busy = f", of which the device works {figures['device_ms']:.0f} ms" if figures["device_ms"] else ""
    summary = f"{figures['step_ms']:.0f} ms{busy}, {' + '.join(how.kernels)}"
    return how.computed_tokens < how.real_tokens, summary, figures
