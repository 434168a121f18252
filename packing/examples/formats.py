"""A file or pasted text -> a stream of records, each with the place that it came from.

A stated format is obeyed. Otherwise the content decides, and the extension settles what the content leaves open.
"""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import IO, Any

from ..core.errors import PackingError, brief, count, errors_at, errors_with, require_choice
from .binary import LARGEST_EXAMPLE, arrow_records, blocks, decoded, oversized, records_of, sheet_lines, unzipped
from .csv_records import SEPARATORS, csv_records, find_header, header_of
from .json_records import json_records
from .recognising import checked_columns

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "text")
_BINARY = {b"PAR1": "Parquet", b"PK\x03\x04": "Excel", b"ARROW1": "Arrow", b"FEA1": "Arrow", b"\xff" * 4: "Arrow"}
_BINARY |= {b"\xd0\xcf\x11\xe0": "an old Excel or Word file", b"%PDF": "a PDF", b"\x89PNG": "an image"}
_BINARY |= {b"\x28\xb5\x2f\xfd": "compressed with zstd", b"\xfd7zXZ": "compressed with xz"}
_BINARY |= {b"version https://git-lfs": "a Git LFS pointer, not the data itself"}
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
    size: int | None = None  # for a progress bar: the bytes of a file, or the rows of a dataset
    position: Callable[[], int] | None = None  # the bytes that have been read


@dataclass(frozen=True)
class ReadOptions:
    """How to read. The fields are those of `read_examples`, and two more."""

    columns: Mapping[str, str] | None = None
    paragraphs: bool = False
    encoding: str | None = None
    max_bytes: int | None = None  # after decompression
    format: str | None = None  # one of FORMATS; None to guess
    keep: Sequence[str] = ()  # columns that the caller will carry to the rows, so they are not called unused
    sheet: str | None = None
    header_line: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", checked_columns(self.columns))
        if self.format is not None:
            require_choice("format", self.format, FORMATS)
        if self.header_line is not None and (type(self.header_line) is not int or self.header_line < 0):
            raise PackingError(f"The header's line is a number from 1 up, or 0 for none, not {self.header_line!r}.")
        if self.format == "text" and self.columns:
            raise PackingError("Plain text has no columns to name. Choose another format, or name no columns.")


def from_file(file: IO[bytes], name: str, options: ReadOptions) -> Records:
    """`file` must be seekable, and stay open while the records are read."""
    file = unzipped(file, options.max_bytes)
    start, notes = next(blocks(file), b""), list[str]()
    kind = next((kind for magic, kind in _BINARY.items() if start.startswith(magic)), "text")
    if kind not in ("Parquet", "Arrow", "Excel", "text"):
        raise PackingError(f"This file is {kind}. Give JSON Lines, JSON, CSV, Parquet, Arrow, .xlsx or text.")
    if options.format and kind != {"parquet": "Parquet"}.get(options.format, "text"):
        found = "not Parquet" if options.format == "parquet" else kind
        raise PackingError(f"The format is set to {options.format}, but the file is {found}. Leave the format unset.")
    file.seek(0)
    if kind == "Excel":
        with errors_with(notes):
            records = _from_lines(sheet_lines(file, options.sheet, options.max_bytes, notes), "xlsx", options)
    elif kind == "text":
        text, notes = decoded(file, options.encoding)
        records = _from_stream(text, name.lower().removesuffix(".gz").rpartition(".")[2], options)
    else:
        records = Records(kind, arrow_records(file, start, options.max_bytes))
    if options.sheet and kind != "Excel":
        notes.append("Only a workbook has sheets, so the sheet is not used.")
    records.notes += notes
    return records


def from_text(text: str, options: ReadOptions) -> Records:
    if options.format == "parquet":
        raise PackingError("Parquet cannot be pasted. Give the file, or choose another format.")
    return _from_stream(_as_stream(text), "paste", options)


def _as_stream(text: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(text.encode(errors="surrogatepass")), "utf-8", "surrogatepass", newline="")


def _from_stream(stream: io.TextIOWrapper, suffix: str, options: ReadOptions) -> Records:
    head = stream.read(_HEAD).lstrip("\ufeff")
    has_fence = options.format != "text" and head.lstrip().startswith("```")  # as copied from a chat or a README
    if has_fence and (fenced := _FENCED.fullmatch((head + stream.read(LARGEST_EXAMPLE)).rstrip())):
        stream = _as_stream(re.sub(r"[^\r\n]", "", fenced[1]) + fenced[2])  # with its line numbers as they were
        head = stream.read(_HEAD)
    if options.format in ("json", "jsonl") or (options.format is None and _is_json(head, suffix)):
        several = re.search(r"[}\]]\s*[\r\n]\s*[{\[]", head)
        return Records("JSON Lines" if several else "JSON", json_records(stream))
    return _from_lines(_lines(stream), suffix, options)


def _lines(stream: IO[str]) -> Iterator[str]:
    stream.seek(0)
    for number, line in enumerate(iter(partial(stream.readline, LARGEST_EXAMPLE + 1), ""), 1):
        if len(line) > LARGEST_EXAMPLE:
            raise oversized(f"Line {number}")
        yield (line.lstrip("\ufeff") if number == 1 else line).rstrip("\x1a")  # old tools end a file with Ctrl-Z


def _from_lines(lines: Iterator[str], suffix: str, options: ReadOptions) -> Records:
    first_lines, size = [], 0
    for line in lines:  # enough to find the header in
        first_lines.append(line)
        size += len(line)
        if len(first_lines) >= 200 + (options.header_line or 0) or size > 2 * LARGEST_EXAMPLE:
            break
    lines = chain(first_lines, lines)
    kind, may_be_a_table = options.format or suffix, options.format != "text" and any(map(str.strip, first_lines))
    if may_be_a_table and (header := header_of(first_lines, kind, options.columns, options.header_line)):
        notes = header.notes(first_lines)
        rows = csv_records(islice(lines, header.line, None), header, notes, suffix in ("paste", "xlsx"))
        return Records("Excel" if suffix == "xlsx" else SEPARATORS[header.separator], rows, notes)
    texts: Iterator[tuple[int, str]] = enumerate((line.rstrip("\r\n") for line in lines), 1)
    if options.paragraphs:
        texts = _paragraphs(texts)
    items = ((f"Line {number}", text) for number, text in texts if text.strip())
    return Records("one example per paragraph" if options.paragraphs else "one example per line", items)


def _paragraphs(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    for is_text, run in groupby(lines, lambda each: bool(each[1].strip())):
        paragraph, first = io.StringIO(newline=""), 0
        for number, text in run if is_text else ():
            first = first or number
            paragraph.write(f"\n{text}" if number > first else text)
            if paragraph.tell() > LARGEST_EXAMPLE:
                raise oversized(f"Line {first}")
        yield first, paragraph.getvalue()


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


# A folder of files, a saved dataset or a dataset on the Hub.


_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|feather|xlsx|gz)$", re.IGNORECASE)


def from_dataset(path: Path, split: str | None, options: ReadOptions) -> Records:
    name = path.as_posix()
    could_be_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _DATA_FILE.search(name)
    if not path.is_dir() and (not could_be_on_hub or path.parent.is_dir()):
        raise PackingError(f"There is no file or folder at {name}. A dataset on the Hub is named owner/name.")
    import datasets

    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if path.is_dir() and not is_saved:
        return _from_folder(path, split, options)
    with _loading(path):
        loaded: Any = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name)
    if isinstance(loaded, dict):
        loaded = loaded[split := _chosen(split, loaded)]
    if not is_saved and loaded.info.builder_name == "csv":  # pandas has retyped its cells, so that 007 became 7
        as_text = datasets.Features(dict.fromkeys(loaded.column_names, datasets.Value("string")))
        loaded = datasets.load_dataset(name, split=split, features=as_text, na_filter=False)
    batches = (batch for table in loaded.with_format("arrow").iter(256) for batch in table.to_batches())
    return Records(f"a dataset (split {split})" if split else "a dataset", records_of(batches), size=len(loaded))


def _from_folder(folder: Path, split: str | None, options: ReadOptions) -> Records:
    """`datasets` says which files make a split. Each is then read as it would be by itself."""
    import datasets

    with _loading(folder):
        splits = datasets.load_dataset_builder(folder.as_posix()).config.data_files
    split = _chosen(split, splits)
    files = [Path(file) for file in splits[split]]
    read = {file.resolve() for file in files}
    unread = sorted(f.name for f in folder.rglob("*") if _DATA_FILE.search(f.name) and f.resolve() not in read)
    notes = [f"Left out {count(len(unread), 'file')} of the folder: {', '.join(unread):.300}."] if unread else []

    def items() -> Iterator[tuple[str, Any]]:
        for path in _unpacked(files):
            with path.open("rb") as file, errors_at(path.name):
                records = from_file(file, path.name, options)
                yield from ((f"{place} of {path.name}", record) for place, record in records.items)
            notes.extend(note for note in records.notes if note not in notes)

    return Records(f"a dataset (split {split})", items(), notes)


def _unpacked(files: list[Path]) -> Iterator[Path]:
    """Archives, and compression other than gzip, go through the cache of `datasets`."""
    import datasets

    for file in files:
        if _DATA_FILE.search(file.name):
            yield file
        else:
            manager = datasets.DownloadManager()
            yield from map(Path, manager.iter_files(manager.extract(str(file))))


def _chosen(split: str | None, splits: Any) -> str:
    split = split or (str(next(iter(splits))) if len(splits) == 1 else "train")
    require_choice("split", split, [str(name) for name in splits])
    return split


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub, the network and each file builder raise their own
        where = "a folder of data" if path.is_dir() else "a local file, nor a dataset that the Hub would give"
        raise PackingError(
            f"{path.as_posix()} is not {where} ({brief(error)}). Check the name and your access."
        ) from error
