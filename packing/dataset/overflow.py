"""What becomes of examples that do not fit a row, and the count of all that packing cut or left out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..core.errors import PackingError, Remedy, count
from ..core.segments import ramps
from .origins import Origins

OVERFLOWS = ("error", "truncate", "split", "drop")


@dataclass
class Tally:
    examples: int = 0
    tokens: int = 0
    rows: int = 0
    packed_tokens: int = 0
    empty: int = 0  # examples, left out
    truncated: int = 0
    split: int = 0
    dropped: int = 0
    dropped_with_their_pairs: int = 0  # of those, the ones that fit, but whose pair has a side that does not
    without_targets: int = 0  # segments, kept
    rows_without_targets: int = 0  # left out
    tokens_without_targets: int = 0  # in those rows
    distinct_tokens: int = 0  # what counts against the capacity: `packed_tokens`, unless prefixes are shared

    def leave_out_rows(self, segment_lengths: list[list[int]], distinct_tokens: int) -> None:
        """Take rows with no target out of the counts of what was packed."""
        tokens = sum(map(sum, segment_lengths))
        self.rows_without_targets += len(segment_lengths)
        self.tokens_without_targets += tokens
        self.without_targets -= sum(map(len, segment_lengths))
        self.packed_tokens -= tokens
        self.distinct_tokens -= distinct_tokens

    def losses(self) -> str | None:
        """A sentence on everything that was cut, left out or has no target. None if there is nothing to say."""
        cut = count(self.tokens - self.packed_tokens - self.tokens_without_targets, "token")
        said = []
        if self.empty:
            said.append(f"left out {count(self.empty, 'empty example')}")
        if self.truncated:
            said.append(f"truncated {count(self.truncated, 'example')}, cutting {cut}")
        if self.dropped:
            said.append(f"dropped {count(self.dropped, 'example')} of {cut}")
        if self.dropped_with_their_pairs:
            said[-1] += f" ({self.dropped_with_their_pairs:,} of them fit, but a preference pair goes whole)"
        if self.split:
            said.append(f"split {count(self.split, 'example')}, whose later parts do not see the earlier ones")
        if self.without_targets:
            said.append(f"kept {count(self.without_targets, 'segment')} with no target to train on")
        if self.rows_without_targets:
            rows, tokens = count(self.rows_without_targets, "row"), count(self.tokens_without_targets, "token")
            said.append(f"left out {rows} of {tokens} with no target at all, as the loss of such a row is 0 / 0")
        return f"Of {count(self.examples, 'example')}, packing {'; '.join(said)}." if said else None


def fit(
    lengths: NDArray[np.integer], capacity: int, overflow: str, tally: Tally, origins: Origins | None = None
) -> tuple[NDArray, NDArray, NDArray]:
    """The segments to pack: which example each is from, where in it each starts, and its length."""
    over = np.flatnonzero(lengths > capacity)
    if overflow == "error" and len(over):
        place = f"index {tally.examples + over[0]}"
        if origins is not None and origins.numbers is not None:
            place = f"{origins.unit} {origins.numbers[over[0]]}"
        raise PackingError(
            f"The capacity of {capacity:,} tokens is too small for {count(len(over), 'example')}, the first at "
            f"{place} with {lengths[over[0]]:,}. Raise the capacity to {lengths.max():,}.",
            Remedy("overflow", when="To truncate, split or drop what is too long"),
        )
    empty = len(lengths) - int(np.count_nonzero(lengths))
    tally.examples += len(lengths)
    tally.tokens += int(lengths.sum())
    tally.empty += empty

    example: NDArray = np.arange(len(lengths), dtype=np.int32 if len(lengths) < 2**31 else np.int64)
    start: NDArray = np.broadcast_to(np.int64(0), len(lengths))  # takes no memory
    if overflow == "split" and len(over):
        tally.split += len(over)
        parts = -(-lengths // capacity)
        example, start = np.repeat(example, parts), ramps(parts) * capacity
        lengths = np.minimum(lengths[example] - start, capacity)
    elif empty or len(over):
        kept = lengths > 0
        if overflow == "drop":
            with_pairs = over if origins is None else origins.with_their_pairs(over)
            tally.dropped += len(with_pairs)
            tally.dropped_with_their_pairs += len(with_pairs) - len(over)
            over = with_pairs
            kept[over] = False
        else:
            tally.truncated += len(over)
        example, lengths = example[kept], np.minimum(lengths[kept], capacity)
        start = start[: len(example)]
    tally.packed_tokens += int(lengths.sum())
    return example, start, lengths
