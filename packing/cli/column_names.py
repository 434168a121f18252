"""The value of --columns, which the app's links spell in the same way."""

import re
from collections import Counter
from collections.abc import Iterable

from ..core.errors import PackingError
from ..examples.recognising import checked_columns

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
