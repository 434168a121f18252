"""Putting one case through the experiments: labels, logits, leaks, loss and gradients, in that order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..isolation import explain, is_isolated
from ..models.state import set_training
from ..reference import Answer, Comparison
from .cases import Case
from .causes.catalogue import finding
from .causes.differences import explain_difference
from .causes.leaks import explain_leak
from .experiments import swaps
from .experiments.alone import Alone
from .experiments.impact import measure_impact
from .experiments.layout import layout_faults
from .experiments.loss import LossExperiments
from .experiments.trial import Effect, Trial
from .observe import Run, observe
from .probes import Probes
from .reach import Limits, thresholds
from .report import Finding, Report
from .subject import Subject


class Judge:
    """Writes what it finds into the report. `run_first` must come before `run`."""

    def __init__(
        self, subject: Subject, probes: Probes, limits: Limits, report: Report, *, hasty: bool, thorough: bool
    ) -> None:
        self.subject, self.probes, self.limits, self.report = subject, probes, limits, report
        self.hasty, self.thorough = hasty, thorough
        self.thresholds = thresholds(subject.model.config)
        self.logits_differ = False  # once they do, later cases can only add a leak

    @property
    def is_settled(self) -> bool:
        """Whether no further case could change the verdict."""
        verdicts = {found.verdict for found in self.report.findings}
        return bool(verdicts) if self.hasty else "leaks" in verdicts

    def add(self, case: Case, findings: list[Finding]) -> None:
        self.report.add(replace(found, evidence=f"Seen in {case.name}. {found.evidence}") for found in findings)

    def run_first(self, case: Case, alone_for: Callable[[Any, Run], Alone]) -> Trial:
        """The first case also shows how the set-up runs: its precision, its noise, and its kind of loss."""
        subject, report, model = self.subject, self.report, self.subject.model
        batch = subject.batch(case.examples) if case.batch is None else case.batch
        self.add(case, layout_faults(batch, case.examples))
        reseeded = observe(subject, batch, seed=1)
        if reseeded.autocast:
            report.environment["autocast"] = str(reseeded.autocast).removeprefix("torch.")
        self.alone = alone_for(model, reseeded)
        trial = Trial(subject, case, self.alone, self.probes, batch)
        if model.training and trial.moved(reseeded):
            self._add_leak(trial, swaps.first_leak(trial, swaps.halves(trial)))  # a swap needs no alone run
            set_training(model, False)
            report.note("Training mode is random beyond dropout, so the rest was compared in eval mode.")
            self.alone = alone_for(model, reseeded)
            trial = Trial(subject, case, self.alone, self.probes, batch)

        difference = trial.diff(lazily=False)
        self.controls = swaps.controls(self.alone, self.probes)
        report.measurements |= {
            "noise": float(difference.comparison.noise.max()),
            "tolerance": float(difference.comparison.tolerance.max()),
            "control_gap": self.controls.known_leak,
            "gap": difference.gap,
            "probe_lengths": [len(example) for example in case.examples],
            "layers": difference.layers,
        }
        if not self.controls.is_causal:
            report.note("The model is bidirectional even alone, so seeing its own later tokens is no leak.")
        if not trial.found.shares_rows and len(case.examples) > 1 and not is_isolated(model):
            report.note("The collator gave each example a row of its own: this set-up does not pack.")
        self.losses = LossExperiments(trial, report.note, self.controls.is_causal) if subject.token_loss else None
        self._measure_impact(trial)
        self._judge(trial, difference, is_first=True)
        return trial

    def run(self, case: Case, batch: Any) -> None:
        trial = Trial(self.subject, case, self.alone, self.probes, batch)
        self._measure_impact(trial)
        if not self.is_settled:
            self._judge(trial, Effect() if self.logits_differ else trial.diff(), is_first=False)

    def _measure_impact(self, trial: Trial) -> None:
        has_logits = bool(trial.base.token_losses)
        if trial.case.real and has_logits and not self.hasty and "impact" not in self.report.measurements:
            self.report.measurements["impact"] = measure_impact(trial)

    def _judge(self, trial: Trial, difference: Effect, is_first: bool) -> None:
        case, report = trial.case, self.report
        if self.losses and (is_first or not report.findings):
            self._judge_labels(trial, self.losses)
        if self.hasty and (difference or report.findings):
            return self.add(case, [] if report.findings else [finding("logits_differ", "")])

        leaked = self._look_for_leaks(trial, difference, is_first)
        if difference and not leaked:
            self.add(case, [explain_difference(trial, difference, self.thresholds)])
        self.logits_differ = self.logits_differ or leaked or bool(difference)
        if difference.cannot_tell:
            self._add_blind(case, "logits", difference.comparison)
        self._record_reach(trial)
        if self.losses:
            self._judge_loss(trial, self.losses, is_first)

    def _judge_labels(self, trial: Trial, losses: LossExperiments) -> None:
        if trial.targets.given is None:
            self.report.note("The batch has no labels, so labels were not checked.")
        faults = trial.targets.faults(self.probes.eos)
        if not self.controls.is_causal:  # such a model predicts each token in its own place
            faults = [fault for fault in faults if fault.code != "boundary_target"]
        if faults and not losses.mends_labels(trial):
            self.add(trial.case, faults)

    def _look_for_leaks(self, trial: Trial, difference: Effect, is_first: bool) -> bool:
        if is_first and not trial.case.real:
            self.report.measurements["influence"], leak = swaps.each_in_turn(trial)
        elif is_first or difference or self.logits_differ or self.alone.is_coarse:
            leak = swaps.first_leak(trial, swaps.halves(trial, difference))
        else:
            return False  # in fp32, logits that match leave no room for a leak
        self._add_leak(trial, leak)
        worth_a_look = is_first or (difference and not leak)
        future = swaps.later_tokens(trial, difference) if self.controls.is_causal and worth_a_look else []
        self.add(trial.case, future)
        return bool(leak or future)

    def _add_leak(self, trial: Trial, leak: swaps.Leak | None) -> None:
        if leak:
            self.add(trial.case, [finding("leak", "")] if self.hasty else explain_leak(trial, *leak))

    def _judge_loss(self, trial: Trial, losses: LossExperiments, is_first: bool) -> None:
        case, report = trial.case, self.report
        wrong_shift = losses.wrong_shift(trial) if is_first else []
        self.add(case, wrong_shift)
        if wrong_shift or (report.findings and not is_first):
            return
        is_first_real = case.real and self.thorough and not report.reach.get("real_gradient_batches")
        affordable = is_first or is_first_real or self._backward_cost(case) <= self.limits.backward
        before = len(losses.gradients)
        self.add(case, losses.faults(trial, logits_right=not report.findings, with_gradients=affordable))
        for compared in losses.gradients[before:]:
            if compared.comparison.answer is Answer.CANNOT_TELL:
                self._add_blind(case, "gradients", compared.comparison)
            report.measurements["gradient_error"] = max(compared.error, report.measurements.get("gradient_error", 0))
        if losses.gradients[before:]:
            report.reached(gradient_row_tokens=_longest_row(trial))
            report.counted(real_gradient_batches=case.real)

    def _backward_cost(self, case: Case) -> int:
        """Each distinct example is run alone. Where layers run once for each segment, every example costs a pass."""
        model = self.subject.model
        by_segment = is_isolated(model) and explain(model).per_segment
        passes = len(case.examples) if by_segment else len(set(case.examples))
        return case.tokens + self.limits.call * passes

    def _add_blind(self, case: Case, what: str, comparison: Comparison) -> None:
        noise = np.quantile(comparison.noise, 0.9)
        evidence = f"Correct runs differ by as much as {noise:.0%} in their {what}. Check in fp32."
        self.add(case, [finding("blind", evidence)])

    def _record_reach(self, trial: Trial) -> None:
        self.report.counted(batches=1, real_batches=trial.case.real)
        self.report.reached(
            examples=len(trial.examples),
            rows=len(trial.found.ids),
            tokens=trial.case.tokens,
            example_tokens=max(len(trial.found.intact(index)) for index in range(len(trial.examples))),
            row_tokens=_longest_row(trial),
        )


def _longest_row(trial: Trial) -> int:
    return int((trial.found.owners.reshape(trial.found.ids.shape) >= 0).sum(1).max())
