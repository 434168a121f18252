"""Two experiments on the logits. *Diff*: compare them with the alone run. *Swap*: replace tokens, see what moves."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch
from ...errors import PackingError
from ...reference import Answer, Comparison, token_errors
from ..cases import Case
from ..locate import locate
from ..observe import Graph, Run, observe
from ..probes import Probes
from ..subject import Subject
from .alone import Alone
from .backward import sketch_backward, trained_parameters
from .labels import Targets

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

    def __init__(self, subject: Subject, case: Case, alone: Alone, probes: Probes, batch: Any = None) -> None:
        self.subject, self.case, self.alone, self.probes = subject, case, alone, probes
        self.examples = case.examples
        self.batch = subject.batch(case.examples) if batch is None else batch
        self.found = locate(self.batch, case.examples)
        self.targets = Targets(self.batch, self.found, case.examples)
        real = np.flatnonzero(self.found.owners >= 0)
        self.sampled = real[:: math.ceil(len(real) / _IMPACT_TOKENS)] if case.real else real[:0]
        self.base = observe(subject, self.batch, targets=self.targets.readings, whole=self.sampled)
        if len(self.base.logits) != self.found.ids.size:
            raise PackingError(
                f"The call gave logits for {len(self.base.logits):,} of the batch's {self.found.ids.size:,} tokens. "
                "Return the logits of every token."
            )

    @property
    def in_batch_order(self) -> tuple[int, ...]:
        """The examples as the collator laid them out, which tells who is whose neighbour."""
        return tuple(np.argsort([places.max() for places in self.found.places], kind="stable").tolist())

    def diff(self, *, lazily: bool = True) -> Effect:
        """Unless `lazily`, each example's noise is measured and its layers are traced even if it is right."""
        effect = Effect()
        for index, example in enumerate(self.examples):
            if len(places := self.found.intact(index)):
                wanted = self.alone.logits(example)[: len(places)]
                if self._compare(effect, index, self.base.logits[places], wanted, lazily):
                    layers = {name: values[: len(places)] for name, values in self.alone.layers(example).items()}
                    _trace(effect, _layers_at(self.base, places), layers)
        return effect

    def swap(self, sources: Collection[int]) -> Effect:
        """Replace the tokens of these examples, and watch all the others."""
        watched = [index for index in range(len(self.examples)) if index not in sources]
        return self._swapped(self.own_places(sources), {index: self.found.intact(index) for index in watched})

    def swap_ending(self, example: int, start: int) -> Effect:
        """Replace one example's tokens from `start` on, and watch those before."""
        places = self.found.intact(example)
        return self._swapped(places[start:], {example: places[:start]})

    def moved(self, run: Run, watched: Mapping[int, np.ndarray] | None = None) -> Effect:
        """How another run of a batch of this shape differs from this one."""
        effect = Effect()
        if watched is None:
            watched = {index: self.found.intact(index) for index in range(len(self.examples))}
        for index, places in watched.items():
            if len(places) and self._compare(effect, index, run.logits[places], self.base.logits[places], lazily=True):
                _trace(effect, _layers_at(run, places), _layers_at(self.base, places))
        return effect

    def own_places(self, examples: Collection[int]) -> np.ndarray:
        """The places of these examples, but for a prefix that the batch holds once and another example also uses."""
        theirs, others = np.zeros((2, self.found.ids.size + 1), bool)  # the last entry takes the lost tokens' -1
        for index, places in enumerate(self.found.places):
            (theirs if index in examples else others)[places] = True
        return np.flatnonzero((theirs & ~others)[:-1])

    def with_other_tokens(self, places: np.ndarray) -> Batch:
        ids = self.found.ids.flatten()
        ids[places] = self.probes.replace(ids[places])
        return {**self.batch, self.found.key: torch.from_numpy(ids).view(self.batch[self.found.key].shape)}

    def _swapped(self, changed: np.ndarray, watched: dict[int, np.ndarray]) -> Effect:
        batch = self.with_other_tokens(changed)
        run = observe(self.subject, batch)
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
            for places in list(moved.values())[:_TRACED]:
                _trace(effect, _layers_at(run, places), _layers_at(self.base, places))
        return effect

    def _compare(self, effect: Effect, index: int, found: Tensor, wanted: Tensor, lazily: bool) -> bool:
        """Add one example's result to the effect. Returns whether its layers are worth tracing."""
        if lazily and torch.equal(found, wanted):
            effect.by_example[index] = 0.0
            return False
        comparison = self.alone.compare(found, wanted, self.examples[index], lazily=lazily)
        positions = np.flatnonzero(comparison.differs[: len(found)]).tolist()
        effect.comparisons.append(comparison)
        effect.tokens += [(index, position) for position in positions]
        effect.by_example[index] = float(torch.where(found == wanted, 0, found - wanted).abs().nan_to_num(1e9).max())
        return not lazily or (bool(positions) and len({example for example, _ in effect.tokens}) <= _TRACED)

    def _has_path(self, batch: Batch, sources: np.ndarray, targets: np.ndarray) -> bool:
        """Whether the outputs at `targets` have a gradient with respect to the embeddings at `sources`.

        The embeddings are recognised by their token ids, since the model may have rearranged the batch. Only ids
        that stand nowhere else count, so a prefix that examples share is no path.
        """
        ids = batch[self.found.key].flatten().numpy()
        own_ids = torch.from_numpy(np.setdiff1d(ids[sources], np.delete(ids, sources)))
        model, reached = self.subject.model, list[bool]()

        def on_embedding(_: Any, args: tuple, output: Tensor) -> Tensor:
            is_source = torch.isin(args[0], own_ids.to(args[0].device))
            tap = torch.zeros_like(output, requires_grad=True)
            tap.register_hook(lambda gradient: reached.append(bool(gradient[is_source].nan_to_num().any())))
            return output + tap

        def backward(graph: Graph) -> None:
            outputs = graph.outputs[targets, :: max(graph.outputs.shape[1] // 256, 1)]
            total = (outputs.nan_to_num(0, 0, 0) * torch.randn_like(outputs)).float().sum()
            sketch_backward(total, list(trained_parameters(model).values()))

        try:
            with model.get_input_embeddings().register_forward_hook(on_embedding):
                observe(self.subject, batch, backward=backward)
        except (RuntimeError, IndexError):  # no backward pass; the comparison of gradients reports that
            return False
        return any(reached)


def _layers_at(run: Run, places: np.ndarray) -> dict[str, Tensor]:
    """Inside the model the token axis may be another, as when shared prefixes are computed once."""
    return {name: values[places] for name, values in run.layers.items() if len(values) == len(run.logits)}


def _trace(effect: Effect, found: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    for name, values in found.items():
        if name in wanted and wanted[name].shape == values.shape:
            change = float(token_errors(values, wanted[name]).max())
            effect.layers[name] = max(effect.layers.get(name, 0.0), change)
