"""The examples to pack, as columns that can be read in any order. Bad tables are refused here."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from typing import IO, Any, Protocol, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..core.errors import PackingError, brief
from ..core.labels import PER_TOKEN
from ..planning.sharing import PrefixTree


@dataclass
class Source:
    lengths: NDArray[np.integer]  # the tokens of each example
    columns: dict[str, TokenColumn | ExampleColumn]
    starts: dict[str, NDArray[np.integer]]  # for each token column, where each example's values start
    rows: NDArray[np.integer] | None = None  # each example's row in the columns; None if they are in order
    origins: Origins | None = None

    def row_numbers(self, examples: NDArray) -> NDArray:
        return examples if self.rows is None else self.rows[examples]

    def tokens_of(self, example: int, column: str = "input_ids") -> NDArray:
        start = self.starts[column][self.row_numbers(np.array([example]))]
        return np.asarray(cast(TokenColumn, self.columns[column]).gather(start, self.lengths[[example]]))

    def prefix_tree(self, examples: NDArray, start: NDArray | int, lengths: NDArray, seed: int | None) -> PrefixTree:
        """The tree of some segments: which example each is from, where in it each starts, and its length."""
        ids = cast(TokenColumn, self.columns["input_ids"])
        starts = self.starts["input_ids"][self.row_numbers(examples)].astype(np.int64) + start
        return PrefixTree.build(lambda *runs: np.asarray(ids.gather(*runs)), starts, lengths, seed)


def starts_of(lengths: NDArray[np.integer]) -> NDArray[np.integer]:
    starts: NDArray[np.integer] = np.zeros(len(lengths), np.uint32 if lengths.sum() < 2**32 else np.int64)
    starts[1:] = lengths[:-1]
    return np.cumsum(starts, out=starts)


def from_table(table: pa.Table, rows: NDArray | None, first_index: int, is_per_token: dict[str, bool]) -> Source:
    """`rows` chooses among the table's rows, and `first_index` is what errors call the first of them.

    A list column is per token if its lengths are those of `input_ids`. `is_per_token` remembers that from one
    part of a stream to the next, and is updated.
    """
    _require_token_ids(table)
    chosen = slice(None) if rows is None else rows
    all_lengths = list_lengths(table["input_ids"])
    source = Source(all_lengths[chosen], {}, {}, rows)
    token_starts = starts_of(all_lengths)
    for name in table.column_names:
        column = table[name]
        if name in PER_TOKEN and pa.types.is_null(column.type):
            continue
        stored = all_lengths if name == "input_ids" else list_lengths(column) if is_list(column.type) else None
        # Where datasets were joined, the examples of one may lack the labels or a mask of another.
        is_missing = column.is_null().to_numpy() if name in PER_TOKEN[1:] and column.null_count else None
        own_lengths = stored if stored is None or is_missing is None else np.where(is_missing, all_lengths, stored)
        matches = own_lengths is not None and np.array_equal(own_lengths[chosen], source.lengths)
        if not is_per_token.setdefault(name, matches or name in PER_TOKEN):
            source.columns[name] = ExampleColumn(column)
            continue
        if stored is None or own_lengths is None or not matches:
            index = 0 if own_lengths is None else int((own_lengths[chosen] != source.lengths).argmax())
            raise PackingError(
                f"The example at index {first_index + index} does not have one value of {name!r} for each of its "
                "input_ids. Make their lengths match."
            )
        if name in PER_TOKEN:
            _require_whole_numbers(name, column)
        if name == "position_ids":  # they are made anew
            _require_unpacked(column)
            continue
        source.columns[name] = token_column(column)
        source.starts[name] = token_starts if np.array_equal(stored, all_lengths) else starts_of(stored)
        if is_missing is not None:
            default = token_column(table["input_ids"]) if name == "labels" else None
            source.columns[name] = _Filled(token_column(column), starts_of(stored), is_missing, token_starts, default)
            source.starts[name] = token_starts
    if "chosen" in table.column_names and pa.types.is_boolean(table["chosen"].type):
        source.origins = Origins.of_sides(table["chosen"].fill_null(True).to_numpy()[chosen])
    return source


@dataclass
class _Filled:
    """Labels or a mask that some examples lack. All of their tokens are targets. Its starts are those of the tokens."""

    stored: TokenColumn
    stored_starts: NDArray[np.integer]
    is_missing: NDArray[np.bool_]
    token_starts: NDArray[np.integer]
    default: TokenColumn | None  # None for ones
    type: pa.DataType = field(init=False)

    def __post_init__(self) -> None:
        self.type = self.stored.type if self.default is None else pa.int64()

    def gather(self, starts: NDArray, lengths: NDArray) -> pa.Array:
        rows = np.searchsorted(self.token_starts, starts, "right") - 1
        is_stored, own_starts = ~self.is_missing[rows], self.stored_starts[rows] + (starts - self.token_starts[rows])
        values = np.ones(lengths.sum(), self.type.to_pandas_dtype())
        if self.default is not None:
            values[:] = self.default.gather(starts, lengths)
        if is_stored.any():
            values[np.repeat(is_stored, lengths)] = self.stored.gather(own_starts[is_stored], lengths[is_stored])
        return pa.array(values)


def _require_token_ids(table: pa.Table) -> None:
    if "seq_lengths" in table.column_names:
        raise PackingError("This dataset is packed already: it has seq_lengths. Pack the original examples.")
    if "input_ids" not in table.column_names or not is_list(table["input_ids"].type):
        raise PackingError(
            f"The dataset needs a column input_ids of token lists, and has: {', '.join(table.column_names)}. "
            "Tokenise it first: datasets.Dataset.from_list(packing.tokenize(examples, tokenizer))."
        )
    _require_whole_numbers("input_ids", table["input_ids"])


def _require_whole_numbers(name: str, column: pa.ChunkedArray) -> None:
    kind = column.type.value_type
    if is_list(kind):
        raise PackingError(
            f"Each example's {name} is a list of lists. Tokenise without return_tensors, or remove the batch axis."
        )
    is_mask = name not in ("input_ids", "labels")
    if not (pa.types.is_integer(kind) or pa.types.is_null(kind) or is_mask):
        raise PackingError(f"{name} must hold whole numbers, but holds {kind}. Cast the column to integers.")
    if any(chunk.flatten().null_count for chunk in column.iterchunks()):
        raise PackingError(f"{name} holds a None. Give every token a number; in labels, -100 means no loss.")


def _require_unpacked(positions: pa.ChunkedArray) -> None:
    for chunk in positions.iterchunks():
        if len(values := chunk.flatten()) and pc.sum(pc.equal(values, 0)).as_py() > len(chunk):
            raise PackingError("This dataset is packed already: its position_ids restart. Pack the original examples.")


@dataclass(frozen=True)
class Origins:
    joins_previous: NDArray[np.bool_]  # the example is of the same preference pair as the one before it
    numbers: NDArray[np.integer] | None = None  # of its line or row in the file
    unit: str = "line"

    @classmethod
    def of(cls, examples: Sequence[Any]) -> Origins:
        """From the recognised example of each result, which has a `place` such as "Line 3"."""
        joins = [False, *(before is own and "chosen" in own for before, own in pairwise(examples))]
        numbers = np.array([int(example.place.split()[1]) for example in examples], np.uint32)
        return cls(np.array(joins), numbers, examples[0].place.split()[0].lower())

    @classmethod
    def joined(cls, parts: Sequence[Origins]) -> Origins | None:
        numbers: Any = [part.numbers for part in parts]
        joins = [part.joins_previous for part in parts]
        return cls(np.concatenate(joins), np.concatenate(numbers), parts[0].unit) if parts else None

    @classmethod
    def of_sides(cls, is_chosen: NDArray) -> Origins | None:
        """For a dataset's column `chosen`, if it alternates as that of pairs does."""
        return cls(~is_chosen) if sides_of(is_chosen) == 2 else None

    def with_their_pairs(self, examples: NDArray) -> NDArray:
        records = np.cumsum(~self.joins_previous)
        return np.flatnonzero(np.isin(records, records[examples]))


def sides_of(is_chosen: Sequence[bool] | NDArray) -> int:
    """How many examples make a record: 2 if they are preference pairs, each a chosen and then a rejected one."""
    marks = np.asarray(is_chosen, bool)
    return 2 if len(marks) % 2 == 0 and marks[::2].all() and not marks[1::2].any() else 1


TOKEN_COLUMNS = ("input_ids", "labels")


class Spill(ExitStack):
    """Tokens go to files that have no name, so even a killed process leaves none behind.

    Only each example's length, and any column with one value per example, stays in memory.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}
        self._lengths: list[NDArray[np.int32]] = []
        self._origins: list[Origins] = []
        self._per_example: list[pa.Table] = []

    def __enter__(self) -> Self:
        for name in TOKEN_COLUMNS:
            self._files[name] = self.enter_context(tempfile.TemporaryFile(dir=self._folder))
        return self

    def add(self, batch: pa.RecordBatch, origins: Origins) -> None:
        """`batch` has lists of int32 for the token columns, and any others."""
        self._origins.append(origins)
        for name, file in self._files.items():
            file.write(batch[name].flatten().to_numpy().data)
        self._lengths.append(batch["input_ids"].value_lengths().to_numpy())
        if others := [name for name in batch.schema.names if name not in TOKEN_COLUMNS]:
            self._per_example.append(pa.table({name: batch[name] for name in others}))

    def source(self) -> Source:
        lengths = np.concatenate([np.zeros(0, np.int32), *self._lengths])
        columns: dict[str, TokenColumn | ExampleColumn] = {name: _InFile(file) for name, file in self._files.items()}
        if self._per_example:
            try:
                table = pa.concat_tables(self._per_example, promote_options="permissive")
            except pa.ArrowException as error:
                raise PackingError(f"A column to keep holds values of several types ({brief(error)}).") from None
            columns |= {name: ExampleColumn(table[name]) for name in table.column_names}
        return Source(
            lengths, columns, dict.fromkeys(TOKEN_COLUMNS, starts_of(lengths)), None, Origins.joined(self._origins)
        )


class _InFile:
    """A token column that is read, not memory-mapped, so that it never counts as the process's memory."""

    type = pa.int32()

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self._file = file
        self._seeking = threading.Lock()

    def gather(self, starts: NDArray, lengths: NDArray) -> pa.Array:
        read: Any = getattr(os, "pread", self._seek_and_read)  # Windows has no pread
        offsets = starts.astype(np.int64) * self.type.byte_width
        sizes = lengths.astype(np.int64) * self.type.byte_width
        data = b"".join(map(read, repeat(self._file.fileno()), sizes.tolist(), offsets.tolist()))
        return pa.array(np.frombuffer(data, np.int32))

    def _seek_and_read(self, descriptor: int, size: int, offset: int) -> bytes:
        with self._seeking:
            self._file.seek(offset)
            return self._file.read(size)


# Moving parts of Arrow columns into a new order, without loading or concatenating the source.


_SMALL_VALUE = 64  # bytes; a column of such values is joined in memory, which makes taking from it fast
_REGION = 1 << 30  # bytes; a view's offset has 32 bits
_INLINE = 12  # bytes; a view holds a value this short itself


class TokenColumn(Protocol):
    """A column with a value for each token. Tokens are numbered through all the examples, from 0."""

    type: pa.DataType

    def gather(self, starts: NDArray, lengths: NDArray) -> pa.Array:
        """The given runs of values, end to end."""


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def list_lengths(column: pa.ChunkedArray) -> NDArray[np.integer]:
    """A null counts as an empty list."""
    lengths: NDArray = np.empty(len(column), np.int64 if pa.types.is_large_list(column.type) else np.int32)
    at = 0
    for chunk in column.iterchunks():
        own = chunk.value_lengths()
        lengths[at : at + len(chunk)] = (own.fill_null(0) if own.null_count else own).to_numpy()
        at += len(chunk)
    return lengths


def token_column(column: pa.ChunkedArray) -> TokenColumn:
    chunks = [values for chunk in column.iterchunks() if len(values := chunk.flatten())]
    kind = column.type.value_type
    if (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not any(chunk.null_count for chunk in chunks):
        return Numbers(chunks, kind)
    return Values(chunks, kind)


class Values:
    """Values of any type, in chunks."""

    def __init__(self, chunks: list[pa.Array], kind: pa.DataType) -> None:
        self.type, self._chunks = kind, chunks
        self._chunk_starts = np.cumsum([0, *map(len, chunks)])[:-1]

    def gather(self, starts: NDArray, lengths: NDArray) -> pa.Array:
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        chunk = np.searchsorted(self._chunk_starts, starts, side="right") - 1
        runs = zip(chunk.tolist(), (starts - self._chunk_starts[chunk]).tolist(), lengths.tolist(), strict=True)
        parts = [self._chunks[index].slice(start, length) for index, start, length in runs]
        return pa.concat_arrays([pa.array([], self.type), *parts])


class ExampleColumn:
    """A column with one value for each example."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.type = column.type
        is_small = column.nbytes <= min(_SMALL_VALUE * len(column), 2**30)
        self._whole = column.combine_chunks() if is_small else None
        self._values = Values([chunk for chunk in column.iterchunks() if len(chunk)], column.type)

    def take(self, examples: NDArray) -> pa.Array:
        if self._whole is not None:
            return self._whole.take(examples)
        return self._values.gather(examples, np.ones_like(examples))


class Numbers:
    """Plain numbers, in chunks. They are copied run by run inside Arrow, which is many times faster than `take`.

    Each run is described as one value of a `binary_view` array: a length, a buffer and an offset into it.
    Casting that array to `binary` lays the values end to end.
    """

    def __init__(self, chunks: list[pa.Array], kind: pa.DataType) -> None:
        self.type, self._width = kind, kind.byte_width
        data = [chunk.buffers()[1].slice(chunk.offset * self._width, len(chunk) * self._width) for chunk in chunks]
        self._chunk_starts = np.cumsum([0, *(part.size for part in data)])[:-1]
        data = [part if part.size > _INLINE else pa.py_buffer(part.to_pybytes().ljust(_INLINE + 1)) for part in data]
        self._addresses = np.array([part.address for part in data], np.int64)
        self._ends = self._addresses + np.array([part.size for part in data], np.int64)
        # Arrow's time grows with the number of buffers, and a dataset has thousands of chunks. So its buffers are
        # the few regions of memory that the chunks lie in. Only the chunks' own bytes are ever read.
        regions = {
            n for part in data for n in range(part.address // _REGION, (part.address + part.size) // _REGION + 1)
        }
        self._region_starts = np.array(sorted(regions), np.int64) * _REGION
        self._region_starts = self._region_starts.clip(self._addresses.min(initial=2**62))
        self._regions = [pa.foreign_buffer(start, 2**32, base=data) for start in self._region_starts.tolist()]

    def gather(self, starts: NDArray, lengths: NDArray) -> pa.Array:
        first_bytes = starts[lengths > 0].astype(np.int64) * self._width
        sizes = lengths[lengths > 0].astype(np.int64) * self._width
        chunk = np.searchsorted(self._chunk_starts, first_bytes, side="right") - 1
        addresses = self._addresses[chunk] + first_bytes - self._chunk_starts[chunk]
        if (first_bytes < 0).any() or (addresses + sizes > self._ends[chunk]).any():
            raise IndexError("A run lies outside its chunk.")  # Arrow would read it unchecked
        views = self._views(addresses, sizes)
        short = sizes <= _INLINE
        if short.any():
            views.view(np.uint8)[short, 4:] = self._first_bytes(addresses[short], self._ends[chunk[short]])
        return pa.Array.from_buffers(self.type, int(sizes.sum()) // self._width, [None, self._copy(views)])

    def _views(self, addresses: NDArray, sizes: NDArray | int) -> NDArray[np.int32]:
        region = np.searchsorted(self._region_starts, addresses, side="right") - 1
        views = np.zeros((len(addresses), 4), np.int32)  # the second is the value's first bytes, which a cast ignores
        views[:, 0], views[:, 2], views[:, 3] = sizes, region, addresses - self._region_starts[region]
        return views

    def _copy(self, views: NDArray[np.int32]) -> pa.Buffer:
        array = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *self._regions])
        return array.cast(pa.large_binary()).buffers()[2] or pa.py_buffer(b"")

    def _first_bytes(self, addresses: NDArray, chunk_ends: NDArray) -> NDArray[np.uint8]:
        """What short views must hold: copy a slightly longer run around each, and cut its bytes out of that."""
        longer = _INLINE + 1
        around = np.minimum(addresses, chunk_ends - longer)
        copied = np.frombuffer(self._copy(self._views(around, longer)), np.uint8)
        wanted = (np.arange(len(around)) * longer + addresses - around)[:, None] + np.arange(_INLINE)
        return copied.take(wanted, mode="clip")
