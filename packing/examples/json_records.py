"""JSON and JSON Lines -> records. A list that is too large to be one example is streamed by ijson."""

import json
import re
from collections import OrderedDict
from collections.abc import Iterator
from io import TextIOWrapper
from itertools import islice
from types import SimpleNamespace
from typing import Any

import ijson

from ..errors import PackingError, Remedy
from .decoding import LARGEST_EXAMPLE, oversized
from .messages import is_turn

_MOST_LEVELS = 64
_TOO_DEEP = f"the JSON nests over {_MOST_LEVELS} levels deep. Flatten it"
_BLOCK = 1 << 20  # characters
_LONGEST_LITERAL = 16  # an error this near the end of a block may only mean that a value was cut there
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # also the marks with which some tools begin and end a file


def json_records(stream: TextIOWrapper, limit: int = LARGEST_EXAMPLE) -> Iterator[tuple[str, Any]]:
    """Any number of JSON values, one after another. A list holds records, unless it is one conversation."""
    decode = json.JSONDecoder(parse_float=_Float, object_pairs_hook=_unique_keys).raw_decode
    text, at, line, values, lists_of_text = "", 0, 1, 0, 0
    stream.seek(0)
    stream.reconfigure(newline=None)  # every line break becomes a line feed
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        try:
            value, end = decode(text, at)
            if text.count("{", at, end) + text.count("[", at, end) > _MOST_LEVELS:
                _plain(value, _MOST_LEVELS + isinstance(value, list))
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_LITERAL
            held = len(text) - at
            if is_cut and held > limit:
                if values:
                    raise oversized(f"Line {line}") from None
                yield from _streamed(stream, text[at], f"Line {line}")
            elif is_cut and (more := stream.read(min(max(_BLOCK, held), limit + 1 - held))):
                column = min(at - text.rfind("\n", 0, at) - 1, _BLOCK)  # kept, for the column of an error
                text, at = text[at - column :] + more, column
                continue
            elif held:
                raise _broken(error, line, line + text.count("\n", at, error.pos)) from None
            return
        except (RecursionError, ValueError, LookupError) as error:
            raise PackingError(f"Line {line}: {_TOO_DEEP if isinstance(error, RecursionError) else error}.") from None

        if not isinstance(value, list) or any(map(_is_part_of_an_example, value[:1])):
            yield f"Line {line}", value
        elif (lists_of_text := lists_of_text + any(isinstance(each, str) for each in value[:1])) > 1:
            example = '{"prompt": "...", "completion": "..."}'
            raise PackingError(f"Line {line}: the lines are lists of texts with no names. Write them as {example}.")
        else:
            yield from ((f"Example {number}", each) for number, each in enumerate(value, 1))
        line, at, values = line + text.count("\n", at, end), end, values + 1


def _is_part_of_an_example(item: Any) -> bool:
    return is_turn(item) or isinstance(item, int)


def _streamed(stream: TextIOWrapper, bracket: str, place: str) -> Iterator[tuple[str, Any]]:
    """A file that is one list of records, or one object around such a list, as in {"data": [...]}."""
    number = unused = 0  # the records so far, and the characters that were read since the last

    def read(size: int) -> bytes:
        nonlocal unused
        if (unused := unused + size) > LARGEST_EXAMPLE + 2 * size:
            raise oversized(f"Example {number + 1}" if number else place)
        return stream.read(size).rstrip("\x1a").encode(errors="surrogatepass")

    def from_the_start() -> Any:
        stream.seek(0)
        if stream.read(1) != "\ufeff":
            stream.seek(0)
        return SimpleNamespace(read=read)

    try:
        items, beside = "item", ijson.ObjectBuilder()
        if bracket == "{":  # first find its list, and what stands beside that
            objects = (path for path, event, _ in ijson.parse(from_the_start()) if event == "start_map")
            if not (items := next((path for path in objects if path.endswith(".item")), "")):
                raise oversized(place)
            for path, event, value in ijson.parse(from_the_start(), use_float=True):
                if path.startswith(items):
                    unused = 0
                else:
                    beside.event(event, value)
        for item in map(_plain, ijson.items(from_the_start(), items, map_type=_UniqueKeys)):
            if _is_part_of_an_example(item):
                raise oversized(place)
            number, unused = number + 1, 0
            yield f"Example {number}", {**beside.value, items.removesuffix(".item"): [item]} if bracket == "{" else item
    except (ijson.JSONError, RecursionError, LookupError) as error:
        if not re.search("NaN|Infinity", str(error)):
            cause = str(error).partition("\n")[0]
            raise PackingError(f"Example {number + 1}: broken JSON ({cause}). Check the file from there on.") from None
        yield from islice(json_records(stream, 1 << 60), number, None)  # only Python's parser reads those


def _broken(error: json.JSONDecodeError, first_line: int, line: int) -> PackingError:
    inside = f", in the value that starts on line {first_line}" if line != first_line else ""
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return PackingError(
        f"Line {line}, column {error.colno}: broken JSON{inside}: {cause}. Check its quotes, commas and brackets.",
        Remedy("format", "text", "If this is plain text"),
    )


class _Float(float):
    """A JSON number that remembers how it was written, so that 1.50 as an answer stays "1.50"."""

    def __init__(self, spelling: Any) -> None:
        self.spelling = str(spelling)


class _UniqueKeys(OrderedDict):
    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise LookupError(f"the key {key!r:.60} stands twice in one object. Keep one")
        super().__setitem__(key, value)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)  # much quicker, so the class above only names a key that is repeated
    return record if len(record) == len(pairs) else _UniqueKeys(pairs)


def _plain(value: Any, levels: int = _MOST_LEVELS) -> Any:
    """In the types that Python's parser gives. It raises if the value nests too deeply."""
    if not isinstance(value, dict | list):
        return _Float(value) if type(value).__name__ == "Decimal" else value
    if not levels:
        raise RecursionError(_TOO_DEEP)
    if isinstance(value, list):
        return [each if type(each) in (int, str) else _plain(each, levels - 1) for each in value]
    return {key: _plain(each, levels - 1) for key, each in value.items()}
