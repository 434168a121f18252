"""The small markup of the lessons: `code`, **a new term**, {a_fact}, and tables whose lines start with a bar."""

import re
from functools import cache

from markupsafe import Markup

from ..ui.markup import join, table, tag
from .course import glossary

_MARKED = re.compile(r"(\{\w+\}|`[^`]+`|\*\*[^*]+\*\*)")


def prose(text: str, offered: set[str] | None = None) -> Markup:
    """With `offered`, the first use of each term that is not in it yet becomes a button for its definition."""
    blocks = []
    for block in filter(None, text.strip().split("\n\n")):
        if block.startswith("|"):
            head, *rows = ([inline(cell.strip()) for cell in line.strip("|").split("|")] for line in block.splitlines())
            blocks.append(table(head, rows))
        else:
            blocks.append(tag("p", inline(block, offered)))
    return join(blocks)


def inline(text: str, offered: set[str] | None = None) -> Markup:
    def marked(piece: str) -> Markup:
        if piece.startswith("{"):
            return tag("b.fact", "…", data_fact=piece[1:-1])
        if piece.startswith("`"):
            return tag("code", _with_terms(piece[1:-1], offered) if piece[1:-1] in glossary() else piece[1:-1])
        return tag("b", _with_terms(piece[2:-2], offered))

    pieces = _MARKED.split(text)
    return join(marked(piece) if index % 2 else _with_terms(piece, offered) for index, piece in enumerate(pieces))


def terms_in(text: str) -> list[str]:
    return [_term_of(word) for word in _terms().findall(text)]


def _with_terms(text: str, offered: set[str] | None) -> Markup:
    if offered is None:
        return Markup.escape(text)
    pieces: list[str] = _terms().split(text)
    for index in range(1, len(pieces), 2):
        if (term := _term_of(pieces[index])) not in offered:
            offered.add(term)
            pieces[index] = tag("button.term", pieces[index], data_term=term, aria_expanded="false")
    return join(pieces)


@cache
def _terms() -> re.Pattern[str]:
    longest_first = sorted(glossary(), key=len, reverse=True)
    return re.compile(rf"\b((?:{'|'.join(map(re.escape, longest_first))})(?:e?s)?)\b", re.IGNORECASE)


def _term_of(word: str) -> str:
    return max((term for term in glossary() if word.lower().startswith(term.lower())), key=len)
