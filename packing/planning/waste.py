"""How many token slots each way of batching spends on a set of lengths."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .bounds import divide_up
from .plan import Plan

WORTH_SHARING = 1.05  # a smaller gain from shared prefixes counts as none


@dataclass(frozen=True)
class Outlook:
    """What packing at one capacity would do. Examples over capacity are counted and left out of the rest."""

    capacity: int
    over_capacity: int
    rows: int
    lower_bound: int
    waste_padded_to_capacity: float
    waste_padded_to_longest: float  # shuffled batches of `batch_size`
    waste_packed: float
    gain_over_capacity: float  # padded slots / real tokens; `collate` does not pad the unused room of a row
    gain_over_longest: float
    steps_padded: int  # per epoch, at `batch_size` examples or rows a step
    steps_packed: int
    examples_per_step: float  # when packed


def outlook(lengths: NDArray[np.integer], plan: Plan, over_capacity: int, batch_size: int, to_longest: int) -> Outlook:
    """`plan` packs `lengths`, which take `to_longest` slots in padded batches."""
    capacity = plan.capacity
    tokens = int(lengths.sum())
    to_capacity = len(lengths) * capacity
    steps = divide_up(len(plan), batch_size)
    return Outlook(
        capacity=capacity,
        over_capacity=over_capacity,
        rows=len(plan),
        lower_bound=plan.lower_bound,
        waste_padded_to_capacity=1 - tokens / to_capacity,
        waste_padded_to_longest=1 - tokens / to_longest,
        waste_packed=1 - plan.efficiency,
        gain_over_capacity=to_capacity / tokens,
        gain_over_longest=to_longest / tokens,
        steps_padded=divide_up(len(lengths), batch_size),
        steps_packed=steps,
        examples_per_step=len(lengths) / steps,
    )


@dataclass(frozen=True)
class Sharing:
    """What `share_prefixes=True` would do at one capacity. Examples over capacity are left out."""

    capacity: int
    rows: int
    distinct_tokens: int  # in all rows together: what `autopack` computes
    gain: float  # tokens / distinct tokens

    @property
    def is_worth_it(self) -> bool:
        return self.gain >= WORTH_SHARING


def summary(
    lengths: NDArray,
    outlooks: list[Outlook],
    batch_size: int,
    read: str,
    tokenizer: str,
    sharings: Sequence[Sharing] = (),
) -> dict[str, Any]:
    """A stored format: add fields freely, and never change or remove one."""
    return {
        "format": "packing-lab/stats",
        "version": 1,
        "read": read,
        "tokenizer": tokenizer,
        **sizes(lengths),
        "batch_size": batch_size,
        "capacities": [asdict(each) for each in outlooks],
        "sharing": [asdict(each) for each in sharings],
    }


def sizes(lengths: NDArray) -> dict[str, Any]:
    percentiles = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    spread = {name: int(np.percentile(lengths, share, method="nearest")) for name, share in percentiles.items()}
    return {"examples": len(lengths), "tokens": int(lengths.sum()), "lengths": spread}


def usual_capacities(longest: int) -> list[int]:
    """Four powers of two, from the first that holds the longest example."""
    first = 1 << max(int(longest) - 1, 1).bit_length()
    return [first << step for step in range(4)]
