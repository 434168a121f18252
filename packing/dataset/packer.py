"""`pack_dataset`: Hugging Face datasets in, and out."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.fingerprint import Hasher, get_temporary_cache_files_directory
from datasets.iterable_dataset import ExamplesIterable

from ..core.errors import PackingError, brief, warn
from .rows import PackSettings, Rows, Tally
from .source import from_table

OnReport = Callable[[dict[str, int]], None]
_IN_MEMORY_UP_TO = 1 << 22  # tokens; a larger result is memory-mapped from a temporary file


def pack_dataset(
    dataset: Any,
    capacity: int,
    *,
    strategy: str = "optimal",
    seed: int | None = 0,
    overflow: str = "error",
    share_prefixes: bool = False,
    max_row_tokens: int | None = None,
    keep_rows_without_targets: bool = False,
    buffer_size: int = 10_000,
    cache_dir: str | os.PathLike[str] | None = None,
    on_report: OnReport | None = None,
) -> Any:
    """Pack a tokenised `datasets.Dataset`, `IterableDataset` or dict of them into rows.

    Each row has its examples' `input_ids` end to end, their `seq_lengths`, and `position_ids`. A column with a
    value per token is joined likewise, and any other becomes a list with an entry per example. Whatever
    was cut, empty or without a target is counted in a `PackingWarning`.

    Args:
        strategy, seed: as in `plan_rows`. The plan covers the whole dataset, and another seed gives other rows.
        overflow: for an example over capacity, "error", "truncate", "split" or "drop".
        share_prefixes: put examples that begin alike in one row, and count the capacity in distinct tokens.
            Every example is still stored whole. Train with `autopack`, which computes a shared prefix once.
        max_row_tokens: with `share_prefixes`, the most tokens in a row, repeats included. By default 8 x capacity.
        keep_rows_without_targets: by default a row with nothing to train on is left out, as its loss is 0 / 0.
        buffer_size: an iterable dataset is planned this many examples at a time.
        cache_dir: where a large result is written. By default, a temporary folder that is removed at exit.
        on_report: receives the counts as a dict, once the dataset is packed or the stream has ended.

    >>> examples = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7], [8, 9]], "id": ["a", "b"]})
    >>> pack_dataset(examples, capacity=5)[0]
    {'input_ids': [5, 6, 7, 8, 9], 'id': ['a', 'b'], 'seq_lengths': [3, 2], 'position_ids': [0, 1, 2, 0, 1]}
    """
    if not isinstance(buffer_size, int) or buffer_size < 1:
        raise PackingError(f"buffer_size must be a whole number from 1 up; got {buffer_size!r}.")
    settings = PackSettings(
        capacity, strategy, seed, overflow, share_prefixes, max_row_tokens, keep_rows_without_targets
    )

    def pack(part: Any) -> Any:
        if isinstance(part, datasets.Dataset):
            return _pack_table(part, settings, cache_dir, on_report)
        if isinstance(part, datasets.IterableDataset):
            return pack_stream(part, settings, buffer_size, partial(report_counts, rows=None, on_report=on_report))
        raise PackingError(
            f"pack_dataset takes a datasets.Dataset, not a {type(part).__name__}. "
            "Make one with datasets.Dataset.from_list(features)."
        )

    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        return type(dataset)({name: pack(part) for name, part in dataset.items()})
    return pack(dataset)


def report_counts(tally: Tally, rows: Rows | None, on_report: OnReport | None) -> None:
    """Hand over the counts, and warn of all that was lost. A stream has no `rows`, and so no lower bound."""
    counts = asdict(tally)
    if rows is not None:  # the rows that were left out can be added to any plan for the rest
        counts["lower_bound"] = max(rows.plan.lower_bound - tally.rows_without_targets, min(tally.rows, 1))
    if on_report:
        on_report(counts)
    if message := tally.losses():
        warn(message)


def write_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema, path: str | os.PathLike[str]) -> None:
    with pa.OSFile(os.fspath(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in filter(len, batches):
            writer.write_batch(batch)


def _pack_table(
    dataset: Any, settings: PackSettings, cache_dir: str | os.PathLike[str] | None, on_report: OnReport | None
) -> Any:
    if dataset.format["type"] == "custom":
        raise PackingError("A transform set with with_transform cannot be packed. Apply it with map first.")
    # After shuffle, select or filter, a dataset is its old table and a list of row numbers.
    chosen = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
    tally = Tally()
    is_per_token: dict[str, bool] = {}
    rows = Rows(from_table(dataset.data.table, chosen, 0, is_per_token), settings, tally)

    features = datasets.Features.from_arrow_schema(rows.schema)
    for name, feature in dataset.features.items():  # keeps what Arrow's types do not say, like class names
        if is_per_token.get(name) is False:
            features[name] = datasets.List(feature)
    schema = features.arrow_schema
    batches = (pa.RecordBatch.from_arrays(batch.columns, schema=schema) for batch in rows.batches())
    if rows.tokens <= _IN_MEMORY_UP_TO:
        table = datasets.table.InMemoryTable(pa.Table.from_batches(filter(len, batches), schema))
    else:
        table = _memory_mapped(batches, schema, cache_dir or get_temporary_cache_files_directory())
    report_counts(tally, rows, on_report)

    fingerprint = Hasher.hash([dataset._fingerprint, *astuple(settings)])
    info = datasets.DatasetInfo(features=features)
    packed = datasets.Dataset(table, info=info, split=dataset.split, fingerprint=fingerprint)
    return packed.with_format(dataset.format["type"], **dataset.format["format_kwargs"])


def _memory_mapped(batches: Iterator[pa.RecordBatch], schema: pa.Schema, folder: str | os.PathLike[str]) -> Any:
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f"packed-{uuid.uuid4().hex}.arrow")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that a failure leaves nothing behind
        unfinished = os.path.join(scratch, "rows.arrow")
        write_batches(batches, schema, unfinished)
        os.rename(unfinished, path)
    return datasets.table.MemoryMappedTable.from_file(path)


# An `IterableDataset` is packed one buffer of examples at a time. The rows have as many shards as the examples.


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
