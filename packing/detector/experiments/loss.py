"""Is the batch's loss, and its gradient, the mean of what the examples get alone?

A plain cross-entropy is held against the untouched model. Any other loss, such as one with label smoothing, is held
against the same set-up given one example at a time.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...reference import Answer, judge_number
from ...segments import IGNORE
from ..cases import Case, Example
from ..causes.catalogue import finding
from ..causes.training import crossing_loss, explain_gradients
from ..observe import Graph
from ..report import Finding
from .alone import rounded, summed_cross_entropy
from .gradients import GradientComparison, compare_gradients, cosine, gradient_of
from .trial import Trial

_FAR_MORE = 100  # a ratio of two errors that other lengths alone do not explain
_COPIED = 6  # examples that are each run beside copies of themselves


class LossExperiments:
    """Made from the first trial of a set-up, which shows what kind of loss it has."""

    def __init__(self, first: Trial, note: Callable[[str], None], causal: bool) -> None:
        self.subject, self.alone, self.note, self._first = first.subject, first.alone, note, first
        self.gradients: list[GradientComparison] = []  # all that were made, for the report
        self._causal = causal
        self._singles: dict[tuple, Trial] = {}
        self._own_gradients: dict[tuple, Tensor] = {}
        self._error_on_uneven_probes: float | None = None  # of the gradients, if they matched the examples' own there
        self.has_loss = first.base.loss is not None
        self.is_plain = not self.has_loss or self._is_plain(first)
        if not self.has_loss:
            note("The forward call returns no loss. Gradients were compared for the cross-entropy of its logits.")
        if first.base.has_auxiliary_loss:
            note("The experts' auxiliary loss is taken over the whole batch, and was left out of the comparison.")

    def _is_plain(self, first: Trial) -> bool:
        is_sharp = first.base.dtype.itemsize >= 4
        if is_sharp and self._is_cross_entropy(first):
            return True
        # A batch may be weighed wrongly, and its mean may hide another loss in the rounding. One example does neither.
        shortest = sorted((example for example in first.examples if example.targets), key=len)[:2]
        return all(self._is_cross_entropy(self._single(example)) for example in shortest)

    def wrong_shift(self, trial: Trial) -> list[Finding]:
        """Uses only the call's own logits, so that a leak cannot blur it."""
        if not self.has_loss or not self._causal or self._is_cross_entropy(trial):
            return []
        codes = [code for code in ("double_shift", "no_shift") if self._is_cross_entropy(trial, code)]
        return [finding(code, self._evidence(trial)) for code in codes]

    def mends_labels(self, trial: Trial) -> bool:
        """Whether the call puts wrong labels right before it uses them."""
        return self._is_cross_entropy(trial, "wanted") and not self._is_cross_entropy(trial, "given")

    def faults(self, trial: Trial, *, logits_right: bool, with_gradients: bool) -> list[Finding]:
        if not any(example.targets for example in trial.examples):
            return []
        with_gradients = with_gradients and logits_right and self._computes_gradients(trial)
        if self.is_plain:
            return self._plain_faults(trial, logits_right, with_gradients)
        return self._own_faults(trial, with_gradients) if logits_right else []

    def _plain_faults(self, trial: Trial, logits_right: bool, with_gradients: bool) -> list[Finding]:
        is_right = self._is_cross_entropy(trial, "given") or self._is_cross_entropy(trial, "wanted")
        if self.has_loss and not trial.found.shares_tokens and not is_right:
            crossing = crossing_loss(trial) if logits_right else []
            return crossing or [finding("loss_weighting", self._evidence(trial))]
        if not with_gradients:
            return []
        if self.has_loss:
            return self._gradient_faults(trial, self._compare_plain)
        return [] if trial.found.shares_tokens else self._gradient_faults(trial, self._compare_cross_entropy)

    def _own_faults(self, trial: Trial, with_gradients: bool) -> list[Finding]:
        is_first = trial is self._first
        if is_first and (crossing := crossing_loss(trial)):
            return crossing
        if with_gradients and self._causal and (faults := self._backward_faults(trial)):
            return faults
        faults = self._faults_against_own(trial, with_gradients)
        if not faults:
            if is_first and with_gradients and not trial.case.real:
                self._error_on_uneven_probes = self.gradients[-1].error
            self.note("The loss is not plain cross-entropy. It was compared with the same loss on each example alone.")
            return []
        if crossing := [] if is_first else crossing_loss(trial):
            return crossing
        if self._weighs_its_own_way(trial, with_gradients):
            self.note(
                "The terms of the loss are averaged in different ways. So it was compared with the alone run on "
                "examples of one length, where all those ways agree."
            )
            return []
        return faults

    def _faults_against_own(self, trial: Trial, with_gradients: bool) -> list[Finding]:
        if not self._matches_own(trial, self.subject.equal_examples):
            wanted = self._own_mean(trial, self.subject.equal_examples, None)
            evidence = f"The loss is {_mean_loss(trial):.4f}; on each example alone it comes to {wanted:.4f}."
            return [finding("loss_weighting", evidence)]
        return self._gradient_faults(trial, self._compare_own) if with_gradients else []

    def _weighs_its_own_way(self, trial: Trial, with_gradients: bool) -> bool:
        """A sum of means, each over its own tokens, is right but is no weighted mean of the examples' losses."""
        if not self.subject.takes_probes:
            return False
        if not self._matches_own(trial, self.subject.equal_examples) and self._matches_own(trial, equal_examples=True):
            return False  # it gives a short example the weight of a long one
        earlier = self._error_on_uneven_probes
        if earlier is not None and with_gradients and self._compare_own(trial).error > _FAR_MORE * earlier:
            return False  # terms that are averaged in different ways would have shown on those probes too
        make = partial(Trial, self.subject, alone=self.alone, probes=trial.probes)
        backwards = make(Case(trial.case.name, trial.examples[::-1]))
        if judge_number(_mean_loss(backwards), _mean_loss(trial), trial.base.dtype) is Answer.DIFFERENT:
            return False
        distinct = [example for example in dict.fromkeys(trial.examples) if example.targets][:_COPIED]
        alike = [trial.probes.uniform_case(trial.case), *(_copies(example, trial.case) for example in distinct)]
        return not any(self._faults_against_own(make(case), with_gradients) for case in alike)

    def _backward_faults(self, trial: Trial) -> list[Finding]:
        """A fault that the set-up also has on one example, which a comparison with itself cannot show."""
        if trial.base.from_hidden or trial.found.shares_tokens:
            return []
        if faults := self._gradient_faults(trial, self._compare_cross_entropy):
            return faults
        if trial.case.real and trial is not self._first:
            return []  # on real text, a loss such as distillation may rightly pull against cross-entropy
        own = gradient_of(self.subject, trial.batch, _loss_of)
        usual = cosine(own, self.gradients[-1].wanted)
        if usual < 0 and _mean_loss(trial) > self._cross_entropy(trial, "given") / 2:
            evidence = f"The loss resembles cross-entropy, but its gradient points the other way (cosine {usual:.2f})."
            return [finding("gradients_differ", evidence)]
        return []

    def _gradient_faults(self, trial: Trial, compare: Callable[[Trial], GradientComparison]) -> list[Finding]:
        compared = compare(trial)
        if compared.differs:
            return [explain_gradients(self.subject.model, compared, lambda: compare(trial))]
        self.gradients.append(compared)
        return []

    def _compare_plain(self, trial: Trial) -> GradientComparison:
        return self._compare(trial, partial(self.alone.gradient, from_hidden=False))

    def _compare_own(self, trial: Trial) -> GradientComparison:
        return self._compare(trial, self._own_gradient)

    def _compare(self, trial: Trial, summed: Callable[[Example, int | None], Tensor]) -> GradientComparison:
        """`summed` gives the gradient of one example's loss, summed over its targets."""
        # Sums, not means: the same magnitudes on both sides keep fp16 from losing small gradients on one.
        total = sum(example.targets for example in trial.examples)
        found = partial(gradient_of, self.subject, trial.batch, lambda graph: _loss_of(graph) * total * _to_mean(trial))
        weights = _weights(trial.examples, self.subject.equal_examples)

        def wanted(rounding: int | None) -> Tensor:
            parts = [summed(each, rounding) * (weight * total / each.targets) for each, weight in weights.items()]
            return torch.stack(parts).sum(0)

        return compare_gradients(self.subject.model, found, wanted, trial.case.tokens)

    def _compare_cross_entropy(self, trial: Trial) -> GradientComparison:
        """The set-up's backward pass, with a cross-entropy of ours in place of its loss."""
        model, from_hidden = self.subject.model, trial.base.from_hidden
        loss = partial(summed_cross_entropy, model, targets=trial.targets.wanted)
        found = partial(gradient_of, self.subject, trial.batch, loss)

        def wanted(rounding: int | None) -> Tensor:
            parts = [self.alone.gradient(each, rounding, from_hidden) for each in trial.examples if each.targets]
            return torch.stack(parts).sum(0)

        return compare_gradients(model, found, wanted, trial.case.tokens)

    def _computes_gradients(self, trial: Trial) -> bool:
        if not trial.base.grad_enabled:
            self.note("The forward call switches gradients off, so it has none to compare.")
        return trial.base.grad_enabled

    def _single(self, example: Example, rounding: int | None = None) -> Trial:
        key = (example.key, example.labels, rounding)
        if key not in self._singles:
            with rounded(rounding):
                self._singles[key] = Trial(self.subject, Case("", [example]), self.alone, self._first.probes)
            self._singles[key].base.layers.clear()
        return self._singles[key]

    def _own_gradient(self, example: Example, rounding: int | None) -> Tensor:
        key, single = (example.key, example.labels, rounding), self._single(example)
        if key not in self._own_gradients:
            scale = example.targets * _to_mean(single)
            self._own_gradients[key] = gradient_of(self.subject, single.batch, lambda g: _loss_of(g) * scale, rounding)
        return self._own_gradients[key]

    def _own_mean(self, trial: Trial, equal_examples: bool, rounding: int | None) -> float:
        weights = _weights(trial.examples, equal_examples)
        return sum(weight * _mean_loss(self._single(example, rounding)) for example, weight in weights.items())

    def _matches_own(self, trial: Trial, equal_examples: bool) -> bool:
        compare = partial(
            judge_number, _mean_loss(trial), self._own_mean(trial, equal_examples, None), trial.base.dtype
        )
        if compare() is Answer.SAME:
            return True
        return compare([self._own_mean(trial, equal_examples, seed) for seed in range(2)]) is not Answer.DIFFERENT

    def _cross_entropy(self, trial: Trial, reading: str) -> float:
        """The mean cross-entropy of the call's own logits, for one of `Targets.readings`."""
        losses = trial.base.token_losses[reading].double().numpy()
        is_target = trial.targets.readings[reading] != IGNORE
        if not self.subject.equal_examples:
            return float(losses.sum() / max(is_target.sum(), 1))
        owners = trial.found.owners
        return float(np.mean([losses[is_target & (owners == owner)].mean() for owner in set(owners[is_target])]))

    def _is_cross_entropy(self, trial: Trial, reading: str = "given") -> bool:
        if trial.base.loss is None or reading not in trial.base.token_losses:
            return False
        # Logits that were made again from hidden states are rounded anew; the call's own are not.
        dtype = trial.base.dtype if trial.base.from_hidden else trial.base.loss.dtype
        return judge_number(_mean_loss(trial), self._cross_entropy(trial, reading), dtype) is Answer.SAME

    def _evidence(self, trial: Trial) -> str:
        wanted = self._cross_entropy(trial, "given")
        return f"The loss is {_mean_loss(trial):.5g}; from the same logits it should be {wanted:.5g}."


def _copies(example: Example, like: Case) -> Case:
    """Four where that is no more than `like`, so that some are neighbours even if they are dealt out to three rows."""
    return Case("", [example] * (4 if 4 * len(example) <= like.tokens else 2))


def _weights(examples: list[Example], equal_examples: bool) -> dict[Example, float]:
    """Each distinct example's share of the mean loss."""
    sizes: Counter[Example] = Counter()
    for example in examples:
        if example.targets:
            sizes[example] += 1 if equal_examples else example.targets
    return {example: size / sizes.total() for example, size in sizes.items()}


def _to_mean(trial: Trial) -> float:
    """The factor that turns the loss into a mean. A call may divide by the targets of a whole optimiser step."""
    items = trial.base.inputs.get("num_items_in_batch")
    if items is None or trial.subject.scales_loss:
        return 1.0
    return float(items) / max(sum(example.targets for example in trial.examples), 1)


def _mean_loss(trial: Trial) -> float:
    return float("nan") if trial.base.loss is None else float(trial.base.loss) * _to_mean(trial)


def _loss_of(graph: Graph) -> Tensor:
    assert graph.loss is not None
    return graph.loss
