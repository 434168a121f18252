"""The first batches of a trainer's own loader, each with the dataset's rows that went into it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from ..errors import PackingError
from ..models import internals, sharding
from ..models.state import reseed

_BATCHES = 2
IN_THIS_PROCESS = {
    "num_workers": 0,
    "persistent_workers": False,
    "pin_memory": False,
    "timeout": 0,
    "prefetch_factor": None,
}


@dataclass(frozen=True)
class LoadedBatch:
    rows: list[Any]  # whole, with the columns that the trainer removes; empty if its loader does not show them
    batch: Any
    is_binned: bool = False  # the collator got lists of rows, one for each packed row, as Axolotl's does

    @classmethod
    def of(cls, collate: Callable[[Any], Any], given: Any) -> "LoadedBatch":
        rows = copy.deepcopy(given) if isinstance(given, list) else []
        is_binned = bool(rows) and all(isinstance(row, list) and row and isinstance(row[0], Mapping) for row in rows)
        return cls([row for each in rows for row in each] if is_binned else rows, collate(given), is_binned)


def load_batches(trainer: Any) -> tuple[Callable[[list[Any]], Any], list[LoadedBatch]]:
    """The function that turns the dataset's rows into a batch, and the batches. `trainer` is a stand-in."""
    if trainer.train_dataset is None:
        raise PackingError("The trainer has no train_dataset, so there are no batches to check.")
    reseed(trainer.model, trainer.args.seed)
    removes_columns = internals.keep_unused_columns(trainer)
    loader = trainer.get_train_dataloader()
    inner = getattr(loader, "base_dataloader", loader)  # beneath Accelerate's wrapper, which keeps shared state
    if not isinstance(inner, DataLoader):
        return trainer.data_collator, on_all_shards(
            trainer.model, [LoadedBatch([], batch) for batch in islice(loader, _BATCHES)]
        )

    collate = internals.without_unused_columns(trainer, inner.collate_fn) if removes_columns else inner.collate_fn

    recording = copy.copy(inner)
    record_rows(recording, collate)
    loaded = list(islice(recording, _BATCHES))
    if not loaded:
        raise PackingError("The trainer's loader gives no batch. Is the dataset empty, or smaller than one batch?")
    loaded = on_all_shards(trainer.model, loaded)
    return (lambda rows: collate([rows])) if loaded[0].is_binned else collate, loaded


def record_rows(loader: DataLoader, collate: Callable[[Any], Any]) -> None:
    """From now on the loader gives `LoadedBatch`es, in this process."""
    vars(loader).update(collate_fn=partial(LoadedBatch.of, collate), generator=None, **IN_THIS_PROCESS)


def on_all_shards(model: Any, own: Any) -> Any:
    """The processes of a sharded model must make the same calls, so they all check the first one's data."""
    return sharding.first_offer(own, model) if sharding.is_sharded(model.modules()) else own
