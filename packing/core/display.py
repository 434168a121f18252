"""HTML for notebooks, and tables for terminals. Styles are inline, and follow the colours of the notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

LEAK = "#d1400a"
VERDICT_COLOURS = {"exact": "#08875d", "leaks": LEAK, "differs": "#a87400", "inconclusive": "#808080"}
_EXAMPLE_COLOURS = ("#56b4e9", "#e69f00", "#2fbf96", "#d99ac0", "#e3d64a", "#8f9bea", "#b5a58a", "#9fdcd8")
_CELL = "text-align: left; vertical-align: top; padding: 2px 12px 2px 4px"


class Html(str):
    """Text that is HTML already. Any other value is escaped when it is put into an element."""


def element(name: str, *children: Any, style: str = "") -> Html:
    """
    >>> element("p", "1 < 2 ", element("b", "!"))
    '<p>1 &lt; 2 <b>!</b></p>'
    """
    content = "".join(child if isinstance(child, Html) else _escaped(child) for child in children)
    return Html(f'<{name} style="{style}">{content}</{name}>' if style else f"<{name}>{content}</{name}>")


def _escaped(value: Any) -> str:
    """A notebook would typeset what stands between two dollar signs, unless they are in different elements."""
    return escape(str(value)).replace("$", "<span>$</span>")


def colour(example: int) -> str:
    return _EXAMPLE_COLOURS[example % len(_EXAMPLE_COLOURS)]


def table(rows: Iterable[Sequence[Any]]) -> Html:
    """The first cell of each row is its title."""
    lines = (
        element("tr", element("th", title, style=_CELL), *(element("td", cell, style=_CELL) for cell in cells))
        for title, *cells in rows
    )
    return element("table", *lines)


def bar(parts: Iterable[tuple[float, str]]) -> Html:
    """Each part is a share of the bar's width, and a colour."""
    style = "display: inline-block; height: 14px; vertical-align: top; box-shadow: inset -1px 0 #fff"
    drawn = (element("span", style=f"{style}; width: {share:.3%}; background: {tone}") for share, tone in parts)
    return element("div", *drawn, style="width: 420px; height: 14px; white-space: nowrap; background: #8883")


def square_svg(size: int, shapes: Iterable[str], label: str) -> Html:
    """A mask of `size` x `size` cells."""
    style = "display: block; width: 100%; max-width: 340px; margin-top: 4px; background: #8882"
    about = f'role="img" aria-label="{label}" shape-rendering="crispEdges" style="{style}"'
    return Html(f'<svg viewBox="0 0 {size} {size}" {about}>{"".join(shapes)}</svg>')


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right.

    >>> print(text_table([["arm", "rate"], ["isolate", "9"]]))
    arm      rate
    isolate     9
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )
