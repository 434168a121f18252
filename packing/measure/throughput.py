"""Timing real training steps, forward and backward, on the same examples batched in different ways.

Each arm is warmed up, and then the arms take turns, so that a drift in the machine's speed hits all alike. In
training no two batches are alike, so each round has new lengths, and whatever a new shape costs is timed.
The figure is real tokens a second: padding costs time and counts for nothing.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
import transformers

from ..core.batch import Batch, to_device, unpack
from ..core.errors import PackingError, require_choice
from ..core.labels import Feature
from ..dataset.source import sides_of
from ..models.devices import device_name, dtype_name, input_device, is_accelerator, peak_memory
from ..models.experiments import copy_sharing_weights, experiment
from ..planning.plan import plan_rows
from ..recipes import RECIPES
from ..reference import Answer, Reference
from ..steps.api import explain
from ..steps.plans import memory_costs
from .arms import (
    ARMS,
    BASELINE,
    MAIN_ARMS,
    NO_FUSED_KERNEL,
    OUT_OF_MEMORY,
    OWN_LAYERS,
    Pace,
    StepRows,
    batches_of,
    draw_lengths,
    kernel_of,
    random_features,
    seconds_for,
    set_up,
    what_the_peak_is,
    why_it_failed,
    with_other_lengths,
)
from .forecast import Batching, forecast_of, in_groups


def made_up_features(
    model: Any, spec: str, capacity: int, rows: int, prefix: int = 0, group: int = 8, examples: int | None = None
) -> list[Any]:
    """Random examples with the lengths that `spec` names: as many as `examples`, or else as fill `rows` rows.

    Each `group` follows one `prefix`.
    """
    if prefix >= capacity - 1:
        raise PackingError(f"A prefix of {prefix:,} tokens leaves no room in {capacity:,}. Raise the capacity.")
    lengths = (draw_lengths(spec, 100_000, capacity - prefix) + prefix).tolist()
    chosen = range(examples) if examples else fill_rows(lengths, capacity, rows)
    features = random_features(model, [lengths[index] for index in chosen])
    for index, feature in enumerate(features):
        first_of_group = features[index - index % group]
        feature["input_ids"][:prefix] = first_of_group["input_ids"][:prefix]
    return features


def draw_for(job: Batching, features: Sequence[Feature], steps: int) -> tuple[list[Feature], Batching]:
    """The features of the job's first steps, in Trainer's order, and the job with its batch size in features."""
    sides = sides_of([feature.get("chosen", True) for feature in features])
    records = [record for step in job.steps(len(features) // sides)[:steps] for batch in step for record in batch]
    drawn = [features[sides * record + side] for record in records for side in range(sides)]
    return drawn, replace(job, batch_size=sides * job.batch_size)


def fill_rows(lengths: Sequence[int], capacity: int, rows: int) -> list[int]:
    """Indices of a seeded draw of examples that fills `rows` rows. They repeat only if there are too few."""
    chosen, room, misses = [], capacity, 0
    for index in cycle(np.random.default_rng(0).permutation(len(lengths)).tolist()):
        if lengths[index] <= room:
            chosen.append(index)
            room -= lengths[index]
        elif (misses := misses + 1) > 8:
            rows, room, misses = rows - 1, capacity, 0
            if rows == 0:
                break
    return chosen


def race(
    model: Any,
    features: Sequence[Feature],
    capacity: int,
    *,
    arms: Sequence[str] = MAIN_ARMS,
    rounds: int = 5,
    rows_per_step: int = 1,
    compiled: bool = False,
    job: Batching | None = None,
    pace: Pace | None = None,
) -> Iterator[Race]:
    """Yield the results after every pass of one arm over `features`. Stop iterating to cancel.

    `model` must not be isolated. It is not changed: the arms share its weights through shallow copies.
    With `compiled`, each arm's model goes through `torch.compile`, and compiling is not timed.
    With a `job`, the features make its micro-batches in their order. Otherwise they fill rows of `capacity` tokens.
    With a `pace`, an arm whose batches would not fit in memory is left out.
    """
    for name in arms:
        require_choice("arm", name, ARMS)
    device = input_device(model)
    if job:
        rows = in_groups(features, job.batch_size)
    else:
        plan = plan_rows([len(feature["input_ids"]) for feature in features], capacity, "sequential")
        rows = [[features[index] for index in row] for row in plan]
    steps = in_groups(rows, rows_per_step)
    memory = what_the_peak_is(device)
    memory += " of each arm's most costly batch" if job is None else " of each arm's most costly step"
    dtype = dtype_name(model.dtype)
    runners = [_Runner(name, model, steps, capacity, job or Batching()) for name in arms]
    timings = [runner.timing for runner in runners]
    result = Race(device_name(device), dtype, memory, len(features), capacity, timings, job)
    result.total = len(arms) * (rounds + 1)
    result.launch_seconds = pace.launch_seconds if pace else 0.0
    yield result

    reference = Reference(model)
    for runner in runners:
        if pace and runner.largest_batch > pace.slots_in_memory:
            runner.timing.skipped = OUT_OF_MEMORY
        else:
            with _skipped_on_failure(runner.timing):
                runner.warm_up(reference, compiled)
        result.done += 1
        yield result
    result.doubt_a_blind_check()
    for turn in range(rounds):
        for index in np.roll(range(len(arms)), -turn).tolist():
            if not timings[index].skipped:
                with _skipped_on_failure(timings[index]):
                    runners[index].time_one_round(turn + 1)
            result.done += 1
            yield result


class _Runner:
    """One arm of a race: its copy of the model, its batches and its results."""

    def __init__(self, name: str, model: Any, steps: list[StepRows], capacity: int, job: Batching) -> None:
        self.arm, self.model, self.steps, self.capacity, self.job = ARMS[name], model, steps, capacity, job
        self.batches, tokens = self._batches(shorter_by=0)
        self.timing = Timing(name, self.arm.title, tokens, _slots(self.batches), batches=len(self.batches))
        if self.arm.autopacks:
            examples = [[ids.cpu().numpy() for ids in unpack(batch["input_ids"], batch)] for batch in self.batches]
            expected = forecast_of(
                in_groups(examples, job.accumulation), job, memory_costs(model, job.capacity is None)
            )
            self.timing.computed = expected.shared_in_steps if self.arm.whole_steps else expected.shared_in_batches

    @property
    def largest_batch(self) -> int:
        """In tokens that go through the layers. With `autopack`, padding does not."""
        counts = (
            batch["attention_mask"].sum() if self.arm.autopacks else batch["labels"].numel() for batch in self.batches
        )
        return max(map(int, counts))

    def _batches(self, shorter_by: int) -> tuple[list[Batch], int]:
        """The batches of one round, and their real tokens."""
        steps = [with_other_lengths(step, shorter_by) for step in self.steps]
        batches = self._on_device(batches_of(self.arm, steps, self.capacity))
        lengths = [len(feature["input_ids"]) for step in steps for row in step for feature in row]
        if self.arm.batching == "limit":
            return batches, _slots(batches)
        if self.arm.batching == "capacity":  # its few batches stand for examples of the mean length
            return batches, round(_slots(batches) / self.capacity * statistics.mean(lengths))
        return batches, sum(lengths)

    def _on_device(self, batches: list[Batch]) -> list[Batch]:
        return [to_device(batch, input_device(self.model)) for batch in batches]

    def warm_up(self, reference: Reference, compiled: bool) -> None:
        self.model = set_up(copy_sharing_weights(self.model), self.arm)
        if self.arm.batching != "limit":
            self._judge(reference)
        self.model.train()
        if self.arm.whole_steps and self.job.capacity is None and is_accelerator(input_device(self.model)):
            self._raise_the_capacity()
        self.timing.peak_bytes = self._peak_bytes()
        self.timing.kernel = kernel_of(self.model, self.arm)
        if compiled:
            self.model.compile()
            self._seconds_for(self.batches + self._batches(shorter_by=100)[0])  # it compiles again once sizes vary

    def _raise_the_capacity(self) -> None:
        """As a job does after its first optimiser step. A race has no optimiser, so an empty one takes that step."""
        self._seconds_for(self.batches[: self.job.accumulation])
        torch.optim.SGD([torch.zeros(0)]).step()
        before = explain(self.model).totals.computed_tokens
        self._seconds_for(self.batches)
        self.timing.computed = explain(self.model).totals.computed_tokens - before

    def _peak_bytes(self) -> int:
        peaks = []
        for step in sorted(in_groups(self.batches, self.job.accumulation), key=_slots):  # `explain` tells of the last
            with peak_memory(input_device(self.model), self.model.parameters()) as peak:
                self._seconds_for(step)
            peaks.append(peak())
        if self.arm.batching == "capacity":  # as if a batch held all the examples of the fullest step
            return max(peaks) * max(sum(map(len, step)) for step in self.steps) // len(self.batches[0]["labels"])
        return max(peaks)

    @torch.no_grad()
    def _judge(self, reference: Reference) -> None:
        """Compare two short examples, batched in this arm's way, with the same two alone."""
        features = random_features(self.model, [12, 24])
        logits: list[torch.Tensor] = []
        with experiment(self.model), experiment(reference.model):
            for batch in self._on_device(batches_of(self.arm, [[list(features)]], 36)):
                found = self.model(**batch).logits
                logits += [found[0]] if self.arm.batching in RECIPES else unpack(found, batch)
            comparison = reference.compare(torch.cat(logits), [feature["input_ids"] for feature in features])
        self.timing.error = float(comparison.errors.mean())
        self.timing.correct = {Answer.SAME: True, Answer.DIFFERENT: False}.get(comparison.answer)

    def time_one_round(self, number: int) -> None:
        batches, tokens = self._batches(shorter_by=number)
        self.timing.seconds.append(self._seconds_for(batches))
        self.timing.round_tokens.append(tokens)

    def _seconds_for(self, batches: list[Batch]) -> float:
        return seconds_for(self.model, batches, self.job, self.arm.whole_steps)


def _slots(batches: list[Batch]) -> int:
    return sum(batch["labels"].numel() for batch in batches)


@contextmanager
def _skipped_on_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a kernel that is missing, or a model that refuses this arm's inputs
        timing.skipped = why_it_failed(error)


# The results.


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

    def clearly_beats(self, other: Timing) -> bool:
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
    job: Batching | None = None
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
