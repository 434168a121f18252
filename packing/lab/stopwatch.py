"""Timed runs on examples like the user's, in a size that suits the device and the time at hand."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ..core.errors import PackingError
from ..core.labels import Feature
from ..measure.arms import JOB_ARMS, MAIN_ARMS
from ..measure.curve import Curve, curve, first_row_length
from ..measure.forecast import Job
from ..measure.pace import pace_of
from ..measure.throughput import draw_for, fill_rows, race
from ..measure.timings import Race
from ..models.anatomy import ordinary_tokens
from .examples import Packed, Tokenised
from .model import LiveModel

_ROUND_COST = 10  # one round of all arms, in passes over the same tokens without padding
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 12  # fewer give no range by which to judge the noise
_LONGEST_SECONDS = 300
_MOST_EXAMPLES = 2048  # in a round; more would keep the host busy making batches

Examples = list[np.ndarray]  # their token ids


class Stopwatch:
    """Each method yields its result so far, as a copy."""

    def __init__(self, live: LiveModel, seconds: float) -> None:
        self._live, self._model, self._seconds = live, live.model, seconds
        self._pace = pace_of(live.model)

    @staticmethod
    def draw(tokenised: Tokenised, packed: Packed) -> Examples:
        """The examples to fill rows from, in their order."""
        segments = np.sort(np.random.default_rng(0).permutation(len(packed.lengths))[:_MOST_EXAMPLES])
        if tokenised.sides:  # a draw would part the two sides of a pair
            fitting = int((np.cumsum(packed.lengths) <= packed.plan.capacity).sum())
            segments = np.arange(len(packed.lengths))[: max(2, fitting)]
        return [packed.feature(tokenised, segment)["input_ids"] for segment in segments]

    @staticmethod
    def draw_a_step(tokenised: Tokenised, job: Job) -> tuple[Examples, Job]:
        """The job's first step, and the job with its batch size in examples."""
        numbers = np.array(tokenised.numbers)
        too_long = numbers[tokenised.lengths > (job.max_length or np.inf)]
        kept = np.flatnonzero(~np.isin(numbers, too_long)).tolist()
        features = [{**tokenised.features[n], "chosen": tokenised.sides.get(n) != "rejected"} for n in kept]
        drawn, job = draw_for(job, features, steps=1)
        return [feature["input_ids"] for feature in drawn], job

    def rows(self, examples: Examples, capacity: int, arms: Sequence[str] = (*MAIN_ARMS, "autopack")) -> Iterator[Race]:
        self._require_context(capacity, "A row", "Lower the capacity to {context:,}.")
        pace, lengths = self._pace, [len(ids) for ids in examples]
        most_rows = max(int(_MOST_EXAMPLES * np.mean(lengths)) // capacity, 1)
        rows_per_step = min(pace.rows_in_a_step(lengths, capacity), most_rows)
        one_step = _ROUND_COST * rows_per_step * capacity / pace.rate  # seconds, in all arms
        steps = max(min(int(self._seconds / one_step / 6), 32, most_rows // rows_per_step), 1)
        rounds = self._rounds(steps * one_step, "Lower the capacity")
        features = self._fill(examples, capacity, steps * rows_per_step)
        races = race(self._model, features, capacity, arms=arms, rounds=rounds, rows_per_step=rows_per_step, pace=pace)
        return map(copy.deepcopy, races)

    def job(self, examples: Examples, job: Job) -> Iterator[Race]:
        pace, longest = self._pace, max(map(len, examples))
        self._require_context(longest, "An example", "Choose another model.")
        one_batch = max(job.batch_size * longest / pace.rate, pace.launch_seconds)  # in seconds, at most
        one_round = len(JOB_ARMS) * len(examples) / job.batch_size * one_batch
        rounds = self._rounds(one_round, "Lower the batch size or the accumulation")
        features = [{"input_ids": ordinary_tokens(self._model).take(ids, mode="wrap")} for ids in examples]
        return map(
            copy.deepcopy, race(self._model, features, longest, arms=JOB_ARMS, rounds=rounds, job=job, pace=pace)
        )

    def curve(self, examples: Examples) -> Iterator[Curve]:
        longest = max(map(len, examples))
        self._require_context(longest, "An example", "Lower the capacity to {context:,}.")
        shortest_row = first_row_length(self._model, longest)
        self._rounds(_ROUND_COST * shortest_row / self._pace.rate, "Lower the capacity")
        fill_a_row = partial(self._fill, examples, rows=1)
        return map(copy.deepcopy, curve(self._model, fill_a_row, shortest_row, self._pace, self._seconds))

    def _fill(self, examples: Examples, capacity: int, rows: int) -> list[Feature]:
        """The rows' examples, in this model's vocabulary. A repeat gets other tokens, or it would be shared whole."""
        vocabulary = ordinary_tokens(self._model)
        times = Counter(fill_rows([len(ids) for ids in examples], capacity, rows))
        repeats = sorted((repeat, index) for index, number in times.items() for repeat in range(number))
        return [{"input_ids": vocabulary[(examples[index] + repeat) % len(vocabulary)]} for repeat, index in repeats]

    def _rounds(self, one_round: float, remedy: str) -> int:
        """One more is spent on warming up."""
        if (least := (_FEWEST_ROUNDS + 1) * one_round) > _LONGEST_SECONDS:
            smaller = "" if self._live.stand_in else " time the small Llama,"
            raise PackingError(
                f"Here this would take about {least / 60:.0f} minutes. {remedy},{smaller} "
                "or run `packing bench` on a faster machine."
            )
        return min(max(int(self._seconds / one_round) - 1, _FEWEST_ROUNDS), _MOST_ROUNDS)

    def _require_context(self, tokens: int, what: str, remedy: str) -> None:
        if (context := self._live.context) and tokens > context:
            said = f"{what} of {tokens:,} tokens is past the model's context."
            raise PackingError(f"{said} {remedy.format(context=context)}")
