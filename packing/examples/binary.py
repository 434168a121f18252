"""What a file's bytes hold: text, perhaps gzipped, or a binary table. Each is read in parts, up to a limit."""

import codecs
import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

from charset_normalizer import from_bytes

from ..core.errors import Message, PackingError, Remedy, brief, require_choice
from .columns import as_text, without_nulls

LARGEST_EXAMPLE = 16 << 20  # characters, or about four million tokens; a long agent trace has a tenth of that
_BLOCK = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MOST_MESS = 0.5  # on charset_normalizer's scale; another script that is read as Windows-1252 has more
_GUESSED = Message(
    "The file is not UTF-8, so it was read as Windows-1252. If accents look wrong, save it as UTF-8.",
    Remedy("encoding", when="To read it in another way"),
)


class _TextView(io.TextIOWrapper):
    def __del__(self) -> None:
        """Leave the file open, since it belongs to the caller."""


def oversized(place: str) -> PackingError:
    return PackingError(f"{place}: the example has over {LARGEST_EXAMPLE:,} characters. Split it, or remove it.")


def require_within(size: int, limit: int | None) -> None:
    if limit and size > limit:
        raise PackingError(f"The data is larger than {limit / 2**20:,.0f} MB once unpacked. Use a part of it.")


def unzipped(file: IO[bytes], limit: int | None) -> IO[bytes]:
    """The file's content, whether or not it is gzipped. `limit` is the most bytes that it may have."""
    if not next(blocks(file), b"").startswith(b"\x1f\x8b"):
        require_within(file.seek(0, io.SEEK_END), limit)
        return file
    file.seek(0)
    content: Any = gzip.GzipFile(fileobj=file, mode="rb")
    try:
        for _ in blocks(content):
            require_within(content.tell(), limit)
    except (OSError, EOFError, zlib.error) as error:
        raise PackingError(f"The gzip file is damaged or cut short ({error}). Copy it again.") from error
    return content


def decoded(file: IO[bytes], encoding: str | None) -> tuple[io.TextIOWrapper, list[str]]:
    """The file as text with its line breaks unchanged, and a note if it was read as Windows-1252."""
    chosen = encoding or "UTF-8"
    try:
        _require_text(file, chosen)
    except PackingError:
        sample = next((block for block in blocks(file) if not block.isascii()), None) or next(blocks(file), b"")
        match = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=_MOST_MESS, preemptive_behaviour=False).best()
        if encoding or match is None:
            raise
        _require_text(file, chosen := match.encoding)
    file.seek(0)
    return _TextView(file, chosen, newline=""), [_GUESSED] * (chosen == "cp1252" and not encoding)


def blocks(file: IO[bytes], size: int = _BLOCK) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(size), b"")


def _require_text(file: IO[bytes], encoding: str) -> None:
    line = 1
    try:
        "".encode(encoding)  # also refuses codecs that are not for text, such as hex
        decoder = codecs.getincrementaldecoder(encoding)()
        for block in blocks(file, _BLOCK):
            text, binary, _ = decoder.decode(block).partition("\0")
            line += text.count("\n")
            if binary:
                raise PackingError(f"Line {line}: the file holds binary data. Give JSON, CSV, Parquet, Excel or text.")
        decoder.decode(b"", final=True)
    except LookupError:
        raise PackingError(f"Unknown encoding {encoding!r}. Use a name such as utf-8 or cp1252.") from None
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        cause = f"Line {line}: the file is not valid {encoding}. Save it as UTF-8."
        raise PackingError(cause, Remedy("encoding", when="To read it as it is")) from None


# Parquet, Arrow and Feather give records, and a sheet of an Excel workbook gives lines of TSV. All can unpack to far
# more than their size, so what their headers say of that is checked first.


_AT_ONCE = 256 << 20  # bytes that any part of a file may unpack to
_MOST_RATIO = 200  # a larger part may unpack to this many times its size. Text stays under a tenth of that.
_LARGEST_ROW = 4 * LARGEST_EXAMPLE  # bytes; no example within the limit takes more
_ROWS_AT_ONCE = 256
# In an Arrow file: a buffer's size, and then the first bytes of zstd or of LZ4.
_COMPRESSED_BUFFER = re.compile(rb"(.{8})(?:\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)", re.DOTALL)


def _require_unpackable(packed: int, unpacked: int) -> None:
    if unpacked > max(_AT_ONCE, _MOST_RATIO * packed):
        raise PackingError(
            f"A part of the file unpacks from {packed:,} bytes to {unpacked / 2**20:,.0f} MB, so an example may "
            f"have over {LARGEST_EXAMPLE:,} characters. Split or remove it, or save the file without compression."
        )


def arrow_records(source: IO[bytes], start: bytes, limit: int | None) -> Iterator[tuple[str, Any]]:
    """`start` are the file's first bytes."""
    import pyarrow as pa

    try:
        batches = _parquet_batches(source, limit) if start.startswith(b"PAR1") else _arrow_batches(source, start)
        yield from records_of(batches, limit)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise PackingError(f"The file is damaged or cut short ({brief(error)}). Copy it again.") from error


def records_of(batches: Iterable[Any], limit: int | None = None) -> Iterator[tuple[str, Any]]:
    """Arrow's record batches -> the records that were put into them."""
    number = size = 0
    for batch in batches:
        require_within(size := size + batch.nbytes, limit)
        maps = "strict" if any("map<" in str(kind) for kind in batch.schema.types) else None  # which is slower
        for at in range(0, len(batch), _ROWS_AT_ONCE):
            rows = batch[at : at + _ROWS_AT_ONCE]
            may_be_too_large = rows.nbytes > LARGEST_EXAMPLE // 8
            for part in [rows[index : index + 1] for index in range(len(rows))] if may_be_too_large else [rows]:
                if may_be_too_large and _is_too_large(part):
                    raise oversized(f"Row {number + 1}")
                for record in part.to_pylist(maps_as_pydicts=maps):
                    yield f"Row {(number := number + 1)}", without_nulls(record)


def _is_too_large(row: Any) -> bool:
    """By the characters that it would take in JSON."""
    if not LARGEST_EXAMPLE // 8 < row.nbytes <= _LARGEST_ROW:
        return row.nbytes > _LARGEST_ROW
    as_json = json.dumps(row.to_pylist(), ensure_ascii=False, separators=(",", ":"), default=str)
    return len(as_json) > LARGEST_EXAMPLE + len("[]")


def _parquet_batches(source: IO[bytes], limit: int | None) -> Iterator[Any]:
    from pyarrow import parquet

    file = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    require_within(sum(group.total_byte_size for group in groups), limit)
    for number, group in enumerate(groups):
        columns = [group.column(index) for index in range(group.num_columns)]
        unpacked = group.total_byte_size + 4 * sum(column.num_values for column in columns)
        _require_unpackable(sum(column.total_compressed_size for column in columns), unpacked)
        # A dictionary may give every row the group's longest value.
        rows = min(max(_AT_ONCE // max(unpacked, 1), 1), _ROWS_AT_ONCE)
        yield from file.iter_batches(rows, row_groups=[number], use_threads=False)


def _arrow_batches(source: IO[bytes], start: bytes) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow import feather

    if start.startswith(b"FEA1"):  # it has no compression
        yield from feather.read_table(source).to_batches()
        return
    is_file = start.startswith(b"ARROW1")  # which holds a stream, after 8 bytes
    source.seek(8 * is_file)
    with suppress(pa.ArrowException):  # the reading below says what is damaged
        for message in pa.ipc.MessageReader.open_stream(source):
            if message.body is not None and message.body.size < _AT_ONCE // 4:
                sizes = (int.from_bytes(size, "little") for size in _COMPRESSED_BUFFER.findall(message.body))
                _require_unpackable(message.body.size, sum(size for size in sizes if size < 1 << 40))
    source.seek(0)
    if is_file:
        file = pa.ipc.open_file(source)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from pa.ipc.open_stream(source)


def sheet_lines(file: IO[bytes], sheet: str | None, limit: int | None, notes: list[str]) -> Iterator[str]:
    """One for each row, so that a line's number is its row's. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        parts = zipfile.ZipFile(file).infolist()
        require_within(unpacked := sum(part.file_size for part in parts), limit)
        _require_unpackable(sum(part.compress_size for part in parts), unpacked)
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        names = [each.title for each in workbook.worksheets]
        require_choice("sheet", sheet or names[0], names)
        if sheet is None and len(names) > 1:
            others = f"Only the sheet {names[0]!r} was read, and not {', '.join(map(repr, names[1:])):.200}."
            notes.append(Message(others, Remedy("sheet", when="To read another")))
        (rows := workbook[sheet or names[0]]).reset_dimensions()  # some writers state them wrongly
        for number, row in enumerate(rows.iter_rows(values_only=True), 1):
            cells = ["" if value is None else as_text(value) for value in row]
            if sum(map(len, cells)) > LARGEST_EXAMPLE:
                raise oversized(f"Line {number}")
            csv.writer(line := io.StringIO(), delimiter="\t").writerow(cells)
            yield line.getvalue()
    except PackingError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own
        raise PackingError(f"This ZIP file is no Excel workbook, or is damaged ({brief(error)}). Unpack it.") from error
