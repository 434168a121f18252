"""HTML from small parts. Every string is escaped unless it is `Markup` already, so users' text stays text."""

import json
from collections.abc import Iterable, Sequence
from itertools import starmap, zip_longest
from typing import Any

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """`name` may carry classes, as in "p.note". Attributes that are None or False are left out."""
    element, *classes = name.split(".")
    given = {"class": " ".join(classes) or None, **attributes}
    written = Markup().join(
        Markup(' {}="{}"').format(key.replace("_", "-"), value)
        for key, value in given.items()
        if value is not None and value is not False
    )
    return Markup("<{0}{1}>{2}</{0}>").format(element, written, join(children))


def join(children: Iterable[Any]) -> Markup:
    return Markup().join(child for child in children if child is not None)


def lead(*children: Any) -> Markup:
    """The one sentence that says what a result means."""
    return tag("p.lead", *children)


def notes(lines: Iterable[str]) -> Markup:
    return join(tag("p.note", line) for line in lines)


def setter(title: Any, kind: str = "small", /, **settings: Any) -> Markup:
    """A button that changes settings."""
    return tag(f"button.{kind}", title, data_set=json.dumps(settings))


def part(name: str, *children: Any) -> Markup:
    """Something that a lesson hides until it has been explained."""
    return tag("span", *children, data_part=name)


def figure(name: str, title: str, caption: Any, *children: Any) -> Markup:
    """`name` is what a lesson points at."""
    return tag("figure", tag("figcaption", tag("h3", title), tag("p", caption)), *children, data_figure=name)


def plot(name: str, description: str, heading: Any = None, part: str | None = None) -> Markup:
    """Where the panel's figure of that name is drawn."""
    label = f"{description}. Arrow keys read its values."
    place = tag("div.plot", data_plot=name, role="group", aria_label=label, tabindex=0)
    return tag("div.cell", heading and tag("h4", heading), place, data_part=part)


def side_by_side(*children: Any) -> Markup:
    return tag("div.pair", *children)


def key_numbers(*entries: tuple[Any, Any]) -> Markup:
    return tag(
        "div.key-numbers", *(tag("div.key-number", tag("b", value), tag("span", label)) for value, label in entries)
    )


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]], parts: Iterable[str] = ()) -> Markup:
    """Each cell carries its column's title, so that a phone can show a row as a list. `parts` name the rows."""

    def line(row: Sequence[Any], name: str | None) -> Markup:
        titles = (Markup.escape(title).striptags() for title in head[1:])
        cells = (tag("td", cell, data_title=title) for cell, title in zip(row[1:], titles, strict=True))
        return tag("tr", tag("th", row[0], scope="row"), *cells, data_part=name or None)

    header = tag("thead", tag("tr", *(tag("th", title, scope="col") for title in head)))
    return tag("div.scroll", tag("table", header, tag("tbody", *starmap(line, zip_longest(rows, parts)))), tabindex=0)


def verdict(kind: str, text: str | None = None) -> Markup:
    mark = {"exact": "✓", "leaks": "✕", "differs": "≠"}.get(kind, "?")
    return tag(f"span.verdict.{kind}", f"{mark} {text or kind}")


def code(text: str, language: str = "python") -> Markup:
    lexer = get_lexer_by_name(language, ensurenl=False, stripnl=False)
    coloured = Markup(highlight(text, lexer, HtmlFormatter(nowrap=True, classprefix="code-")).removesuffix("\n"))
    return tag("div.code", tag("pre", coloured, tabindex=0), tag("button.small", "Copy", data_copy=""))


def origin(*children: Any, details: Any = None) -> Markup:
    """The small print: what a result was made with."""
    return tag("div.origin", *children, details and tag("details", tag("summary", "Details"), details))


def example(number: int) -> Markup:
    return tag("span.example", f"Example {number}", style=f"--c: {colour(number)}")


def colour(number: int) -> str:
    """An example's colour, everywhere. The style sheet defines it for each theme."""
    return f"var(--example-{(number - 1) % 8})"
