"""A loaded model, and what it makes of one packed row, against each example alone."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.collate import collate
from ..core.errors import PackingError, brief
from ..core.labels import Feature
from ..core.segments import Segments
from ..detector.api import surveying
from ..detector.report import Reports
from ..isolation.install import isolate
from ..measure.arms import JOB_ARMS, MAIN_ARMS, pace_of
from ..measure.attention import Attention, ByLayer, attention, by_layer
from ..measure.curve import Curve, curve, first_row_length
from ..measure.divergence import (
    Divergence,
    Faults,
    GradientError,
    HandMadeRow,
    MaskEdit,
    RightGradient,
    diverge,
    packed_logits,
)
from ..measure.forecast import Batching
from ..measure.throughput import Race, draw_for, fill_rows, race
from ..models import devices, internals
from ..models.anatomy import context_length, ordinary_tokens
from ..models.checkpoints import explained, load_config, load_model
from ..models.devices import device_name, dtype_name, pick_device, pick_dtype, raise_if_out_of_memory
from ..models.experiments import copy_sharing_weights
from ..models.random_models import describe_shrunk, shrunk_model, small_llama, tiny_model
from ..recipes import RECIPES
from ..reference import Answer, Comparison, Reference
from ..steps.api import explain
from .examples import Packed, Tokenised


@dataclass(frozen=True)
class Run(Divergence):
    """One way of running a row, and whether its logits are those of the examples alone."""

    comparison: Comparison

    @property
    def answer(self) -> Answer:
        return self.comparison.answer_token_by_token

    @property
    def can_tell(self) -> bool:
        """That the tokens which do not differ are as alone."""
        differs = self.comparison.differs
        others = replace(self.comparison, errors=self.comparison.errors * ~differs, differs=np.zeros_like(differs))
        return others.answer_token_by_token == Answer.SAME


@dataclass(frozen=True)
class Judged:
    """A row that was made by hand."""

    verdict: str  # one of the detector's
    reason: str
    faults: Faults


class LiveModel:
    def __init__(self, model: Any, stand_in: str | None = None, is_small_llama: bool = False) -> None:
        """`stand_in` is as in a `Report`."""
        self.model, self.stand_in, self.is_small_llama = model, stand_in, is_small_llama
        self.context = context_length(model.config)
        self._references = lru_cache(2)(lambda row: Reference(model))

    @classmethod
    def load(cls, source: str, device: str, dtype: str) -> "LiveModel":
        return cls(load_model(source, device=device, dtype=dtype))

    @classmethod
    def shrunk(cls, source: str) -> "LiveModel":
        """Made from the config alone, on the CPU."""
        config = load_config(source)
        with explained(source):
            model = shrunk_model(config)
        return cls(model, describe_shrunk(model.config))

    @classmethod
    def tiny(cls, architecture: str, device: str) -> "LiveModel":
        return cls(tiny_model(architecture).to(pick_device(device)))

    @classmethod
    def small_llama(cls, device: str) -> "LiveModel":
        place = pick_device(device)
        return cls(small_llama(place, pick_dtype("auto", place)), is_small_llama=True)

    @cached_property
    def isolated(self) -> Any:
        return isolate(copy_sharing_weights(self.model))

    def made_on(self, kernel: str | None = None) -> str:
        """The device, the dtype and the attention kernel, which by default is the model's own."""
        kernel = kernel or internals.attention_implementation(self.model.config) or "its own"
        return f"{device_name(self.model.device)} · {dtype_name(self.model.dtype)} · {kernel} attention"

    def how_it_is_isolated(self) -> str:
        return " ".join(str(explain(self.isolated)).split())

    def forget_rows(self) -> None:
        self._references.cache_clear()

    def require_runnable(self, features: Sequence[Feature], row_tokens: int) -> None:
        if self.context and row_tokens > self.context:
            raise PackingError(
                f"This row has {row_tokens:,} tokens, past the model's context of {self.context:,}. "
                f"Lower the capacity to {self.context:,} or less."
            )
        vocabulary = self.model.config.get_text_config().vocab_size
        if (largest := max(int(values.max()) for feature in features for values in feature.values())) >= vocabulary:
            raise PackingError(f"Token id {largest:,} is not among this model's {vocabulary:,}. Tokenise for it.")

    # Logits.

    def measure_noise(self, features: Sequence[Feature]) -> Iterator[None]:
        """Yields after each example. `run` would do this by itself, but with no pause."""
        for feature in features:
            next(iter(self._reference(features).noise(feature["input_ids"])))
            yield None

    def run(self, features: Sequence[Feature], way: str) -> Run:
        """`way` is "alone", or a recipe."""
        if way == "alone":
            return self._compared(self._alone(features), features)
        model, collator = self._set_up_for(way)
        with _if_it_refuses_this_way():
            return self._compared(packed_logits(model, features, collator), features)

    def run_edited(self, features: Sequence[Feature], edit: MaskEdit) -> tuple[Run, Judged]:
        row = edit.row(features)
        run, faults = self._compared(row.logits(self.model), features), row.faults(MaskEdit().row(features))
        return run, Judged(*faults.verdict(run.answer), faults)

    def judge(
        self, row: HandMadeRow, right: HandMadeRow, tree: Segments, alone: Callable[[Any], HandMadeRow] | None = None
    ) -> tuple[Judged, float]:
        """And the largest logit gap. `tree` gives the examples in the row, and `alone` makes the row of one alone."""
        if not 0 <= row.positions.min() <= row.positions.max() < (self.context or np.inf):
            last = f"to {self.context - 1:,}" if self.context else "up"
            raise PackingError(f"The model takes only the positions from 0 {last}.")
        examples = [right.tokens[tree.sources[own]] for own in tree.slices]
        reference = self._reference([{"input_ids": ids} for ids in examples])
        if alone:
            reference = Reference(self.model, lambda ids: alone(ids[0].tolist()).logits(self.model))
        logits = row.logits(self.model)[tree.sources.tolist()]
        gap = float((logits - torch.cat([reference.alone(ids) for ids in examples])).abs().max())
        answer, faults = reference.compare(logits, examples).answer_token_by_token, row.faults(right, tree.tree_mask())
        verdict, reason = faults.verdict(answer)
        if answer == Answer.SAME and (row.positions != right.positions).any():
            reason += " The wrong positions do no harm here, since this model sees only distances. Others would notice."
        return Judged(verdict, reason, faults), gap

    def _set_up_for(self, way: str) -> tuple[Any, Callable[[Sequence[Feature]], Any]]:
        recipe = RECIPES[way]
        return self.isolated if recipe.isolates else self.model, partial(recipe.collate, dtype=self.model.dtype)

    def _reference(self, features: Sequence[Feature]) -> Reference:
        """The alone runs of the last two rows are kept, so that an edit of the mask costs one pass."""
        return self._references(tuple(tuple(feature["input_ids"]) for feature in features))

    def _alone(self, features: Sequence[Feature]) -> Tensor:
        return torch.cat([self._reference(features).alone(feature["input_ids"]) for feature in features])

    def _compared(self, logits: Tensor, features: Sequence[Feature]) -> Run:
        comparison = self._reference(features).compare(logits, [feature["input_ids"] for feature in features])
        return Run(**vars(diverge(logits, self._alone(features), features)), comparison=comparison)

    # Gradients, attention, and the detector.

    def gradients(self, features: Sequence[Feature], traced: slice) -> tuple[float, Callable[[str], GradientError]]:
        """The loss alone, and a function from a recipe to its gradient's error. All recipes get the right labels."""
        right = RightGradient(self.model, features)

        def error_of(way: str) -> GradientError:
            model, collator = self._set_up_for(way)
            with _if_it_refuses_this_way():
                return right.compare(model, collator(features) | {"labels": collate(features)["labels"]}, traced)

        return right.loss, error_of

    def attention(self, features: Sequence[Feature], way: str, **choice: Any) -> Attention:
        return attention(self.model, features, RECIPES[way], **choice)

    def leak_by_layer(self, features: Sequence[Feature]) -> ByLayer:
        return by_layer(self.model, features)

    def survey(self, recipes: Sequence[str], features: Sequence[Feature] | None, tokenizer: Any) -> Iterator[Reports]:
        """The reports so far, after each recipe. The last have the fixes."""
        for reports in surveying(self.model, recipes, features, None, lambda _: None, tokenizer):
            if any(found.code == "out_of_memory" for report in reports.values() for found in report.findings):
                raise MemoryError
            yield Reports(reports).with_stand_in(self.stand_in)


@contextmanager
def _if_it_refuses_this_way() -> Iterator[None]:
    """Some models take no 4D mask."""
    try:
        yield
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise PackingError(brief(error)) from error


_ROUND_COST = 10  # one round of all arms, in passes over the same tokens without padding
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 12  # fewer give no range by which to judge the noise
_LONGEST_SECONDS = 300
_MOST_EXAMPLES = 2048  # in a round; more would keep the host busy making batches

TokenLists = list[np.ndarray]  # the token ids of each example


class Stopwatch:
    """Times training steps on a model, for about `seconds`. Each method yields its result so far, as a copy."""

    def __init__(self, live: LiveModel, seconds: float) -> None:
        self._live, self._model, self._seconds = live, live.model, seconds
        self._pace = pace_of(live.model)

    @staticmethod
    def draw(tokenised: Tokenised, packed: Packed) -> TokenLists:
        """The examples to fill rows from, in their order."""
        segments = np.sort(np.random.default_rng(0).permutation(len(packed.lengths))[:_MOST_EXAMPLES])
        if tokenised.sides:  # a draw would part the two sides of a pair
            fitting = int((np.cumsum(packed.lengths) <= packed.plan.capacity).sum())
            segments = np.arange(len(packed.lengths))[: max(2, fitting)]
        return [packed.feature(tokenised, segment)["input_ids"] for segment in segments]

    @staticmethod
    def draw_a_step(tokenised: Tokenised, job: Batching) -> tuple[TokenLists, Batching]:
        """The job's first step, and the job with its batch size in examples."""
        numbers = np.array(tokenised.numbers)
        too_long = numbers[tokenised.lengths > (job.max_length or np.inf)]
        kept = np.flatnonzero(~np.isin(numbers, too_long)).tolist()
        features = [{**tokenised.features[n], "chosen": tokenised.sides.get(n) != "rejected"} for n in kept]
        drawn, job = draw_for(job, features, steps=1)
        return [feature["input_ids"] for feature in drawn], job

    def rows(
        self, examples: TokenLists, capacity: int, arms: Sequence[str] = (*MAIN_ARMS, "autopack")
    ) -> Iterator[Race]:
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

    def job(self, examples: TokenLists, job: Batching) -> Iterator[Race]:
        pace, longest = self._pace, max(map(len, examples))
        self._require_context(longest, "An example", "Choose another model.")
        one_batch = max(job.batch_size * longest / pace.rate, pace.launch_seconds)  # in seconds, at most
        one_round = len(JOB_ARMS) * len(examples) / job.batch_size * one_batch
        rounds = self._rounds(one_round, "Lower the batch size or the accumulation")
        features = [{"input_ids": ordinary_tokens(self._model).take(ids, mode="wrap")} for ids in examples]
        return map(
            copy.deepcopy, race(self._model, features, longest, arms=JOB_ARMS, rounds=rounds, job=job, pace=pace)
        )

    def curve(self, examples: TokenLists) -> Iterator[Curve]:
        longest = max(map(len, examples))
        self._require_context(longest, "An example", "Lower the capacity to {context:,}.")
        shortest_row = first_row_length(self._model, longest)
        self._rounds(_ROUND_COST * shortest_row / self._pace.rate, "Lower the capacity")
        fill_a_row = partial(self._fill, examples, rows=1)
        return map(copy.deepcopy, curve(self._model, fill_a_row, shortest_row, self._pace, self._seconds))

    def _fill(self, examples: TokenLists, capacity: int, rows: int) -> list[Feature]:
        """The rows' examples, in this model's vocabulary. A repeat gets other tokens, or it would be shared whole."""
        vocabulary = ordinary_tokens(self._model)
        times = Counter(fill_rows([len(ids) for ids in examples], capacity, rows))
        repeats = sorted((repeat, index) for index, number in times.items() for repeat in range(number))
        return [{"input_ids": vocabulary[(examples[index] + repeat) % len(vocabulary)]} for repeat, index in repeats]

    def _rounds(self, one_round: float, remedy: str) -> int:
        """One more is spent on warming up."""
        if (least := (_FEWEST_ROUNDS + 1) * one_round) > _LONGEST_SECONDS:
            smaller = "" if self._live.is_small_llama else " time the small Llama,"
            raise PackingError(
                f"Here this would take about {least / 60:.0f} minutes. {remedy},{smaller} "
                "or run `packing bench` on a faster machine."
            )
        return min(max(int(self._seconds / one_round) - 1, _FEWEST_ROUNDS), _MOST_ROUNDS)

    def _require_context(self, tokens: int, what: str, remedy: str) -> None:
        if (context := self._live.context) and tokens > context:
            said = f"{what} of {tokens:,} tokens is past the model's context."
            raise PackingError(f"{said} {remedy.format(context=context)}")


class Device:
    is_out_of_memory = staticmethod(devices.is_out_of_memory)
    release_memory = staticmethod(devices.release_memory)
    hide_accelerators = staticmethod(devices.hide_accelerators)

    def __init__(self, name: str = "auto") -> None:
        self.place = devices.pick_device(name)
        self.is_accelerator = devices.is_accelerator(self.place)
        self.training_dtype = devices.dtype_name(devices.pick_dtype("auto", self.place))

    def bytes_for(self, parameters: int) -> int:
        """Of their weights, as this device would train them."""
        return parameters * devices.DTYPES[self.training_dtype].itemsize

    def free_bytes(self) -> int:
        return devices.free_memory(self.place)
