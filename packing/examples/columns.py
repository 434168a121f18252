"""A file has *columns*, named as its author chose. A schema has *fields*. This module goes from one to the other."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

from ..core.errors import PackingError

OnUnused = Callable[[str, Mapping[str, Any]], None]  # told a part of a record, and those of its keys that are not used
ANY_PAIR = {"question": "MY_COLUMN", "answer": "MY_COLUMN"}  # to show how columns are named

_OTHER_NAMES = {
    **dict.fromkeys(("system_prompt", "system_instruction", "systeminstruction"), "system"),
    **dict.fromkeys(("preferred_output", "chosen_response", "chosen_messages"), "chosen"),
    **dict.fromkeys(("non_preferred_output", "rejected_response", "rejected_messages"), "rejected"),
    "functions": "tools",
}
_FLAGS = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
# A name that ends in one of these words describes an example, and is not a part of it.
_METADATA = re.compile(
    r"(^|[\W_])(ids?|idx|index|uid|uuid|hash|key|name|source|origin|dataset|subset|split|category|topic|domain|subject"
    r"|task|type|tags?|lang|language|level|difficulty|url|licen[cs]e|author|model|version|date|time|timestamp"
    r"|created|created_at|updated_at|meta|metadata|signature|cache_control|length|count)$",
    re.IGNORECASE,
)


class UnknownColumns(PackingError):
    """The columns make no known schema. `columns` has their names, for a caller that lets its user choose."""

    def __init__(self, message: str, columns: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.columns = [str(column) for column in columns]


@lru_cache(1024)
def tidy(name: str) -> str:
    """A name without what people do not mean by it: its letter case, and spaces around it."""
    return name.strip().lower().replace(" ", "_")


def field_name(column: Any, columns: Mapping[str, str] | None = None) -> str:
    """The field that a column stands for: the one that `columns` gives it, or the one that it is named after."""
    name = tidy(str(column))
    for field, chosen in (columns or {}).items():
        if tidy(chosen) == name:
            return field
    name = _OTHER_NAMES.get(name, name)
    return f"unused {name}" if columns and name in columns else name


def is_metadata(name: str, value: Any) -> bool:
    """Whether a value only describes its example. Running text never does, whatever its name.

    >>> is_metadata("prompt_id", 7), is_metadata("source", "gsm8k"), is_metadata("source", "Far too many words " * 3)
    (True, True, False)
    """
    return not is_prose(value) and bool(_METADATA.search(name))


def is_prose(value: Any) -> bool:
    return isinstance(value, str) and value.count(" ") >= 10


def is_missing(value: Any) -> bool:
    """pandas writes a missing cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all, and fills those that it lacked with null.

    >>> without_nulls({"prompt": None, "arguments": {"city": "Oslo", "minutes": None}})
    {'prompt': None, 'arguments': {'city': 'Oslo'}}
    """

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(each) for key, each in value.items() if each is not None}
        is_of_numbers = isinstance(value, list) and value and isinstance(value[0], int | float)
        return list(map(cleaned, value)) if isinstance(value, list) and not is_of_numbers else value

    return {column: cleaned(value) for column, value in record.items()}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_missing(value) or (isinstance(value, list | dict) and not value)


def as_text(value: Any) -> str:
    """Text as it is, a date or a decimal as it is typed, and anything else as the JSON that it was written in."""
    if isinstance(value, datetime) and value.timetz() == time():  # tables store a date as its midnight
        value = value.date()
    if isinstance(value, str | date | time | timedelta | Decimal):
        return str(value)
    return getattr(value, "spelling", None) or json.dumps(value, ensure_ascii=False, default=str)


def as_flag(value: Any) -> bool | None:
    """True or false however a file spells it, or None for any other value."""
    return _FLAGS.get(str(value).strip().lower())


def parsed(value: Any) -> Any:
    """The value that some JSON text stands for. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
