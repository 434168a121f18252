"""The lessons' text: Markdown, with $LaTeX$, {a_fact} from the live panel, and a button on each glossary term."""

import re
from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markupsafe import Markup
from mdit_py_plugins.dollarmath import dollarmath_plugin

from ..ui.formulas import typeset
from ..ui.markup import code, join, tag
from .course import glossary

_FACT = re.compile(r"\{(\w+)\}")


def prose(text: str, offered: set[str] | None = None) -> Markup:
    """With `offered`, the first use of each term that is not in it yet becomes a button for its definition."""
    return Markup(_markdown().render(text, {"offered": offered}))


def inline(text: str) -> Markup:
    return Markup(_markdown().renderInline(text, {"offered": None}))


def facts_in(text: str) -> set[str]:
    return set(re.findall(r'data-fact="(\w+)"', prose(text)))


def terms_in(text: str) -> list[str]:
    return [_term_of(word) for word in _terms().findall(text)]


@cache
def _markdown() -> MarkdownIt:
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table").use(dollarmath_plugin)
    rules = {
        "text": _text,
        "code_inline": lambda text, offered: tag("code", _with_terms(text, offered) if text in glossary() else text),
        "fence": lambda text, _: code(text.rstrip()),
        "math_inline": lambda text, _: typeset(text, is_inline=True),
        "math_block": lambda text, _: tag("div.maths", typeset(text)),
    }
    for kind, rule in rules.items():
        markdown.add_render_rule(kind, _as_render_rule(rule))
    return markdown


def _as_render_rule(rule: Any) -> Any:
    return lambda _, tokens, index, options, env: str(rule(tokens[index].content, env["offered"]))


def _text(text: str, offered: set[str] | None) -> Markup:
    pieces = enumerate(_FACT.split(text))  # words and facts take turns
    return join(tag("b.fact", "…", data_fact=each) if at % 2 else _with_terms(each, offered) for at, each in pieces)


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
