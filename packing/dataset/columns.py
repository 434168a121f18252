"""Moving parts of Arrow columns into a new order, without loading or concatenating the source."""

from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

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
