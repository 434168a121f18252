"""Moving slices of Arrow columns into a new order, without loading or concatenating the source."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def list_lengths(column: pa.ChunkedArray) -> NDArray[np.int64]:
    """A null counts as an empty list."""
    parts = [chunk.value_lengths().fill_null(0).to_numpy() for chunk in column.chunks]
    return np.concatenate([np.zeros(0, np.int64), *parts])


class Source:
    """A column's values, chunk by chunk: one value per example, or with `per_token` a run of them."""

    def __init__(self, column: pa.ChunkedArray, per_token: bool) -> None:
        self.chunks: Sequence[pa.Array] = [chunk.flatten() if per_token else chunk for chunk in column.chunks]
        self.type = kind = column.type.value_type if per_token else column.type
        self._bytes: list[memoryview] | None = None
        if (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not any(c.null_count for c in self.chunks):
            self._bytes = [
                memoryview(chunk.to_numpy()).cast("B") if len(chunk) else memoryview(b"") for chunk in self.chunks
            ]

    def gather(self, chunk: NDArray, start: NDArray, length: NDArray) -> pa.Array:
        """The given runs, end to end."""
        if self._bytes is None:
            runs = zip(chunk.tolist(), start.tolist(), length.tolist(), strict=True)
            return pa.concat_arrays([self.chunks[c].slice(a, n) for c, a, n in runs])
        # Plain numbers: one memcpy a run, several times faster than Arrow's `take` over many chunks.
        width, views = self.type.byte_width, self._bytes
        runs = zip(chunk.tolist(), (start * width).tolist(), ((start + length) * width).tolist(), strict=True)
        data = np.empty(int(length.sum()) * width, np.uint8)
        # Streamed: a list of the slices would set off Python's garbage collector, and double the time.
        target, at = data.data, 0
        for c, a, b in runs:
            target[at : (at := at + b - a)] = views[c][a:b]
        return pa.Array.from_buffers(self.type, len(data) // width, [None, pa.py_buffer(data)])


def locate(column: pa.ChunkedArray, lengths: NDArray | None) -> tuple[NDArray, NDArray]:
    """For each example, its chunk and where its values start there. `lengths` is None for one value each."""
    sizes = np.array([len(chunk) for chunk in column.chunks], np.int64)
    chunk = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    starts = np.arange(len(chunk)) if lengths is None else np.cumsum(lengths) - lengths
    return chunk, starts - starts[(np.cumsum(sizes) - sizes)[chunk]]
