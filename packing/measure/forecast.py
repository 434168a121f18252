"""What packing would gain on a dataset, counted by the planners that would run it. No model is needed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.errors import PackingError, count
from ..core.segments import IGNORE
from ..dataset.rows import PackSettings, Rows, Tally
from ..dataset.source import ExampleColumn, Source, sides_of
from ..planning.optimal import divide_up
from ..planning.plan import Plan
from ..planning.steps import StepTree, TrunkMemory


@dataclass(frozen=True)
class Stats:
    lengths: NDArray[np.int64]
    is_chosen: NDArray[np.bool_]
    outlooks: list[Outlook]  # for each capacity that holds anything
    sharings: list[Sharing]
    job: Forecast
    strategy: str
    overflow: str

    def to_dict(self, read: str, tokenizer: str) -> dict[str, Any]:
        """The stored format `packing-lab/stats`."""
        stored = summary(self.lengths, self.outlooks, self.job.job.batch_size, read, tokenizer, self.sharings)
        sides = {} if self.is_chosen.all() else {"chosen": self.is_chosen, "rejected": ~self.is_chosen}
        by_side = {name: sizes(self.lengths[side]) for name, side in sides.items() if side.any()}
        return stored | {
            "sides": by_side,
            "job": self.job.to_dict(),
            "strategy": self.strategy,
            "overflow": self.overflow,
        }


def stats_of(source: Source, capacities: Sequence[int], job: Batching, strategy: str, overflow: str) -> Stats:
    """It counts the rows that `packing pack --seed none` writes."""
    lengths = source.lengths.astype(np.int64)
    if not lengths.any():
        raise PackingError("No example has any token. Check the data, and which answers are taken.")
    outlooks, sharings, is_chosen = [], [], chosen_in(source)
    for capacity in capacities:
        plan, examples, _, kept = Rows(source, PackSettings(capacity, strategy, None, overflow), Tally()).as_written()
        if not len(plan):
            raise PackingError(
                f"No example has a token to train on that fits a capacity of {capacity:,}. "
                f"They have up to {lengths.max():,} tokens."
            )
        padded = int(job.padded_widths(kept, sides_of(is_chosen[examples])).sum())
        outlooks.append(outlook(kept, plan, int((lengths > capacity).sum()), job.batch_size, padded))
        sharings.append(_sharing(source, capacity, overflow))
    return Stats(lengths, is_chosen, outlooks, sharings, forecast_for(source, job), strategy, overflow)


def _sharing(source: Source, capacity: int, overflow: str) -> Sharing:
    settings, tally = PackSettings(capacity, seed=None, overflow=overflow, share_prefixes=True), Tally()
    plan, _, _, kept = Rows(source, settings, tally).as_written()
    return Sharing(capacity, len(plan), tally.distinct_tokens, int(kept.sum()) / tally.distinct_tokens)


def forecast_for(source: Source, job: Batching) -> Forecast:
    return forecast(source, job, sides_of(chosen_in(source)))


def chosen_in(source: Source) -> NDArray[np.bool_]:
    column, examples = source.columns.get("chosen"), np.arange(len(source.lengths))
    if not isinstance(column, ExampleColumn):
        return np.ones(len(examples), bool)
    return column.take(examples).to_numpy(zero_copy_only=False)


# How many token slots each way of batching spends.


WORTH_SHARING = 1.05  # a smaller gain from shared prefixes counts as none


@dataclass(frozen=True)
class Outlook:
    """What packing at one capacity would do. Examples over capacity are counted and left out of the rest."""

    capacity: int
    over_capacity: int
    rows: int
    lower_bound: int
    waste_padded_to_capacity: float
    waste_padded_to_longest: float  # shuffled batches of `batch_size`
    waste_packed: float
    gain_over_capacity: float  # padded slots / real tokens; `collate` does not pad the unused room of a row
    gain_over_longest: float
    steps_padded: int  # per epoch, at `batch_size` examples or rows a step
    steps_packed: int
    examples_per_step: float  # when packed


def outlook(lengths: NDArray[np.integer], plan: Plan, over_capacity: int, batch_size: int, to_longest: int) -> Outlook:
    """`plan` packs `lengths`, which take `to_longest` slots in padded batches."""
    capacity = plan.capacity
    tokens = int(lengths.sum())
    to_capacity = len(lengths) * capacity
    steps = divide_up(len(plan), batch_size)
    return Outlook(
        capacity=capacity,
        over_capacity=over_capacity,
        rows=len(plan),
        lower_bound=plan.lower_bound,
        waste_padded_to_capacity=1 - tokens / to_capacity,
        waste_padded_to_longest=1 - tokens / to_longest,
        waste_packed=1 - plan.efficiency,
        gain_over_capacity=to_capacity / tokens,
        gain_over_longest=to_longest / tokens,
        steps_padded=divide_up(len(lengths), batch_size),
        steps_packed=steps,
        examples_per_step=len(lengths) / steps,
    )


@dataclass(frozen=True)
class Sharing:
    """What `share_prefixes=True` would do at one capacity. Examples over capacity are left out."""

    capacity: int
    rows: int
    distinct_tokens: int  # in all rows together: what `autopack` computes
    gain: float  # tokens / distinct tokens

    @property
    def is_worth_it(self) -> bool:
        return self.gain >= WORTH_SHARING


def summary(
    lengths: NDArray,
    outlooks: list[Outlook],
    batch_size: int,
    read: str,
    tokenizer: str,
    sharings: Sequence[Sharing] = (),
) -> dict[str, Any]:
    """A stored format: add fields freely, and never change or remove one."""
    return {
        "format": "packing-lab/stats",
        "version": 1,
        "read": read,
        "tokenizer": tokenizer,
        **sizes(lengths),
        "batch_size": batch_size,
        "capacities": [asdict(each) for each in outlooks],
        "sharing": [asdict(each) for each in sharings],
    }


def sizes(lengths: NDArray) -> dict[str, Any]:
    percentiles = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    spread = {name: int(np.percentile(lengths, share, method="nearest")) for name, share in percentiles.items()}
    return {"examples": len(lengths), "tokens": int(lengths.sum()), "lengths": spread}


def usual_capacities(longest: int) -> list[int]:
    """Four powers of two, from the first that holds the longest example."""
    first = 1 << max(int(longest) - 1, 1).bit_length()
    return [first << step for step in range(4)]


# The tokens that a job computes at its batch size and accumulation.


StepTokens = list[list[NDArray]]  # the tokens of each example of each micro-batch
_TRAINER_SEED = 42
_MOST_TOKENS = 2_000_000  # a larger epoch is forecast from its first steps, which are a random sample of it
_BUSY = 2048  # tokens in a pass; fewer leave a GPU idle
_ROOMY = 8192  # more would surprise the memory of a small GPU
_GRPO_ANSWERS = 8  # to each prompt, by default


@dataclass(frozen=True)
class Batching:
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

        >>> Batching(batch_size=2, accumulation=2).steps(5)
        [[[2, 4], [3, 0]], [[1]]]
        """
        return in_groups(in_groups(self.order(records).tolist(), self.batch_size), self.accumulation)

    def padded_widths(self, lengths: NDArray[np.integer], sides: int = 1) -> NDArray[np.int64]:
        """Each example's slots when its batch is padded to the longest. A record has `sides` examples.

        >>> Batching(batch_size=3).padded_widths(np.array([2, 5, 3]))
        array([5, 5, 5])
        """
        by_record = lengths.reshape(-1, sides).max(1)
        order, starts = self.order(len(by_record)), np.arange(0, len(by_record), self.batch_size)
        widths = np.empty(len(by_record), np.int64)
        widths[order] = np.repeat(np.maximum.reduceat(by_record[order], starts), np.diff(starts, append=len(order)))
        return widths.repeat(sides)

    def for_grpo(self) -> Batching:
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

    job: Batching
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


def forecast(source: Source, job: Batching, sides: int = 1) -> Forecast:
    """For a shuffled epoch. A record has `sides` examples."""
    lengths = source.lengths.astype(np.int64).reshape(-1, sides)
    records = np.flatnonzero(lengths.max(1) <= (job.max_length or np.inf))
    if not lengths[records].any():
        raise PackingError(f"Every example is over the model's context of {job.max_length:,} tokens. Shorten them.")
    examples = records[:, None] * sides + np.arange(sides)
    steps = _grpo_steps(source, examples[:, 0], job) if job.generations > 1 else _steps(source, examples, job)
    sample, tokens = _first_steps(steps)
    scale = 1.0 if next(steps, None) is None else job.generations * int(lengths[records].sum()) / tokens
    found = forecast_of(sample, job, TrunkMemory(), scale)
    is_estimate = found.is_estimate or job.generations > 1
    return replace(found, examples=examples.size, left_out=lengths.size - examples.size, is_estimate=is_estimate)


def _steps(source: Source, examples: NDArray, job: Batching) -> Iterator[StepTokens]:
    """`examples` has a line for each record."""
    for step in job.steps(len(examples)):
        batches = (examples[batch].T.ravel() for batch in step)  # the chosen sides first, as DPOTrainer has them
        tokens = [[source.tokens_of(index) for index in batch if source.lengths[index]] for batch in batches]
        if any(tokens):
            yield [batch for batch in tokens if batch]


def _grpo_steps(source: Source, examples: NDArray, job: Batching) -> Iterator[StepTokens]:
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


def _first_steps(steps: Iterable[StepTokens]) -> tuple[list[StepTokens], int]:
    """And their tokens."""
    sample, tokens = [], 0
    for step in steps:
        sample.append(step)
        tokens += sum(len(example) for batch in step for example in batch)
        if tokens > _MOST_TOKENS:
            break
    return sample, tokens


def forecast_of(
    steps: list[StepTokens], job: Batching, trunk_memory: TrunkMemory | None, scale: float = 1.0
) -> Forecast:
    """For these very steps. `trunk_memory` is as for `StepTree.plan`."""
    trees = [StepTree(step) for step in steps]
    slots = [[len(batch) * max(map(len, batch)) for batch in step] for step in steps]
    largest_so_far = np.maximum.accumulate([max(step) for step in slots]).tolist()
    capacities = [job.capacity] * len(steps) if job.capacity else largest_so_far
    ample = max(tree.distinct for tree in trees)

    def computed_at(capacity: int) -> int:
        return sum(tree.computed(capacity, trunk_memory) for tree in trees)

    offered = [job.capacity] if job.capacity else [max(size, largest_so_far[-1]) for size in (_BUSY, _ROOMY)]
    computed = {capacity: computed_at(capacity) for capacity in set(offered)}
    advised = offered[-1] if computed[offered[0]] >= WORTH_SHARING * computed[offered[-1]] else offered[0]
    counts = {
        "steps": len(steps),
        "padded": sum(map(sum, slots)),
        "packed": sum(sum(tree.lengths) for tree in trees),
        "shared_in_batches": sum(tree.computed_by_themselves for tree in trees),
        "shared_in_steps": sum(
            tree.computed(capacity, trunk_memory) for tree, capacity in zip(trees, capacities, strict=True)
        ),
        "shared_with_room": computed_at(ample),
        "computed": computed[advised],
    }
    scaled = {name: round(number * scale) for name, number in counts.items()}
    return Forecast(
        job, **scaled, capacity=capacities[-1], ample_capacity=ample, pass_capacity=advised, is_estimate=scale != 1
    )
