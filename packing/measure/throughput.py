"""Timing real training steps, forward and backward, on the same examples batched in different ways.

Each arm is warmed up, and then the arms take turns, so that a drift in the machine's speed hits all alike. In
training no two batches are alike, so each round has new lengths, and whatever a new shape costs is timed.
The figure is real tokens a second: padding costs time and counts for nothing.
"""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils import is_flash_attn_2_available

from ..batch import Batch, Feature, pad, to_device, unpack
from ..dataset.origins import sides_of
from ..devices import device_name, dtype_name, is_accelerator, is_out_of_memory, keeps_a_peak, peak_memory
from ..errors import PackingError, brief, require_choice
from ..isolation import autopack, explain, isolate
from ..isolation.stepping.plans import held_by
from ..models import internals
from ..models.properties import input_device, ordinary_tokens
from ..models.state import twin, without_dropout
from ..planning import plan_rows
from ..recipes import RECIPES
from ..reference import Answer, Reference
from .arms import ARMS, BASELINE, MAIN_ARMS, Arm, StepRows, batches_of, with_other_lengths
from .distributions import draw_lengths
from .forecast import Job, forecast_of, in_groups
from .steps import seconds_for

OUT_OF_MEMORY = "out of memory"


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

    @property
    def baseline(self) -> Timing:
        ran = [timing for timing in self.timings if not timing.skipped] or self.timings
        return next((timing for timing in ran if timing.arm == BASELINE), ran[0])

    def doubt_a_blind_check(self) -> None:
        """The naive arm always leaks. If it passes, the check is blind on this model, and no pass of it counts."""
        if any(timing.arm == "naive" and timing.correct for timing in self.timings):
            for timing in self.timings:
                timing.correct = None if timing.correct else timing.correct

    def predicted_gain(self, timing: Timing) -> float:
        """From token counts alone: as if every computed token cost the same."""
        return timing.real_share / self.baseline.real_share

    def measured_gain(self, timing: Timing, over: Timing | None = None) -> float | None:
        """The median of the ratios within each round, by default over the baseline."""
        ratios = [own / base for own, base in zip(timing.rates, (over or self.baseline).rates, strict=False)]
        return statistics.median(ratios) if ratios else None

    def to_dict(self) -> dict[str, Any]:
        arms = [
            asdict(timing)
            | {"tokens_per_second": timing.rate, "predicted_gain": self.predicted_gain(timing)}
            | {"measured_gain": self.measured_gain(timing)}
            for timing in self.timings
        ]
        about = {name: getattr(self, name) for name in ("device", "dtype", "memory", "examples", "capacity")}
        about |= {"job": asdict(self.job)} if self.job else {}
        about |= {"torch": str(torch.__version__), "transformers": transformers.__version__}
        return {"format": "packing-lab/bench", "version": 2, **about, "baseline": self.baseline.arm, "arms": arms}


def random_features(model: Any, lengths: Sequence[int]) -> list[dict[str, Any]]:
    random, tokens = np.random.default_rng(0), ordinary_tokens(model)
    return [{"input_ids": random.choice(tokens, length)} for length in lengths]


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


def draw_for(job: Job, features: Sequence[Feature], steps: int) -> tuple[list[Feature], Job]:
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


def trial_rate(model: Any) -> float:
    """Tokens a second in a short training step, by which to size a race."""
    ids = random_features(model, [128] * (16 if is_accelerator(input_device(model)) else 2))
    runner, batch = twin(model).train(), to_device(pad(ids), input_device(model))
    return batch["labels"].numel() / min(seconds_for(runner, [batch]) for _ in range(2))


def race(
    model: Any,
    features: Sequence[Feature],
    capacity: int,
    *,
    arms: Sequence[str] = MAIN_ARMS,
    rounds: int = 5,
    rows_per_step: int = 1,
    compiled: bool = False,
    job: Job | None = None,
) -> Iterator[Race]:
    """Yield the results after every pass of one arm over `features`. Stop iterating to cancel.

    `model` must not be isolated. It is not changed: the arms share its weights through shallow copies.
    With `compiled`, each arm's model goes through `torch.compile`, and compiling is not timed.
    With a `job`, the features make its micro-batches in their order. Otherwise they fill rows of `capacity` tokens.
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
    memory = "peak memory" if keeps_a_peak(device) else "activations kept for the backward pass"
    memory += " of each arm's most costly batch" if job is None else " of each arm's most costly step"
    dtype = dtype_name(model.dtype)
    runners = [_Runner(name, model, steps, capacity, job or Job()) for name in arms]
    timings = [runner.timing for runner in runners]
    result = Race(device_name(device), dtype, memory, len(features), capacity, timings, job)
    result.total = len(arms) * (rounds + 1)
    yield result

    reference = Reference(model)
    for runner in runners:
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

    def __init__(self, name: str, model: Any, steps: list[StepRows], capacity: int, job: Job) -> None:
        self.arm, self.model, self.steps, self.capacity, self.job = ARMS[name], model, steps, capacity, job
        self.batches, tokens = self._batches(cut=0)
        self.timing = Timing(name, self.arm.title, tokens, _slots(self.batches))
        if self.arm.autopacks:
            examples = [[ids.cpu().numpy() for ids in unpack(batch["input_ids"], batch)] for batch in self.batches]
            expected = forecast_of(in_groups(examples, job.accumulation), job, held_by(model, job.capacity is None))
            self.timing.computed = expected.shared_in_steps if self.arm.whole_steps else expected.shared_in_batches

    def _batches(self, cut: int) -> tuple[list[Batch], int]:
        """The batches of one round, and their real tokens."""
        steps = [with_other_lengths(step, cut) for step in self.steps]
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
        self.model = _set_up(twin(self.model), self.arm)
        if self.arm.batching != "limit":
            self._judge(reference)
        self.model.train()
        self.timing.peak_bytes = self._peak_bytes()
        self.timing.kernel = internals.attention_implementation(self.model.config) or ""
        if self.arm.batching == "isolate" or self.arm.autopacks:
            kernels = " + ".join(explain(self.model).kernels) or "own layers"
            self.timing.kernel = kernels.replace("sdpa", "sdpa by segment")
        if compiled:
            self.model.compile()
            self._seconds_for(self.batches + self._batches(cut=100)[0])  # it compiles again once sizes vary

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
        with without_dropout(self.model), without_dropout(reference.model):
            for batch in self._on_device(batches_of(self.arm, [[list(features)]], 36)):
                found = self.model(**batch).logits
                logits += [found[0]] if self.arm.batching in RECIPES else unpack(found, batch)
            comparison = reference.compare(torch.cat(logits), [feature["input_ids"] for feature in features])
        self.timing.error = float(comparison.errors.mean())
        self.timing.correct = {Answer.SAME: True, Answer.DIFFERENT: False}.get(comparison.answer)

    def time_one_round(self, number: int) -> None:
        batches, tokens = self._batches(cut=number)
        self.timing.seconds.append(self._seconds_for(batches))
        self.timing.round_tokens.append(tokens)

    def _seconds_for(self, batches: list[Batch]) -> float:
        return seconds_for(self.model, batches, self.job, self.arm.whole_steps)


def _slots(batches: list[Batch]) -> int:
    return sum(batch["labels"].numel() for batch in batches)


def _set_up(model: Any, arm: Arm) -> Any:
    if arm.kernel == "flash":
        if not is_flash_attn_2_available():
            raise PackingError("flash-attn is not installed")
        model.set_attn_implementation("flash_attention_2")
    elif arm.kernel:
        (autopack if arm.autopacks else isolate)(model, kernel=arm.kernel)
    return model


@contextmanager
def _skipped_on_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a kernel that is missing, or a model that refuses this arm's inputs
        timing.skipped = OUT_OF_MEMORY if is_out_of_memory(error) else brief(error)
