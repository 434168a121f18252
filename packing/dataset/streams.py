"""Packing an `IterableDataset`, one buffer of examples at a time. The rows have as many shards as the examples."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import ExamplesIterable

from ..core.errors import PackingError, brief
from .overflow import Tally
from .rows import PackSettings, Rows
from .source import from_table


def pack_stream(dataset: Any, settings: PackSettings, buffer_size: int, on_end: Callable[[Tally], None]) -> Any:
    return datasets.IterableDataset(_PackedRows(_Stream(dataset, settings, buffer_size, on_end)))


@dataclass(frozen=True)
class _Stream:
    source: Any
    settings: PackSettings
    buffer_size: int
    on_end: Callable[[Tally], None]
    epoch: int = 0

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        settings, tally = self.settings, Tally()
        if settings.seed is not None:
            settings = replace(settings, seed=settings.seed + self.epoch)
        examples, is_per_token = self._examples(), dict[str, bool]()
        while held := list(islice(examples, self.buffer_size)):
            source = from_table(_as_table(held), None, tally.examples, is_per_token)
            for batch in Rows(source, settings, tally).batches():
                yield from enumerate(batch.to_pylist(), tally.rows - len(batch))
        self.on_end(tally)

    def _examples(self) -> Iterator[dict[str, Any]]:
        """In a loader's worker, `iter(source)` would take that worker's share of the shards once more."""
        source = self.source.with_format(None)
        source.set_epoch(self.epoch)
        for batch in source.iter(1):  # a larger batch fails where two joined datasets meet
            yield {name: values[0] for name, values in batch.items()}


class _PackedRows(ExamplesIterable):
    """What `datasets` asks of a stream's shards is passed on to its source."""

    def __init__(self, stream: _Stream) -> None:
        super().__init__(stream.rows, {})
        self.stream = stream

    @property
    def num_shards(self) -> int:
        return self.stream.source.num_shards

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "_PackedRows":
        return _PackedRows(replace(self.stream, source=self.stream.source.shard(num_shards, index, contiguous)))

    def reshard_data_sources(self) -> "_PackedRows":
        return _PackedRows(replace(self.stream, source=self.stream.source.reshard()))

    def shuffle_data_sources(self, generator: np.random.Generator) -> "_PackedRows":
        """This is how a new epoch arrives."""
        return _PackedRows(replace(self.stream, epoch=int(deepcopy(generator).integers(1, 1 << 31))))


def _as_table(examples: list[dict[str, Any]]) -> pa.Table:
    """With every column that any example has."""
    columns = {}
    for name in dict.fromkeys(name for example in examples for name in example):
        try:
            columns[name] = pa.array([example.get(name) for example in examples])
        except (pa.ArrowException, OverflowError) as error:
            raise PackingError(
                f"The stream's column {name!r} holds values of several types ({brief(error)})."
            ) from None
    return pa.table(columns)
