"""What becomes of examples that do not fit a row, and the count of all that packing cut or left out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import PackingError, count
from ..segments import ramps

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
    without_targets: int = 0  # segments, kept

    def losses(self) -> str | None:
        """All that a user would not expect, in a sentence or two."""
        gone = count(self.tokens - self.packed_tokens, "token")
        parts = {
            f"left out {count(self.empty, 'empty example')}": self.empty,
            f"truncated {count(self.truncated, 'example')}, cutting {gone}": self.truncated,
            f"dropped {count(self.dropped, 'example')} of {gone}": self.dropped,
            f"split {count(self.split, 'example')}, whose later parts do not see the earlier ones": self.split,
            f"kept {count(self.without_targets, 'segment')} with no target to train on": self.without_targets,
        }
        said = [text for text, number in parts.items() if number]
        return f"Of {count(self.examples, 'example')}, packing {'; '.join(said)}." if said else None


def fit(lengths: NDArray[np.int64], capacity: int, overflow: str, tally: Tally) -> tuple[NDArray, NDArray, NDArray]:
    """The segments to pack: which example each is from, where in it each starts, and its length."""
    over = lengths > capacity
    if overflow == "error" and over.any():
        first = int(over.argmax())
        raise PackingError(
            f"The capacity of {capacity:,} tokens is too small for {count(int(over.sum()), 'example')}, the first at "
            f"index {tally.examples + first} with {lengths[first]:,}. Raise the capacity to {lengths.max():,}, "
            "or set overflow to truncate, split or drop."
        )
    tally.examples += len(lengths)
    tally.tokens += int(lengths.sum())
    tally.empty += int((lengths == 0).sum())
    parts = (lengths > 0).astype(np.int64)
    if overflow == "split":
        parts, tally.split = -(-lengths // capacity), tally.split + int(over.sum())
    elif overflow == "drop":
        parts[over], tally.dropped = 0, tally.dropped + int(over.sum())
    else:
        tally.truncated += int(over.sum())
    example, start = np.repeat(np.arange(len(lengths)), parts), ramps(parts) * capacity
    kept = np.minimum(lengths[example] - start, capacity)
    tally.packed_tokens += int(kept.sum())
    return example, start, kept
