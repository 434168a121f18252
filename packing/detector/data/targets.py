"""What each slot of a batch should predict, and what the batch's own labels say."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...segments import IGNORE
from .locate import Located, labels_name
from .rows import Example


class BatchTargets:
    """A set of targets is (2, n): slots of the flattened batch, and a token that each is to predict."""

    def __init__(self, batch: Mapping[str, Any], found: Located, examples: list[Example]) -> None:
        self._found, self._examples = found, examples
        self.wanted, self.owners = self._of([example.labels for example in examples])

        self.given: NDArray | None = None  # for each slot; None if the batch has no labels that we can read
        self.name = labels_name(batch, found.ids.size)
        self.come_shifted = self.name == "shift_labels"
        if self.name is not None:
            labels = batch[self.name].cpu().numpy().reshape(found.ids.shape)
            labels = np.where(labels < 0, IGNORE, labels)
            self.come_shifted |= bool((labels[:, :-1] == found.ids[:, 1:]).sum() > (labels == found.ids).sum())
            self.given = labels.ravel() if self.come_shifted else _shifted(labels)

    @property
    def readings(self) -> dict[str, NDArray]:
        """The targets that a loss might use: the right ones, the batch's, and under each finding's code a wrong one."""
        readings = {"wanted": self.wanted, "prompt_mask_lost": self._of([each.ids for each in self._examples])[0]}
        if self.given is None:
            return readings
        rows = self.given.reshape(self._found.ids.shape)
        mistake = {"double_shift": _shifted(rows)} if self.come_shifted else {"no_shift": np.roll(rows, 1, 1).ravel()}
        for name, tokens in {"given": self.given, **mistake}.items():
            readings[name] = np.stack([np.flatnonzero(tokens != IGNORE), tokens[tokens != IGNORE]])
        return readings

    def _of(self, labels: list[tuple[int, ...]]) -> tuple[NDArray, NDArray]:
        """The targets, and the example of each. A slot that several examples share has one for each of them."""
        parts = []
        for index, (places, own) in enumerate(zip(self._found.places, labels, strict=True)):
            part = np.stack([places[:-1], np.array(own[1:], np.int64), np.full(len(places) - 1, index)])
            parts.append(part[:, (part[0] >= 0) & (part[1] != IGNORE)])
        joined = np.concatenate(parts, 1)
        return joined[:2], joined[2]


def _shifted(labels: NDArray) -> NDArray:
    return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE).ravel()
