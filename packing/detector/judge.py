"""Putting one case through the checks: labels, logits, isolation, causality, loss and gradients."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..isolation import explain, is_isolated
from .catalogue import finding
from .checks.accounts import OwnLoss, Sketches, loss_of
from .checks.gradients import check_gradients, ours
from .checks.labels import check_labels
from .checks.leaks import check_causality, check_isolation
from .checks.logits import check_logits, measure_impact
from .checks.loss import LossCheck, climbs
from .data.reach import Limits
from .results import Result, noted
from .running.trial import Effect, Trial


@dataclass
class Judge:
    limits: Limits
    explains: bool  # false if only the verdict matters
    is_thorough: bool  # otherwise logits that match get one swap, and no mask
    loss: LossCheck = field(default_factory=LossCheck)

    def first(self, trial: Trial) -> Iterator[Result]:
        """The first case is checked in every way, and the noise is measured on it."""
        if trial.case.is_real and trial.base.token_losses and self.explains:  # first, as its alone runs serve all
            yield Result("", measured={"impact": measure_impact(trial)})
        difference = trial.diff(measure=True)
        known_leak, is_causal = trial.alone.controls
        lengths = [len(example) for example in trial.examples]
        noise = {name: float(getattr(difference.comparison, name).max()) for name in ("noise", "tolerance")}
        gaps = {"gap": difference.gap, "layers": difference.layers, "control_gap": known_leak}
        yield Result("", measured={**noise, **gaps, "probe_lengths": lengths})
        if not is_causal:
            yield noted("The model is bidirectional even alone, so seeing its own later tokens is no leak.")
        if not trial.found.shares_rows and not is_isolated(trial.subject.model):
            yield noted("Each example has a row of its own: this set-up does not pack.")

        labels = check_labels(trial) if trial.subject.has_labels else Result("")
        yield labels
        looks_closely = self.is_thorough or bool(difference)
        with_mask = self.explains and looks_closely
        leaks = [check_isolation(trial, difference, self.explains, with_mask, once=not looks_closely)]
        unexplained = difference if leaks[0].passed else Effect()
        leaks += [check_causality(trial, unexplained)] if is_causal and looks_closely else []
        yield from leaks
        logits_are_right = all(result.passed for result in leaks)
        if logits_are_right:
            yield (logits := check_logits(trial, difference, self.explains))
            logits_are_right = logits.passed
        yield from self._training(trial, logits_are_right, labels.passed, with_gradients=True)
        if not known_leak:
            yield Result("control", [finding("blind", "A known leak, which serves as a control, showed nothing.")])

    def later(self, trial: Trial) -> Iterator[Result]:
        difference = trial.diff()
        labels = check_labels(trial) if trial.subject.has_labels else Result("")
        yield labels
        leaks = list(self.leaks(trial, difference)) if difference else []  # logits that match leave no room for one
        yield from leaks
        if all(result.passed for result in leaks):
            yield (logits := check_logits(trial, difference, self.explains))
            if logits.passed and labels.passed:
                yield from self._training(trial, True, True, self._can_afford_gradients(trial))

    def leaks(self, trial: Trial, difference: Effect) -> Iterator[Result]:
        yield (isolation := check_isolation(trial, difference, self.explains, with_mask=False))
        if difference and isolation.passed and trial.alone.controls[1]:
            yield check_causality(trial, difference)

    def _training(self, trial: Trial, logits: bool, labels: bool, with_gradients: bool) -> Iterator[Result]:
        """`logits` and `labels` say whether those are right."""
        loss, wanted = self.loss.check(trial, logits and labels) if trial.subject.has_labels else (Result(""), [])
        yield loss
        if not (logits and labels and loss.passed and with_gradients and len(trial.targets.owners)):
            return
        if not trial.base.grad_enabled:
            yield noted("The call switches gradients off, so it has none to compare.")
            return
        yield self._gradients(trial, wanted)

    def _gradients(self, trial: Trial, wanted: list[Sketches]) -> Result:
        account = self.loss.account
        if wanted and not isinstance(account, OwnLoss):
            return check_gradients(trial, loss_of, wanted)
        # A loss of the set-up's own is compared with itself, so its backward pass is first tried with ours.
        loss, alone = ours(trial)
        result = check_gradients(trial, loss, [alone])
        if not wanted or not isinstance(account, OwnLoss) or not result.passed:
            return result
        if any(climbs(single.trial) for example, single in account.singles(trial).items() if example.targets):
            evidence = "A small step down the gradient raises the loss, and makes the targets less likely."
            return Result("gradients", [finding("gradients_differ", evidence)])
        return check_gradients(trial, loss_of, wanted)

    def _can_afford_gradients(self, trial: Trial) -> bool:
        """Each distinct example is run alone. Where layers run once for each segment, every example costs a pass."""
        model = trial.subject.model
        by_segment = is_isolated(model) and explain(model).per_segment
        passes = len(trial.examples) if by_segment else len(set(trial.examples))
        return trial.case.tokens <= self.limits.backward and passes <= self.limits.passes
