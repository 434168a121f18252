"""The tokens that a job computes at its batch size and accumulation, from the planner that will run it.

`Forecast.gain` is the one figure for a job. The app, `packing stats` and the take-home script all give it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.errors import PackingError, count
from ..core.segments import IGNORE
from ..dataset.source import Source
from ..planning.steps import Held, StepTree
from ..planning.waste import WORTH_SHARING

Step = list[list[NDArray]]  # the tokens of each example of each micro-batch
_TRAINER_SEED = 42
_MOST_TOKENS = 2_000_000  # a larger epoch is forecast from its first steps, which are a random sample of it
_BUSY = 2048  # tokens in a pass; fewer leave a GPU idle
_ROOMY = 8192  # more would surprise the memory of a small GPU
_GRPO_ANSWERS = 8  # to each prompt, by default


@dataclass(frozen=True)
class Job:
    batch_size: int = 1
    accumulation: int = 1
    capacity: int | None = None  # as for `autopack(trainer)`
    max_length: int | None = None  # longer examples are left out
    generations: int = 1  # GRPO's answers to each prompt

    def order(self, records: int) -> NDArray[np.int64]:
        """As Trainer shuffles them in its first epoch by default."""
        return torch.randperm(records, generator=torch.Generator().manual_seed(_TRAINER_SEED)).numpy()

    def steps(self, records: int) -> list[list[list[int]]]:
        """The records of each micro-batch of each step.

        >>> Job(batch_size=2, accumulation=2).steps(5)
        [[[2, 4], [3, 0]], [[1]]]
        """
        return in_groups(in_groups(self.order(records).tolist(), self.batch_size), self.accumulation)

    def padded_widths(self, lengths: NDArray[np.integer], sides: int = 1) -> NDArray[np.int64]:
        """Each example's slots when its batch is padded to the longest. A record has `sides` examples.

        >>> Job(batch_size=3).padded_widths(np.array([2, 5, 3]))
        array([5, 5, 5])
        """
        by_record = lengths.reshape(-1, sides).max(1)
        order, starts = self.order(len(by_record)), np.arange(0, len(by_record), self.batch_size)
        widths = np.empty(len(by_record), np.int64)
        widths[order] = np.repeat(np.maximum.reduceat(by_record[order], starts), np.diff(starts, append=len(order)))
        return widths.repeat(sides)

    def for_grpo(self) -> "Job":
        """With as many answers to each prompt as divide its step, up to GRPO's default."""
        size = self.batch_size * self.accumulation
        for answers in range(_GRPO_ANSWERS, 1, -1):
            if size % answers == 0:
                return replace(self, generations=answers)
        raise PackingError(
            f"GRPO compares 2 to {_GRPO_ANSWERS} answers to a prompt, and a step of {self.batch_size} × "
            f"{self.accumulation} cannot be split into such groups. Set the batch size to {_GRPO_ANSWERS}."
        )


@dataclass(frozen=True)
class Forecast:
    """Tokens that go through the layers of one model in one epoch, on one process."""

    job: Job
    steps: int
    padded: int
    packed: int  # the real tokens
    shared_in_batches: int  # `autopack(model)`
    shared_in_steps: int  # `autopack(trainer, capacity=job.capacity)`
    shared_with_room: int  # `autopack(trainer, capacity=ample_capacity)`
    computed: int  # `autopack(trainer, capacity=pass_capacity)`
    capacity: int  # the job's, or the default one
    ample_capacity: int  # it holds any step in one pass
    pass_capacity: int  # the job's, or the one that we advise
    is_estimate: bool  # from a sample of the steps, or from answers that are still to be generated
    examples: int = 0  # that all of these counts hold
    left_out: int = 0  # examples over the job's `max_length`, with the other sides of their pairs

    @property
    def gain(self) -> float:
        return self.padded / self.computed

    @property
    def is_worth_it(self) -> bool:
        return self.gain >= WORTH_SHARING

    @property
    def headline(self) -> str:
        return f"{'about ' * self.is_estimate}{self.gain:.2f}× fewer tokens"

    @property
    def basis(self) -> str:
        """What the gain is measured against, and on what."""
        job, examples = self.job, count(self.examples, "example")
        if job.generations > 1:
            examples += f", each with {job.generations} answers as long as its own. Generating them is no faster"
        too_long = (
            f" Neither count holds the {self.left_out:,} left out for the limit of {job.max_length or 0:,} tokens."
        )
        left_out = too_long if self.left_out else ""
        return (
            f"Against padding each batch to its longest, at a batch of {job.batch_size}, an accumulation of "
            f"{job.accumulation} and a capacity of {self.pass_capacity:,} tokens a pass. "
            f"Counted, not timed, on {examples}.{left_out}"
        )

    @property
    def breakdown(self) -> str:
        return (
            f"{self.padded / self.packed:.2f}× from padding removed, times {self.packed / self.computed:.2f}× from "
            f"prefixes shared. An epoch computes {self.computed:,} tokens in place of {self.padded:,}."
        )

    def to_dict(self) -> dict[str, Any]:
        figures = asdict(self)
        return figures.pop("job") | figures | {"gain": self.gain}


def in_groups(items: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def forecast(source: Source, job: Job, sides: int = 1) -> Forecast:
    """For a shuffled epoch. A record has `sides` examples."""
    lengths = source.lengths.astype(np.int64).reshape(-1, sides)
    records = np.flatnonzero(lengths.max(1) <= (job.max_length or np.inf))
    if not lengths[records].any():
        raise PackingError(f"Every example is over the model's context of {job.max_length:,} tokens. Shorten them.")
    examples = records[:, None] * sides + np.arange(sides)
    steps = _grpo_steps(source, examples[:, 0], job) if job.generations > 1 else _steps(source, examples, job)
    sample, tokens = _first_steps(steps)
    scale = 1.0 if next(steps, None) is None else job.generations * int(lengths[records].sum()) / tokens
    found = forecast_of(sample, job, Held(), scale)
    is_estimate = found.is_estimate or job.generations > 1
    return replace(found, examples=examples.size, left_out=lengths.size - examples.size, is_estimate=is_estimate)


def _steps(source: Source, examples: NDArray, job: Job) -> Iterator[Step]:
    """`examples` has a line for each record."""
    for step in job.steps(len(examples)):
        batches = (examples[batch].T.ravel() for batch in step)  # the chosen sides first, as DPOTrainer has them
        tokens = [[source.tokens_of(index) for index in batch if source.lengths[index]] for batch in batches]
        if any(tokens):
            yield [batch for batch in tokens if batch]


def _grpo_steps(source: Source, examples: NDArray, job: Job) -> Iterator[Step]:
    """Each answer is the example's own with another first token, so that only prompts are shared."""

    def with_answers(example: int) -> Iterator[NDArray]:
        prompt = int(np.argmax(source.tokens_of(example, "labels") != IGNORE))
        if not prompt:
            raise PackingError("GRPO needs a prompt in every example, and some are all answer. Choose another trainer.")
        for answer in range(job.generations):
            tokens = source.tokens_of(example).astype(np.int64)
            tokens[prompt] += (answer + 1) << 24
            yield tokens

    prompts = job.batch_size * job.accumulation // job.generations
    if len(examples) < prompts:
        raise PackingError(
            f"One step of {job.batch_size} × {job.accumulation} takes {prompts:,} prompts, and there are only "
            f"{len(examples):,}. Lower the batch size or the accumulation."
        )
    for step in in_groups(examples[job.order(len(examples))].tolist(), prompts)[: len(examples) // prompts]:
        yield in_groups([tokens for example in step for tokens in with_answers(example)], job.batch_size)


def _first_steps(steps: Iterable[Step]) -> tuple[list[Step], int]:
    """And their tokens."""
    sample, tokens = [], 0
    for step in steps:
        sample.append(step)
        tokens += sum(len(example) for batch in step for example in batch)
        if tokens > _MOST_TOKENS:
            break
    return sample, tokens


def forecast_of(steps: list[Step], job: Job, held: Held | None, scale: float = 1.0) -> Forecast:
    """For these very steps. `held` is as for `StepTree.plan`."""
    trees = [StepTree(step) for step in steps]
    slots = [[len(batch) * max(map(len, batch)) for batch in step] for step in steps]
    largest_so_far = np.maximum.accumulate([max(step) for step in slots]).tolist()
    capacities = [job.capacity] * len(steps) if job.capacity else largest_so_far
    ample = max(tree.distinct for tree in trees)

    def computed_at(capacity: int) -> int:
        return sum(tree.computed(capacity, held) for tree in trees)

    offered = [job.capacity] if job.capacity else [max(size, largest_so_far[-1]) for size in (_BUSY, _ROOMY)]
    computed = {capacity: computed_at(capacity) for capacity in set(offered)}
    advised = offered[-1] if computed[offered[0]] >= WORTH_SHARING * computed[offered[-1]] else offered[0]
    counts = {
        "steps": len(steps),
        "padded": sum(map(sum, slots)),
        "packed": sum(sum(tree.lengths) for tree in trees),
        "shared_in_batches": sum(tree.computed_by_themselves for tree in trees),
        "shared_in_steps": sum(tree.computed(capacity, held) for tree, capacity in zip(trees, capacities, strict=True)),
        "shared_with_room": computed_at(ample),
        "computed": computed[advised],
    }
    scaled = {name: round(number * scale) for name, number in counts.items()}
    return Forecast(
        job, **scaled, capacity=capacities[-1], ample_capacity=ample, pass_capacity=advised, is_estimate=scale != 1
    )
