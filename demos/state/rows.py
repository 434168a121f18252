"""Tokens -> the plan -> the chosen row. Every view of the visitor's examples starts here."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from packing import PackingError, collate
from packing.batch import Feature
from packing.dataset.overflow import OVERFLOWS, Tally
from packing.dataset.rows import PackSettings, Rows
from packing.errors import count, require_choice
from packing.planning import Plan
from packing.planning.waste import padded_widths
from packing.segments import Segments

from ..checkpoints.checkpoint import chosen
from ..server.hosting import CAPACITY, Hosting
from .examples import Data, data_of
from .settings import Settings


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
class Packed:
    """The plan, and the segments that it indexes: whole examples, or what is kept of those that are too long."""

    plan: Plan
    examples: np.ndarray  # for each segment, the index of its example
    starts: np.ndarray  # where in the example it starts
    lengths: np.ndarray
    left_out: str | None  # a sentence on what was dropped or cut
    distinct_tokens: int  # in all rows together; fewer than the tokens only if prefixes are shared
    records: np.ndarray  # for each segment, the number of its record in the source

    @cached_property
    def padded_widths(self) -> np.ndarray:
        """Each segment's slots, if it were padded to the longest of its batch."""
        return padded_widths(self.lengths)

    def feature(self, data: Data, segment: int) -> Feature:
        kept = slice(self.starts[segment], self.starts[segment] + self.lengths[segment])
        return {name: values[kept] for name, values in data.features[self.examples[segment]].items()}

    def numbers(self, row: np.ndarray) -> list[int]:
        """The examples in a row of the plan, numbered as in their source."""
        return self.records[row].tolist()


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
            "tokens": self.data.words(self.ids),
            "captions": self.data.captions(self.ids),
            "eos": self.data.tokenizer.eos_token,
            "titles": self.titles,
            "cu_seqlens": batch["cu_seq_lens_q"].tolist(),
            "places": self.places,
        }


def capacity_of(settings: Settings, data: Data) -> int:
    """A blank one fits the examples: two of the longest, and so most often several."""
    if settings.capacity in (None, ""):
        return min(capacity_for(2 * int(data.lengths.max())), CAPACITY)
    return settings.number("capacity")


def capacity_for(tokens: int) -> int:
    """The first power of two that holds them."""
    return 1 << (tokens - 1).bit_length()


def pack(data: Data, capacity: int, settings: Settings) -> Packed:
    require_choice("overflow", settings.overflow, OVERFLOWS)
    # With no seed the rows are not shuffled, so that they stay put while one types.
    return _packed(
        data, PackSettings(capacity, settings.choice("strategy"), None, settings.overflow, settings.share_prefixes)
    )


def row_of(settings: Settings, hosting: Hosting) -> Row:
    """A row past the last is the last, as an edit may leave fewer rows."""
    data = data_of(settings, chosen(settings, hosting))
    packed = pack(data, capacity_of(settings, data), settings)
    number = min(settings.number("row"), len(packed.plan))
    return Row(data, packed, number, [packed.feature(data, segment) for segment in packed.plan[number - 1]])


@lru_cache(8)
def _packed(data: Data, settings: PackSettings) -> Packed:
    """Just what `packing pack` writes."""
    tally = Tally()
    if settings.overflow == "error" and (data.lengths > settings.capacity).any():
        raise OverCapacity(data, settings.capacity)
    plan, examples, starts, lengths = Rows(data.source, settings, tally).as_written()
    if not len(plan) and (data.lengths > settings.capacity).any():
        raise OverCapacity(data, settings.capacity)
    if not len(plan):
        raise PackingError("No example has a token to train on, so there is no row. Check the answers and the labels.")
    numbers = np.array([data.numbers[example] for example in examples])
    return Packed(plan, examples, starts, lengths, tally.losses(), tally.distinct_tokens, numbers)
