"""Angles, drawn as arrows: a query and a key as RoPE turns them, and a gradient beside the right one."""

import math

from markupsafe import Markup

from ..ui.markup import tag

DEGREES = 20  # for each position


def dial(query_position: int, key_position: int) -> Markup:
    """Before they are turned, both point to the right."""
    query, key = _on_circle(query_position, 26), _on_circle(key_position, 26)
    between = DEGREES * (query_position - key_position)
    return tag(
        "svg.dial",
        tag("circle", r=60),
        tag("path", d=f"M0,0 L{key[0]},{key[1]} A26,26 0 0 0 {query[0]},{query[1]} Z"),
        _arrow("key", key_position),
        _arrow("query", query_position),
        tag("text", f"{between}° apart", y=96),
        viewBox="-150 -85 300 190",
        role="img",
        aria_label=f"A query at position {query_position} and a key at {key_position}, {between} degrees apart",
    )


def angle_between(degrees: float) -> Markup:
    x, y = _on_circle(degrees / DEGREES, 34)
    lines = tag("line.right", x2=34), tag("line.found" if degrees >= 0.5 else "line.right", x2=x, y2=y)
    return tag("svg.angle", *lines, viewBox="-36 -36 72 39", aria_hidden="true")


def _arrow(name: str, position: int) -> Markup:
    (x, y), (text_x, text_y) = _on_circle(position, 60), _on_circle(position, 72)
    anchor = "start" if text_x > 20 else "end" if text_x < -20 else "middle"
    label = tag("text", f"{name} at {position:,}", x=text_x, y=text_y + 4, style=f"text-anchor: {anchor}")
    return tag(f"g.{name}", tag("line", x2=x, y2=y), tag("circle", cx=x, cy=y, r=4), label)


def _on_circle(position: float, radius: int) -> tuple[float, float]:
    angle = math.radians(DEGREES * position)
    return round(radius * math.cos(angle), 1), round(-radius * math.sin(angle), 1)
