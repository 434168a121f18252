"""One batch under test, and the two experiments on it.

*Diff* compares its logits with those of the examples alone. *Swap* replaces some tokens, and sees which logits move.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..core.batch import Batch, to_device
from ..core.errors import PackingError, brief
from ..core.segments import IGNORE
from ..isolation.state import isolations_in
from ..models.anatomy import embeddings_of, is_plain
from ..models.devices import autocast, input_device, raise_if_out_of_memory
from ..models.experiments import overridden
from ..reference import Answer, Comparison, Noise, OtherRounding, compare, most_reruns, token_errors
from .job import Job
from .locate import BatchTargets, locate
from .observe import Graph, Observation, Targets, logits_of, observe
from .rows import Case, DatasetRow, TokenisedExample

_TRACED = 5  # examples whose layers are compared, to find where a change begins
_IMPACT_TOKENS = 512  # of a real batch, spread evenly; their logits are kept whole


@dataclass
class Effect:
    """Which tokens' logits an experiment moved. It is false if none moved beyond the noise."""

    tokens: list[tuple[int, int]] = field(default_factory=list)  # those that moved beyond noise: (example, position)
    by_example: dict[int, float] = field(default_factory=dict)  # the largest change of a logit
    layers: dict[str, float] = field(default_factory=dict)  # the largest relative change in each
    comparisons: list[Comparison] = field(default_factory=list)
    by_gradient: bool = False  # the change is as small as noise, but the gradient shows the path

    def __bool__(self) -> bool:
        return bool(self.tokens)

    @property
    def gap(self) -> float:
        return max(self.by_example.values(), default=0.0)

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison.joined(self.comparisons)

    @property
    def cannot_tell(self) -> bool:
        return bool(self.comparisons) and self.comparison.answer is Answer.CANNOT_TELL

    def first_layer(self, noise: float = 0.0) -> str | None:
        """The first module that shows a noticeable part of the change."""
        least = max(0.02 * max(self.layers.values(), default=0), noise)
        return next((name for name, change in self.layers.items() if change > least), None)


class Trial:
    """One case, collated and run once. `base` is that run, and `located` says where the examples are in it."""

    def __init__(
        self, job: Job, case: Case, alone: AloneRuns | Callable[[Job, Observation], AloneRuns], batch: Any = None
    ) -> None:
        """`alone` may be a function that chooses the alone runs by how this one has run."""
        self.job, self.case, self.examples = job, case, case.examples
        self.batch = batch or case.batch or job.batch(case.rows)
        self.located = locate(self.batch, case.examples)
        self.targets = BatchTargets(self.batch, self.located, case.examples)
        real = np.flatnonzero(self.located.owners >= 0)
        self.sampled = real[:: math.ceil(len(real) / _IMPACT_TOKENS)] if case.is_real else real[:0]
        self.base = self.observe(targets=self.targets.readings, whole=self.sampled)
        self.alone = alone if isinstance(alone, AloneRuns) else alone(job, self.base)
        self._swaps: dict[frozenset[int], Effect] = {}

    def observe(self, batch: Any = None, **options: Any) -> Observation:
        return observe(self.job, batch or self.batch, self.located.ids.size, **options)

    def gradient(self, loss: Callable[[Graph], Tensor], batch: Any = None) -> Tensor:
        return gradient_of(self.job, batch or self.batch, self.located.ids.size, loss)

    @property
    def in_batch_order(self) -> tuple[int, ...]:
        """The examples as the collator laid them out, which tells who is whose neighbour."""
        return tuple(np.argsort([slots.max() for slots in self.located.slots], kind="stable").tolist())

    def diff(self, *, measure: bool = False) -> Effect:
        """Compare each example with its alone run. With `measure`, the first one's noise is measured in any case."""
        effect = Effect()
        for index, example in enumerate(self.examples):
            if len(slots := self.located.intact(index)):
                wanted = self.alone.run(example).logits[: len(slots)]
                if self._compare(effect, index, self.base.logits[slots], wanted, measure and not effect.comparisons):
                    layers = self.alone.run(example, with_layers=True).layers
                    _trace(effect, _layers_at(self.base, slots), {n: v[: len(slots)] for n, v in layers.items()})
        return effect

    def swap(self, sources: Collection[int]) -> Effect:
        """Replace the tokens of these examples, and watch all the others."""
        if (key := frozenset(sources)) not in self._swaps:
            watched = {index: self.located.intact(index) for index in range(len(self.examples)) if index not in key}
            self._swaps[key] = self._swapped(self.own_slots(key), watched)
        return self._swaps[key]

    def swap_ending(self, example: int, start: int) -> Effect:
        """Replace one example's tokens from `start` on, and watch those before."""
        slots = self.located.intact(example)
        return self._swapped(slots[start:], {example: slots[:start]})

    def moved(self, run: Observation, watched: Mapping[int, NDArray] | None = None) -> Effect:
        """How another run of a batch of this shape differs from this one."""
        effect, traced = Effect(), []
        if watched is None:
            watched = {index: self.located.intact(index) for index in range(len(self.examples))}
        for index, slots in watched.items():
            if len(slots) and self._compare(effect, index, run.logits[slots], self.base.logits[slots]):
                traced += slots.tolist()
        _trace(effect, _layers_at(run, traced), _layers_at(self.base, traced))
        return effect

    def own_slots(self, examples: Collection[int]) -> NDArray:
        """The slots of these examples, except those of a prefix that other examples use too."""
        theirs, others = np.zeros((2, self.located.ids.size + 1), bool)  # the last entry takes the lost tokens' -1
        for index, slots in enumerate(self.located.slots):
            (theirs if index in examples else others)[slots] = True
        return np.flatnonzero((theirs & ~others)[:-1])

    def with_other_tokens(self, slots: NDArray) -> Batch:
        ids = self.located.ids.flatten()
        ids[slots] = self.job.vocabulary.replace(ids[slots])
        return {**self.batch, self.located.key: torch.from_numpy(ids).view(self.batch[self.located.key].shape)}

    def _swapped(self, changed: NDArray, watched: dict[int, NDArray]) -> Effect:
        batch = self.with_other_tokens(changed)
        run = self.observe(batch)
        effect = self.moved(run, watched)
        if effect or effect.gap == 0:
            return effect
        # Too small to tell from rounding. But where there is no path at all, the gradient is exactly zero.
        moved = {index: watched[index] for index, gap in effect.by_example.items() if gap > 0}
        if self._has_path(batch, changed, np.concatenate(list(moved.values()))):
            effect.by_gradient = True
            for index, slots in moved.items():
                errors = token_errors(run.logits[slots], self.base.logits[slots])
                effect.tokens += [(index, position) for position in np.flatnonzero(errors).tolist()]
            traced = np.concatenate(list(moved.values())[:_TRACED])
            _trace(effect, _layers_at(run, traced), _layers_at(self.base, traced))
        return effect

    def _compare(self, effect: Effect, index: int, found: Tensor, wanted: Tensor, measure: bool = False) -> bool:
        """Add one example's result to the effect. Returns whether its layers are worth tracing."""
        if not measure and torch.equal(found, wanted):
            effect.by_example[index] = 0.0
            return False
        comparison = self.alone.compare(found, wanted, self.examples[index], measure=measure)
        positions = np.flatnonzero(comparison.differs).tolist()
        effect.comparisons.append(comparison)
        effect.tokens += [(index, position) for position in positions]
        effect.by_example[index] = float(torch.where(found == wanted, 0, found - wanted).abs().nan_to_num(1e9).max())
        return measure or (bool(positions) and len({example for example, _ in effect.tokens}) <= _TRACED)

    def _has_path(self, batch: Batch, sources: NDArray, targets: NDArray) -> bool:
        """Whether the outputs at `targets` have a gradient with respect to the embeddings at `sources`.

        The embeddings are recognised by their token ids, since the model may have rearranged the batch. Only ids
        that stand nowhere else count, so a prefix that examples share is no path.
        """
        ids = batch[self.located.key].flatten().numpy()
        own_ids = torch.from_numpy(np.setdiff1d(ids[sources], np.delete(ids, sources)))

        def of_targets(graph: Graph) -> Tensor:
            outputs = graph.outputs[targets, :: max(graph.outputs.shape[1] // 256, 1)]
            return (outputs.nan_to_num(0, 0, 0) * torch.randn_like(outputs)).float().sum()

        try:
            with embedding_gradients(self.job.model) as calls:
                self.gradient(of_targets, batch=batch)
        except NoBackwardPass:  # the check of gradients reports that
            return False
        return any(gradient[torch.isin(ids.cpu(), own_ids)].nan_to_num().any() for ids, _, gradient in calls)


@contextmanager
def embedding_gradients(model: Any) -> Iterator[list[tuple[Tensor, Tensor, Tensor]]]:
    """For each call of the embeddings that a backward pass reaches: its token ids, its output and their gradient."""
    calls: list[tuple[Tensor, Tensor, Tensor]] = []

    def tap(_: Any, args: tuple, output: Tensor) -> Tensor:
        zeros, values = torch.zeros_like(output, requires_grad=True), output.detach()
        zeros.register_hook(lambda gradient: calls.append((args[0], values, gradient)))
        return output + zeros

    with embeddings_of(model).register_forward_hook(tap):
        yield calls


def _layers_at(run: Observation, slots: NDArray | list[int]) -> dict[str, Tensor]:
    """Inside the model the token axis may be another, as when shared prefixes are computed once."""
    return {name: values[slots] for name, values in run.layers.items() if len(values) == len(run.logits)}


def _trace(effect: Effect, found: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    for name, values in found.items():
        if len(values) and name in wanted and wanted[name].shape == values.shape:
            change = float(token_errors(values, wanted[name]).max())
            effect.layers[name] = max(effect.layers.get(name, 0.0), change)


# The examples alone.


_LAYERS_KEPT = 64  # a longer example is run again if its layers are needed
_CONTROL = 16  # tokens


class NoBackwardPass(PackingError):
    """The backward pass raised, so nothing is known of the gradients."""


class Controls(NamedTuple):
    known_leak: float  # how far it moves the logits; 0 if no more than noise does
    is_causal: bool


class AloneRuns:
    """Remembers its runs, so that the recipes of a survey and the fixes of a check share them.

    Args:
        like: a run of the job, whose autocast and kind of output these runs get.
    """

    def __init__(self, job: Job, like: Observation) -> None:
        self.model, self._job = job.model, job
        self.plain = replace(job, step=self._plain_step)
        self._autocast, self._from_hidden = like.autocast, like.from_hidden
        self._known_noise = 0.0
        self._noise: dict[tuple, Noise] = {}
        self._runs: dict[tuple, Observation] = {}
        self._gradients: dict[tuple, Tensor] = {}
        self._whole: dict[tuple, Tensor] = {}

    def call(self, inputs: Batch, **options: Any) -> Observation:
        """A plain call of the untouched model, in the job's precision."""
        return observe(self.plain, inputs, inputs["input_ids"].numel(), **{"from_hidden": self._from_hidden, **options})

    def run(self, example: TokenisedExample, with_layers: bool = False, whole: NDArray | None = None) -> Observation:
        """`whole` are the positions whose logits are kept whole."""
        known = self._runs.get(example.key)
        if known is None or (with_layers and not known.layers) or whole is not None:
            run = self.call(example.as_inputs(), whole=whole)
            self._runs[example.key] = run if with_layers or len(example) <= _LAYERS_KEPT else replace(run, layers={})
        return self._runs[example.key]

    def whole_logits(self, example: TokenisedExample, positions: NDArray) -> Tensor:
        key = (example.key, positions.tobytes())
        if key not in self._whole:
            self._whole[key] = self.run(example, whole=positions).whole_logits
        return self._whole[key]

    def compare(self, found: Tensor, wanted: Tensor, example: TokenisedExample, *, measure: bool = False) -> Comparison:
        """Judge two results for the example's first tokens by the noise of its alone run.

        The noise that is known from other examples is tried first, as it costs nothing. With `measure` it is not.
        """
        if example.key not in self._noise:
            self._noise[example.key] = Noise(
                self.run(example).logits,
                lambda: self.call(example.as_inputs()).logits,
                most_reruns(self.model, len(example)),
            )
        noise = (errors[: len(wanted)] for errors in self._noise[example.key])
        if not measure:
            return compare(found, wanted, chain([np.array([self._known_noise])], noise))
        self._known_noise = max(self._known_noise, float(np.median(next(iter(self._noise[example.key])))))
        return compare(found, wanted, noise, measure=True)

    def gradient(self, example: TokenisedExample, from_hidden: bool, rounding: int | None) -> Tensor:
        """The sketches of the gradient of the example's `cross_entropy`. `rounding` seeds `OtherRounding`."""
        key = (example.key, example.labels, from_hidden, rounding)
        if key not in self._gradients:
            slots = np.flatnonzero(np.array(example.labels[1:]) != IGNORE)
            loss = partial(cross_entropy, targets=np.stack([slots, np.array(example.labels)[slots + 1]]))
            with rounded(rounding):
                self._gradients[key] = gradient_of(self.plain, example.as_inputs(), len(example), loss, from_hidden)
        return self._gradients[key]

    @cached_property
    def controls(self) -> Controls:
        """Two controls on one text: how far a known leak moves its logits, and whether the model is causal."""
        vocabulary, half = self._job.vocabulary, _CONTROL // 2
        ids = np.resize(vocabulary.pool, _CONTROL)
        other = vocabulary.replace(ids)
        texts = ids, np.append(other[:half], ids[half:]), np.append(ids[:half], other[half:])
        whole, new_start, new_end = (TokenisedExample(tuple(text.tolist()), ()) for text in texts)
        base, after, before = (self.run(example).logits for example in (whole, new_start, new_end))
        leaks = self.compare(torch.cat([base[:half], after[half:]]), base, whole).differs.any()
        sees_ahead = self.compare(before[:half], base[:half], whole).differs.any()
        return Controls(float((after - base)[half:].abs().nan_to_num().max()) if leaks else 0.0, not sees_ahead)

    def _plain_step(self, inputs: Batch, backward: Callable[[Any], None]) -> None:
        if is_plain(self.model):
            return self._by_itself(inputs["input_ids"], backward)
        with overridden(isolations_in(self.model), removed=True):
            with autocast(input_device(self.model), self._autocast):
                output = self.model(**{"use_cache": False, **inputs})
            return backward(output)

    def _by_itself(self, ids: Tensor, backward: Callable[[Any], None]) -> None:
        """Only the job knows how to call a plain model. A last token is added, in case its collator drops one."""
        tokens = [*ids[0].tolist(), int(ids[0, -1])]
        row = DatasetRow.of(tokens, tokens)
        batch = self._job.batch([row])
        found = locate(batch, row.examples)

        def finish(output: Any) -> None:
            if (logits := logits_of(output)) is None:
                raise PackingError("The call gave no logits. For a plain module, return them with the loss.")
            backward(logits.flatten(0, -2)[found.slots[0][:-1]])

        self._job.step(to_device(batch, ids.device), finish)


def rounded(seed: int | None) -> Any:
    """A context with other rounding, or with the usual one for None."""
    return nullcontext() if seed is None else OtherRounding(seed)


def cross_entropy(graph: Graph, targets: Targets) -> Tensor:
    """Summed. Hidden states are taken for logits too, as any function of them serves to test a backward pass."""
    slots, tokens = torch.from_numpy(targets).to(graph.outputs.device)
    return functional.cross_entropy(graph.outputs[slots].float(), tokens % graph.outputs.shape[1], reduction="sum")


def gradient_of(job: Job, batch: Any, slots: int, loss: Callable[[Graph], Tensor], from_hidden: bool = False) -> Tensor:
    """The sketches of the gradient that the job's backward pass gives for `loss`."""
    sketches = []

    def backward(graph: Graph) -> None:
        try:
            sketches.append(graph.weights.sketch_backward(loss(graph)))
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise NoBackwardPass(f"The backward pass raises an error ({brief(error)}).") from error

    observe(job, batch, slots, from_hidden=from_hidden, backward=backward)
    return torch.stack(sketches).sum(0)
