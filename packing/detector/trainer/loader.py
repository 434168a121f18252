"""The first batches of a trainer's own loader, each with the dataset's rows that went into it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from accelerate.utils import broadcast_object_list
from torch.utils.data import DataLoader

from ...errors import PackingError
from ...models import internals
from ..subject import reseed

_BATCHES = 2


@dataclass(frozen=True)
class LoadedBatch:
    rows: list[Any]  # whole, with the columns that the trainer removes; empty if its loader does not show them
    batch: Any


def load_batches(trainer: Any) -> tuple[Callable[[list[Any]], Any], list[LoadedBatch]]:
    """The function that turns the dataset's rows into a batch, and the batches. `trainer` is a stand-in."""
    if trainer.train_dataset is None:
        raise PackingError("The trainer has no train_dataset, so there are no batches to check.")
    reseed(trainer.model, trainer.args.seed)
    removes_columns = internals.keep_unused_columns(trainer)
    loader = trainer.get_train_dataloader()
    inner = getattr(loader, "base_dataloader", loader)  # beneath Accelerate's wrapper, which keeps shared state
    if not isinstance(inner, DataLoader):
        return trainer.data_collator, _on_all_shards(
            trainer, [LoadedBatch([], batch) for batch in islice(loader, _BATCHES)]
        )

    collate = internals.without_unused_columns(trainer, inner.collate_fn) if removes_columns else inner.collate_fn

    def record(rows: Any) -> LoadedBatch:
        return LoadedBatch(copy.deepcopy(rows) if isinstance(rows, list) else [], collate(rows))

    recording = copy.copy(inner)
    vars(recording).update(collate_fn=record, num_workers=0, persistent_workers=False, pin_memory=False, timeout=0)
    vars(recording).update(generator=None, prefetch_factor=None)
    loaded = list(islice(recording, _BATCHES))
    if not loaded:
        raise PackingError("The trainer's loader gives no batch. Is the dataset empty, or smaller than one batch?")
    return collate, _on_all_shards(trainer, loaded)


def _on_all_shards(trainer: Any, loaded: list[LoadedBatch]) -> list[LoadedBatch]:
    """The processes of a sharded model must make the same calls, so they all check the first one's batches."""
    is_sharded = any(hasattr(p, "full_tensor") or hasattr(p, "ds_id") for p in trainer.model.parameters())
    return broadcast_object_list([loaded])[0] if is_sharded else loaded
