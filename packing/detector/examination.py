"""One job's examination: which batches it runs, which checks each of them gets, and the report that results."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import transformers

from ..core.errors import brief
from ..isolation.explain import explain_model
from ..isolation.state import is_isolated
from ..models import internals
from ..models.anatomy import config_of, embeddings_of, neftune_strength
from ..models.devices import device_name, dtype_name, input_device, is_out_of_memory, release_memory, uses_tf32
from ..models.experiments import experiment, set_training
from ..models.gradients import is_half_precision
from ..version import __version__
from .checks import (
    check_causality,
    check_gradients,
    check_isolation,
    check_labels,
    check_layout,
    check_logits,
    check_neftune,
    check_precision,
    measure_impact,
    surrogate_loss,
)
from .findings import Result, could_not_run, finding, findings_of, noted, outcomes, verdict_of
from .job import Job, with_additions
from .locate import locate
from .loss import CustomLoss, LossCheck, Sketches, gradient_has_wrong_sign, loss_of
from .observe import Observation
from .probes import SHORT_ROW, Limits, Probes, limits, made_up_probes, thresholds
from .report import Report
from .rows import Case
from .trial import AloneRuns, Effect, NoBackwardPass, Trial

Progress = Callable[[str], None]
_ALWAYS_TRIED = 160  # tokens; the probes for special tokens fit in this, and run however small `max_length` is


@dataclass
class Detector:
    """Examines jobs. Those on one model, such as a survey's recipes, share their alone runs."""

    max_length: int | None = None
    on_progress: Progress = lambda _: None
    jobs: int = 1  # how many will be examined; a survey's recipes share the time, and get fewer probes
    _alone: dict[tuple, AloneRuns] = field(default_factory=dict)

    def examine(self, job: Job, probes: Probes | None = None, *, stop_early: bool = False) -> Evidence:
        """With `stop_early`, it stops at the first finding, and looks for no cause."""
        job = replace(job, only_small_gradients=self.jobs > 1)
        examination = _Examination(self, job, probes or made_up_probes(job.vocabulary), stop_early)
        neftune = neftune_strength(job.model)  # before the experiment switches it off
        with experiment(job.model):
            try:
                examination.run(neftune)
            except Exception as error:  # the user's collator, call or model; what was found so far still stands
                examination.evidence.results.append(could_not_run("run", error))
        return examination.evidence

    def alone(self, job: Job, like: Observation) -> AloneRuns:
        key = (job.model, job.model.training, job.upcast, like.autocast, like.from_hidden)
        if key not in self._alone:
            self._alone[key] = AloneRuns(job, like)
        return self._alone[key]


class _Examination:
    def __init__(self, detector: Detector, job: Job, probes: Probes, stop_early: bool) -> None:
        self.detector, self.job, self.probes, self.stop_early = detector, job, probes, stop_early
        self.limits = limits(job.model, detector.max_length, job.longest_row, detector.jobs)
        self.judge = BatchChecks(self.limits, explains=not stop_early, is_thorough=detector.jobs == 1)
        self.evidence = Evidence(job.model, self.limits.wanted)
        self._has_noted_additions = False
        self._longest: Case | None = None  # of those that ran

    @property
    def verdict(self) -> str:
        return verdict_of(findings_of(self.evidence.results))

    @property
    def is_settled(self) -> bool:
        """Whether no further case could change the verdict."""
        return self.verdict != "exact" if self.stop_early else self.verdict == "leaks"

    def run(self, neftune: float | None) -> None:
        first, *others = self.probes.required
        self._first_trial = trial = self._halved_until_it_fits(self._run_first_case, first)
        if neftune and self.job.model.training:
            self._add(trial.case, [check_neftune(trial, neftune)])
        for case in others:
            self._halved_until_it_fits(self._run_required_case, case)
        self._probe(makes_several_rows=trial.located.shares_rows and len(trial.located.ids) > 1)
        if self.job.upcast and self.verdict == "exact":
            self.detector.on_progress("Running it in its own precision")
            narrow = replace(self.job, upcast=False)
            for case in {id(each): each for each in (trial.case, self._longest) if each}.values():
                has_gradients = case is trial.case and "gradient_row_tokens" in self.evidence.reach
                self._add(case, [check_precision(trial, Trial(narrow, case, self.detector.alone), has_gradients)])

    def _collated(self, case: Case) -> Case:
        batch = case.batch or self.job.batch(case.rows)
        rows, notes = with_additions(self.job, case.rows)
        if notes and not self._has_noted_additions:
            self._has_noted_additions = True
            self.evidence.results.append(noted(*notes))
        return replace(case, rows=rows, batch=batch)

    def _run_first_case(self, case: Case) -> Trial:
        """Run the first case, which also shows the job's precision, and whether it is random."""
        self.detector.on_progress(f"Running {case.name}, the noise, and a known leak as a control")
        model = self.job.model
        case = self._collated(case)
        self._add(case, [check_layout(case.batch, case.examples)])
        trial = Trial(replace(self.job, upcast=False), case, self.detector.alone)
        self.evidence.autocast = trial.base.autocast
        upcast = (
            trial.base.autocast or uses_tf32(input_device(model)) or any(map(is_half_precision, model.parameters()))
        )
        self.job = job = replace(self.job, upcast=bool(upcast))
        trial = Trial(job, case, self.detector.alone) if upcast else trial
        if model.training and trial.base.is_random and trial.moved(trial.observe(seed=1)):
            self._add(case, [check_isolation(trial, Effect(), not self.stop_early, measures_mask=False)])
            self._add(case, [noted("Training mode is random beyond dropout, so the rest ran in eval mode.")])
            set_training(model, False)
            trial = Trial(job, case, self.detector.alone)
        self._judge(trial, self.judge.first(trial))
        return trial

    def _run_required_case(self, case: Case) -> None:
        if not self.is_settled:
            self.detector.on_progress(f"Running {case.name}")
            case = self._collated(case)
            self._add(case, [check_layout(case.batch, case.examples)])
            self._check_case(case)

    def _check_case(self, case: Case) -> None:
        trial = Trial(self.job, case, self._first_trial.alone)
        # Once something differs, later cases can only add a leak.
        is_faulty = self.verdict == "differs"
        self._judge(trial, self.judge.leaks(trial, Effect()) if is_faulty else self.judge.later(trial))

    def _judge(self, trial: Trial, results: Iterator[Result]) -> None:
        has_gradients = False
        for result in results:
            self._add(trial.case, [result])
            has_gradients |= result.check == "gradients"
            if self.stop_early and self.is_settled:
                break
        self.evidence.add_batch(trial, has_gradients)
        self.evidence.loss_scale = (self.judge.loss.kind.scale or "mean") if self.judge.loss.kind else None
        if trial.case.affects_verdict and (self._longest is None or trial.case.tokens > self._longest.tokens):
            self._longest = trial.case

    def _add(self, case: Case, results: Iterable[Result]) -> None:
        for result in results:
            findings = [replace(each, evidence=f"Seen in {case.name}. {each.evidence}") for each in result.findings]
            if findings and not case.affects_verdict:
                result = noted(f"The job goes wrong on {case.name}. None of the rows that were read is like those.")
            self.evidence.results.append(replace(result, findings=findings if case.affects_verdict else []))

    def _halved_until_it_fits(self, run: Callable[[Case], Any], case: Case) -> Any:
        try:
            return run(case)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or (smaller := _halved(case)) is None:
                raise
        release_memory()
        note = f"The memory is too small for {case.name} whole, so {smaller.tokens:,} tokens of it were run."
        self._add(case, [noted(note)])
        return self._halved_until_it_fits(run, smaller)

    def _probe(self, makes_several_rows: bool) -> None:
        probes, row, is_survey = self.probes, self.limits.row, self.detector.jobs > 1
        if not is_survey:
            for case in probes.variations:
                if case.tokens <= max(row, _ALWAYS_TRIED) or not probes.are_made_up:
                    self._try_probe(case)
            for filler in probes.fillers:
                self._try_largest(partial(probes.filled, filler), row)
        # With three neighbours on each side, a long example still has one on each if they are dealt out to three rows.
        self._try_largest(partial(probes.long, on_each_side=3 if makes_several_rows else 1), row)
        for threshold in thresholds(config_of(self.job.model)):
            length = min(threshold.probe_length, self.limits.threshold)
            if self.evidence.reach.get("example_tokens", 0) - 1 <= threshold.length < length:
                self._try_probe(probes.long(length, exactly=True))

    def _try_largest(self, make: Callable[[int], Case | None], tokens: int) -> None:
        """Run the largest case of a kind that the collator and the memory take."""
        while not self._try_probe(make(tokens)) and tokens > SHORT_ROW // 4:
            tokens = max(tokens // 2, SHORT_ROW) if tokens > SHORT_ROW else tokens // 2

    def _try_probe(self, case: Case | None) -> bool:
        """Run a probe. Returns False if the job refuses it or it does not fit, which is no fault."""
        if case is None or self.is_settled:
            return True
        self.detector.on_progress(f"Running {case.name}")
        try:
            case = self._collated(case)
            layout = check_layout(case.batch, case.examples)
            if not (why := self._obstacle(case, layout)):
                self._add(case, [layout])
                self._check_case(case)
                return True
        except NoBackwardPass:
            raise
        except Exception as error:  # a capacity, a context length or the memory is too small for it
            why = f"it raises ({brief(error)})"
            self.evidence.unreached += [case.name] * (case.tokens <= SHORT_ROW)
        self._add(case, [noted(f"Not run, because {why}: {case.name}.")])
        release_memory()
        self._first_trial.observe()  # if this raises too, the probe was not to blame, and the check cannot go on
        return False

    def _obstacle(self, case: Case, layout: Result) -> str | None:
        found, codes = locate(case.batch, case.examples), {fault.code for fault in layout.findings}
        is_too_wide = "example_split" in codes and max(map(len, case.examples)) > found.width
        is_truncated = "tokens_lost" in codes or is_too_wide
        # Real rows show whether anything is truncated that matters. Without them, a row as long as asked for must fit.
        must_fit = max(SHORT_ROW, self.detector.max_length or 0) if self.probes.are_made_up else 0
        if is_truncated and case.tokens > must_fit:
            return "the collator truncates it"
        if len(case.examples) > 8 and found.ids.size > 4 * max(case.tokens, self.limits.row):
            return f"the collator pads it to {found.ids.size:,} tokens"
        return None


def _halved(case: Case) -> Case | None:
    rows = case.rows[: (len(case.rows) + 1) // 2]
    if len(case.rows) == 1 and rows[0].can_be_resized:
        rows = [rows[0].resized(rows[0].tokens // 2 + 1)]
    smaller = replace(case, rows=rows, batch=None)
    return smaller if SHORT_ROW // 4 < smaller.tokens < case.tokens else None


# The checks of one batch.


@dataclass
class BatchChecks:
    """Puts one trial through the checks: labels, logits, isolation, causality, loss and gradients."""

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
        if not trial.located.shares_rows and not is_isolated(trial.job.model):
            yield noted("Each example has a row of its own: this job does not pack.")

        labels = check_labels(trial) if trial.job.has_labels else Result("")
        yield labels
        looks_closely = self.is_thorough or bool(difference)
        measures_mask = self.explains and looks_closely
        leaks = [check_isolation(trial, difference, self.explains, measures_mask, once=not looks_closely)]
        unexplained = difference if leaks[0].passed else Effect()
        leaks += [check_causality(trial, unexplained)] if is_causal and looks_closely else []
        yield from leaks
        logits_are_right = all(result.passed for result in leaks)
        if logits_are_right:
            yield (logits := check_logits(trial, difference, self.explains))
            logits_are_right = logits.passed
        yield from self._training(trial, logits_are_right and labels.passed, with_gradients=True)
        if not known_leak:
            yield Result(
                "control", [finding("blind", "Changing earlier tokens did not move the logits, so no leak could show.")]
            )

    def later(self, trial: Trial) -> Iterator[Result]:
        difference = trial.diff()
        labels = check_labels(trial) if trial.job.has_labels else Result("")
        yield labels
        leaks = list(self.leaks(trial, difference)) if difference else []  # logits that match leave no room for one
        yield from leaks
        if all(result.passed for result in leaks):
            yield (logits := check_logits(trial, difference, self.explains))
            if logits.passed and labels.passed:
                yield from self._training(
                    trial, inputs_are_right=True, with_gradients=self._can_afford_gradients(trial)
                )

    def leaks(self, trial: Trial, difference: Effect) -> Iterator[Result]:
        yield (isolation := check_isolation(trial, difference, self.explains, measures_mask=False))
        if difference and isolation.passed and trial.alone.controls.is_causal:
            yield check_causality(trial, difference)

    def _training(self, trial: Trial, inputs_are_right: bool, with_gradients: bool) -> Iterator[Result]:
        """Check the loss and its gradients. The loss's inputs are the logits and the labels."""
        loss, wanted = self.loss.check(trial, inputs_are_right) if trial.job.has_labels else (Result(""), [])
        yield loss
        if not (inputs_are_right and loss.passed and with_gradients and len(trial.targets.owners)):
            return
        if not trial.base.grad_enabled:
            yield noted("The call switches gradients off, so it has none to compare.")
            return
        yield self._gradients(trial, wanted)

    def _gradients(self, trial: Trial, wanted: list[Sketches]) -> Result:
        kind = self.loss.kind
        if wanted and not isinstance(kind, CustomLoss):
            return check_gradients(trial, loss_of, wanted)
        # A loss of the job's own is compared with itself, so its backward pass is first tried with ours.
        loss, alone = surrogate_loss(trial)
        result = check_gradients(trial, loss, [alone])
        if not wanted or not isinstance(kind, CustomLoss) or not result.passed:
            return result
        if any(
            gradient_has_wrong_sign(single.trial) for example, single in kind.singles(trial).items() if example.targets
        ):
            evidence = "A small step down the gradient raises the loss, and makes the targets less likely."
            return Result("gradients", [finding("gradients_differ", evidence)])
        return check_gradients(trial, loss_of, wanted)

    def _can_afford_gradients(self, trial: Trial) -> bool:
        """Each distinct example is run alone. Where layers run once for each segment, every example costs a pass."""
        model = trial.job.model
        by_segment = is_isolated(model) and explain_model(model).per_segment
        passes = len(trial.examples) if by_segment else len(set(trial.examples))
        return trial.case.tokens <= self.limits.backward and passes <= self.limits.backward_passes


# From results to a report.


@dataclass
class Evidence:
    """The results of an examination, and how far it looked."""

    model: Any
    wanted_row: float = 0  # in tokens: how far the user would like it to look
    results: list[Result] = field(default_factory=list)
    reach: Counter[str] = field(default_factory=Counter)
    unreached: list[str] = field(default_factory=list)
    autocast: torch.dtype | None = None
    loss_scale: str | None = None  # "mean" or "sum", if the loss was explained

    def add_batch(self, trial: Trial, has_gradients: bool) -> None:
        found, is_real = trial.located, trial.case.is_real
        row = int((found.owners.reshape(found.ids.shape) >= 0).sum(1).max())
        longest = max(len(found.intact(index)) for index in range(len(trial.examples)))
        sizes = {"examples": len(trial.examples), "rows": len(found.ids), "tokens": trial.case.tokens}
        self.reach.update(batches=1, real_batches=int(is_real))
        for name, size in {**sizes, "example_tokens": longest, "row_tokens": row}.items():
            self.reach[name] = max(size, self.reach[name])
        if has_gradients:
            self.reach.update(real_gradient_batches=int(is_real))
            self.reach["gradient_row_tokens"] = max(row, self.reach["gradient_row_tokens"])

    def report(self, **more_environment: str) -> Report:
        findings = findings_of(self.results)
        return Report(
            verdict_of(findings),
            findings,
            notes=list(dict.fromkeys(note for result in self.results for note in result.notes)),
            unreached=self._unreached(),
            environment=self._environment() | more_environment,
            measurements=self._measurements(),
            reach=dict(self.reach),
            checks=outcomes(self.results),
        )

    def _measurements(self) -> dict[str, Any]:
        """Each measurement from the first check that has it, failed ones first. The gradient error is the largest."""
        results = sorted(self.results, key=lambda result: result.passed)
        measured = {name: value for result in reversed(results) for name, value in result.measured.items()}
        errors = [result.measured["gradient_error"] for result in results if "gradient_error" in result.measured]
        return measured | ({"gradient_error": max(errors)} if errors else {})

    def _unreached(self) -> list[str]:
        longest = self.reach["example_tokens"]
        unreached = [str(limit) for limit in thresholds(config_of(self.model)) if limit.length >= longest]
        unreached += dict.fromkeys(self.unreached)
        if 0 < self.reach["tokens"] < self.wanted_row:
            unreached.append(f"rows of more than {self.reach['row_tokens']:,} tokens")
        return unreached

    def _environment(self) -> dict[str, str]:
        model, config = self.model, config_of(self.model)
        kernel = str(internals.attention_implementation(config) or "its own")
        if is_isolated(model):
            how = explain_model(model)
            used = [*how.kernels, *["own layers, per segment"] * bool(how.per_segment)]
            kernel = f"isolate ({', '.join(used)}) over {kernel}" if used else kernel
        return {
            "model": getattr(model, "name_or_path", "") or type(model).__name__,
            "architecture": config.model_type or "not from transformers",
            "mode": "train" if model.training else "eval",
            "device": device_name(input_device(model)),
            "dtype": dtype_name(next(embeddings_of(model).parameters()).dtype),
            **({"autocast": dtype_name(self.autocast)} if self.autocast else {}),
            "kernel": kernel,
            "packing": __version__,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "python": platform.python_version(),
        }
