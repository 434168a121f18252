"""One check of one set-up, from the first probe to the verdict."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from .. import __version__
from ..errors import brief
from ..isolation import explain, is_isolated
from ..models.checkpoints import device_name
from ..models.properties import context_length, input_device
from ..models.state import preserved, set_training, undisturbed, without_dropout
from .causes.catalogue import finding
from .causes.leaks import explain_difference, explain_leak
from .experiments.labels import audit_labels, audit_layout
from .experiments.logits import Effect, Reference, Trial, errors
from .locate import locate
from .probes import FAR, SHORT, Probe, Probes, Threshold, affordable_length, thresholds
from .report import Finding, Report, worst
from .subject import Subject


@dataclass
class Examiner:
    """Examines set-ups of one model, and keeps the alone runs that they have in common."""

    max_length: int | None = None
    on_progress: Callable[[str], None] = lambda _: None
    _references: dict[tuple, tuple[Reference, Effect]] = field(default_factory=dict)

    def examine(self, subject: Subject, *, hasty: bool = False) -> Report:
        """With `hasty`, stop at the first finding."""
        report = Report()
        with undisturbed(subject.model), without_dropout(subject.model), torch.inference_mode(False):
            try:
                _Examination(self, subject, report, hasty).run()
            except Exception as error:  # the user's collator, call or model; what was found so far still stands
                report.findings.append(finding("cannot_run", brief(error).rstrip(".") + "."))
        report.environment = {**_environment(subject.model), **report.environment}
        report.verdict = worst({found.verdict for found in report.findings})
        return report

    def reference(self, subject: Subject, probes: Probes, short: list[Probe], like: Any) -> tuple[Reference, Effect]:
        key = (subject.model.training, like.autocast, like.from_hidden, probes.eos)
        if key not in self._references:
            self.on_progress("Measuring the noise, and a known leak as a control")
            reference = Reference(subject.model, probes, like, short)
            self._references[key] = reference, reference.control(short)
        return self._references[key]


class _Examination:
    def __init__(self, examiner: Examiner, subject: Subject, report: Report, hasty: bool) -> None:
        self.examiner, self.subject, self.report, self.hasty = examiner, subject, report, hasty
        self.probes = Probes(subject.model, subject.eos, subject.prompts)
        self.limits = thresholds(subject.model.config)

    def run(self) -> None:
        subject, report, say = self.subject, self.report, self.examiner.on_progress
        short = self.probes.make([min(length, subject.longest or length) for length in SHORT])
        report.unreached = [str(limit) for limit in self.limits]
        batch = subject.batch(short)
        self._add(audit_layout(batch, locate(batch, short), short))
        first = subject.run(batch)
        if first.autocast:
            report.environment["autocast"] = str(first.autocast).removeprefix("torch.")
        random = subject.model.training and errors(subject.run(batch, seed=1).logits, first.logits).max() > 1e-5
        with preserved(subject.model):
            if random:  # swaps are reseeded and can stay in training mode; comparisons with alone cannot
                set_training(subject.model, False)
                report.notes.append("Training mode is random beyond dropout, so logits were compared in eval mode.")
            self.reference, control = self.examiner.reference(subject, self.probes, short, first)
            trial = Trial(subject, short, self.reference, batch)
            difference = trial.diff()
            say("Auditing labels and loss")
            self._add(audit_labels(trial, report.notes))
        report.measurements = {
            "noise": self.reference.noise,
            "tolerance": self.reference.tolerance,
            "control_gap": control.gap,
            "gap": difference.gap,
            "probe_lengths": [len(probe["input_ids"]) for probe in short],
            "layers": difference.layers,
        }
        if self.hasty and (report.findings or difference):
            return self._add([] if report.findings else [finding("logits_differ", "")])

        say("Swapping each example's tokens")
        leaked = self._swaps(Trial(subject, short, self.reference, batch) if random else trial)
        if difference and not leaked:
            self._add([explain_difference(trial, difference, self.limits)])
        if not trial.found.shares_rows:
            report.notes.append("The collator gave each example a row of its own: this set-up does not pack.")
        self._crossed(max(report.measurements["probe_lengths"]) - 1)
        if not leaked and not (self.hasty and report.findings):
            with preserved(subject.model):
                if random:
                    set_training(subject.model, False)
                self._long_probes(bool(difference))
        if not report.findings and not control:
            self._add(
                [finding("blind", "A naive packed row, the known leak that serves as a control, showed no leak.")]
            )
        elif not report.findings and self.reference.tolerance > 1:
            self._add(
                [
                    finding(
                        "blind", f"Correct runs differ by {self.reference.noise:.0%} of the logits' spread. Try fp32."
                    )
                ]
            )

    def _swaps(self, trial: Trial) -> bool:
        count = len(trial.probes)
        effects = [trial.swap([source]) for source in range(count)]
        self.report.measurements["influence"] = [  # [source][target]: the largest change of a logit
            [effect.by_example[e] if e in {example for example, _ in effect.tokens} else 0.0 for e in range(count)]
            for effect in effects
        ]
        leaking = [source for source in range(count) if effects[source]]
        if leaking:
            source = min(leaking, key=lambda example: trial.found.places[example].max())
            self._add(explain_leak(trial, [source], effects[source]))
        future = trial.swap_endings(1)
        if future:
            evidence = f"Replacing an example's second half moved the logits of its first by up to {future.gap:.3g}."
            self._add([finding("future_tokens", evidence, future.first_layer(), future.tokens)])
        return bool(leaking or future)

    def _long_probes(self, differs: bool) -> None:
        """Cross each threshold with one long example between two short ones."""
        subject, model = self.subject, self.subject.model
        context = context_length(model.config) or 10**9
        most = min(self.examiner.max_length or affordable_length(model), subject.longest or 10**9)
        far = Threshold(max(min(FAR, most - 50, (context - 20) * 3 // 4 - 16), 1), "far", "distance")
        reached = 0
        for limit in sorted([*self.limits, far]):
            length = min(limit.probe_length, most, 10**9 if limit.kind == "rope" else context)
            if length <= max(limit.length, max(SHORT)) or limit.probe_length <= reached:
                continue
            self.examiner.on_progress(f"Probing with an example of {length:,} tokens")
            probes = self.probes.make([9, length, 11])
            try:
                batch = subject.batch(probes)
                faults = audit_layout(batch, locate(batch, probes), probes)
                trial = None if faults and limit.kind != "far" else Trial(subject, probes, self.reference, batch)
            except Exception as error:  # a capacity, a context length or the memory is too small for it
                self.report.notes.append(f"A probe of {length:,} tokens could not run ({brief(error)}).")
                return
            if trial is None:
                self.report.notes.append(f"The collator cuts an example of {length:,} tokens.")
                return
            self._add(faults)
            reached = length
            self._crossed(0 if faults else length)
            # The first and the last example are as far apart as the row allows; one is swapped with the long one.
            difference = trial.diff()
            for sources in ([0, 1], [1, 2]) if difference or limit.kind == "far" else ():
                if effect := trial.swap(sources):
                    return self._add(explain_leak(trial, sources, effect))
            if difference and not differs:
                differs = True
                self._add([explain_difference(trial, difference, self.limits)])

    def _crossed(self, length: int) -> None:
        crossed = {str(limit) for limit in self.limits if limit.length < length}
        self.report.unreached = [limit for limit in self.report.unreached if limit not in crossed]

    def _add(self, findings: list[Finding]) -> None:
        known = {found.code for found in self.report.findings}
        self.report.findings += [found for found in findings if found.code not in known]
        self.report.findings.sort(key=lambda found: found.verdict != "leaks")


def _environment(model: Any) -> dict[str, str]:
    kernel = str(model.config._attn_implementation)
    if is_isolated(model):
        isolation = explain(model)
        kernel = f"isolate ({', '.join(isolation.kernels) or 'own layers, per segment'}) over {kernel}"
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
