"""Tokenised examples that wait on disk until their rows are planned."""

import os
import tempfile
import threading
from contextlib import ExitStack
from itertools import repeat
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..core.errors import PackingError, brief
from .columns import ExampleColumn, TokenColumn
from .origins import Origins
from .source import Source, starts_of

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
