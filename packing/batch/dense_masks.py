"""What a caller's own 4D attention mask says about padding and boundaries."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import PackingError
from ..segments import Segments

_BLOCKED = -1e3  # a score that is lowered by this much gets no attention


class MaskCrossesBoundaries(PackingError):
    """The batch marks a boundary that its own 4D mask leaves open."""


def holds_flags(mask: Tensor) -> bool:
    """Whether it says "allowed" with 1 and "blocked" with 0. An additive mask has 0 and a very negative number."""
    return not mask.requires_grad and bool(((mask == 0) | (mask == 1)).all() & mask.any())


def additive(flags: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(flags, dtype=dtype).masked_fill(flags == 0, torch.finfo(dtype).min)


def allowed_by(mask: Tensor) -> Tensor:
    """(B, H, T, T) -> (B, T, T): true where some head may attend."""
    return (mask > _BLOCKED if mask.is_floating_point() else mask != 0).any(1)


@dataclass(frozen=True)
class DenseMask:
    mask: Tensor  # as given, with one entry for each row of the batch
    real: NDArray[np.bool_]  # (B, T): the token may see itself, which padding may not
    blocks: NDArray[np.int64]  # (B, T): numbers the blocks along the diagonal, between which nothing is allowed

    @classmethod
    def read(cls, mask: Any, shape: tuple[int, int]) -> "DenseMask | None":
        rows, width = shape
        if not torch.is_tensor(mask) or mask.ndim != 4 or mask.shape[2:] != (width, width):
            return None
        mask = mask.expand(rows, -1, -1, -1)
        allowed = allowed_by(mask)
        real = allowed.diagonal(dim1=1, dim2=2)
        linked = (allowed | allowed.mT) & real[:, :, None] & real[:, None, :]
        index = torch.arange(width, device=mask.device)
        earliest = torch.where(real, linked.byte().argmax(2), width)  # the first token that each is linked with
        earliest_from_here = earliest.flip(1).cummin(1).values.flip(1)
        starts = earliest_from_here >= index
        return cls(mask, real.cpu().numpy(), starts.cumsum(1).cpu().numpy())

    def own_masks(self, segments: Segments, slots: NDArray) -> list[Tensor] | None:
        """Each example's block of the mask, or None if all of them are plainly causal."""
        numbers = self.blocks.ravel()[slots]
        rows, columns = np.divmod(slots, self.real.shape[1])
        later = segments.offsets[1:-1]
        if ((numbers[later] == numbers[later - 1]) & (rows[later] == rows[later - 1])).any():
            raise MaskCrossesBoundaries(
                "The batch marks boundaries between examples, but its 4D attention_mask lets tokens see across them. "
                "Remove the mask, or close those cells. An additive mask holds 0 and a very negative number."
            )
        own = []
        for place in segments.slices:
            index = torch.from_numpy(columns[place]).to(self.mask.device)
            own.append(self.mask[rows[place.start]][None, :, index[:, None], index])
        return None if all(map(_is_plainly_causal, own)) else own


def _is_plainly_causal(block: Tensor) -> bool:
    causal = torch.ones(block.shape[2:], dtype=torch.bool, device=block.device).tril()
    if block.is_floating_point():
        return bool(torch.where(causal, block == 0, block <= _BLOCKED).all())
    return bool(((block != 0) == causal).all())
