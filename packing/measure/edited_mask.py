"""A packed row whose mask, boundaries, positions or labels were changed by hand.

>>> edit = MaskEdit(flips=frozenset({(2, 0)}))
>>> print(edit.mask(Segments([2, 2])).astype(int))
[[1 0 0 0]
 [1 1 0 0]
 [1 0 1 0]
 [0 0 1 1]]
>>> MaskEdit(shifts=(1,)).moved(Segments([2, 2])).offsets
array([0, 3, 4], dtype=int32)
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ..batch import Batch, Feature, collate
from ..errors import PackingError
from ..segments import IGNORE, Segments


@dataclass(frozen=True)
class MaskEdit:
    """With no argument it is correct packing. The mask, positions and labels all follow a moved boundary."""

    shifts: tuple[int, ...] = ()  # by how many tokens each boundary is moved to the right
    flips: frozenset[tuple[int, int]] = frozenset()  # (query, key) cells that are switched after that
    reset_positions: bool = True
    boundary_labels: bool = True  # the first token after a boundary is no target

    def moved(self, segments: Segments) -> Segments:
        if len(self.shifts) >= len(segments):
            raise PackingError(f"The edit moves {len(self.shifts)} boundaries, and the row has {len(segments) - 1}.")
        offsets = segments.offsets.tolist()
        for boundary, shift in enumerate(self.shifts, 1):
            offsets[boundary] += shift
        if offsets != sorted(set(offsets)):
            raise PackingError("The edit moves a boundary onto or past the next one.")
        return Segments(np.diff(offsets))

    def mask(self, segments: Segments) -> NDArray[np.bool_]:
        mask = self.moved(segments).mask()
        for query, key in self.flips:
            if query == key or not 0 <= min(query, key) <= max(query, key) < segments.total:
                raise PackingError(f"The edit switches cell ({query}, {key}), which is the diagonal or off the mask.")
            mask[query, key] = not mask[query, key]
        return mask

    def collate(self, features: Sequence[Feature], dtype: torch.dtype = torch.float32) -> Batch:
        """`dtype` is that of the additive mask, which must match the model's."""
        segments = Segments([len(feature["input_ids"]) for feature in features])
        moved = self.moved(segments)
        closed = ~torch.from_numpy(self.mask(segments))
        mask = torch.zeros(closed.shape, dtype=dtype).masked_fill(closed, torch.finfo(dtype).min)
        positions = moved.position_ids if self.reset_positions else np.arange(segments.total)
        labels = np.concatenate([feature.get("labels", feature["input_ids"]) for feature in features])
        labels[moved.offsets[:-1] if self.boundary_labels else 0] = IGNORE
        return {
            "input_ids": collate(features)["input_ids"],
            "labels": torch.from_numpy(labels)[None],
            "position_ids": torch.from_numpy(positions)[None],
            "attention_mask": mask[None, None],
            "use_cache": False,
        }

    def faults(self, features: Sequence[Feature]) -> "Faults":
        segments = Segments([len(feature["input_ids"]) for feature in features])
        mask, correct = self.mask(segments), segments.mask()
        labels, correct_labels = self.collate(features)["labels"], collate(features)["labels"]
        return Faults(int((mask & ~correct).sum()), int((correct & ~mask).sum()), int((labels != correct_labels).sum()))


@dataclass(frozen=True)
class Faults:
    """How an edited row departs from correct packing, in counts."""

    opened: int  # cells that show a token another example, or its own future
    closed: int  # cells that the example has when alone
    labels: int
