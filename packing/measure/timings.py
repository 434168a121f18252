"""The results of a race, and what they mean."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
import transformers

from ..recipes import RECIPES
from .arms import ARMS, BASELINE, NO_FUSED_KERNEL, OWN_LAYERS
from .forecast import Job
from .steps import OUT_OF_MEMORY

_LEAST_GAIN = 1.05  # less is within the noise of a run


@dataclass
class Timing:
    arm: str
    title: str
    tokens: int  # real ones
    slots: int  # real and padding
    kernel: str = ""
    error: float | None = None  # of its logits from those of the examples alone, relative to their spread
    correct: bool | None = None  # whether that is no more than noise; None if the precision is too coarse to tell
    peak_bytes: int | None = None  # of its most costly batch
    computed: int | None = None  # tokens that go through the layers, where those are not all the slots
    seconds: list[float] = field(default_factory=list)  # of each round
    round_tokens: list[int] = field(default_factory=list)  # the real tokens of each round
    skipped: str | None = None  # why it could not run
    batches: int = 1  # in a round

    @property
    def real_share(self) -> float:
        """Real tokens for each one that is computed."""
        return self.tokens / (self.computed or self.slots)

    @property
    def rates(self) -> list[float]:
        return [tokens / seconds for tokens, seconds in zip(self.round_tokens, self.seconds, strict=True)]

    @property
    def rate(self) -> float | None:
        return statistics.median(self.rates) if self.seconds else None

    def clearly_beats(self, other: "Timing") -> bool:
        """By more than the noise of a run, and with no overlap between the ranges of their rounds."""
        is_ahead = statistics.median(self.rates) >= _LEAST_GAIN * statistics.median(other.rates)
        return is_ahead and min(self.rates) > max(other.rates)


@dataclass
class Race:
    """A benchmark so far."""

    device: str
    dtype: str
    memory: str  # what `peak_bytes` measures
    examples: int
    capacity: int
    timings: list[Timing]
    job: Job | None = None
    done: int = 0
    total: int = 0
    launch_seconds: float = 0.0  # what a step takes on this accelerator however small it is, if that is known

    @property
    def baseline(self) -> Timing:
        ran = [timing for timing in self.timings if not timing.skipped] or self.timings
        return next((timing for timing in ran if timing.arm == BASELINE), ran[0])

    @property
    def has_run_out_of_memory(self) -> bool:
        """In every arm."""
        return all(timing.skipped == OUT_OF_MEMORY for timing in self.timings)

    def doubt_a_blind_check(self) -> None:
        """The naive arm always leaks. If it passes, the check is blind on this model, and no pass of it counts."""
        if any(timing.arm == "naive" and timing.correct for timing in self.timings):
            for timing in self.timings:
                timing.correct = None if timing.correct else timing.correct

    def predicted_gain(self, timing: Timing) -> float:
        """From token counts alone: as if every computed token cost the same."""
        return timing.real_share / self.baseline.real_share

    def measured_gain(self, timing: Timing) -> float | None:
        """Its median rate over the baseline's."""
        return timing.rate / self.baseline.rate if timing.rate and self.baseline.rate else None

    @property
    def leaders(self) -> list[Timing]:
        """The fastest correct arm, and then those that it does not clearly beat."""
        correct = sorted((t for t in self.timings if t.correct and t.rate), key=lambda timing: -(timing.rate or 0))
        return [timing for timing in correct if not correct[0].clearly_beats(timing)]

    def why_no_gain(self, timing: Timing) -> str | None:
        """For a packed arm that is no faster than the baseline: the likeliest cause."""
        gain, arm = self.measured_gain(timing), ARMS[timing.arm]
        if (
            gain is None
            or gain >= _LEAST_GAIN
            or timing is self.baseline
            or not (arm.kernel or arm.batching in RECIPES)
        ):
            return None
        if self.predicted_gain(timing) < _LEAST_GAIN:
            return "these batches have next to no padding to remove"
        if statistics.median(self.baseline.seconds) / self.baseline.batches < 2 * self.launch_seconds:
            return "batches this small leave the device idle, so launching the work takes longer than doing it"
        if arm.kernel is None:
            return "its attention works on the whole row, which costs more than the padding did"
        if timing.kernel == OWN_LAYERS:
            return "this model's own layers must run once for each example"
        if timing.kernel == NO_FUSED_KERNEL:
            return "no fused kernel runs here, and sorting the examples into calls of SDPA costs what packing saves"
        return "finding the examples and their prefixes costs what packing saves"

    @staticmethod
    def fields_in(stored: Mapping[str, Any]) -> dict[str, Any]:
        """From `to_dict` of any version. In version 1 every round has the same tokens. The titles are today's."""
        timings = [
            {"round_tokens": [arm["tokens"]] * len(arm["seconds"])} | arm | {"title": ARMS[arm["arm"]].title}
            for arm in stored["arms"]
        ]
        return {**stored, "timings": timings}

    def to_dict(self) -> dict[str, Any]:
        arms = [
            asdict(timing)
            | {"tokens_per_second": timing.rate, "predicted_gain": self.predicted_gain(timing)}
            | {"measured_gain": self.measured_gain(timing)}
            for timing in self.timings
        ]
        about = {name: getattr(self, name) for name in ("device", "dtype", "memory", "examples", "capacity")}
        about |= {"launch_seconds": self.launch_seconds}
        about |= {"job": asdict(self.job)} if self.job else {}
        about |= {"torch": str(torch.__version__), "transformers": transformers.__version__}
        return {"format": "packing-lab/bench", "version": 2, **about, "baseline": self.baseline.arm, "arms": arms}
