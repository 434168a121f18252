"""A file or pasted text -> a stream of records, each with the place that it came from.

A stated format is obeyed. Otherwise the content decides, and the extension settles what the content leaves open.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO, Any

from ..errors import PackingError, Remedy, brief, count, require_choice
from .columns import UnknownColumns
from .csv_records import SEPARATORS, Header, csv_records, find_header, likeliest_header, lines_above
from .decoding import decoded, first_bytes, too_large, unzipped
from .json_records import json_records
from .recognising import checked_columns, unknown_columns

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "text")
_HEAD = 1 << 20  # characters that the format is guessed from
_JSON_SUFFIXES = ("json", "jsonl", "ndjson")
# An object, also with its keys in the wrong quotes or in none. "{name} went home" is not one.
_OBJECT = r"""\{\s*(?:["'“]|\w+\s*:\s*["'\[{]|$)"""
_JSON_START = re.compile(
    rf'\s*(?:{_OBJECT}|(?:\[\s*)+(?:{_OBJECT}|")|\[\s*\]?\s*$|\[\s*\d+(?:\s*,\s*\d+)+\s*\]\s*(?:\[|$))'
)
_OBJECT_LINE = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_FENCED = re.compile(r"(\s*```(?:jsonl?|ndjson|csv|tsv)?\r?\n)((?:(?!\n```).)*)\n```", re.DOTALL | re.IGNORECASE)
_COMMENT_LINES = re.compile(r"\A(?:\s*+(?://|#).*+)*+")


@dataclass
class Records:
    format: str
    items: Iterator[tuple[str, Any]]  # ("Line 3", record)
    notes: list[str] = field(default_factory=list)  # may grow while `items` is read
    # For a progress bar: how far reading has come, of how much.
    position: Callable[[], int] = int
    size: int | None = None
    unit: str = "B"


@dataclass(frozen=True)
class Options:
    """How to read. The fields are those of `read_examples`, and two more."""

    columns: Mapping[str, str] | None = None
    paragraphs: bool = False
    encoding: str | None = None
    max_bytes: int | None = None  # after decompression
    format: str | None = None  # one of FORMATS; None to guess
    keep: Sequence[str] = ()  # columns that the caller will carry to the rows, so they are not called unused

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", checked_columns(self.columns))
        if self.format is not None:
            require_choice("format", self.format, FORMATS)
        if self.format == "text" and self.columns:
            raise PackingError("Plain text has no columns to name. Choose another format, or name no columns.")


def from_file(file: IO[bytes], name: str, options: Options) -> Records:
    """`file` must be seekable, and stay open while the records are read."""
    file = unzipped(file, options.max_bytes)
    is_parquet = first_bytes(file).startswith(b"PAR1")
    if options.format and is_parquet != (options.format == "parquet"):
        found = "Parquet" if is_parquet else "not Parquet"
        raise PackingError(f"The format is set to {options.format}, but the file is {found}. Leave the format unset.")
    if is_parquet:
        return Records("Parquet", _parquet(file, options.max_bytes))
    text, notes = decoded(file, options.encoding)
    records = _from_stream(text, name.lower().removesuffix(".gz").rpartition(".")[2], options)
    records.notes += notes
    return records


def from_text(text: str, options: Options) -> Records:
    if options.format == "parquet":
        raise PackingError("Parquet cannot be pasted. Give the file, or choose another format.")
    return _from_stream(io.StringIO(text, newline=""), "", options)


def _from_stream(stream: IO[str], suffix: str, options: Options) -> Records:
    head = stream.read(_HEAD).lstrip("\ufeff")
    if options.format != "text" and head.lstrip().startswith("```"):
        head = _unfenced(head + stream.read())
    if options.format in ("json", "jsonl") or (options.format is None and _is_json(head, suffix)):
        several = re.search(r"[}\]]\s*[\r\n]\s*[{\[]", head)
        return Records("JSON Lines" if several else "JSON", json_records(_json_reader(head, stream)))

    first_lines = io.StringIO(head + stream.readline(), newline="").readlines()
    lines = (line.rstrip("\x1a") for line in chain(first_lines, stream))  # old Windows tools end a file with Ctrl-Z
    if options.format != "text" and head.strip() and (header := _header(first_lines[:200], suffix, options)):
        notes = []
        if above := lines_above(header, first_lines):
            first = first_lines[above[0].line - 1].strip()
            notes.append(f"Skipped {count(len(above), 'line')} above the header on line {header.line}: {first!r:.80}.")
        rows = csv_records(islice(lines, header.line, None), header, notes)
        return Records(SEPARATORS[header.separator], rows, notes)

    texts = (line.rstrip("\r\n") for line in lines)
    if options.paragraphs:
        return Records("one example per paragraph", _paragraphs(texts))
    items = ((f"Line {number}", text) for number, text in enumerate(texts, 1) if text.strip())
    return Records("one example per line", items)


def _unfenced(text: str) -> str:
    """Without the code fence that comes along from a chat or a README. Line numbers stay as they were."""
    fenced = _FENCED.fullmatch(text.rstrip())
    return re.sub(r"[^\r\n]", "", fenced[1]) + fenced[2] if fenced else text


def _is_json(head: str, suffix: str) -> bool:
    """Also true of JSON under a comment or a stray line, which is then refused instead of read as plain text."""
    if _JSON_START.match(_COMMENT_LINES.sub("", head, count=1)):
        return True
    if suffix in _JSON_SUFFIXES and head.lstrip().startswith(("{", "[")):
        return True
    lines = [line for line in io.StringIO(head, newline="").readlines()[:200] if line.strip()]
    if not lines or find_header(lines, "".join(SEPARATORS), None, is_table=suffix in ("csv", "tsv")):
        return False
    if suffix in _JSON_SUFFIXES and lines[0].lstrip().startswith('"'):
        return True
    return 2 * sum(bool(_OBJECT_LINE.match(line)) for line in lines) >= len(lines)


def _json_reader(head: str, stream: IO[str]) -> Callable[[int], str]:
    """A `read` that gives `head` first, with every line break as a line feed."""
    unread = [head]
    line_breaks = io.IncrementalNewlineDecoder(None, translate=True)

    def read(size: int) -> str:
        text = unread.pop() if unread else stream.read(size)
        return line_breaks.decode(text.rstrip("\x1a"), final=not text)

    return read


def _header(lines: list[str], suffix: str, options: Options) -> Header | None:
    kind = options.format or suffix
    is_table = kind in ("csv", "tsv") or bool(options.columns)
    separators = "\t,;|" if kind == "tsv" else ",\t;|"
    try:
        header = find_header(lines, separators, options.columns, is_table)
        if header or not is_table:
            return header
        header = likeliest_header(lines, separators)
    except csv.Error as error:
        raise PackingError(f"The first lines cannot be read as a table ({error}).", Remedy("format")) from None
    raise UnknownColumns(unknown_columns(header.names, options.columns).at(f"Line {header.line}"), header.names)


def _paragraphs(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    held: list[str] = []
    for number, line in enumerate(chain(lines, [""]), 1):
        if line.strip():
            held.append(line)
        elif held:
            yield f"Line {number - len(held)}", "\n".join(held)
            held = []


def _parquet(source: IO[bytes], limit: int | None) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa
    from pyarrow import parquet

    number = size = 0
    try:
        file = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        if limit and sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)) > limit:
            raise too_large(limit)
        for batch in file.iter_batches(16 if limit else 256, use_threads=False):
            size += batch.nbytes
            if limit and size > limit:
                raise too_large(limit)
            for record in batch.to_pylist():
                number += 1
                yield f"Row {number}", record
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise PackingError(f"The Parquet file is damaged or cut short ({brief(error)}). Copy it again.") from error
