"""Applying a plan to Arrow data."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.fingerprint import Hasher, get_temporary_cache_files_directory
from numpy.typing import NDArray

from ..errors import PackingError, require_choice, warn
from ..examples.labels import MASKS, PER_TOKEN, masked_labels
from ..planning.plan import flat, plan_rows
from ..segments import IGNORE, ramps
from .columns import Source, is_list, list_lengths, locate
from .overflow import OVERFLOWS, Tally, fit

Progress = Callable[[int, int], None]  # rows written, of how many
_TOKENS_PER_BATCH = 1 << 20
_IN_MEMORY_UP_TO = 1 << 22  # tokens; a larger result is memory-mapped from a temporary file


def pack_dataset(
    dataset: Any,
    capacity: int,
    *,
    strategy: str = "optimal",
    seed: int | None = 0,
    overflow: str = "error",
    buffer_size: int = 10_000,
    cache_dir: str | os.PathLike[str] | None = None,
    on_report: Callable[[dict[str, int]], None] | None = None,
) -> Any:
    """Pack a tokenised `datasets.Dataset`, `IterableDataset` or dict of them into rows.

    Each row has its examples' `input_ids` end to end, their `seq_lengths`, and `position_ids`. A column with a
    value per token is joined likewise, and any other becomes a list with an entry per example. Whatever
    was cut, empty or without a target is counted in a `PackingWarning`.

    Args:
        strategy, seed: as in `plan_rows`. The plan covers the whole dataset.
        overflow: for an example over capacity, "error", "truncate", "split" or "drop".
        buffer_size: an iterable dataset is planned this many examples at a time.
        cache_dir: where a large result is written. By default, a temporary folder that is removed at exit.
        on_report: receives the counts as a dict, once the dataset is packed or the stream has ended.

    >>> examples = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7], [8, 9]], "id": ["a", "b"]})
    >>> pack_dataset(examples, capacity=5)[0]
    {'input_ids': [5, 6, 7, 8, 9], 'id': ['a', 'b'], 'seq_lengths': [3, 2], 'position_ids': [0, 1, 2, 0, 1]}
    """
    if not isinstance(buffer_size, int) or buffer_size < 1:
        raise PackingError(f"buffer_size must be a whole number from 1 up; got {buffer_size!r}.")
    packer = Packer(capacity, strategy, seed, overflow, on_report)

    def pack(part: Any) -> Any:
        if isinstance(part, datasets.Dataset):
            return packer.whole(part, cache_dir)
        if isinstance(part, datasets.IterableDataset):
            return packer.streamed(part, buffer_size)
        raise PackingError(
            f"pack_dataset takes a datasets.Dataset, not a {type(part).__name__}. "
            "Make one with datasets.Dataset.from_list(features)."
        )

    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        return type(dataset)({name: pack(part) for name, part in dataset.items()})
    return pack(dataset)


@dataclass(frozen=True)
class Packer:
    capacity: int
    strategy: str
    seed: int | None
    overflow: str
    on_report: Callable[[dict[str, int]], None] | None = None

    def __post_init__(self) -> None:
        require_choice("overflow", self.overflow, OVERFLOWS)
        plan_rows([], self.capacity, self.strategy, self.seed)  # refuses bad options before any work is done

    def whole(self, dataset: Any, cache_dir: str | os.PathLike[str] | None, on_progress: Progress | None = None) -> Any:
        if dataset.format["type"] == "custom":
            raise PackingError("A transform set with with_transform cannot be packed. Apply it with map first.")
        # After shuffle, select or filter, a dataset is its old table and a list of row numbers.
        chosen = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
        tally = Tally()
        job = _Job(self, dataset.data.table, chosen, tally)
        features = datasets.Features.from_arrow_schema(job.schema)
        for name, feature in dataset.features.items():  # keeps what Arrow's types do not say, like class names
            if name in job.sources and name not in job.per_token:
                features[name] = datasets.List(feature)
        schema = features.arrow_schema
        batches = (pa.RecordBatch.from_arrays(batch.columns, schema=schema) for batch in job.batches(on_progress))
        if tally.packed_tokens <= _IN_MEMORY_UP_TO:
            table = datasets.table.InMemoryTable(pa.Table.from_batches(batches, schema))
        else:
            table = _written(batches, schema, cache_dir or get_temporary_cache_files_directory())
        self._report(tally, lower_bound=job.plan.lower_bound)
        identity = Hasher.hash([dataset._fingerprint, self.capacity, self.strategy, self.seed, self.overflow])
        info = datasets.DatasetInfo(features=features)
        packed = datasets.Dataset(table, info=info, split=dataset.split, fingerprint=identity)
        return packed.with_format(dataset.format["type"], **dataset.format["format_kwargs"])

    def streamed(self, dataset: Any, buffer_size: int) -> Any:
        source = dataset.with_format(None)
        stream: Any = object.__new__(_Stream)
        rows = datasets.IterableDataset.from_generator(partial(self._stream, source, buffer_size))
        stream.__dict__.update(vars(rows), source=source)
        return stream

    def _stream(self, dataset: Any, buffer_size: int) -> Iterator[dict[str, Any]]:
        # Not `iter(dataset)`: in a DataLoader worker that would take one worker's share, and as our stream is a
        # single shard the other workers would never read theirs.
        examples = (dict(zip(b, row, strict=True)) for b in dataset.iter(256) for row in zip(*b.values(), strict=True))
        tally, per_token = Tally(), None
        while held := list(islice(examples, buffer_size)):
            job = _Job(self, pa.Table.from_pylist(held), None, tally, per_token)
            per_token = job.per_token
            for batch in job.batches():
                yield from batch.to_pylist()
        self._report(tally)

    def _report(self, tally: Tally, **more: int) -> None:
        if self.on_report:
            self.on_report({**asdict(tally), **more})
        if message := tally.losses():
            warn(message)


class _Stream(datasets.IterableDataset):
    """Passes the epoch on, so that a shuffled source gives new rows in each."""

    source: Any

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.source.set_epoch(epoch)


class _Job:
    """One table, planned and ready to be written out."""

    def __init__(
        self, packer: Packer, table: pa.Table, chosen: NDArray | None, tally: Tally, per_token: set[str] | None = None
    ) -> None:
        self.packer, self.tally = packer, tally
        rows = slice(None) if chosen is None else chosen
        lengths = _token_counts(table)
        own_lengths = {name: list_lengths(table[name]) for name in table.column_names if is_list(table[name].type)}
        self.per_token = {name for name, own in own_lengths.items() if np.array_equal(own[rows], lengths[rows])}
        for name in (per_token or {*PER_TOKEN}) & {*table.column_names} - self.per_token:
            differs = own_lengths.get(name, np.full(len(lengths), -1))[rows] != lengths[rows]
            raise PackingError(
                f"The example at index {tally.examples + int(differs.argmax())} does not have one value of "
                f"{name!r} for each of its input_ids. Make their lengths match."
            )
        self.per_token = per_token or self.per_token

        if "position_ids" in self.per_token and _restart(table["position_ids"]):
            raise PackingError("This dataset is packed already: its position_ids restart. Pack the original examples.")

        example, self.start, self.length = fit(lengths[rows], packer.capacity, packer.overflow, tally)
        self.example = example if chosen is None else chosen[example]
        self.plan = plan_rows(self.length, packer.capacity, packer.strategy, packer.seed)
        tally.rows += len(self.plan)

        names = [name for name in table.column_names if name != "position_ids"]  # it is made anew
        self.sources = {name: Source(table[name], name in self.per_token) for name in names}
        self.places = {n: locate(table[n], own_lengths[n] if n in self.per_token else None) for n in names}
        self.position_type = np.int16 if packer.capacity < 2**15 else np.int32
        types = {name: source.type for name, source in self.sources.items() if name != "attention_mask"}
        # Masks go into the labels as well, because Trainer drops columns that the model has no argument for.
        self.masked = any(name in types for name in MASKS)
        types |= {"labels": pa.int64()} if self.masked else {}
        types |= {"seq_lengths": pa.int32(), "position_ids": pa.from_numpy_dtype(self.position_type)}
        self.schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})

    def batches(self, on_progress: Progress | None = None) -> Iterator[pa.RecordBatch]:
        step = max(1, _TOKENS_PER_BATCH // self.packer.capacity)
        for first in range(0, len(self.plan), step):
            yield self._batch(*flat(self.plan, slice(first, first + step)))
            if on_progress:
                on_progress(min(first + step, len(self.plan)), len(self.plan))

    def _batch(self, segments: NDArray, widths: NDArray) -> pa.RecordBatch:
        example, start, length = self.example[segments], self.start[segments], self.length[segments]
        by_example = np.append(0, np.cumsum(widths)).astype(np.int32)
        boundaries = np.append(0, np.cumsum(length))
        by_token = boundaries[by_example].astype(np.int32)
        values = {}
        for name, source in self.sources.items():
            chunk, at = (place[example] for place in self.places[name])
            runs = (at + start, length) if name in self.per_token else (at, np.ones_like(at))
            values[name] = source.gather(chunk, *runs)
        # An all-ones mask says nothing, and would make transformers ignore the boundaries.
        if "attention_mask" in values and not np.asarray(values.pop("attention_mask")).all():
            raise PackingError("The examples are padded (attention_mask holds zeros). Tokenise without padding.")
        if self.masked:
            values["labels"] = pa.array(masked_labels({n: np.asarray(values[n]) for n in PER_TOKEN if n in values}))
        self.tally.without_targets += _without_targets(values, boundaries)
        values["seq_lengths"] = pa.array(length.astype(np.int32))
        values["position_ids"] = pa.array(ramps(length, np.int32).astype(self.position_type))
        offsets = {name: by_token if name in {*self.per_token, *PER_TOKEN} else by_example for name in values}
        columns = [pa.ListArray.from_arrays(offsets[name], column) for name, column in values.items()]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def _token_counts(table: pa.Table) -> NDArray[np.int64]:
    if "seq_lengths" in table.column_names:
        raise PackingError("This dataset is packed already: it has seq_lengths. Pack the original examples.")
    if "input_ids" not in table.column_names or not is_list(table["input_ids"].type):
        raise PackingError(
            f"The dataset needs a column input_ids of token lists, and has: {', '.join(table.column_names)}. "
            "Tokenise it first: datasets.Dataset.from_list(packing.tokenize(examples, tokenizer))."
        )
    return list_lengths(table["input_ids"])


def _restart(positions: pa.ChunkedArray) -> bool:
    return any((np.asarray(chunk.flatten()) == 0).sum() > len(chunk) for chunk in positions.chunks)


def _without_targets(values: dict[str, pa.Array], boundaries: NDArray) -> int:
    if "labels" not in values:
        return int((np.diff(boundaries) == 1).sum())
    target = np.asarray(values["labels"]) != IGNORE
    target[boundaries[:-1]] = False  # nothing predicts a segment's first token
    return int((~np.logical_or.reduceat(target, boundaries[:-1])).sum())


def _written(batches: Iterator[pa.RecordBatch], schema: pa.Schema, folder: str | os.PathLike[str]) -> Any:
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f"packed-{uuid.uuid4().hex}.arrow")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that a failure leaves nothing behind
        unfinished = os.path.join(scratch, "rows.arrow")
        with (
            pa.OSFile(unfinished, "wb") as file,
            pa.ipc.new_stream(file, schema) as writer,
            ThreadPoolExecutor(1) as background,
        ):
            writing: Future[Any] = background.submit(lambda: None)
            for batch in batches:  # each is written while the next is made
                writing.result()
                writing = background.submit(writer.write_batch, batch)
            writing.result()
        os.rename(unfinished, path)
    return datasets.table.MemoryMappedTable.from_file(path)
