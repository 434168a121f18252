"""One check of one set-up: which cases it runs, in what order, and what it does when one does not fit."""

import gc
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import transformers

from ..errors import PackingError, brief
from ..isolation import explain, is_isolated
from ..models import internals
from ..models.checkpoints import device_name
from ..models.properties import input_device
from ..models.state import undisturbed, without_dropout
from ..version import __version__
from .cases import Case, Example
from .causes.catalogue import finding
from .causes.repair import attempt
from .experiments.alone import Alone
from .experiments.backward import with_something_to_train
from .experiments.gradients import NoBackwardPass
from .experiments.layout import layout_faults
from .experiments.neftune import neftune_at, neftune_faults, neftune_strength
from .judge import Judge
from .locate import locate
from .observe import Run, observe
from .probes import Probes
from .reach import NEAR, limits
from .report import Finding, Report
from .subject import Subject

Progress = Callable[[str], None]


@dataclass
class Detector:
    """Checks set-ups, and keeps the alone runs that those of one model have in common."""

    max_length: int | None = None
    on_progress: Progress = lambda _: None
    thorough: bool = True  # a survey's collators are our own, and need no cases that look for a collator's bugs
    _alone: dict[tuple, Alone] = field(default_factory=dict)

    def check(self, subject: Subject, real: Sequence[Case] = (), *, hasty: bool = False) -> Report:
        """`real` holds the user's own examples. With `hasty`, stop at the first finding, and look for no cause."""
        report = Report()
        with comparable(subject.model) as neftune:
            try:
                _Check(self, subject, real, report, hasty).run(neftune)
            except Exception as error:  # the user's collator, call or model; what was found so far still stands
                report.add([could_not_run(error)])
        report.environment = {**environment(subject.model), **report.environment}
        return report.concluded()

    def alone(self, model: Any, like: Run) -> Alone:
        key = (model, model.training, like.autocast, like.from_hidden)
        if key not in self._alone:
            self._alone[key] = Alone(model, like)
        return self._alone[key]


@contextmanager
def comparable(model: Any) -> Iterator[float | None]:
    """Switch off what is random and leave no trace. Gives the strength that NEFTune had."""
    neftune = neftune_strength(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(undisturbed(model))
        stack.enter_context(without_dropout(model))
        stack.enter_context(neftune_at(model, 0.0))
        stack.enter_context(with_something_to_train(model))
        yield neftune


def could_not_run(error: Exception) -> Finding:
    return finding("cannot_run", in_words(error))


def in_words(error: Exception) -> str:
    if isinstance(error, PackingError):
        return str(error)
    if isinstance(error, NoBackwardPass):
        return f"The backward pass raises an error ({brief(error.__cause__ or error)})."
    if isinstance(error, KeyError):
        return f"The set-up looks for a field {error}, which is not in what it was given."
    return f"The set-up raises an error ({brief(error)})."


class _Check:
    def __init__(self, detector: Detector, subject: Subject, real: Sequence[Case], report: Report, hasty: bool) -> None:
        self.detector, self.subject, self.real, self.report = detector, subject, real, report
        self.probes = Probes(subject.model, subject.eos, subject.prompts, subject.capacity)
        self.limits = limits(subject.model, detector.max_length, subject.capacity)
        self.judge = Judge(subject, self.probes, self.limits, report, hasty=hasty, thorough=detector.thorough)

    def run(self, neftune: float | None) -> None:
        report, model = self.report, self.subject.model
        report.unreached = [str(threshold) for threshold in self.judge.thresholds]
        first, *real = [self.probes.short, *self.real] if self.subject.takes_probes else self.real
        self.detector.on_progress(f"Running {first.name}, the noise, and a known leak as a control")
        trial = self.judge.run_first(first, self.detector.alone)
        self._first_batch = trial.batch
        if neftune and model.training:
            report.add(neftune_faults(trial, neftune))
        for case in real:
            self._real_case(case)
        if self.subject.takes_probes:
            self._other_probes(deals_to_rows=trial.found.shares_rows and len(trial.found.ids) > 1)
        self._say_how_far()
        if not report.findings and not report.measurements["control_gap"]:
            report.add([finding("blind", "A naive packed row, the known leak that serves as a control, showed none.")])

    def _real_case(self, case: Case) -> None:
        """A batch that is too large is halved until it fits."""
        if self.judge.is_settled and (self.judge.hasty or "impact" in self.report.measurements):
            return
        self.detector.on_progress(f"Running {case.name}")
        smaller = _halved(case)
        if case.batch is None and smaller and self._outgrows_the_collator(case):
            return self._real_case(smaller)
        batch = self.subject.batch(case.examples) if case.batch is None else case.batch
        self.judge.add(case, layout_faults(batch, case.examples))
        try:
            return self.judge.run(case, batch)
        except (torch.OutOfMemoryError, MemoryError):
            if smaller is None:
                raise
        _free_memory()
        self.report.note(f"The memory is too small for {case.name} whole, so {smaller.tokens:,} tokens of it were run.")
        return self._real_case(smaller)

    def _outgrows_the_collator(self, case: Case) -> bool:
        """We chose how many of the user's examples go together. That is no fault if the longest fits by itself."""

        def fits(examples: list[Example]) -> bool:
            faults = attempt(lambda: layout_faults(self.subject.batch(examples), examples))
            return faults is not None and all(fault.code != "tokens_lost" for fault in faults)

        must_fit = case.tokens <= (self.detector.max_length or 0)
        return not must_fit and not fits(case.examples) and fits([max(case.examples, key=len)])

    def _other_probes(self, deals_to_rows: bool) -> None:
        probes, row = self.probes, self.limits.row
        for case in probes.small_cases() if self.detector.thorough else ():
            self._optional(case)
        examples = [example for case in self.real for example in case.examples]
        turns = self._unusual(probes.conversation_case(), [probes.eos in example.ids[:-1] for example in examples])
        self._unusual(probes.unfinished_case(), [example.ids[-1] != probes.eos for example in examples])
        if (aligned := probes.aligned_case()).tokens <= row:
            self._optional(aligned)
        if self.detector.thorough:
            self._largest(partial(probes.many_case, turns=turns), row)
        neighbours = 3 if deals_to_rows else 1
        self._largest(partial(probes.long_case, turns=turns, neighbours=neighbours), row)
        for threshold in self.judge.thresholds:
            length = min(threshold.probe_length, self.limits.threshold)
            if threshold.length < length and threshold.length >= self.report.reach.get("example_tokens", 0) - 1:
                self._optional(probes.long_case(length + 18))

    def _unusual(self, case: Case, real_alike: list[bool]) -> bool:
        """A fault that only this case shows does not count if there are real examples, and none is like it.

        Returns whether later probes may be unusual in this way too: it ran without a fault, and one would count.
        """
        before = list(self.report.findings), self.judge.logits_differ
        ran = self._optional(case)
        counts = any(real_alike) or not real_alike
        new = [found for found in self.report.findings if found not in before[0]]
        if new and not counts:
            self.report.findings, self.judge.logits_differ = before
            self.report.unreached.append(case.name)
            self.report.note(f"None of your examples that ran is like these, and they would go wrong: {case.name}.")
        return ran and counts and not new

    def _largest(self, make: Callable[[int], Case], tokens: int) -> None:
        """Run the largest case of a kind that the collator and the memory take."""
        while not self._optional(make(tokens)) and tokens > NEAR // 4:
            tokens = max(tokens // 2, NEAR) if tokens > NEAR else tokens // 2

    def _optional(self, case: Case) -> bool:
        """Run a case that the set-up may refuse, or that may be too large for it. Returns whether it ran."""
        if self.judge.is_settled:
            return True
        self.detector.on_progress(f"Running {case.name}")
        try:
            batch = self.subject.batch(case.examples)
            faults = layout_faults(batch, case.examples)
            if obstacle := self._obstacle(case, batch, faults):
                self.report.note(f"Not run, because {obstacle}: {case.name}.")
                return False
            self.judge.add(case, faults)
            self.judge.run(case, batch)
            return True
        except NoBackwardPass:
            raise
        except Exception as error:  # a capacity, a context length or the memory is too small for it
            self.report.note(f"Not run, because it raises ({brief(error)}): {case.name}.")
            if case.tokens <= NEAR:
                self.report.unreached.append(case.name)
        _free_memory()
        # If what ran before now raises too, the case was not to blame, and the check cannot go on.
        observe(self.subject, self._first_batch)
        return False

    def _obstacle(self, case: Case, batch: Any, faults: list[Finding]) -> str | None:
        found = locate(batch, case.examples)
        codes = {fault.code for fault in faults}
        is_cut = "tokens_lost" in codes or ("example_split" in codes and max(map(len, case.examples)) > found.width)
        # Real examples show whether anything is cut that matters. Without them, a row as long as asked for must fit.
        must_fit = 0 if self.real else max(NEAR, self.detector.max_length or 0)
        if is_cut and case.tokens > must_fit:
            return "the collator cuts it"
        if len(case.examples) > 8 and found.ids.size > 4 * max(case.tokens, self.limits.row):
            return f"the collator pads it to {found.ids.size:,} tokens"
        return None

    def _say_how_far(self) -> None:
        report = self.report
        longest = report.reach.get("example_tokens", 0)
        crossed = {str(threshold) for threshold in self.judge.thresholds if threshold.length < longest}
        report.unreached = [limit for limit in report.unreached if limit not in crossed]
        if self.probes.eos is None and self.subject.token_loss:
            report.note(
                "The model names no EOS, so the probes have none. Pass eos_token_id to check how it is handled."
            )
        if report.reach.get("tokens", 0) < self.limits.wanted and "row_tokens" in report.reach:
            report.unreached.append(f"rows of more than {report.reach['row_tokens']:,} tokens")


def _halved(case: Case) -> Case | None:
    examples = case.examples[: (len(case.examples) + 1) // 2]
    if len(case.examples) == 1:
        examples = [examples[0].shortened(len(examples[0]) // 2 + 1)]
    smaller = replace(case, examples=examples, batch=None)
    return smaller if NEAR // 4 < smaller.tokens < case.tokens else None


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def environment(model: Any) -> dict[str, str]:
    kernel = str(internals.attention_implementation(model.config))
    if is_isolated(model):
        kernel = f"isolate ({', '.join(explain(model).kernels) or 'own layers, per segment'}) over {kernel}"
    return {
        "model": getattr(model, "name_or_path", "") or type(model).__name__,
        "architecture": model.config.model_type,
        "mode": "train" if model.training else "eval",
        "device": device_name(input_device(model)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "kernel": kernel,
        "packing": __version__,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "python": platform.python_version(),
    }
