"""JSON and JSON Lines -> records. A list is read one item at a time, so a file of any size takes little memory."""

import json
import re
from collections import Counter
from collections.abc import Generator, Iterator
from io import TextIOWrapper
from itertools import chain, islice
from typing import Any

from ..core.errors import PackingError, Remedy
from .binary import LARGEST_EXAMPLE, oversized
from .columns import field_name
from .messages import is_turn
from .recognising import PartOfAList, find_schema

_MOST_LEVELS = 64
_TOO_DEEP = f"the JSON nests over {_MOST_LEVELS} levels deep. Flatten it"
_BLOCK = 1 << 20  # characters
_LONGEST_LITERAL = 16  # an error this near the end of a block may only mean that a value was cut there
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # also the marks with which some tools begin and end a file


def json_records(stream: TextIOWrapper) -> Iterator[tuple[str, Any]]:
    """Any number of JSON values, one after another. A list holds records, unless it is one conversation."""
    text, values, lists_of_text = _Text(stream), 0, 0
    while bracket := text.peek():
        place, start, values = f"Line {text.line}", text.position, values + 1
        if bracket != "[":
            try:
                record = text.value()
            except (_TooLarge, PackingError) as problem:
                if bracket != "{" or values > 1:
                    raise oversized(place) if isinstance(problem, _TooLarge) else problem from None
                text = yield from _around_a_list(stream, place)  # which also says which item is broken
            else:
                yield place, record
            continue

        items = text.items()
        first = list(islice(items, 1))
        if any(map(_is_part_of_an_example, first)):
            yield place, [text.within_one_example(item, start, place) for item in chain(first, items)]
        elif (lists_of_text := lists_of_text + any(isinstance(each, str) for each in first)) > 1:
            example = '{"prompt": "...", "completion": "..."}'
            raise PackingError(f"{place}: the lines are lists of texts with no names. Write them as {example}.")
        else:
            yield from ((f"Example {number}", each) for number, each in enumerate(chain(first, items), 1))


def _is_part_of_an_example(item: Any) -> bool:
    return is_turn(item) or isinstance(item, int)


def _around_a_list(stream: TextIOWrapper, place: str) -> Generator[tuple[str, Any], None, "_Text"]:
    """A file that is one object, as {"data": [...]} is. The first reading finds what stands beside its long list."""
    text, beside, long_list, size = _Text(stream), dict[str, Any](), None, 0
    for key in text.members():
        start = text.position
        try:
            beside[key] = text.value(_MOST_LEVELS - 1)
            size += text.position - start
        except (_TooLarge, PackingError) as problem:
            if long_list is not None or text.peek() != "[" or not all(map(_is_a_record, text.items())):
                raise oversized(place) if isinstance(problem, _TooLarge) else problem from None
            long_list = key
        if size > 2 * LARGEST_EXAMPLE:
            raise oversized(place)
    if find_schema(map(field_name, [*beside, long_list])):  # it is one example after all
        raise oversized(place)
    if long_list is None:
        yield place, beside
        return text

    text = _Text(stream)
    for key in text.members():
        if key != long_list:
            text.value()
            continue
        for number, item in enumerate(text.items(), 1):
            yield place, {**beside, key: PartOfAList(item, number)}
    return text


def _is_a_record(item: Any) -> bool:
    return isinstance(item, dict) and not is_turn(item)


class _TooLarge(Exception):
    """The next value is larger than one example may be. None of it has been taken."""


class _Text:
    """A JSON file from its start, of which only the value that is being read is in memory."""

    def __init__(self, stream: TextIOWrapper) -> None:
        stream.seek(0)
        stream.reconfigure(newline=None)  # every line break becomes a line feed
        self._stream, self._held, self._at = stream, "", 0
        self.line, self.position = 1, 0
        self._column_of_held = 0  # the characters of its first line that are no longer held
        self._decode = json.JSONDecoder(parse_float=_Float, object_pairs_hook=_unique_keys).raw_decode

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            self._go_to(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def value(self, levels: int = _MOST_LEVELS) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._held, self._at)
                if end > len(self._held) - _LONGEST_LITERAL and not self._is_full and self._read_more():
                    continue  # a number may go on
                if self._held.count("{", self._at, end) + self._held.count("[", self._at, end) > levels:
                    _require_depth(value, levels)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._held) - _LONGEST_LITERAL
                if is_cut and self._is_full:
                    raise _TooLarge from None
                if not (is_cut and self._read_more()):
                    raise self._broken(error.msg, error.pos) from None
            except (RecursionError, ValueError) as error:
                cause = _TOO_DEEP if isinstance(error, RecursionError) else error
                raise PackingError(f"Line {self.line}: {cause}.") from None
            else:
                self._go_to(end)
                return value

    def items(self) -> Iterator[Any]:
        """Of the list that begins here."""
        for number in self._entries("]"):
            try:
                yield self.value()
            except _TooLarge:
                raise oversized(f"Example {number}") from None

    def members(self) -> Iterator[str]:
        """The keys of the object that begins here. After each, the caller must take its value."""
        seen: set[str] = set()
        first_line = self.line
        for _ in self._entries("}"):
            if self.peek() != '"':
                raise self._broken("Expecting property name enclosed in double quotes", self._at, first_line)
            try:
                key = self.value()
            except _TooLarge:
                raise oversized(f"Line {self.line}") from None
            if key in seen:
                raise PackingError(f"Line {self.line}: {_stands_twice(key)}.")
            seen.add(key)
            self._take(":")
            yield key

    def within_one_example(self, item: Any, start: int, place: str) -> Any:
        if self.position - start > LARGEST_EXAMPLE:
            raise oversized(place)
        return item

    def _entries(self, closing: str) -> Iterator[int]:
        """Takes the brackets and commas, and counts what stands between them."""
        self._take(self.peek())
        number, first_line = 0, self.line
        while self.peek() != closing:
            if number:
                self._take(",", first_line)
            yield (number := number + 1)
        self._take(closing)

    def _take(self, character: str, first_line: int | None = None) -> None:
        if self.peek() != character:
            raise self._broken(f"Expecting {character!r} delimiter", self._at, first_line)
        self._go_to(self._at + 1)

    def _go_to(self, at: int) -> None:
        self.line += self._held.count("\n", self._at, at)
        self.position, self._at = self.position + at - self._at, at

    @property
    def _is_full(self) -> bool:
        return len(self._held) - self._at > LARGEST_EXAMPLE

    def _read_more(self) -> bool:
        """As much again as is held, so that a long value is not parsed many times over."""
        waiting = len(self._held) - self._at
        if more := self._stream.read(min(max(_BLOCK, waiting), LARGEST_EXAMPLE + 1 - waiting)):
            self._column_of_held = self._column(self._at) - 1
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def _column(self, at: int) -> int:
        line_break = self._held.rfind("\n", 0, at)
        return at - line_break + (self._column_of_held if line_break < 0 else 0)

    def _broken(self, cause: str, at: int, first_line: int | None = None) -> PackingError:
        line, first_line = self.line + self._held.count("\n", self._at, at), first_line or self.line
        inside = f", in the value that starts on line {first_line}" if line != first_line else ""
        cause = cause.removesuffix(" at").removesuffix(" starting")
        return PackingError(
            f"Line {line}, column {self._column(at)}: broken JSON{inside}: {cause}. "
            "Check its quotes, commas and brackets.",
            Remedy("format", "text", "If this is plain text"),
        )


class _Float(float):
    """A JSON number that remembers how it was written, so that 1.50 as an answer stays "1.50"."""

    def __init__(self, spelling: Any) -> None:
        self.spelling = str(spelling)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(_stands_twice(key))
    return record


def _stands_twice(key: str) -> str:
    return f"the key {key!r:.60} stands twice in one object. Keep one"


def _require_depth(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for each in value.values() if isinstance(value, dict) else value:
            if isinstance(each, dict | list):
                _require_depth(each, levels - 1)
