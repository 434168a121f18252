"""Two experiments on the logits. *Diff*: compare them with the alone run. *Swap*: replace tokens, see what moves."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...batch import Batch
from ...models.anatomy import embeddings_of
from ...reference import Answer, Comparison, token_errors
from ..data.locate import locate
from ..data.rows import Case
from ..data.targets import BatchTargets
from .alone import Alone, NoBackwardPass, gradient_of
from .observe import Graph, Run, observe
from .subject import Subject

_TRACED = 5  # examples whose layers are compared, to find where a change begins
_IMPACT_TOKENS = 512  # of a real batch, spread evenly; their logits are kept whole


@dataclass
class Effect:
    """What an experiment did to some tokens."""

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
    """One case, collated and run."""

    def __init__(
        self, subject: Subject, case: Case, alone: Alone | Callable[[Subject, Run], Alone], batch: Any = None
    ) -> None:
        """`alone` may be a function that chooses the alone runs by how this one has run."""
        self.subject, self.case, self.examples = subject, case, case.examples
        self.batch = batch or case.batch or subject.batch(case.rows)
        self.found = locate(self.batch, case.examples)
        self.targets = BatchTargets(self.batch, self.found, case.examples)
        real = np.flatnonzero(self.found.owners >= 0)
        self.sampled = real[:: math.ceil(len(real) / _IMPACT_TOKENS)] if case.is_real else real[:0]
        self.base = self.observe(targets=self.targets.readings, whole=self.sampled)
        self.alone = alone if isinstance(alone, Alone) else alone(subject, self.base)
        self._swaps: dict[frozenset[int], Effect] = {}

    def observe(self, batch: Any = None, **options: Any) -> Run:
        return observe(self.subject, batch or self.batch, self.found.ids.size, **options)

    def gradient(self, loss: Callable[[Graph], Tensor], rounding: int | None = None, batch: Any = None) -> Tensor:
        return gradient_of(self.subject, batch or self.batch, self.found.ids.size, loss, rounding)

    @property
    def in_batch_order(self) -> tuple[int, ...]:
        """The examples as the collator laid them out, which tells who is whose neighbour."""
        return tuple(np.argsort([places.max() for places in self.found.places], kind="stable").tolist())

    def diff(self, *, measure: bool = False) -> Effect:
        """With `measure`, the first example's noise is measured and its layers are traced even if it is right."""
        effect = Effect()
        for index, example in enumerate(self.examples):
            if len(places := self.found.intact(index)):
                wanted = self.alone.run(example).logits[: len(places)]
                if self._compare(effect, index, self.base.logits[places], wanted, measure and not effect.comparisons):
                    layers = self.alone.run(example, with_layers=True).layers
                    _trace(effect, _layers_at(self.base, places), {n: v[: len(places)] for n, v in layers.items()})
        return effect

    def swap(self, sources: Collection[int]) -> Effect:
        """Replace the tokens of these examples, and watch all the others."""
        if (key := frozenset(sources)) not in self._swaps:
            watched = {index: self.found.intact(index) for index in range(len(self.examples)) if index not in key}
            self._swaps[key] = self._swapped(self.own_places(key), watched)
        return self._swaps[key]

    def swap_ending(self, example: int, start: int) -> Effect:
        """Replace one example's tokens from `start` on, and watch those before."""
        places = self.found.intact(example)
        return self._swapped(places[start:], {example: places[:start]})

    def moved(self, run: Run, watched: Mapping[int, NDArray] | None = None) -> Effect:
        """How another run of a batch of this shape differs from this one."""
        effect, traced = Effect(), []
        if watched is None:
            watched = {index: self.found.intact(index) for index in range(len(self.examples))}
        for index, places in watched.items():
            if len(places) and self._compare(effect, index, run.logits[places], self.base.logits[places]):
                traced += places.tolist()
        _trace(effect, _layers_at(run, traced), _layers_at(self.base, traced))
        return effect

    def own_places(self, examples: Collection[int]) -> NDArray:
        """The places of these examples, but for a prefix that the batch holds once and another example also uses."""
        theirs, others = np.zeros((2, self.found.ids.size + 1), bool)  # the last entry takes the lost tokens' -1
        for index, places in enumerate(self.found.places):
            (theirs if index in examples else others)[places] = True
        return np.flatnonzero((theirs & ~others)[:-1])

    def with_other_tokens(self, places: NDArray) -> Batch:
        ids = self.found.ids.flatten()
        ids[places] = self.subject.vocabulary.replace(ids[places])
        return {**self.batch, self.found.key: torch.from_numpy(ids).view(self.batch[self.found.key].shape)}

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
            for index, places in moved.items():
                errors = token_errors(run.logits[places], self.base.logits[places])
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
        ids = batch[self.found.key].flatten().numpy()
        own_ids = torch.from_numpy(np.setdiff1d(ids[sources], np.delete(ids, sources)))

        def of_targets(graph: Graph) -> Tensor:
            outputs = graph.outputs[targets, :: max(graph.outputs.shape[1] // 256, 1)]
            return (outputs.nan_to_num(0, 0, 0) * torch.randn_like(outputs)).float().sum()

        try:
            with embedding_gradients(self.subject.model) as calls:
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


def _layers_at(run: Run, places: NDArray | list[int]) -> dict[str, Tensor]:
    """Inside the model the token axis may be another, as when shared prefixes are computed once."""
    return {name: values[places] for name, values in run.layers.items() if len(values) == len(run.logits)}


def _trace(effect: Effect, found: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    for name, values in found.items():
        if len(values) and name in wanted and wanted[name].shape == values.shape:
            change = float(token_errors(values, wanted[name]).max())
            effect.layers[name] = max(effect.layers.get(name, 0.0), change)
