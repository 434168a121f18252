"""Tokens -> the plan -> the chosen row. Every view of the visitor's examples starts here."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from packing.lab import Feature, Packed, PackingError, Segments, collate, count

from ..checkpoints.checkpoint import Checkpoint, chosen
from ..checkpoints.inspecting import context_of
from ..server.forgetting import forgettable
from ..server.hosting import CAPACITY, Hosting
from ..state.settings import Settings
from .examples import Data, data_of

_USUAL_CAPACITY = 2048


class OverCapacity(PackingError):
    def __init__(self, data: Data, capacity: int) -> None:
        lengths = data.lengths
        over, longest = np.flatnonzero(lengths > capacity), int(lengths.max())
        others = f", as are {count(len(over) - 1, 'other')}" if len(over) > 1 else ""
        fix = f"Raise the capacity to {longest:,}, or shorten" if longest <= CAPACITY else "Shorten"
        super().__init__(
            f"{data.title(over[0])} has {lengths[over[0]]:,} tokens and is over the capacity of {capacity:,}{others}. "
            f"{fix} what is too long."
        )
        self.longest = longest


@dataclass(frozen=True)
class Row:
    data: Data
    packed: Packed
    number: int  # from 1
    features: list[Feature]
    places: list[int] | None = None  # of its tokens in the whole row, if it is shortened

    @property
    def segment_indices(self) -> np.ndarray:
        return self.packed.plan[self.number - 1][: len(self.features)]

    @cached_property
    def examples(self) -> list[int]:
        return self.packed.numbers(self.segment_indices)

    @cached_property
    def titles(self) -> list[str]:
        return [self.data.title(self.packed.examples[segment]) for segment in self.segment_indices]

    @cached_property
    def segments(self) -> Segments:
        return Segments([len(feature["input_ids"]) for feature in self.features])

    @cached_property
    def tree(self) -> Segments:
        return Segments.sharing([feature["input_ids"] for feature in self.features])

    @cached_property
    def ids(self) -> list[int]:
        return np.concatenate([feature["input_ids"] for feature in self.features]).tolist()

    def index_of(self, place: int | None) -> int | None:
        """Of the token that has this place in the whole row. None if it is not among these."""
        places = self.places or range(self.segments.total)
        return places.index(place) if place is not None and place in places else None

    def to_dict(self) -> dict[str, Any]:
        batch = collate(self.features)
        return {
            "number": self.number,
            "examples": self.examples,
            **{name: batch[name][0].tolist() for name in ("input_ids", "labels", "position_ids", "seq_idx")},
            "tokens": self.data.table.words(self.ids),
            "captions": self.data.table.captions(self.ids),
            "eos": self.data.table.decode([self.data.table.eos_token_id or 0]),
            "titles": self.titles,
            "cu_seqlens": batch["cu_seq_lens_q"].tolist(),
            "places": self.places,
        }


def capacity_of(settings: Settings, data: Data, checkpoint: Checkpoint) -> int:
    """A blank one holds a few typical examples together, and all but the rare giant."""
    if settings.capacity in (None, ""):
        typical, long = np.percentile(data.lengths, [50, 99], method="higher").tolist()
        return min(
            capacity_for(max(long, 2 * typical, min(4 * typical, _USUAL_CAPACITY))),
            context_of(checkpoint) or CAPACITY,
            CAPACITY,
        )
    return settings.number("capacity")


def capacity_for(tokens: int) -> int:
    """The first power of two that holds them."""
    return 1 << (tokens - 1).bit_length()


def row_of(settings: Settings, hosting: Hosting) -> Row:
    """A row past the last is the last, as an edit may leave fewer rows."""
    checkpoint = chosen(settings, hosting)
    data = data_of(settings, checkpoint)
    # "error" is no choice of the page, but the endpoints use it.
    options = settings.choice("strategy"), settings.overflow, settings.share_prefixes
    packed = _packed(data, capacity_of(settings, data, checkpoint), *options)
    number = min(settings.number("row"), len(packed.plan))
    return Row(data, packed, number, [packed.feature(data, segment) for segment in packed.plan[number - 1]])


@forgettable(8)
def _packed(data: Data, capacity: int, strategy: str, overflow: str, share_prefixes: bool) -> Packed:
    """The rows are not shuffled, so that they stay put while one types."""
    is_over = (data.lengths > capacity).any()
    if overflow == "error" and is_over:
        raise OverCapacity(data, capacity)
    packed = data.packed(capacity, strategy, overflow, share_prefixes)
    if not len(packed.plan) and is_over:
        raise OverCapacity(data, capacity)
    if not len(packed.plan):
        raise PackingError("No example has a token to train on, so there is no row. Check the answers and the labels.")
    return packed
