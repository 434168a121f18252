"""Does the batch ask each token to predict what its example does?"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...errors import count
from ...segments import IGNORE
from ..cases import Example
from ..causes.catalogue import finding
from ..locate import Located
from ..report import Finding


class Targets:
    """What each place of the flattened batch is to predict: as `given` by the batch, and as `wanted`."""

    def __init__(self, batch: Mapping[str, Any], found: Located, examples: list[Example]) -> None:
        self.found, self.examples = found, examples
        self.wanted = np.full(found.ids.size, IGNORE)
        for places, example in zip(found.places, examples, strict=True):
            present = places[:-1] >= 0
            self.wanted[places[:-1][present]] = np.array(example.labels[1:], np.int64)[present]

        self.given: np.ndarray | None = None
        self.come_shifted = batch.get("shift_labels") is not None
        self.labels_come_shifted = False  # under the name `labels`, which a model's own loss shifts again
        tensor = batch["shift_labels"] if self.come_shifted else batch.get("labels")
        if torch.is_tensor(tensor) and tensor.numel() == found.ids.size:
            labels = tensor.cpu().numpy().reshape(found.ids.shape)
            if not self.come_shifted:
                like_next = (labels[:, :-1] == found.ids[:, 1:]).sum()
                self.come_shifted = self.labels_come_shifted = bool(like_next > (labels == found.ids).sum())
            self.given = labels.ravel() if self.come_shifted else _shifted(labels)

    @property
    def readings(self) -> dict[str, np.ndarray]:
        """The targets that a loss might use: the examples', the batch's, and the batch's with a wrong shift."""
        if self.given is None:
            return {"wanted": self.wanted, "given": self.wanted}
        rows = self.given.reshape(self.found.ids.shape)
        if self.labels_come_shifted:
            return {"wanted": self.wanted, "given": self.given, "double_shift": _shifted(rows)}
        return {"wanted": self.wanted, "given": self.given, "no_shift": np.roll(rows, 1, axis=1).ravel()}

    def faults(self, eos: int | None) -> list[Finding]:
        if self.given is None or self.found.shares_tokens:  # a shared token has several targets, and only one label
            return []
        tokens: dict[str, list[tuple[int, int]]] = {}
        for place in np.flatnonzero(self.given != self.wanted).tolist():
            if fault := self._fault(place, self.given[place], eos):
                code, example, position = fault
                tokens.setdefault(code, []).append((example, position))
        findings = [
            finding(code, f"This holds for {count(len(where), 'label')}.", tokens=[t for t in where if t[0] >= 0])
            for code, where in tokens.items()
        ]
        given, wanted = (targets.reshape(self.found.ids.shape) != IGNORE for targets in (self.given, self.wanted))
        if empty := int((wanted.any(1) & ~given.any(1)).sum()):
            findings.append(finding("no_targets", f"This holds for {empty} of {count(len(given), 'row')}."))
        return findings

    def _fault(self, place: int, target: int, eos: int | None) -> tuple[str, int, int] | None:
        """The code for a place with a wrong target, and the example and position of the token that it is about."""
        found = self.found
        example, position = int(found.owners[place]), int(found.positions[place]) + 1
        if example < 0 or position == len(self.examples[example]):
            following = int(found.owners[place + 1]) if (place + 1) % found.width else -1
            return ("boundary_target", following, 0) if following >= 0 else ("extra_targets", example, position)
        is_cut = found.places[example][position] != place + 1
        if is_cut and (target == IGNORE or not self.come_shifted):
            return None  # which `layout_faults` reports
        if self.wanted[place] == IGNORE:
            return "prompt_mask_lost", example, position
        if target == IGNORE and self.wanted[place] == eos:
            return "eos_masked", example, position
        return "targets_lost", example, position


def _shifted(labels: np.ndarray) -> np.ndarray:
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE).ravel()
