"""The tokens that a job computes at its batch size and accumulation, from the planner that will run it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..planning.steps import Held, StepTree

Step = list[list[NDArray]]  # the tokens of each example of each micro-batch
_TRAINER_SEED = 42
_MOST_TOKENS = 2_000_000  # a larger epoch is forecast from its first steps, which are a random sample of it


@dataclass(frozen=True)
class Job:
    batch_size: int = 1
    accumulation: int = 1
    capacity: int | None = None  # as for `autopack(trainer)`

    def steps(self, records: int) -> list[list[list[int]]]:
        """The records of each micro-batch of each step, as Trainer deals them in its first epoch by default.

        >>> Job(batch_size=2, accumulation=2).steps(5)
        [[[2, 4], [3, 0]], [[1]]]
        """
        order = torch.randperm(records, generator=torch.Generator().manual_seed(_TRAINER_SEED)).tolist()
        return in_groups(in_groups(order, self.batch_size), self.accumulation)


@dataclass(frozen=True)
class Forecast:
    """Tokens that go through the layers in one epoch, on one process."""

    job: Job
    steps: int
    padded: int
    packed: int  # the real tokens
    shared_in_batches: int  # `autopack(model)`
    shared_in_steps: int  # `autopack(trainer, capacity=job.capacity)`
    shared_with_room: int  # `autopack(trainer, capacity=ample_capacity)`
    capacity: int  # the job's, or the default one
    ample_capacity: int  # it holds any step in one pass
    is_estimate: bool  # from a sample of the steps

    def gain(self, tokens: int) -> float:
        return self.padded / tokens

    def to_dict(self) -> dict[str, Any]:
        figures = asdict(self)
        return figures.pop("job") | figures


def in_groups(items: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def forecast(tokens_of: Callable[[int], NDArray], lengths: NDArray, job: Job, sides: int = 1) -> Forecast:
    """For a shuffled epoch of examples that have these lengths."""
    steps, tokens = job.steps(len(lengths) // sides), 0
    sample: list[Step] = []
    for step in steps:
        if tokens > _MOST_TOKENS:
            break
        indices = [[sides * record + side for side in range(sides) for record in batch] for batch in step]
        batches = [[tokens_of(index) for index in batch if lengths[index]] for batch in indices]
        sample += [[batch for batch in batches if batch]] if any(batches) else []
        tokens += sum(int(lengths[batch].sum()) for batch in indices)
    return forecast_of(sample, job, Held(), scale=int(lengths.sum()) / tokens)


def forecast_of(steps: list[Step], job: Job, held: Held | None, scale: float = 1.0) -> Forecast:
    """For these very steps. `held` is as for `StepTree.plan`."""
    trees = [StepTree(step) for step in steps]
    slots = [[len(batch) * max(map(len, batch)) for batch in step] for step in steps]
    largest_so_far = np.maximum.accumulate([max(step) for step in slots]).tolist()
    capacities = [job.capacity] * len(steps) if job.capacity else largest_so_far
    ample = max(tree.distinct for tree in trees)
    counts = [
        len(steps),
        sum(map(sum, slots)),
        sum(sum(tree.lengths) for tree in trees),
        sum(tree.computed_by_themselves for tree in trees),
        sum(tree.computed(capacity, held) for tree, capacity in zip(trees, capacities, strict=True)),
        sum(tree.computed(ample, held) for tree in trees),
    ]
    steps_in_all, padded, packed, in_batches, in_steps, with_room = (round(count * scale) for count in counts)
    return Forecast(
        job, steps_in_all, padded, packed, in_batches, in_steps, with_room, capacities[-1], ample, scale != 1
    )
