"""One check of one set-up: each case goes through the experiments, and their findings decide the verdict."""

import gc
import platform
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from .. import __version__
from ..errors import PackingError, brief
from ..isolation import explain, is_isolated
from ..models import internals
from ..models.checkpoints import device_name
from ..models.properties import input_device
from ..models.state import set_training, undisturbed, without_dropout
from ..recipes import RECIPES
from ..reference import Answer
from .cases import Case
from .causes.catalogue import finding
from .causes.differences import explain_difference
from .causes.leaks import explain_leak
from .experiments.alone import Alone
from .experiments.backward import with_something_to_train
from .experiments.gradients import NoBackwardPass
from .experiments.impact import measure_impact
from .experiments.labels import Targets
from .experiments.layout import layout_faults
from .experiments.loss import LossExperiments
from .experiments.neftune import neftune_at, neftune_faults, neftune_strength
from .experiments.trial import Effect, Trial
from .locate import locate
from .observe import Run, observe
from .probes import Probes
from .reach import NEAR, limits, thresholds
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
        self.detector, self.subject, self.real, self.report, self.hasty = detector, subject, real, report, hasty
        self.probes = Probes(subject.model, subject.eos, subject.prompts, subject.capacity)
        self.limits = limits(subject.model, detector.max_length, subject.capacity)
        self.thresholds = thresholds(subject.model.config)
        self.logits_differ = False

    def run(self, neftune: float | None) -> None:
        report = self.report
        report.unreached = [str(threshold) for threshold in self.thresholds]
        real = list(self.real)
        first = self._first_trial(self.probes.short if self.subject.takes_probes else real.pop(0))
        if neftune and self.subject.model.training:
            report.add(neftune_faults(first, neftune))
        for case in real:
            self._real_case(case)
        if self.subject.takes_probes:
            self._other_probes()
        self._say_how_far()
        if not report.findings and not report.measurements["control_gap"]:
            report.add([finding("blind", "A naive packed row, the known leak that serves as a control, showed none.")])

    @property
    def _is_settled(self) -> bool:
        """Whether no further probe could change the verdict."""
        verdicts = {found.verdict for found in self.report.findings}
        return bool(verdicts) if self.hasty else "leaks" in verdicts

    def _first_trial(self, case: Case) -> Trial:
        """The first case also shows how the set-up runs: its precision, its noise, and its kind of loss."""
        subject, report, model = self.subject, self.report, self.subject.model
        self.detector.on_progress("Measuring the noise, and a known leak as a control")
        batch = subject.batch(case.examples) if case.batch is None else case.batch
        self._add(case, self._layout_faults(case, batch))
        like = observe(subject, batch)
        if like.autocast:
            report.environment["autocast"] = str(like.autocast).removeprefix("torch.")
        self.alone = self.detector.alone(model, like)
        trial = self._trial(case, batch)
        if model.training and trial.moved(observe(subject, batch, seed=1)):
            self._add(case, self._leaks(trial, self._halves(trial)))  # a swap is reseeded, and needs no alone run
            set_training(model, False)
            report.note("Training mode is random beyond dropout, so the rest was compared in eval mode.")
            self.alone = self.detector.alone(model, like)
            trial = self._trial(case, batch)

        difference = trial.diff(lazily=False)
        report.measurements = {
            "noise": float(difference.comparison.noise.max()),
            "tolerance": float(difference.comparison.tolerance.max()),
            "control_gap": self._control(),
            "gap": difference.gap,
            "probe_lengths": [len(example) for example in case.examples],
            "layers": difference.layers,
        }
        self.is_causal = self._is_causal()
        if not self.is_causal:
            report.note("The model is bidirectional even alone, so seeing its own later tokens is no leak.")
        if not trial.found.shares_rows and subject.token_loss and not is_isolated(model):
            report.note("The collator gave each example a row of its own: this set-up does not pack.")
        self.losses = LossExperiments(trial, report.note, self.is_causal) if subject.token_loss else None
        self._judge(trial, difference, is_first=True)
        return trial

    def _real_case(self, case: Case) -> None:
        """A batch that is too large for the memory is halved until it fits."""
        if self._is_settled and (self.hasty or "impact" in self.report.measurements):
            return
        self.detector.on_progress(f"Running {case.name}")
        batch = self.subject.batch(case.examples) if case.batch is None else case.batch
        self._add(case, self._layout_faults(case, batch))
        try:
            return self._judge(self._trial(case, batch))
        except (torch.OutOfMemoryError, MemoryError):
            if (smaller := _halved(case)) is None:
                raise
        _free_memory()
        self.report.note(f"The memory is too small for {case.name} whole, so {smaller.tokens:,} tokens of it were run.")
        return self._real_case(smaller)

    def _other_probes(self) -> None:
        probes, row = self.probes, self.limits.row
        for case in probes.small_cases() if self.detector.thorough else ():
            self._optional(case)
        examples = [example for case in self.real for example in case.examples]
        self._unusual(probes.conversation_case(), [probes.eos in example.ids[:-1] for example in examples])
        self._unusual(probes.unfinished_case(), [example.ids[-1] != probes.eos for example in examples])
        if (aligned := probes.aligned_case()).tokens <= row:
            self._optional(aligned)
        if self.detector.thorough:
            self._largest(probes.many_case, row)
        self._largest(probes.long_case, row)
        for threshold in self.thresholds:
            length = min(threshold.probe_length, self.limits.threshold)
            if threshold.length < length and threshold.length >= self.report.reach.get("example_tokens", 0) - 1:
                self._optional(probes.long_case(length + 18))

    def _unusual(self, case: Case, real_alike: list[bool]) -> None:
        """A fault that only this case shows does not count if there are real examples, and none is like it."""
        before = list(self.report.findings), self.logits_differ
        self._optional(case)
        new = [found for found in self.report.findings if found not in before[0]]
        if new and real_alike and not any(real_alike):
            self.report.findings, self.logits_differ = before
            self.report.unreached.append(case.name)
            self.report.note(f"None of your examples that ran is like these, and they would go wrong: {case.name}.")

    def _largest(self, make: Callable[[int], Case], tokens: int) -> None:
        """Run the largest case of a kind that the collator and the memory take."""
        while not self._optional(make(tokens)) and tokens > NEAR // 4:
            tokens = max(tokens // 2, NEAR) if tokens > NEAR else tokens // 2

    def _optional(self, case: Case) -> bool:
        """Run a case that the set-up may refuse, or that may be too large for it. Returns whether it ran."""
        if self._is_settled:
            return True
        self.detector.on_progress(f"Running {case.name}")
        try:
            batch = self.subject.batch(case.examples)
            faults = self._layout_faults(case, batch)
            if obstacle := self._obstacle(case, batch, faults):
                self.report.note(f"Not run, because {obstacle}: {case.name}.")
                return False
            self._add(case, faults)
            self._judge(self._trial(case, batch))
            return True
        except NoBackwardPass:
            raise
        except Exception as error:  # a capacity, a context length or the memory is too small for it
            self.report.note(f"Not run, because it raises ({brief(error)}): {case.name}.")
            if case.tokens <= NEAR:
                self.report.unreached.append(case.name)
        _free_memory()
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

    def _judge(self, trial: Trial, difference: Effect | None = None, is_first: bool = False) -> None:
        case, report = trial.case, self.report
        if case.real and "impact" not in report.measurements and trial.base.token_losses and not self.hasty:
            report.measurements["impact"] = measure_impact(trial)
        if self._is_settled and not is_first:
            return
        if self.subject.token_loss and (is_first or not report.findings):
            faults = trial.targets.faults(self.probes.eos)
            if faults and self.losses and self.losses.mends_labels(trial):
                faults = []
            self._add(case, [fault for fault in faults if self.is_causal or fault.code != "boundary_target"])
            if trial.targets.given is None:
                report.note("The batch has no labels, so labels were not checked.")
        if difference is None:
            difference = Effect() if self.logits_differ else trial.diff()
        if self.hasty and (difference or report.findings):
            return self._add(case, [] if report.findings else [finding("logits_differ", "")])

        leaks = self._first_leaks(trial, difference) if is_first else self._later_leaks(trial, difference)
        self._add(case, leaks)
        if difference and not leaks:
            self._add(case, [explain_difference(trial, difference, self.thresholds)])
        self.logits_differ = self.logits_differ or bool(difference or leaks)
        if difference.cannot_tell:
            self._blind(case, "logits", difference.comparison.noise)
        self._record_reach(trial)
        if self.losses:
            self._judge_loss(trial, self.losses, is_first)

    def _judge_loss(self, trial: Trial, losses: LossExperiments, is_first: bool) -> None:
        case, report = trial.case, self.report
        wrong_shift = losses.wrong_shift(trial) if is_first else []
        self._add(case, wrong_shift)
        if wrong_shift or (report.findings and not is_first):
            return
        is_first_real = case.real and self.detector.thorough and not report.reach.get("real_gradient_batches")
        affordable = is_first or is_first_real or self._backward_cost(case) <= self.limits.backward
        before = len(losses.gradients)
        self._add(case, losses.faults(trial, logits_right=not report.findings, with_gradients=affordable))
        for compared in losses.gradients[before:]:
            if compared.comparison.answer is Answer.CANNOT_TELL:
                self._blind(case, "gradients", compared.comparison.noise)
            report.measurements["gradient_error"] = max(compared.error, report.measurements.get("gradient_error", 0))
        if losses.gradients[before:]:
            report.reached(gradient_row_tokens=_longest_row(trial))
            report.reach["real_gradient_batches"] = report.reach.get("real_gradient_batches", 0) + case.real

    def _backward_cost(self, case: Case) -> int:
        """Each distinct example is run alone. Where layers run once for each segment, every example costs a pass."""
        model = self.subject.model
        by_segment = is_isolated(model) and explain(model).per_segment
        passes = len(case.examples) if by_segment else len(set(case.examples))
        return case.tokens + self.limits.call * passes

    def _first_leaks(self, trial: Trial, difference: Effect) -> list[Finding]:
        """Swap each example in turn, which shows who influences whom."""
        size = len(trial.examples)
        if trial.case.real:
            return self._leaks(trial, self._halves(trial)) or self._future(trial, difference)
        self.detector.on_progress("Swapping each example's tokens")
        effects = [trial.swap([source]) for source in range(size)]
        influence = [[0.0] * size for _ in range(size)]  # [source][target]: the largest change of a logit
        for source, effect in enumerate(effects):
            for target, _ in effect.tokens:
                influence[source][target] = effect.by_example[target]
        self.report.measurements["influence"] = influence
        leaking = [source for source in range(size) if effects[source]]
        earliest = min(leaking, key=lambda source: trial.found.places[source].max(), default=None)
        leaks = [] if earliest is None else explain_leak(trial, [earliest], effects[earliest])
        return leaks + self._future(trial, difference)

    def _later_leaks(self, trial: Trial, difference: Effect) -> list[Finding]:
        """In fp32, logits that match leave no room for a leak. In half precision only a swap is sharp enough."""
        if not (difference or self.logits_differ or self.alone.is_coarse):
            return []
        groups = self._halves(trial)
        if difference and len(trial.examples) > 1:
            groups.insert(0, set(range(len(trial.examples))) - {difference.tokens[0][0]})
        return self._leaks(trial, groups) or (self._future(trial, difference) if difference else [])

    def _halves(self, trial: Trial) -> list[Collection[int]]:
        """Examples to swap together, so that neighbours and the two ends of the batch are each told apart."""
        size = len(trial.examples)
        groups = dict.fromkeys([range(0, size, 2), range(1, size, 2), range(size - 1)])
        return [group for group in groups if 0 < len(group) < size]

    def _leaks(self, trial: Trial, groups: list[Collection[int]]) -> list[Finding]:
        for sources in groups:
            if effect := trial.swap(sources):
                return [finding("leak", "")] if self.hasty else explain_leak(trial, sources, effect)
        return []

    def _future(self, trial: Trial, difference: Effect) -> list[Finding]:
        longest = max(range(len(trial.examples)), key=lambda index: len(trial.found.intact(index)))
        cuts = [(longest, len(trial.found.intact(longest)) // 2)]
        cuts += [(example, position + 1) for example, position in difference.tokens[:1]]
        for example, start in cuts if self.is_causal else ():
            if effect := trial.swap_ending(example, start):
                evidence = f"Replacing the end of example {example + 1} moved its earlier logits by {effect.gap:.3g}."
                return [finding("future_tokens", evidence, effect.first_layer(), effect.tokens)]
        return []

    def _control(self) -> float:
        """How far a known leak moves the logits. If the swap cannot see that one, it can see none."""
        if self.alone.control_gap is None:
            examples = self.probes.short.examples[:2]
            batch = RECIPES["naive"].collate([example.feature() for example in examples])
            effect = Trial(self.alone.plain, Case("", examples), self.alone, self.probes, batch).swap([0])
            self.alone.control_gap = effect.gap if effect else 0.0
        return self.alone.control_gap

    def _is_causal(self) -> bool:
        if self.alone.is_causal is None:
            case = Case("", [self.probes.short.examples[1]])
            trial = Trial(self.alone.plain, case, self.alone, self.probes)
            self.alone.is_causal = not trial.swap_ending(0, case.tokens // 2)
        return self.alone.is_causal

    def _trial(self, case: Case, batch: Any) -> Trial:
        return Trial(self.subject, case, self.alone, self.probes, batch)

    def _layout_faults(self, case: Case, batch: Any) -> list[Finding]:
        found = locate(batch, case.examples)
        return layout_faults(batch, found, Targets(batch, found, case.examples))

    def _blind(self, case: Case, what: str, noise: Any) -> None:
        typical = float(torch.as_tensor(noise).median())
        self._add(case, [finding("blind", f"Correct runs differ by {typical:.0%} in their {what}. Check in fp32.")])

    def _add(self, case: Case, findings: list[Finding]) -> None:
        self.report.add([replace(found, evidence=f"Seen in {case.name}. {found.evidence}") for found in findings])

    def _record_reach(self, trial: Trial) -> None:
        reach = self.report.reach
        reach["batches"] = reach.get("batches", 0) + 1
        reach["real_batches"] = reach.get("real_batches", 0) + trial.case.real
        longest = max(len(trial.found.intact(index)) for index in range(len(trial.examples)))
        sizes = {"examples": len(trial.examples), "rows": len(trial.found.ids)}
        self.report.reached(**sizes, example_tokens=longest, row_tokens=_longest_row(trial), tokens=trial.case.tokens)

    def _say_how_far(self) -> None:
        report = self.report
        longest = report.reach.get("example_tokens", 0)
        crossed = {str(threshold) for threshold in self.thresholds if threshold.length < longest}
        report.unreached = [limit for limit in report.unreached if limit not in crossed]
        if self.probes.eos is None and self.subject.token_loss:
            report.note(
                "The model names no EOS, so the probes have none. Pass eos_token_id to check how it is handled."
            )
        if report.reach.get("tokens", 0) < self.limits.wanted and "row_tokens" in report.reach:
            report.unreached.append(f"rows of more than {report.reach['row_tokens']:,} tokens")


def _longest_row(trial: Trial) -> int:
    return int((trial.found.owners.reshape(trial.found.ids.shape) >= 0).sum(1).max())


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
