"""One set-up's examination: which cases it runs, in what order, and what it does when one does not fit."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..devices import is_out_of_memory, release_memory, uses_tf32
from ..errors import brief
from ..models.anatomy import config_of, neftune_strength
from ..models.lending import is_narrow
from ..models.properties import input_device
from ..models.state import set_training, undisturbed, without_dropout
from .checks.layout import check_layout
from .checks.leaks import check_isolation
from .checks.neftune import check_neftune
from .checks.precision import check_precision
from .conclusion import Evidence
from .data.collated import with_additions
from .data.locate import locate
from .data.made_up import MadeUpProbes
from .data.reach import NEAR, limits, thresholds
from .data.real import RealProbes
from .data.rows import Case
from .judge import Judge
from .results import Result, could_not_run, findings_of, noted, verdict_of
from .running.alone import Alone, NoBackwardPass
from .running.observe import Run
from .running.subject import Subject
from .running.trial import Effect, Trial

Progress = Callable[[str], None]
Probes = MadeUpProbes | RealProbes


@dataclass
class Detector:
    """Examines set-ups, and keeps the alone runs that those of one model have in common."""

    max_length: int | None = None
    on_progress: Progress = lambda _: None
    set_ups: int = 1  # several are a survey's recipes, which share the time, and whose collators have no bugs to find
    _alone: dict[tuple, Alone] = field(default_factory=dict)

    def examine(self, subject: Subject, probes: Probes | None = None, *, stop_early: bool = False) -> Evidence:
        """With `stop_early`, it stops at the first finding, and looks for no cause."""
        subject = replace(subject, only_small_gradients=self.set_ups > 1)
        examination = _Examination(self, subject, probes or MadeUpProbes(subject.vocabulary), stop_early)
        with comparable(subject.model) as neftune:
            try:
                examination.run(neftune)
            except Exception as error:  # the user's collator, call or model; what was found so far still stands
                examination.evidence.results.append(could_not_run("run", error))
        return examination.evidence

    def alone(self, subject: Subject, like: Run) -> Alone:
        key = (subject.model, subject.model.training, subject.is_wide, like.autocast, like.from_hidden)
        if key not in self._alone:
            self._alone[key] = Alone(subject, like)
        return self._alone[key]


@contextmanager
def comparable(model: Any) -> Iterator[float | None]:
    """Switch off what is random and leave no trace. Gives the strength that NEFTune had."""
    neftune = neftune_strength(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(undisturbed(model))
        stack.enter_context(without_dropout(model))
        yield neftune


class _Examination:
    def __init__(self, detector: Detector, subject: Subject, probes: Probes, stop_early: bool) -> None:
        self.detector, self.subject, self.probes, self.stop_early = detector, subject, probes, stop_early
        self.limits = limits(subject.model, detector.max_length, subject.capacity, detector.set_ups)
        self.judge = Judge(self.limits, explains=not stop_early, is_thorough=detector.set_ups == 1)
        self.evidence = Evidence(subject.model, self.limits.wanted)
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
        first, *others = self.probes.own
        self._first_trial = trial = self._halved_until_it_fits(self._first, first)
        if neftune and self.subject.model.training:
            self._add(trial.case, [check_neftune(trial, neftune)])
        for case in others:
            self._halved_until_it_fits(self._own, case)
        self._probe(deals_to_rows=trial.found.shares_rows and len(trial.found.ids) > 1)
        if self.subject.is_wide and self.verdict == "exact":
            self.detector.on_progress("Running it in its own precision")
            narrow = replace(self.subject, is_wide=False)
            for case in {id(each): each for each in (trial.case, self._longest) if each}.values():
                has_gradients = case is trial.case and "gradient_row_tokens" in self.evidence.reach
                self._add(case, [check_precision(trial, Trial(narrow, case, self.detector.alone), has_gradients)])

    def _collated(self, case: Case) -> Case:
        batch = case.batch or self.subject.batch(case.rows)
        rows, notes = with_additions(self.subject, case.rows)
        if notes and not self._has_noted_additions:
            self._has_noted_additions = True
            self.evidence.results.append(noted(*notes))
        return replace(case, rows=rows, batch=batch)

    def _first(self, case: Case) -> Trial:
        """It also shows how the set-up runs: its precision, and whether it is random."""
        self.detector.on_progress(f"Running {case.name}, the noise, and a known leak as a control")
        model = self.subject.model
        case = self._collated(case)
        self._add(case, [check_layout(case.batch, case.examples)])
        trial = Trial(replace(self.subject, is_wide=False), case, self.detector.alone)
        self.evidence.autocast = trial.base.autocast
        is_wide = trial.base.autocast or uses_tf32(input_device(model)) or any(map(is_narrow, model.parameters()))
        self.subject = subject = replace(self.subject, is_wide=bool(is_wide))
        trial = Trial(subject, case, self.detector.alone) if is_wide else trial
        if model.training and trial.base.is_random and trial.moved(trial.observe(seed=1)):
            self._add(case, [check_isolation(trial, Effect(), not self.stop_early, with_mask=False)])
            self._add(case, [noted("Training mode is random beyond dropout, so the rest ran in eval mode.")])
            set_training(model, False)
            trial = Trial(subject, case, self.detector.alone)
        self._judge(trial, self.judge.first(trial))
        return trial

    def _own(self, case: Case) -> None:
        if not self.is_settled:
            self.detector.on_progress(f"Running {case.name}")
            case = self._collated(case)
            self._add(case, [check_layout(case.batch, case.examples)])
            self._later(case)

    def _later(self, case: Case) -> None:
        trial = Trial(self.subject, case, self._first_trial.alone)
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
        self.evidence.loss_scale = (self.judge.loss.account.scale or "mean") if self.judge.loss.account else None
        if trial.case.counts and (self._longest is None or trial.case.tokens > self._longest.tokens):
            self._longest = trial.case

    def _add(self, case: Case, results: Iterable[Result]) -> None:
        for result in results:
            findings = [replace(each, evidence=f"Seen in {case.name}. {each.evidence}") for each in result.findings]
            if findings and not case.counts:
                self.evidence.unreached.append(case.name)
                result = noted(f"None of your rows is like these, which go wrong: {case.name}.")
            self.evidence.results.append(replace(result, findings=findings if case.counts else []))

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

    def _probe(self, deals_to_rows: bool) -> None:
        probes, row, is_survey = self.probes, self.limits.row, self.detector.set_ups > 1
        for case in [] if is_survey else [*probes.variations(), *probes.oddities()]:
            if case.tokens <= max(row, NEAR // 2) or isinstance(probes, RealProbes):
                self._optional(case)
        fillers = [probes.many, probes.full] if isinstance(probes, MadeUpProbes) else [probes.full]
        for fill in [] if is_survey else fillers:
            self._largest(fill, row)
        # With three neighbours on each side, a long example still has one on each if they are dealt out to three rows.
        self._largest(partial(probes.long, neighbours=3 if deals_to_rows else 1), row)
        for threshold in thresholds(config_of(self.subject.model)):
            length = min(threshold.probe_length, self.limits.threshold)
            if self.evidence.reach.get("example_tokens", 0) - 1 <= threshold.length < length:
                self._optional(probes.long(length, exactly=True))

    def _largest(self, make: Callable[[int], Case | None], tokens: int) -> None:
        """Run the largest case of a kind that the collator and the memory take."""
        while not self._optional(make(tokens)) and tokens > NEAR // 4:
            tokens = max(tokens // 2, NEAR) if tokens > NEAR else tokens // 2

    def _optional(self, case: Case | None) -> bool:
        """Run a probe, which the set-up may refuse, or which may be too large for it. False if it could not run."""
        if case is None or self.is_settled:
            return True
        self.detector.on_progress(f"Running {case.name}")
        try:
            case = self._collated(case)
            layout = check_layout(case.batch, case.examples)
            if not (why := self._obstacle(case, layout)):
                self._add(case, [layout])
                self._later(case)
                return True
        except NoBackwardPass:
            raise
        except Exception as error:  # a capacity, a context length or the memory is too small for it
            why = f"it raises ({brief(error)})"
            self.evidence.unreached += [case.name] * (case.tokens <= NEAR)
        self._add(case, [noted(f"Not run, because {why}: {case.name}.")])
        release_memory()
        self._first_trial.observe()  # if this raises too, the probe was not to blame, and the check cannot go on
        return False

    def _obstacle(self, case: Case, layout: Result) -> str | None:
        found, codes = locate(case.batch, case.examples), {fault.code for fault in layout.findings}
        is_cut = "tokens_lost" in codes or ("example_split" in codes and max(map(len, case.examples)) > found.width)
        # Real rows show whether anything is cut that matters. Without them, a row as long as asked for must fit.
        must_fit = 0 if isinstance(self.probes, RealProbes) else max(NEAR, self.detector.max_length or 0)
        if is_cut and case.tokens > must_fit:
            return "the collator cuts it"
        if len(case.examples) > 8 and found.ids.size > 4 * max(case.tokens, self.limits.row):
            return f"the collator pads it to {found.ids.size:,} tokens"
        return None


def _halved(case: Case) -> Case | None:
    rows = case.rows[: (len(case.rows) + 1) // 2]
    if len(case.rows) == 1 and rows[0].can_be_resized:
        rows = [rows[0].resized(rows[0].tokens // 2 + 1)]
    smaller = replace(case, rows=rows, batch=None)
    return smaller if NEAR // 4 < smaller.tokens < case.tokens else None
