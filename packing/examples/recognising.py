"""Finding the schema of a record, or saying why it has none. Errors are phrased to follow "Line 3: "."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from ..core.errors import Message, PackingError, Remedy, errors_at, require_choice
from ..core.labels import PER_TOKEN
from .columns import ANY_PAIR, UnknownColumns, field_name, is_blank, is_missing, tidy
from .messages import is_turn
from .schemas import FIELDS, SCHEMAS, Fields, Schema

_MOST_LEVELS = 8  # of records inside records


class SourcedExample(dict[str, Any]):
    """An example that remembers where it came from."""

    __slots__ = ("columns", "place", "schema", "unused")
    place: str  # such as "Line 3"
    columns: Mapping[Any, Any]  # the record's own, so that `tokenize` can keep some
    schema: str
    unused: dict[str, Any]  # what is left over of the record, at any depth: its name -> its value


class PartOfAList(list[Any]):
    """One item of a list that is too long to hold, with its number there."""

    def __init__(self, item: Any, number: int) -> None:
        super().__init__([item])
        self.number = number


def checked_columns(columns: Mapping[str, str] | None) -> dict[str, str] | None:
    """A user's mapping from field to column, with its fields in lower case."""
    if not columns:
        return None
    if not isinstance(columns, Mapping) or not all(isinstance(column, str) for column in columns.values()):
        raise PackingError('columns must map fields to the names of columns, as in {"question": "query"}.')
    checked: dict[str, str] = {}
    for given, column in columns.items():
        field = tidy(str(given))
        if field not in FIELDS and tidy(column) in FIELDS:
            raise PackingError(f"{given!r:.60} is not a field. The field comes first, as in {tidy(column)}={given}.")
        require_choice("field", field, FIELDS)
        if field in checked or tidy(column) in map(tidy, checked.values()):
            raise PackingError(f"{field}={column} repeats a field or a column. Name each one once.")
        checked[field] = column
    return checked


def _schemas_for(columns: Mapping[str, str] | None) -> Iterable[Schema]:
    """Those that have a place for every field that the user named."""
    return [each for each in SCHEMAS if columns.keys() <= {*each.required, *each.optional}] if columns else SCHEMAS


def find_schema(fields: Iterable[str], columns: Mapping[str, str] | None = None) -> Schema | None:
    present = set(fields)
    return next((schema for schema in _schemas_for(columns) if present.issuperset(schema.required)), None)


def recognise(record: Any, columns: Mapping[str, str] | None = None, level: int = 0) -> Iterator[SourcedExample]:
    """The examples in a record: one, unless it holds a list of records."""
    record = _as_mapping(record)
    names = _field_names(record, columns)
    schema = find_schema(names, columns)
    if schema is None:
        yield from _recognise_inside(record, names, columns, level)
        return
    if "label" in names and "label" in (columns or {}):  # the user says that it is a mark, and no class
        names["kto_tag"] = names.pop("label")
    fields = Fields({name: record[column] for name, column in names.items()}, blank=_blank_fields(record, columns))
    example = SourcedExample(schema.build(fields))
    example.schema, example.columns = schema.name, {key: None if key in PER_TOKEN else record[key] for key in record}
    if isinstance(record, SourcedExample):  # it was read before
        example.columns = {**record.columns, **{key: record[key] for key in record if key not in example}}
    example.unused = {str(names.get(name, name)): value for name, value in fields.left.items()} | fields.unused_inside
    yield example


def _blank_fields(record: Mapping[Any, Any], columns: Mapping[str, str] | None) -> set[str]:
    return {field_name(column, columns) for column, value in record.items() if is_blank(value)}


def _as_mapping(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, list) and record and isinstance(record[0], Mapping):
        return {"messages": record}
    is_tokens = isinstance(record, list) and record and isinstance(record[0], int)
    advice = '. If these are token ids, write {"input_ids": [...]}' if is_tokens else ""
    raise PackingError(f"an example must be a string or an object with named fields, not {record!r:.40}{advice}")


def _field_names(record: Mapping[Any, Any], columns: Mapping[str, str] | None) -> dict[str, Any]:
    """Field -> column, for the columns that have a value."""
    names: dict[str, Any] = {}
    for column, value in record.items():
        if is_missing(value):
            continue
        name = field_name(column, columns)
        if name in names:
            if tidy(str(column)) == tidy(str(names[name])):
                raise PackingError(f"two of its columns differ only in letter case: {names[name]}, {column}")
            if tidy(str(column)) == name:  # as "system" beside "system_prompt": the field's own name wins
                names[name], column = column, names[name]
            name = f"unused {column}"
        names[name] = column
    return names


def _recognise_inside(
    record: Mapping[Any, Any], names: dict[str, Any], columns: Mapping[str, str] | None, level: int
) -> Iterator[SourcedExample]:
    """A record with one list of objects stands for each of them, joined with the record's other columns."""
    lists = [key for key, value in record.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    lists = [key for key in lists if field_name(key, columns) != "tools"]
    if len(lists) != 1 or level == _MOST_LEVELS:
        raise UnknownColumns(unknown_columns(names.values(), columns), record)
    [key] = lists
    outer = {column: value for column, value in record.items() if column != key}
    inner_records = [{"messages": record[key]}] if is_turn(record[key][0]) else record[key]
    for number, inner in enumerate(inner_records, getattr(record[key], "number", 1)):
        with errors_at(f"item {number} of {key!r:.60}"):
            inner = {column: value for column, value in _as_mapping(inner).items() if not is_missing(value)}
            joined = {f"outer {column}" if column in inner else column: value for column, value in outer.items()}
            for found in recognise(joined | inner, columns, level + 1):
                lost = [name for name in outer if name in found.unused and field_name(name, columns) in FIELDS]
                if lost:
                    cause = f"it reads as {found.schema}, which has no place for the {lost[0]!r} beside {key!r}"
                    raise UnknownColumns(Message(cause, Remedy("columns", ANY_PAIR)), joined | inner)
                yield found


def unknown_columns(found: Iterable[Any], columns: Mapping[str, str] | None) -> Message:
    """Why these columns make no example, and what is missing."""
    names = [str(column) for column in found]
    listed = f"its columns ({', '.join(map(repr, names)) or 'none with a value':.300})"
    for field, column in (columns or {}).items():
        if tidy(column) not in map(tidy, names):
            similar = "".join(f" Did you mean {name!r}?" for name in get_close_matches(column, names, 1))
            return Message(f"{listed} do not include {column!r}, which was named as the {field}.{similar} Check it")
    present = {field_name(name, columns) for name in names}
    begun = [schema for schema in _schemas_for(columns) if present & {*schema.required}]
    if begun:
        have = next(name for name in begun[0].required if name in present)
        needed = (name for schema in begun if have in schema.required for name in schema.required)
        missing = dict.fromkeys(name for name in needed if name not in present)
        return Message(
            f"{listed} match no known format: {have!r} needs {' or '.join(map(repr, missing))} beside it. Add it",
            Remedy("columns", {next(iter(missing)): "MY_COLUMN"}, "If it has another name"),
        )
    usual = "Use 'text', 'prompt' and 'completion', 'question' and 'answer', 'chosen' and 'rejected', or 'messages'"
    if columns and not _schemas_for(columns):
        return Message(f"{listed} were named as {' and '.join(columns)}, which no format has together. {usual}")
    return Message(f"{listed} match no known format. {usual}", Remedy("columns", ANY_PAIR, "To keep your own names"))


# The value of --columns, which the app's links spell in the same way.


_QUOTED = r"""("[^"]*"|'[^']*'|“[^”]*”|‘[^’]*’|`[^`]*`)"""
_FIELD = r"""["']?\w+["']?\s*="""
# A comma ends a column's name only where the next FIELD= follows.
_PAIR = re.compile(rf"[\s,]*({_FIELD})\s*({_QUOTED}|.*?)(?=\s*,[\s,]*{_FIELD}|[\s,]*$)", re.DOTALL)


def parse_columns(texts: Iterable[str]) -> dict[str, str] | None:
    """
    >>> parse_columns(['Question=query, answer="reply, short"'])
    {'question': 'query', 'answer': 'reply, short'}
    """
    pairs = [pair for text in texts for pair in _split_pairs(text)]
    columns = dict(pairs)
    if len(columns) < len(pairs):
        [(repeated, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise PackingError(f"The field {repeated} is named twice. Name one column for it.")
    return checked_columns(columns)


def _split_pairs(text: str) -> list[tuple[str, str]]:
    """
    >>> _split_pairs('Question=Town, country, answer="a=b, c"')
    [('Question', 'Town, country'), ('answer', 'a=b, c')]
    """
    rest = _unquoted(text.strip())
    pairs = []
    while rest.strip(", \t\n"):
        found = _PAIR.match(rest)
        if not found:
            raise PackingError(f"{rest.strip()!r:.80} does not say which field it is. Write it as question=COLUMN.")
        field = _unquoted(found[1].rstrip("= \t"))
        if not found[2]:
            raise PackingError(f"{field}= names no column. Write it as {field}=COLUMN.")
        pairs.append((field, _unquoted(found[2])))
        rest = rest[found.end() :]
    return pairs


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text
