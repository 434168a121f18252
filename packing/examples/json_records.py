"""JSON and JSON Lines -> records, read a block at a time."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import PackingError, Remedy
from .messages import is_turn

MAX_NESTING = 64
_BLOCK = 1 << 20  # characters
_LONGEST_LITERAL = 16  # an error this near the end of a block may only mean that a value was cut there
_NOT_SPACE = re.compile(r"\S")


def json_records(read: Callable[[int], str]) -> Iterator[tuple[str, Any]]:
    """Any number of JSON values, one after another. A list holds records, unless it is one conversation."""
    cursor = _Cursor(read)
    lists_of_text = 0
    while character := cursor.next_character():
        place = f"Line {cursor.line}"
        if character != "[":
            yield place, cursor.value()
            continue
        items = cursor.items()
        for number, item in enumerate(items, 1):
            if number == 1 and (is_turn(item) or isinstance(item, int)):
                yield place, [item, *items]
                break
            if number == 1 and isinstance(item, str):
                lists_of_text += 1
            if lists_of_text > 1:
                raise PackingError(
                    f"{place}: the lines are lists of texts, which do not say what each text is. "
                    'Write objects, such as {"prompt": "...", "completion": "..."}.'
                )
            yield f"Example {number}", item


class _Cursor:
    """A place in the text, and the block of text around it."""

    def __init__(self, read: Callable[[int], str]) -> None:
        self._read = read
        self._decoder = json.JSONDecoder(parse_float=_Float.parse, object_pairs_hook=_unique_keys)
        self._text = ""
        self._at = 0
        self._columns_before = 0  # characters of the block's first line that were in earlier blocks
        self.line = 1

    def next_character(self) -> str:
        """Move to the next character that is not a space, and return it. At the end, return ""."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                if self._text.count("{", self._at, end) + self._text.count("[", self._at, end) > MAX_NESTING:
                    _limit_nesting(value)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
                if cut_short and self._read_more():
                    continue
                raise self._broken(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
            except RecursionError:
                raise PackingError(
                    f"Line {self.line}: the JSON nests over {MAX_NESTING} levels deep. Flatten it."
                ) from None
            except ValueError as error:
                raise PackingError(f"Line {self.line}: {error}.") from None
            self._move_to(end)
            return value

    def items(self) -> Iterator[Any]:
        """The values of the list that starts here, one at a time."""
        self._at += 1
        if self.next_character() != "]":
            yield self.value()
            while self.next_character() == ",":
                self._at += 1
                self.next_character()
                yield self.value()
        if self.next_character() != "]":
            raise self._broken("Expecting ',' or ']'", self._at)
        self._at += 1

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        more = self._read(max(_BLOCK, len(self._text) - self._at))  # doubling keeps a long value linear
        if more:
            self._columns_before = self._column(self._at) - 1
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _column(self, position: int) -> int:
        line_break = self._text.rfind("\n", 0, position)
        return position - line_break + (self._columns_before if line_break < 0 else 0)

    def _broken(self, cause: str, position: int) -> PackingError:
        line = self.line + self._text.count("\n", self._at, position)
        inside = f", in the example that starts on line {self.line}" if line != self.line else ""
        return PackingError(
            f"Line {line}, column {self._column(position)}: broken JSON{inside}: {cause}. "
            "Check the quotes, commas and brackets there.",
            Remedy("format", "text", "If this is plain text"),
        )


class _Float(float):
    """A JSON number that remembers how it was written, so that 1.50 as an answer stays "1.50"."""

    spelling: str

    @classmethod
    def parse(cls, spelling: str) -> "_Float":
        number = cls(spelling)
        number.spelling = spelling
        return number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.60} stands twice in one object. Keep one")
    return record


def _limit_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        inside = (inner for outer in level if isinstance(outer, dict | list) for inner in _values(outer))
        level = [inner for inner in inside if isinstance(inner, dict | list)]
        if not level:
            return
    raise RecursionError


def _values(container: dict | list) -> Any:
    return container.values() if isinstance(container, dict) else container
