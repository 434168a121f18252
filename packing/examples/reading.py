"""A file, a folder, a dataset's name or a paste -> examples."""

from __future__ import annotations

import io
import os
import re
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..core.errors import Message, Note, Notes, PackingError, Remedy, count, errors_at, errors_with, printable, warn
from .columns import ANY_PAIR, UnknownColumns, is_blank, is_metadata, is_prose, tidy
from .formats import ReadOptions, Records, from_dataset, from_file, from_text
from .recognising import SourcedExample, recognise, unknown_columns
from .schemas import FIELDS, PAIR, SCHEMAS

_MOST_NAMES = 200  # of columns remembered, as a file may give each record keys of its own
_MOST_UNUSED_NOTES = 10


class Examples(list[dict[str, Any]]):
    """A list of examples that also says how it was read."""

    description: str = ""  # "1,319 examples: question/answer, JSON Lines."
    notes: Sequence[str] = ()  # what was skipped, guessed or not used
    columns: Sequence[str] = ()  # the source's own names; if reading fails, `UnknownColumns.columns` has them
    format: str = ""  # "TSV", "JSON Lines" and so on
    bad_answers: int = 0  # how many are labelled as bad
    pairs: int = 0  # how many of the examples are preference pairs


def read_examples(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    split: str | None = None,
    paragraphs: bool = False,
    encoding: str | None = None,
    format: str | None = None,
    sheet: str | None = None,
    header_line: int | None = None,
) -> Examples:
    """Read a file, a dataset saved with `save_to_disk`, or a dataset on the Hub.

    The result is a list of dicts; its `description` says what was recognised. Any part of a record that is not
    used is named in a `PackingWarning`, except plain metadata such as an id, which only the description names.

    Args:
        columns: names your columns, as in `{"question": "query", "answer": "reply"}`.
        split: which split of a dataset. By default "train", or the only one.
        paragraphs: in plain text, blank lines separate the examples. By default each line is one.
        encoding: needed only for text that is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        format: "jsonl", "json", "csv", "tsv", "parquet" or "text". By default the content decides.
        sheet: the name of a workbook's sheet. By default the first.
        header_line: the line of a table that names its columns, or 0 if none does. By default it is looked for.
    """
    options = ReadOptions(columns, paragraphs, encoding, format=format, sheet=sheet, header_line=header_line)
    return read_path(path, split, options)


def read_path(path: str | os.PathLike[str], split: str | None, options: ReadOptions) -> Examples:
    with open_records(path, split, options) as records:
        examples = _collect(records, options)
    for note in examples.notes:
        warn(note)
    return examples


def read_bytes(data: bytes, name: str, options: ReadOptions) -> Examples:
    with errors_with((records := from_file(io.BytesIO(data), name, options)).notes):
        return _collect(records, options)


def read_paste(text: str, options: ReadOptions) -> Examples:
    return _collect(from_text(text, options), options)


def _collect(records: Records, options: ReadOptions) -> Examples:
    inventory = Inventory(options)
    examples = Examples(example for place, record in records.items for example in inventory.examples(place, record))
    examples.description = inventory.describe(records)
    examples.notes = records.notes + inventory.notes.sentences()
    examples.columns, examples.pairs = list(inventory.columns), inventory.schemas[PAIR]
    examples.format, examples.bad_answers = records.format, inventory.bad_answers
    return examples


@contextmanager
def open_records(path: str | os.PathLike[str], split: str | None, options: ReadOptions) -> Iterator[Records]:
    """The records of a file or a dataset, which are read as they are asked for."""
    source = Path(path).expanduser()
    with ExitStack() as stack:
        try:
            if source.exists() and not source.is_dir():
                file: IO[bytes] = stack.enter_context(source.open("rb"))
                if not file.seekable():  # a pipe
                    pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(pipe, file)
                size = file.seek(0, io.SEEK_END)
                records = from_file(file, source.name, options)
                records.position, records.size = file.tell, size
                if split not in (None, "train"):
                    records.notes.append(f"A file has no splits, so all of it was read, and not only {split!r}.")
            else:
                records = from_dataset(source, split, options)
        except OSError as error:
            raise PackingError(f"{path} cannot be read: {error.strerror or error}.") from error
        with errors_with(records.notes):
            yield records


# Is a column that no field takes really an input, such as the `source` of a translation? Without it, a model would
# learn to answer a question that it was never shown. So such a file is refused until its columns are named.


_SAMPLE = 256  # examples
_ENOUGH_TO_VARY = 8
_NAMES_OF_INPUTS = {"source", "src", "source_text", "input", "context", "passage", "document", "article", "background"}
_WORDS = re.compile(r"[^\W\d_]\S* +[^\W\d_]|[^\x00-\u024f]{2}")  # two words, or a script that needs no spaces


class _Seen(NamedTuple):
    prompt: int  # these two are digests
    value: int
    is_in_words: bool
    is_prose: bool


@dataclass
class LeftOut:
    seen: dict[str, list[_Seen]] = field(default_factory=dict)  # for each column of text
    examples: int = 0
    columns: Collection[str] = ()  # these two are those of the last example
    schema: str = ""

    def add(self, example: SourcedExample, kept: Collection[str]) -> None:
        if self.has_seen_enough or not example.unused or not example.keys() & {"prompt", "messages"}:
            return
        self.examples += 1
        prompt, whole = example.get("prompt") or example.get("messages", [])[:-1], str(example)
        for name, value in example.unused.items():
            is_text = name in example.columns and isinstance(value, str) and value.strip()
            if is_text and tidy(name) not in map(tidy, kept):
                is_in_words = bool(_WORDS.search(value)) and repr(value)[1:-1] not in whole
                found = _Seen(_digest(prompt), _digest(value), is_in_words, is_in_words and is_prose(value))
                self.seen.setdefault(name, []).append(found)
        self.columns = [str(column) for column in example.columns]
        self.schema = example.schema

    @property
    def has_seen_enough(self) -> bool:
        return self.examples >= _SAMPLE

    def merge(self, later: LeftOut) -> None:
        if later.examples and not self.has_seen_enough:
            self.examples, self.columns, self.schema = self.examples + later.examples, later.columns, later.schema
            for name, seen in later.seen.items():
                self.seen.setdefault(name, []).extend(seen)

    def require_none_is_an_input(self) -> None:
        for name in (name for name, seen in self.seen.items() if _is_an_input(name, seen)):
            used = next((each for each in self.columns if tidy(each) in FIELDS and each not in self.seen), "MY_COLUMN")
            schema = next(each for each in SCHEMAS if each.name == self.schema)
            places = [own for own in ("context", "input") if own in schema.optional]
            in_the_prompt = {places[0]: name} if places else ANY_PAIR | {"context": name}
            message = Message(
                f"The column {name!r:.60} reads like a part of the prompt, but no field takes it",
                Remedy("columns", in_the_prompt, "To put it into the prompt"),
                Remedy("columns", {tidy(used): used}, "To leave it out"),
            )
            raise UnknownColumns(message, self.columns)


def _digest(value: object) -> int:
    """The same in every process, which `hash` is not."""
    return zlib.crc32(ascii(value).encode())


def _is_an_input(name: str, seen: list[_Seen]) -> bool:
    """Metadata repeats a few short values. An input is new in each example, and may be all that tells them apart."""
    prompts, values = len({each.prompt for each in seen}), len({each.value for each in seen})
    is_new_each_time = values > 0.8 * len(seen) and 2 * sum(each.is_in_words for each in seen) >= len(seen)
    if tidy(name) in _NAMES_OF_INPUTS:
        varies_enough = prompts < values or values >= _ENOUGH_TO_VARY
        return (is_new_each_time and varies_enough) or any(each.is_prose for each in seen)
    return is_new_each_time and prompts == 1 < values


@dataclass
class Inventory:
    """What the records held. Inventories of the parts of a file can be merged, in order."""

    options: ReadOptions
    schemas: Counter[str] = field(default_factory=Counter)
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set, as is `unused`
    unused: dict[str, None] = field(default_factory=dict)
    formats: dict[str, str] = field(default_factory=dict)  # "turns" or "text" -> the first prompt that is so
    bad_answers: int = 0
    notes: Notes = field(default_factory=Notes)
    left_out: LeftOut = field(default_factory=LeftOut)

    def examples(self, place: str, record: Any) -> Iterator[SourcedExample]:
        """Recognise a record's examples, and count them. One that was read before keeps its place."""
        with errors_at(place := getattr(record, "place", place)):
            for example in recognise(record, self.options.columns):
                example.place = place
                self.schemas[example.schema] += 1
                if prompt := example.get("messages") or example.get("prompt"):
                    self.formats.setdefault("text" if isinstance(prompt, str) else "turns", place)
                self.bad_answers += example.get("label") is False
                if len(self.columns) < _MOST_NAMES and (self.options.keep or not isinstance(record, str)):
                    self.columns.update(dict.fromkeys(map(str, example.columns)))
                self._add_unused(example.unused, place)
                if not self.options.columns:  # whoever names columns has chosen
                    self.left_out.add(example, self.options.keep)
                yield example

    def lacks(self, names: Iterable[str]) -> list[str]:
        """Those that no example so far has as a column."""
        seen = {*map(tidy, self.columns)}
        return [name for name in names if self.schemas and len(seen) < _MOST_NAMES and tidy(name) not in seen]

    def require_kept(self, records: Iterable[tuple[str, Any]] = ()) -> None:
        """Refuse a column to keep that no example has. It reads `records` only until it has seen them all."""
        for place, record in records if self.options.keep else ():
            if list(self.examples(place, record)) and not self.lacks(self.options.keep):
                return
        for name in self.lacks(self.options.keep):
            raise PackingError(f"No example has the column {name!r} to keep. They have {', '.join(self.columns):.300}.")

    def _add_unused(self, unused: Mapping[str, Any], place: str) -> None:
        for name, value in unused.items():
            if tidy(name) in map(tidy, self.options.keep):
                continue
            if len(self.unused) < _MOST_NAMES:
                self.unused[name] = None
            if is_metadata(name, value) or is_blank(value):
                continue
            note = Note(f"{name!r:.80} is not used, and does not reach the model")
            if note not in self.notes and len(self.notes) >= _MOST_UNUSED_NOTES:
                note = Note("Further columns are not used")
            self.notes.add([note], place)

    def merge(self, later: Inventory) -> None:
        self.schemas.update(later.schemas)
        self.formats = later.formats | self.formats
        self.bad_answers += later.bad_answers
        self.notes.merge(later.notes)
        self.left_out.merge(later.left_out)
        for own, other in ((self.columns, later.columns), (self.unused, later.unused)):
            if len(own) < _MOST_NAMES:
                own.update(other)

    def describe(self, records: Records) -> str:
        """Call it after the last record. It also refuses what only the whole file can show to be wrong."""
        if not self.schemas:
            raise PackingError("There are no examples. Give one per line, as plain text or as JSON.")
        self.left_out.require_none_is_an_input()
        named = self.options.columns or {}
        if self.lacks(named.values()):
            raise UnknownColumns(unknown_columns(self.columns, named).at("The data cannot be read"), self.columns)
        kinds = [f"{name} ({number:,})" if len(self.schemas) > 1 else name for name, number in self.schemas.items()]
        description = f"{count(self.schemas.total(), 'example')}: {', '.join(kinds)}, {records.format}."
        if self.bad_answers:
            description += f" Labelled as bad: {count(self.bad_answers, 'answer')}."
        if self.unused:
            description += f" Columns not used: {', '.join(self.unused):.300}."
        return printable(description)
