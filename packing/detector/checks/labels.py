"""Does the batch ask each token to predict what its example does?"""

import numpy as np

from ...errors import count
from ...segments import IGNORE
from ..catalogue import finding
from ..report import Finding
from ..results import Result, noted
from ..running.trial import Trial
from .accounts import cross_entropy_scale


def check_labels(trial: Trial) -> Result:
    if trial.targets.given is None:
        return noted("The batch has no labels, so what it trains on was read from its loss, if any.")
    is_mended = cross_entropy_scale(trial, "wanted") and not cross_entropy_scale(trial, "given")
    # A shared token has several targets and only one label, so there the loss decides.
    faults = [] if is_mended or trial.found.shares_tokens else _faults(trial, trial.targets.given)
    _, is_causal = trial.alone.controls
    return Result("labels", [fault for fault in faults if is_causal or fault.code != "boundary_target"])


def _faults(trial: Trial, given: np.ndarray) -> list[Finding]:
    slots, targets = trial.targets.wanted
    wanted = np.full_like(given, IGNORE)
    wanted[slots] = targets
    tokens: dict[str, list[tuple[int, int]]] = {}
    for place in np.flatnonzero(given != wanted).tolist():
        if fault := _fault(trial, place, given[place], wanted[place]):
            code, example, position = fault
            tokens.setdefault(code, []).append((example, position))
    findings = [
        finding(code, f"This holds for {count(len(where), 'label')}.", tokens=[t for t in where if t[0] >= 0])
        for code, where in tokens.items()
    ]
    has, should_have = ((each.reshape(trial.found.ids.shape) != IGNORE).any(1) for each in (given, wanted))
    if empty := int((should_have & ~has).sum()):
        findings.append(finding("no_targets", f"This holds for {empty} of {count(len(has), 'row')}."))
    return findings


def _fault(trial: Trial, place: int, given: int, wanted: int) -> tuple[str, int, int] | None:
    """The code for a place with a wrong target, and the example and position of the token that it is about."""
    found, come_shifted = trial.found, trial.targets.come_shifted
    example, position = int(found.owners[place]), int(found.positions[place]) + 1
    if example < 0 or position == len(trial.examples[example]):
        following = int(found.owners[place + 1]) if (place + 1) % found.width else -1
        return ("boundary_target", following, 0) if following >= 0 else ("extra_targets", example, position)
    if found.places[example][position] != place + 1 and not come_shifted:
        return None  # the example is cut here, which the check of the layout reports
    if wanted == IGNORE:
        return "prompt_mask_lost", example, position
    if given == IGNORE and wanted == trial.subject.vocabulary.eos:
        return "eos_masked", example, position
    return "targets_lost", example, position
