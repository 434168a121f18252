"""Checking a batch's tokens, offsets, labels and loss against the examples that went into it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ...errors import count
from ...segments import IGNORE
from ..causes.catalogue import finding
from ..locate import Located
from ..probes import Probe
from ..report import Finding
from .logits import Trial


def audit_layout(batch: Mapping[str, Any], found: Located, probes: list[Probe]) -> list[Finding]:
    """Is every token there, each example in one piece, and do the offsets say so?"""
    findings = []
    # A collator that shifts the labels itself has no use for the last token as an input.
    spare = _labels(batch, found)[1] or "shift_labels" in batch
    lost = [(e, p) for e, at in enumerate(found.places) for p in np.flatnonzero(at[: len(at) - spare] < 0).tolist()]
    if lost:
        total = sum(len(probe["input_ids"]) for probe in probes)
        findings.append(finding("tokens_lost", f"{len(lost):,} of {total:,} probe tokens are missing.", tokens=lost))
    split = [
        (example, len(found.intact(example)))
        for example, places in enumerate(found.places)
        if len(set((places[places >= 0] // found.width).tolist())) > 1
    ]
    if split:
        findings.append(finding("example_split", f"This happened to {count(len(split), 'probe')}.", tokens=split))
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens"):
        if batch.get(name) is not None and not findings:
            offsets = torch.as_tensor(batch[name]).flatten().tolist()
            starts = sorted(int(places[0]) for places in found.places)
            inside = {place for places in found.places for place in places[1:].tolist()}
            if offsets[-1] != found.ids.size or set(starts) - set(offsets) or inside & set(offsets):
                evidence = f"{name} is {offsets}; the examples start at {starts} in {found.ids.size} tokens."
                findings.append(finding("offsets", evidence))
    return findings


def audit_labels(trial: Trial, notes: list[str]) -> list[Finding]:
    found, probes = trial.found, trial.probes
    targets, shifted = _labels(trial.batch, found)
    if targets is None:
        notes.append("The batch has no labels, so labels and loss were not checked.")
        return []
    wanted = _wanted(trial)
    faults: dict[str, list[tuple[int, int]]] = {}
    owners = found.owners
    for place in np.flatnonzero(targets != wanted).tolist():
        example, following = int(owners[place]), int(owners[place + 1]) if (place + 1) % found.width else -1
        position = int(np.flatnonzero(found.places[example] == place)[0]) + 1 if example >= 0 else 0
        inside = example >= 0 and position < len(probes[example]["input_ids"])
        if inside and found.places[example][position] != place + 1 and (targets[place] == IGNORE or not shifted):
            continue  # cut or split, which `audit_layout` reports
        if not inside:
            code = "boundary_target" if following >= 0 else "extra_targets"
            example, position = (following, 0) if following >= 0 else (example, position)
        elif wanted[place] == IGNORE:
            code = "prompt_mask_lost"
        else:
            is_eos = targets[place] == IGNORE and wanted[place] == trial.reference.probes.eos
            code = "eos_masked" if is_eos else "targets_lost"
        faults.setdefault(code, []).append((example, position))
    findings = [
        finding(
            code,
            f"{count(len(tokens), 'label')} of the probes' batch show it.",
            tokens=[t for t in tokens if t[0] >= 0],
        )
        for code, tokens in faults.items()
    ]
    rows = zip(targets.reshape(found.ids.shape), owners.reshape(found.ids.shape), strict=True)
    if empty := sum((labels == IGNORE).all() and (row >= 0).any() for labels, row in rows):
        findings.append(finding("no_targets", f"{empty} of the batch's {len(found.ids)} rows have none."))
    return findings + _audit_loss(trial, targets, shifted, notes)


def _labels(batch: Mapping[str, Any], found: Located) -> tuple[np.ndarray | None, bool]:
    """What each place is meant to predict, and whether `labels` came shifted already."""
    given = batch.get("shift_labels") if batch.get("shift_labels") is not None else batch.get("labels")
    if not torch.is_tensor(given) or given.numel() != found.ids.size:
        return None, False
    labels = given.cpu().numpy().reshape(found.ids.shape)
    if batch.get("shift_labels") is not None:
        return labels.ravel(), False
    if (labels[:, :-1] == found.ids[:, 1:]).sum() > (labels == found.ids).sum():
        return labels.ravel(), True
    return _shift(labels), False


def _shift(labels: np.ndarray) -> np.ndarray:
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE).ravel()


def _wanted(trial: Trial) -> np.ndarray:
    wanted = np.full(trial.found.ids.size, IGNORE)
    for places, probe in zip(trial.found.places, trial.probes, strict=True):
        present = places[:-1] >= 0
        wanted[places[:-1][present]] = np.array(probe["labels"][1:])[present]
    return wanted


def _audit_loss(trial: Trial, targets: np.ndarray, shifted: bool, notes: list[str]) -> list[Finding]:
    """Compare the returned loss with what the call's own logits give, so that a leak cannot blur it."""
    run, shape = trial.base, trial.found.ids.shape
    if run.loss is None:
        notes.append("The forward call returns no loss, so only the labels were checked, not their use.")
        return []

    def by_token(labels: np.ndarray) -> np.ndarray:
        return functional.cross_entropy(run.logits, torch.from_numpy(labels).long(), reduction="none").numpy()

    def mean(labels: np.ndarray) -> float:
        return float(by_token(labels).sum() / max((labels != IGNORE).sum(), 1))

    expected = mean(targets)
    if trial.subject.equal_examples:
        expected = float(
            np.mean([mean(np.where(trial.found.owners == e, targets, IGNORE)) for e in range(len(trial.probes))])
        )
    elif (items := run.inputs.get("num_items_in_batch")) is not None:
        expected = float(by_token(targets).sum() / float(items))
    weight = getattr(trial.subject.model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    loss = run.loss - weight * (run.aux_loss or 0.0)
    close = 1e-4 if trial.reference.tolerance < 1e-3 else 5e-3
    if run.aux_loss:
        notes.append("The experts' auxiliary loss is taken over the whole batch, and was left out of the comparison.")

    tokens = np.where(_shift(np.roll(targets.reshape(shape), 2, 1)) != IGNORE, trial.found.ids.ravel(), IGNORE)
    code, wrong = ("double_shift", _shift(targets.reshape(shape))) if shifted else ("no_shift", tokens)
    evidence = f"The loss is {run.loss:.4f}; from the same logits it should be {expected:.4f}."
    if abs(loss - mean(wrong)) < abs(loss - expected) and math.isclose(loss, mean(wrong), rel_tol=close):
        return [finding(code, evidence)]
    if any(math.isclose(value, expected, rel_tol=close) for value in (loss, run.loss)):
        return []
    if (own := _own_loss_alone(trial)) is not None and not shifted:
        if math.isclose(loss, own, rel_tol=10 * close):
            notes.append("The loss is not plain cross-entropy, but it matches the same loss on the examples alone.")
            return []
        if trial.diff():
            return []  # the logits are wrong already, so this comparison says nothing about the loss
    return [finding("loss_weighting", evidence)]


def _own_loss_alone(trial: Trial) -> float | None:
    """The set-up's own loss on one example at a time, weighted by targets: for label smoothing, z-loss and such."""
    weight = getattr(trial.subject.model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    runs = [trial.subject.run(trial.subject.batch([probe])) for probe in trial.probes]
    losses = [run.loss - weight * (run.aux_loss or 0.0) for run in runs if run.loss is not None]
    weights = [sum(label != IGNORE for label in probe["labels"][1:]) for probe in trial.probes]
    return float(np.average(losses, weights=weights)) if len(losses) == len(weights) else None
