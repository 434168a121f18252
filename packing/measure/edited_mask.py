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
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.batch import additive_mask
from ..core.errors import PackingError, brief, count
from ..core.labels import Feature
from ..core.segments import IGNORE, Segments
from ..models.devices import input_device, raise_if_out_of_memory
from ..models.experiments import preserved
from ..reference import Answer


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

    def row(self, features: Sequence[Feature]) -> "HandMadeRow":
        segments = Segments([len(feature["input_ids"]) for feature in features])
        moved = self.moved(segments)
        positions = moved.position_ids if self.reset_positions else np.arange(segments.total)
        labels = np.concatenate([feature.get("labels", feature["input_ids"]) for feature in features])
        labels[moved.offsets[:-1] if self.boundary_labels else 0] = IGNORE
        tokens = np.concatenate([feature["input_ids"] for feature in features])
        return HandMadeRow(tokens, self.mask(segments), positions, labels)


@dataclass(frozen=True)
class HandMadeRow:
    tokens: NDArray  # (T,)
    mask: NDArray[np.bool_]  # (T, T)
    positions: NDArray  # (T,)
    labels: NDArray  # (T,)

    @torch.no_grad()
    def logits(self, model: Any) -> Tensor:
        """(T, vocabulary)."""
        ids, positions = (
            torch.tensor(each, device=input_device(model))[None] for each in (self.tokens, self.positions)
        )
        mask = additive_mask(torch.tensor(self.mask, device=ids.device), model.dtype)[None, None]
        try:
            with preserved(model):
                return model(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False).logits[0]
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise PackingError(
                f"This model does not take a mask made by hand ({brief(error)}). Choose another."
            ) from None

    def faults(self, right: "HandMadeRow", own: NDArray[np.bool_] | None = None) -> "Faults":
        """`own` is the right mask without its window. The first label is never a target, so it cannot be wrong."""
        own = right.mask if own is None else own
        opened, closed, too_far = self.mask & ~own, right.mask & ~self.mask, self.mask & own & ~right.mask
        labels = (self.labels != right.labels)[1:]
        return Faults(int(opened.sum()), int(closed.sum()), int(labels.sum()), int(too_far.sum()))


@dataclass(frozen=True)
class Faults:
    """How a row departs from correct packing, in counts."""

    opened: int  # cells that show a token what it does not see alone
    closed: int  # cells that the example has when alone
    labels: int
    too_far: int = 0  # cells of a token's own example that lie past its window

    def verdict(self, logits: Answer) -> tuple[str, str]:
        """One of the detector's verdicts, and its reason. `logits` says whether they are those of the run alone."""
        opened = f"Tokens can read what they never see alone, through {count(self.opened, 'cell')}"
        if logits == Answer.DIFFERENT and self.opened:
            return "leaks", f"{opened}."
        if logits == Answer.DIFFERENT and self.too_far:
            return "differs", f"No example reads another, but {count(self.too_far, 'cell')} reach past the window."
        if logits == Answer.DIFFERENT and self.closed:
            return "differs", f"The examples lack {count(self.closed, 'cell')} that they have alone."
        if logits == Answer.DIFFERENT:
            return "differs", "The mask is right, but this model's logits depend on more, such as the position ids."
        if self.opened:
            return "inconclusive", f"{opened}, but here the effect is lost in rounding."
        if self.labels:
            return "differs", f"No logit stands out, but the loss has {count(self.labels, 'wrong label')}."
        if logits == Answer.CANNOT_TELL:
            return "inconclusive", "In this precision, the model's own rounding could hide a fault."
        return "exact", "Every example gets the logits and labels that it gets alone."
