"""JSON and JSON Lines -> records. A list that is too large to be one example is streamed by ijson."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

import ijson

from ..errors import PackingError, Remedy
from .limits import LARGEST_EXAMPLE, MOST_LEVELS, oversized
from .messages import is_turn

Read = Callable[[int], str]
_BLOCK = 1 << 20  # characters
_LONGEST_LITERAL = 16  # an error this near the end of a block may only mean that a value was cut there
_SPACE = re.compile(r"\s*")


def json_records(from_the_start: Callable[[], Read], limit: float = LARGEST_EXAMPLE) -> Iterator[tuple[str, Any]]:
    """Any number of JSON values, one after another. A list holds records, unless it is one conversation."""
    read, decode = from_the_start(), json.JSONDecoder(parse_float=_Float, object_pairs_hook=_unique_keys).raw_decode
    text, at, line, values, lists_of_text = "", 0, 1, 0, 0
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        try:
            value, end = decode(text, at)
            if text.count("{", at, end) + text.count("[", at, end) > MOST_LEVELS:
                _plain(value, MOST_LEVELS + isinstance(value, list))
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_LITERAL
            if is_cut and len(text) - at > limit:
                yield from _streamed(from_the_start, f"Line {line}", can_stream=values == 0)
            elif is_cut and (more := read(int(min(max(_BLOCK, len(text) - at), limit + 1 - len(text) + at)))):
                column = min(at - text.rfind("\n", 0, at) - 1, _BLOCK)  # kept, for the column of an error
                text, at = text[at - column :] + more, column
                continue
            elif at < len(text):
                raise _broken(error, line, line + text.count("\n", at, error.pos)) from None
            return
        except (RecursionError, ValueError) as error:
            cause = (
                error if isinstance(error, ValueError) else f"the JSON nests over {MOST_LEVELS} levels deep. Flatten it"
            )
            raise PackingError(f"Line {line}: {cause}.") from None

        holds_records = isinstance(value, list) and not any(
            is_turn(each) or isinstance(each, int) for each in value[:1]
        )
        if (lists_of_text := lists_of_text + (holds_records and any(isinstance(each, str) for each in value[:1]))) > 1:
            raise PackingError(
                f"Line {line}: the lines are lists of texts, which do not say what each text is. "
                'Write objects, such as {"prompt": "...", "completion": "..."}.'
            )
        yield from (
            ((f"Example {n}", each) for n, each in enumerate(value, 1)) if holds_records else [(f"Line {line}", value)]
        )
        line, at, values = line + text.count("\n", at, end), end, values + 1


def _streamed(from_the_start: Callable[[], Read], place: str, can_stream: bool) -> Iterator[tuple[str, Any]]:
    """A file that is one list of records, or one object around such a list, as in {"data": [...]}."""
    number = unused = 0  # the records so far, and the characters that were read since the last

    def file() -> Any:
        def read_bytes(size: int) -> bytes:
            nonlocal unused
            if (unused := unused + size) > LARGEST_EXAMPLE + 2 * size:
                raise oversized(f"Example {number + 1}" if number else place)
            return read(size).encode(errors="surrogatepass") if size else b""

        read = from_the_start()
        return SimpleNamespace(read=read_bytes)

    try:
        if not can_stream:
            raise oversized(place)
        outer, key = {}, None
        if from_the_start()(_BLOCK).lstrip().startswith("{"):  # first find its list, and what stands beside that
            key = next(path for path, event, _ in ijson.parse(file()) if event == "start_map" and path).removesuffix(
                ".item"
            )
            beside, unused = ijson.ObjectBuilder(), 0
            for path, event, value in ijson.parse(file(), use_float=True):
                if not path.startswith(f"{key}.item"):
                    beside.event(event, value)
                unused *= path != f"{key}.item"
            outer = beside.value
        for item in ijson.items(file(), f"{key}.item" if key else "item", map_type=_UniqueKeys):
            if is_turn(item) or isinstance(item, int):  # the list is one conversation
                raise oversized(place)
            number, unused = number + 1, 0
            yield f"Example {number}", {**outer, key: [_plain(item)]} if key else _plain(item)
    except (ijson.JSONError, RecursionError, KeyError) as error:
        if not re.search("NaN|Infinity", str(error)):
            cause = str(error).partition("\n")[0]
            raise PackingError(f"Example {number + 1}: broken JSON ({cause}). Check the file from there on.") from None
        yield from islice(json_records(from_the_start, float("inf")), number, None)  # only Python's parser reads those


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


class _UniqueKeys(dict):
    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise KeyError(f"the key {key!r:.60} stands twice in one object")
        super().__setitem__(key, value)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.60} stands twice in one object. Keep one")
    return record


def _plain(value: Any, levels: int = MOST_LEVELS) -> Any:
    """In the types that Python's parser gives. It raises if the value nests too deeply."""
    if not isinstance(value, dict | list):
        return _Float(value) if type(value).__name__ == "Decimal" else value
    if not levels:
        raise RecursionError(f"it nests over {MOST_LEVELS} levels deep")
    if isinstance(value, list):
        return [each if type(each) in (int, str) else _plain(each, levels - 1) for each in value]
    return {key: _plain(each, levels - 1) for key, each in value.items()}
