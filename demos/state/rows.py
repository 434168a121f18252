"""Tokens -> the plan -> the chosen row. Every view of the visitor's examples starts here."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from packing import PackingError, collate, plan_rows
from packing.batch import Feature
from packing.dataset.overflow import OVERFLOWS, Tally, fit
from packing.errors import count, require_choice
from packing.planning import Plan
from packing.planning.prefixes import PrefixTree
from packing.planning.sharing import plan_sharing
from packing.planning.waste import padded_widths
from packing.segments import Segments

from ..checkpoints.checkpoint import chosen
from ..server.hosting import CAPACITY, Hosting
from .examples import Data, data_of
from .settings import Settings, whole


class OverCapacity(PackingError):
    def __init__(self, lengths: np.ndarray, capacity: int) -> None:
        over, longest = np.flatnonzero(lengths > capacity), int(lengths.max())
        others = f", as are {count(len(over) - 1, 'other')}" if len(over) > 1 else ""
        fix = f"Raise the capacity to {longest:,}, or shorten" if longest <= CAPACITY else "Shorten"
        super().__init__(
            f"Example {over[0] + 1} has {lengths[over[0]]:,} tokens and is over the capacity of {capacity:,}{others}. "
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

    @cached_property
    def padded_widths(self) -> np.ndarray:
        """Each segment's slots, if it were padded to the longest of its batch."""
        return padded_widths(self.lengths)

    def feature(self, data: Data, segment: int) -> Feature:
        kept = slice(self.starts[segment], self.starts[segment] + self.lengths[segment])
        return {name: values[kept] for name, values in data.features[self.examples[segment]].items()}

    def numbers(self, row: np.ndarray) -> list[int]:
        """The examples in a row of the plan, counted from 1 as on the page."""
        return (self.examples[row] + 1).tolist()


@dataclass(frozen=True)
class Row:
    data: Data
    packed: Packed
    number: int  # from 1
    features: list[Feature]

    @cached_property
    def examples(self) -> list[int]:
        return self.packed.numbers(self.packed.plan[self.number - 1][: len(self.features)])

    @cached_property
    def segments(self) -> Segments:
        return Segments([len(feature["input_ids"]) for feature in self.features])

    @cached_property
    def tree(self) -> Segments:
        return Segments.sharing([feature["input_ids"] for feature in self.features])

    @cached_property
    def ids(self) -> list[int]:
        return np.concatenate([feature["input_ids"] for feature in self.features]).tolist()

    def to_dict(self) -> dict[str, Any]:
        batch = collate(self.features)
        return {
            "number": self.number,
            "examples": self.examples,
            **{name: batch[name][0].tolist() for name in ("input_ids", "labels", "position_ids", "seq_idx")},
            "tokens": self.data.words(self.ids),
            "captions": self.data.captions(self.ids),
            "eos": self.data.tokenizer.eos_token,
            "titles": [self.data.title(number - 1) for number in self.examples],
            "cu_seqlens": batch["cu_seq_lens_q"].tolist(),
        }


def capacity_of(settings: Settings) -> int:
    return whole("capacity", settings.capacity, 1, CAPACITY)


def capacity_for(tokens: int) -> int:
    """The first power of two that holds them."""
    return 1 << (tokens - 1).bit_length()


def pack(data: Data, capacity: int, settings: Settings) -> Packed:
    require_choice("overflow", settings.overflow, OVERFLOWS)
    options = capacity, settings.choice("strategy"), settings.overflow
    return _packed_sharing(data, *options) if settings.share_prefixes else _packed(data.lengths.tobytes(), *options)


def row_of(settings: Settings, hosting: Hosting) -> Row:
    """A row past the last is the last, as an edit may leave fewer rows."""
    data = data_of(settings, chosen(settings, hosting))
    packed = pack(data, capacity_of(settings), settings)
    number = min(whole("row", settings.row, 1, 10**9), len(packed.plan))
    return Row(data, packed, number, [packed.feature(data, segment) for segment in packed.plan[number - 1]])


@lru_cache(32)
def _packed(lengths_as_bytes: bytes, capacity: int, strategy: str, overflow: str) -> Packed:
    lengths, tally = np.frombuffer(lengths_as_bytes, np.int64), Tally()
    too_long = lengths > capacity
    if (overflow == "error" and too_long.any()) or (overflow == "drop" and too_long.all()):
        raise OverCapacity(lengths, capacity)
    examples, starts, kept = fit(lengths, capacity, overflow, tally)
    plan = plan_rows(kept, capacity, strategy, seed=None)  # unshuffled, so that rows stay put while one types
    return Packed(plan, examples, starts, kept, tally.losses(), int(kept.sum()))


@lru_cache(4)
def _packed_sharing(data: Data, capacity: int, strategy: str, overflow: str) -> Packed:
    plain = _packed(data.lengths.tobytes(), capacity, strategy, overflow)
    tree = PrefixTree.of(plain.feature(data, segment)["input_ids"] for segment in range(len(plain.lengths)))
    plan, distinct_tokens = plan_sharing(tree, capacity, strategy, seed=None)
    return replace(plain, plan=plan, distinct_tokens=distinct_tokens)
