"""Moving tensors between the batch's shape, (B, T), and the row of the tokens that are computed, (1, N)."""

import numpy as np
from torch import Tensor

from ...batch.contents import Contents
from ...segments import Segments
from ..indexing import Index


class Layout:
    """In the batch's shape, padding repeats the nearest real token of its row.

    So a head that reads a row's first or last slot gets the example's first or last token, on whichever side the
    padding is.
    """

    def __init__(self, contents: Contents, segments: Segments) -> None:
        self.shape = contents.shape
        self.computes_every_slot = segments.distinct == contents.size
        self._computed_slots = Index(contents.slots[segments.distinct_tokens])

        slots, width = np.arange(contents.size), contents.shape[1]
        real_before = np.maximum(np.searchsorted(contents.slots, slots, "right") - 1, 0)
        real_after = np.minimum(np.searchsorted(contents.slots, slots, "left"), len(contents.slots) - 1)
        is_in_same_row = contents.slots[real_before] // width == slots // width
        nearest_real = np.where(is_in_same_row, real_before, real_after)
        self.sources = Index(segments.sources[nearest_real])  # for each slot, the computed token that fills it

    def to_row(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """(B, T) at `axis` -> (1, N)."""
        flat = tensor.flatten(axis, axis + 1)
        return (flat if self.computes_every_slot else self._computed_slots.pick(flat, axis)).unsqueeze(axis)

    def to_slots(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """N at `axis` -> B * T."""
        return tensor if self.computes_every_slot else self.sources.repeat(tensor, axis)

    def to_batch(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """(1, N) at `axis` -> (B, T)."""
        return self.to_slots(tensor.squeeze(axis), axis).unflatten(axis, self.shape)
