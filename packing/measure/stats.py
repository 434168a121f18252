"""What packing would gain on some examples. `packing stats` prints it, and the app's Stats view draws it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import PackingError
from ..dataset.columns import ExampleColumn
from ..dataset.origins import sides_of
from ..dataset.overflow import Tally
from ..dataset.rows import PackSettings, Rows
from ..dataset.source import Source
from ..planning.waste import Outlook, Sharing, outlook, sizes, summary
from .forecast import Forecast, Job, forecast


@dataclass(frozen=True)
class Stats:
    lengths: NDArray[np.int64]
    is_chosen: NDArray[np.bool_]
    outlooks: list[Outlook]  # for each capacity that holds anything
    sharings: list[Sharing]
    job: Forecast
    strategy: str
    overflow: str

    def to_dict(self, read: str, tokenizer: str) -> dict[str, Any]:
        """The stored format `packing-lab/stats`."""
        stored = summary(self.lengths, self.outlooks, self.job.job.batch_size, read, tokenizer, self.sharings)
        sides = {} if self.is_chosen.all() else {"chosen": self.is_chosen, "rejected": ~self.is_chosen}
        by_side = {name: sizes(self.lengths[side]) for name, side in sides.items() if side.any()}
        return stored | {
            "sides": by_side,
            "job": self.job.to_dict(),
            "strategy": self.strategy,
            "overflow": self.overflow,
        }


def stats_of(source: Source, capacities: Sequence[int], job: Job, strategy: str, overflow: str) -> Stats:
    """It counts the rows that `packing pack --seed none` writes."""
    lengths = source.lengths.astype(np.int64)
    if not lengths.any():
        raise PackingError("No example has any token. Check the data, and which answers are taken.")
    outlooks, sharings, is_chosen = [], [], chosen_in(source)
    for capacity in capacities:
        plan, examples, _, kept = Rows(source, PackSettings(capacity, strategy, None, overflow), Tally()).as_written()
        if not len(plan):
            raise PackingError(
                f"No example has a token to train on that fits a capacity of {capacity:,}. "
                f"They have up to {lengths.max():,} tokens."
            )
        padded = int(job.padded_widths(kept, sides_of(is_chosen[examples])).sum())
        outlooks.append(outlook(kept, plan, int((lengths > capacity).sum()), job.batch_size, padded))
        sharings.append(_sharing(source, capacity, overflow))
    return Stats(lengths, is_chosen, outlooks, sharings, forecast_for(source, job), strategy, overflow)


def _sharing(source: Source, capacity: int, overflow: str) -> Sharing:
    settings, tally = PackSettings(capacity, seed=None, overflow=overflow, share_prefixes=True), Tally()
    plan, _, _, kept = Rows(source, settings, tally).as_written()
    return Sharing(capacity, len(plan), tally.distinct_tokens, int(kept.sum()) / tally.distinct_tokens)


def forecast_for(source: Source, job: Job) -> Forecast:
    return forecast(source, job, sides_of(chosen_in(source)))


def chosen_in(source: Source) -> NDArray[np.bool_]:
    column, examples = source.columns.get("chosen"), np.arange(len(source.lengths))
    if not isinstance(column, ExampleColumn):
        return np.ones(len(examples), bool)
    return column.take(examples).to_numpy(zero_copy_only=False)
