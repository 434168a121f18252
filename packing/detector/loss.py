"""Is the batch's loss the mean, or the sum, of what its examples get alone?

A plain cross-entropy is recomputed from the call's own logits. Any other loss is compared with the same job on one
example at a time. Either way, the result also says which gradient the loss should have.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.batch import Batch
from ..core.errors import count
from ..models.anatomy import embeddings_of
from ..reference import is_same_number
from .findings import Finding, Result, finding, noted
from .observe import Graph, Observation
from .rows import Case, TokenisedExample
from .trial import Trial, embedding_gradients, rounded

_MOST_MICRO_BATCHES = 1024
_STEP = 1e-3  # of the embeddings' size: small enough for the loss to follow its gradient, and far above fp32's rounding
_AUXILIARY = "The experts' auxiliary loss belongs to the whole batch, and was left out of the comparison."
_OWN = "The loss is not plain cross-entropy. It was compared with the same loss on each example alone."

Reduction = Callable[[NDArray], Any]  # the losses of a batch's tokens -> one number


class LossCheck:
    """The first batch with a target shows which kind of loss the job has. All later ones must have the same."""

    def __init__(self) -> None:
        self.kind: CrossEntropy | CustomLoss | None = None

    def check(self, trial: Trial, logits_are_right: bool) -> tuple[Result, list[Sketches]]:
        """Returns the result and, if the loss has the right value, the gradients that it may have."""
        notes = [_AUXILIARY] * trial.base.has_auxiliary_loss
        if trial.base.loss is None:
            return noted("The call returns no loss. Gradients were compared for one of ours."), []
        if not any(example.targets for example in trial.examples):
            return Result(""), []
        scale = cross_entropy_scale(trial, "wanted")
        misreading = None if scale else _wrong_targets_that_fit(trial.base)
        # A custom loss that has been explained before may equal a wrong cross-entropy by chance.
        if misreading not in (None, "given") and not isinstance(self.kind, CustomLoss):
            return Result("loss", [finding(str(misreading), self._evidence(trial))]), []
        if not scale and (not logits_are_right or cross_entropy_scale(trial, "given")):
            return Result(""), []  # it follows from a fault that is known

        self.kind = self.kind or (CrossEntropy(scale) if scale else CustomLoss())
        gradient = self.kind.expected_gradients(trial)
        findings = [] if gradient else crossing_loss(trial) or [finding("loss_weighting", self._evidence(trial))]
        if isinstance(self.kind, CustomLoss):
            notes.append(_OWN)
            findings = findings or _lost_targets(self.kind.singles(trial).values())
        return Result("loss", findings, notes), [] if findings else gradient

    def _evidence(self, trial: Trial) -> str:
        text = _loss_evidence(trial.base)
        if isinstance(self.kind, CustomLoss):
            own = np.array([sum(single.terms) for single in self.kind.singles(trial).values()])
            text += f"; the examples' own losses run from {own.min():.5g} to {own.max():.5g}"
        return f"{text}."


def _lost_targets(singles: Iterable[SingleExampleLoss]) -> list[Finding]:
    """Targets that get no gradient even in one example alone, which comparing the job with itself cannot show."""
    for single in singles:
        trained = [slots for slots in single.trained if slots is not None]
        losses = single.trial.base.token_losses.get("wanted")
        if losses is not None and len(trained) == len(single.trained):
            slots = single.trial.targets.wanted[0][losses > 0]  # a target that is certain already has no gradient
            if lost := len(np.setdiff1d(slots, np.concatenate(trained))):
                return [finding("targets_lost", f"The loss does not reach {count(lost, 'target')} of an example.")]
    return []


def gradient_has_wrong_sign(trial: Trial) -> bool:
    """Whether a small step against the gradient raises both the loss and the targets' cross-entropy."""
    with embedding_gradients(trial.job.model) as calls:
        trial.gradient(loss_of)
    if not calls:
        return False
    size, slope = (torch.stack([call[index].float().norm() for call in calls]).norm() for index in (1, 2))

    def rises(epsilon: float) -> bool:
        """With a negative `epsilon`, whether they fall."""
        changes = cycle([-epsilon * size / slope.clamp(min=1e-30) * gradient for _, _, gradient in calls])
        with embeddings_of(trial.job.model).register_forward_hook(lambda _, __, output: output + next(changes)):
            after = trial.observe(targets={"wanted": trial.targets.wanted})
        pairs = [(float(after.loss or 0), float(trial.base.loss or 0))]
        pairs += [(losses.sum(), trial.base.token_losses[name].sum()) for name, losses in after.token_losses.items()]
        return all((new - old) * epsilon > 0 for new, old in pairs)

    return all(map(rises, (_STEP, -_STEP, _STEP / 8)))  # one step might only send a token to another expert


# A seed -> a sketch of the expected gradient, under other rounding errors. None gives it without them.
Sketches = Callable[[int | None], Tensor]


def cross_entropy_scale(trial: Trial, reading: str) -> str | None:
    """Whether the loss is the "mean" or the "sum" of the cross-entropy for one of `BatchTargets.readings`."""
    reductions: dict[str, Reduction] = {"mean": np.mean, "sum": np.sum}
    if trial.job.equal_examples and reading == "wanted":
        owners = trial.targets.owners
        reductions = {"mean": lambda losses: np.mean([losses[owners == each].mean() for each in np.unique(owners)])}
    return next((scale for scale, how in reductions.items() if _is_cross_entropy(trial.base, reading, how)), None)


def _is_cross_entropy(run: Observation, reading: str, reduce: Reduction, may_be_divided: bool = False) -> bool:
    """Whether the run's loss is `reduce` of the token losses for this reading of the labels."""
    if not len(run.token_losses.get(reading, ())):
        return False
    wanted, rerun = float(reduce(run.token_losses[reading])), float(reduce(run.rerun_losses[reading]))
    return _has_loss(run, wanted, [rerun], may_be_divided)


def _has_loss(run: Observation, wanted: float, reruns: Sequence[float] = (), may_be_divided: bool = False) -> bool:
    """With `may_be_divided`, the loss may also be `wanted` over a number of micro-batches."""
    if run.loss is None:
        return False
    found = float(run.loss)
    parts = round(wanted / found) if may_be_divided and found and math.isfinite(wanted / found) else 1
    return 0 < parts <= _MOST_MICRO_BATCHES and is_same_number(found * parts, wanted, _loss_dtype(run), reruns)


def _loss_dtype(run: Observation) -> torch.dtype:
    """Logits that were made again from hidden states are rounded anew. The call's own are not."""
    return run.dtype if run.from_hidden or run.loss is None else run.loss.dtype


def _wrong_targets_that_fit(run: Observation, may_be_divided: bool = False) -> str | None:
    """The wrong targets whose cross-entropy the loss is, as a finding's code. "given" are the batch's own labels."""
    for reading in ("double_shift", "no_shift", "prompt_mask_lost", "given"):
        if _is_cross_entropy(run, reading, np.mean, may_be_divided) or _is_cross_entropy(run, reading, np.sum):
            return reading
    return None


def _loss_evidence(run: Observation) -> str:
    text = f"The loss is {float(run.loss or 0):.5g}"
    if "wanted" in run.token_losses:
        text += f"; the mean cross-entropy of the same logits is {run.token_losses['wanted'].mean():.5g}"
    return text


def check_loss_value(run: Observation, own_loss: Tensor | None, wrong_divisors: Sequence[int]) -> Result:
    """For a plain loop, whose loss is code that cannot be called again. Only its one value is known.

    Args:
        own_loss: the loss that the model itself returned, if any. It is judged with the model's calls.
        wrong_divisors: counts that a loop may mistake for the number of targets.
    """
    if own_loss is not None and _has_loss(run, float(own_loss), may_be_divided=True):
        return Result("")
    if not len(run.token_losses.get("wanted", ())):
        return Result("loss", [finding("no_targets", "The loop's first batch has none.")])
    if _is_cross_entropy(run, "wanted", np.mean, may_be_divided=True) or _is_cross_entropy(run, "wanted", np.sum):
        return Result("loss")
    evidence = f"{_loss_evidence(run)}."
    if code := _wrong_targets_that_fit(run, may_be_divided=True):
        return Result("loss", [finding("loss_differs" if code == "given" else code, evidence)])
    for divisor in wrong_divisors:
        if _has_loss(run, run.token_losses["wanted"].sum() / divisor, may_be_divided=True):
            return Result("loss", [finding("loss_weighting", f"{evidence} It is divided by more than its targets.")])
    how = "To have a loss of your own judged, pass the code that computes it to packing.check as forward."
    return Result("loss", [finding("unexplained", f"{evidence} {how}")])


class CrossEntropy:
    """A plain cross-entropy, as a "mean" or a "sum"."""

    def __init__(self, scale: str) -> None:
        self.scale = scale

    def expected_gradients(self, trial: Trial) -> list[Sketches]:
        """The gradient that the loss should have, or none if its value is not explained."""
        scale, counts = cross_entropy_scale(trial, "wanted"), Counter(each for each in trial.examples if each.targets)
        if scale is None or (scale != self.scale and len(trial.targets.owners) > 1):
            return []
        shares = _example_weights(counts, {example: _size(trial, example) for example in counts}, self.scale)
        weights = {each: share / (each.targets if self.scale == "mean" else 1) for each, share in shares.items()}
        return [lambda seed: _total([trial.alone.gradient(each, False, seed) * w for each, w in weights.items()])]


@dataclass(frozen=True)
class SingleExampleLoss:
    """The job's loss on one example, taken apart into its terms."""

    trial: Trial
    terms: list[float]  # they add up to its loss
    trained: list[NDArray | None]  # for each term, the slots that it sends a gradient to; None if that cannot be seen


class CustomLoss:
    """Any other loss. It must be a weighted sum of the same loss on each example alone."""

    def __init__(self) -> None:
        self.scale = ""  # "mean" or "sum", once a batch has told them apart
        self._singles: dict[tuple, SingleExampleLoss] = {}
        self._gradients: dict[tuple, Tensor] = {}

    def singles(self, trial: Trial) -> dict[TokenisedExample, SingleExampleLoss]:
        singles = {}
        for row in dict.fromkeys(trial.case.rows):
            for index, example in enumerate(row.examples):
                key = (example.key, example.labels)
                with nullcontext() if example.targets else suppress(Exception):  # it may refuse a batch with no target
                    if key not in self._singles:
                        self._singles[key] = _single(Trial(trial.job, Case("", [row.only(index)]), trial.alone))
                    singles[example] = self._singles[key]
        return singles

    def expected_gradients(self, trial: Trial) -> list[Sketches]:
        """A gradient for each weighting of the examples that gives the loss its value, as a whole or term by term.

        At least one term must weigh the examples by their targets. Others, such as a z-loss, may be a sum, or a mean
        over the tokens that they train.
        """
        singles, terms = self.singles(trial), _single(trial).terms
        counts = Counter(example for example in trial.examples if example in singles)
        sizes = {example: _size(trial, example) for example in counts}
        by_scale = {
            scale: _example_weights(counts, sizes, scale) for scale in ("mean", "sum") if self.scale in ("", scale)
        }
        whole = [scale for scale, shares in by_scale.items() if self._agrees(trial, sum(terms), shares, None)]
        self.scale = whole[0] if len(whole) == 1 else self.scale
        weightings: list[dict] = [{None: by_scale[scale]} for scale in whole]
        if len(terms) > 1 and all(len(single.terms) == len(terms) for single in singles.values()):
            options = []
            for term, value in enumerate(terms):
                trained = {example: single.trained[term] for example, single in singles.items()}
                own_sizes = {each: sizes[each] if slots is None else len(slots) for each, slots in trained.items()}
                ways = [
                    *by_scale.values(),
                    _example_weights(counts, own_sizes, "mean"),
                    _example_weights(counts, sizes, "sum"),
                ]
                options.append([way for way in ways if self._agrees(trial, value, way, term)])
            choices = (choice for choice in product(*options) if any(way in choice for way in by_scale.values()))
            weightings += [dict(enumerate(choice)) for choice in choices]
        return [partial(self._gradient, singles, kind) for kind in weightings]

    def _agrees(self, trial: Trial, found: float, shares: dict[TokenisedExample, float], term: int | None) -> bool:
        def total(singles: dict[TokenisedExample, SingleExampleLoss]) -> float:
            values = {each: sum(own.terms) if term is None else own.terms[term] for each, own in singles.items()}
            return sum(share * values[example] for example, share in shares.items() if share)

        singles = self.singles(trial)
        if is_same_number(found, total(singles), _loss_dtype(trial.base)):
            return True
        with rounded(0):
            rerun = total({example: _single(single.trial) for example, single in singles.items()})
        return is_same_number(found, total(singles), _loss_dtype(trial.base), [rerun])

    def _gradient(self, singles: dict[TokenisedExample, SingleExampleLoss], shares: dict, seed: int | None) -> Tensor:
        def of(single: SingleExampleLoss, term: int | None) -> Tensor:
            if (key := (single.trial, term, seed)) not in self._gradients:
                with LossTerms() as terms, rounded(seed):
                    loss = loss_of if term is None else lambda graph: terms.of(graph)[term]
                    self._gradients[key] = single.trial.gradient(loss)
            return self._gradients[key] if len(single.trial.targets.owners) else self._gradients[key].nan_to_num()

        return _total([of(singles[each], term) * w for term, own in shares.items() for each, w in own.items() if w])


def loss_of(graph: Graph) -> Tensor:
    assert graph.loss is not None
    return graph.loss


def _single(trial: Trial) -> SingleExampleLoss:
    values, trained = list[float](), list[NDArray | None]()

    def take_apart(graph: Graph) -> None:
        for term in terms.of(graph):
            gradient = graph.grad_wrt_outputs(term)
            values.append(float(term.detach()) if len(trial.targets.owners) else float(term.detach().nan_to_num()))
            trained.append(None if gradient is None else np.flatnonzero(gradient.nan_to_num(1).any(1).cpu()))

    with LossTerms() as terms:
        trial.observe(backward=take_apart)
    trial.base.layers.clear()
    return SingleExampleLoss(trial, values, trained)


def _size(trial: Trial, example: TokenisedExample) -> int:
    """What an example counts for in a mean. A classifier has one target for each."""
    return 1 if trial.job.equal_examples or trial.base.scores is not None else example.targets


def _example_weights(
    counts: Counter[TokenisedExample], sizes: dict[TokenisedExample, int], scale: str
) -> dict[TokenisedExample, float]:
    """What each example's own loss is multiplied by in the batch's."""
    if scale == "sum":
        return dict(counts)
    total = sum(number * sizes[example] for example, number in counts.items())
    return {example: number * sizes[example] / max(total, 1) for example, number in counts.items()}


def _total(sketches: list[Tensor]) -> Tensor:
    return torch.stack(sketches).sum(0)


_PROJECTIONS = 64


def crossing_loss(trial: Trial) -> list[Finding]:
    """Replace every other example and its labels, and see whether the loss's gradient on the rest changes."""
    if len(trial.examples) < 2 or (before := _projected_gradient(trial, trial.batch)) is None:
        return []
    for parity in (1, 0):
        sources = trial.in_batch_order[parity::2]
        after = _projected_gradient(trial, _with_other_examples(trial, sources))
        tokens = []
        for index, example in enumerate(trial.examples):
            if after is not None and index not in sources and len(slots := trial.located.intact(index)):
                differs = trial.alone.compare(after[slots], before[slots], example).differs
                tokens += [(index, position) for position in np.flatnonzero(differs).tolist()]
        if tokens:
            evidence = f"Replacing other examples changed what {count(len(tokens), 'token')} are trained towards."
            return [finding("loss_crosses", evidence, tokens=tokens)]
    return []


def _with_other_examples(trial: Trial, sources: tuple[int, ...]) -> Batch:
    batch = trial.with_other_tokens(trial.own_slots(sources))
    new_ids = batch[trial.located.key].flatten()
    changed = new_ids != torch.from_numpy(trial.located.ids.ravel())
    if trial.targets.come_shifted:
        new_ids, changed = new_ids.roll(-1), changed.roll(-1)
    if (name := trial.targets.name) is not None:
        labels = batch[name].cpu().flatten()
        batch[name] = torch.where(changed & (labels >= 0), new_ids, labels).view(batch[name].shape)
    return batch


def _projected_gradient(trial: Trial, batch: Batch) -> Tensor | None:
    """The gradient of the loss with respect to each token's outputs, projected on a few fixed directions."""
    gradients = []

    def backward(graph: Graph) -> None:
        if graph.loss is not None and (gradient := graph.grad_wrt_outputs(graph.loss)) is not None:
            directions = torch.randn(gradient.shape[1], _PROJECTIONS, generator=torch.Generator().manual_seed(0))
            gradients.append(
                torch.cat([part.float() @ directions.to(gradient.device) for part in gradient.split(256)]).cpu()
            )

    trial.observe(batch, backward=backward)
    return gradients[0] if gradients else None


class LossTerms(TorchFunctionMode):
    """Takes a loss apart into the terms that were added to make it, such as a cross-entropy and a z-loss."""

    def __init__(self) -> None:
        super().__init__()
        self._operands: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_sum = name.strip("_") in ("add", "sub", "iadd", "isub") and len(args) == 2
        if not is_sum or not all(torch.is_tensor(each) and each.numel() == 1 and each.requires_grad for each in args):
            return function(*args, **(kwargs or {}))
        first, second = (each.clone() for each in args)  # nodes of their own, which nothing changes in place
        self._operands += [first, second]
        total = function(first.clone(), second, **(kwargs or {}))
        is_in_place = name in ("add_", "sub_", "__iadd__", "__isub__")
        return args[0].copy_(total) if is_in_place else total

    def of(self, graph: Graph) -> list[Tensor]:
        """Each term times its coefficient, without the experts' auxiliary loss. Else the loss as one term."""
        assert graph.loss is not None
        operands, self._operands = self._operands, []
        auxiliary = [each for each in [graph.auxiliary_loss] if each is not None and each.requires_grad]
        terms = []
        for index, operand in enumerate(operands if graph.loss.requires_grad else []):
            [coefficient] = _gradients(graph.loss, [operand])
            is_made_of_others = any(each is not None for each in _gradients(operand, operands[:index] + auxiliary))
            if coefficient is not None and not is_made_of_others:
                terms.append(coefficient * operand)
        total = sum(term.sum() for term in terms)  # a mean over no targets is NaN, and counts as 0
        adds_up = terms and torch.isclose(torch.as_tensor(total).nan_to_num(), graph.loss.nan_to_num()).all()
        return terms if adds_up else [graph.loss]


def _gradients(output: Tensor, inputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    return torch.autograd.grad(output, inputs, retain_graph=True, allow_unused=True) if inputs else ()
