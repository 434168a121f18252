"""Two ways to account for a batch's loss by its examples.

A plain cross-entropy is held against the call's own logits, and its gradient against the untouched model. Any other
loss is held against the same set-up given one example at a time. Either may be a mean or a sum.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...reference import Answer, judge_number
from ..data.rows import Case, Example
from ..running.alone import rounded
from ..running.observe import Graph
from ..running.terms import Terms
from ..running.trial import Trial

Sketches = Callable[[int | None], Tensor]  # of a gradient; with a number, under other rounding drawn from that seed


def cross_entropy_scale(trial: Trial, reading: str) -> str | None:
    """ "mean" or "sum", if the loss is that of the cross-entropy for one of `BatchTargets.readings`."""
    losses, loss = trial.base.token_losses.get(reading), trial.base.loss
    if loss is None or losses is None or not len(losses):
        return None
    scales = [each for own in (losses, trial.base.chunked_losses[reading]) for each in _scales(trial, own, reading)]
    return next((name for name, value in scales if _is_same(trial, float(loss), value)), None)


def _scales(trial: Trial, losses: NDArray, reading: str) -> list[tuple[str, float]]:
    if trial.subject.equal_examples and reading == "wanted":
        owners = trial.targets.owners
        return [("mean", float(np.mean([losses[owners == owner].mean() for owner in np.unique(owners)])))]
    return [("mean", losses.mean()), ("sum", losses.sum())]


def _is_same(trial: Trial, found: float, wanted: float, others: list[float] | None = None) -> bool:
    # Logits that were made again from hidden states are rounded anew; the call's own are not.
    dtype = trial.base.dtype if trial.base.from_hidden or trial.base.loss is None else trial.base.loss.dtype
    return judge_number(found, wanted, dtype, others or ()) is not Answer.DIFFERENT


class CrossEntropy:
    def __init__(self, scale: str) -> None:
        self.scale = scale

    def explain(self, trial: Trial) -> list[Sketches]:
        """The gradient that the loss should have, or none if its value is not explained."""
        scale, counts = cross_entropy_scale(trial, "wanted"), Counter(each for each in trial.examples if each.targets)
        if scale is None or (scale != self.scale and len(trial.targets.owners) > 1):
            return []
        shares = _shares(counts, {example: _size(trial, example) for example in counts}, self.scale)
        weights = {each: share / (each.targets if self.scale == "mean" else 1) for each, share in shares.items()}
        return [lambda seed: _total([trial.alone.gradient(each, False, seed) * w for each, w in weights.items()])]


@dataclass(frozen=True)
class Single:
    """The set-up on one example."""

    trial: Trial
    terms: list[float]  # they add up to its loss
    trained: list[NDArray | None]  # for each term, the slots that it pulls on; None if that cannot be seen


class OwnLoss:
    def __init__(self) -> None:
        self.scale = ""  # "mean" or "sum", once a batch has told them apart
        self._singles: dict[tuple, Single] = {}
        self._gradients: dict[tuple, Tensor] = {}

    def singles(self, trial: Trial) -> dict[Example, Single]:
        singles = {}
        for row in dict.fromkeys(trial.case.rows):
            for index, example in enumerate(row.examples):
                key = (example.key, example.labels)
                with nullcontext() if example.targets else suppress(Exception):  # it may refuse a batch with no target
                    if key not in self._singles:
                        self._singles[key] = _single(Trial(trial.subject, Case("", [row.only(index)]), trial.alone))
                    singles[example] = self._singles[key]
        return singles

    def explain(self, trial: Trial) -> list[Sketches]:
        """A gradient for each account that gives the loss its value: as a whole, or term by term.

        One term must be weighed by the targets. Another may be a sum, or a mean over the tokens that it trains.
        """
        singles, terms = self.singles(trial), _single(trial).terms
        counts = Counter(example for example in trial.examples if example in singles)
        sizes = {example: _size(trial, example) for example in counts}
        by_scale = {scale: _shares(counts, sizes, scale) for scale in ("mean", "sum") if self.scale in ("", scale)}
        whole = [scale for scale, shares in by_scale.items() if self._agrees(trial, sum(terms), shares, None)]
        self.scale = whole[0] if len(whole) == 1 else self.scale
        accounts: list[dict] = [{None: by_scale[scale]} for scale in whole]
        if len(terms) > 1 and all(len(single.terms) == len(terms) for single in singles.values()):
            options = []
            for term, value in enumerate(terms):
                trained = {example: single.trained[term] for example, single in singles.items()}
                own_sizes = {each: sizes[each] if slots is None else len(slots) for each, slots in trained.items()}
                ways = [*by_scale.values(), _shares(counts, own_sizes, "mean"), _shares(counts, sizes, "sum")]
                options.append([way for way in ways if self._agrees(trial, value, way, term)])
            choices = (choice for choice in product(*options) if any(way in choice for way in by_scale.values()))
            accounts += [dict(enumerate(choice)) for choice in choices]
        return [partial(self._gradient, singles, account) for account in accounts]

    def _agrees(self, trial: Trial, found: float, shares: dict[Example, float], term: int | None) -> bool:
        def total(singles: dict[Example, Single]) -> float:
            values = {each: sum(own.terms) if term is None else own.terms[term] for each, own in singles.items()}
            return sum(share * values[example] for example, share in shares.items() if share)

        singles = self.singles(trial)
        if _is_same(trial, found, total(singles)):
            return True
        with rounded(0):
            rerun = total({example: _single(single.trial) for example, single in singles.items()})
        return _is_same(trial, found, total(singles), [rerun])

    def _gradient(self, singles: dict[Example, Single], shares: dict, seed: int | None) -> Tensor:
        def of(single: Single, term: int | None) -> Tensor:
            if (key := (single.trial, term, seed)) not in self._gradients:
                with Terms() as terms:
                    loss = loss_of if term is None else lambda graph: terms.of(graph)[term]
                    self._gradients[key] = single.trial.gradient(loss, seed)
            return self._gradients[key] if len(single.trial.targets.owners) else self._gradients[key].nan_to_num()

        return _total([of(singles[each], term) * w for term, own in shares.items() for each, w in own.items() if w])


def loss_of(graph: Graph) -> Tensor:
    assert graph.loss is not None
    return graph.loss


def _single(trial: Trial) -> Single:
    values, trained = list[float](), list[NDArray | None]()

    def take_apart(graph: Graph) -> None:
        for term in terms.of(graph):
            pull = graph.pull(term)
            values.append(float(term.detach()) if len(trial.targets.owners) else float(term.detach().nan_to_num()))
            trained.append(None if pull is None else np.flatnonzero(pull.nan_to_num(1).any(1).cpu()))

    with Terms() as terms:
        trial.observe(backward=take_apart)
    trial.base.layers.clear()
    return Single(trial, values, trained)


def _size(trial: Trial, example: Example) -> int:
    """What an example counts for in a mean. A classifier has one target for each."""
    return 1 if trial.subject.equal_examples or trial.base.scores is not None else example.targets


def _shares(counts: Counter[Example], sizes: dict[Example, int], scale: str) -> dict[Example, float]:
    """What each example's own loss is multiplied by in the batch's."""
    if scale == "sum":
        return dict(counts)
    total = sum(number * sizes[example] for example, number in counts.items())
    return {example: number * sizes[example] / max(total, 1) for example, number in counts.items()}


def _total(sketches: list[Tensor]) -> Tensor:
    return torch.stack(sketches).sum(0)
