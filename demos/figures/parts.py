"""What the figures share."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from packing.lab import Segments

Figure = dict[str, Any]
INK, MUTED, LEAK, EMPTY, ACCENT, PAPER = (
    f"var(--{name})" for name in ("ink", "muted", "leak", "empty", "accent", "paper")
)
HEAT = [[0, PAPER], [0.25, "var(--heat)"], [1, INK]]
_MOST_MARKS = 12


def chart(data: list[Figure], height: int | None, **layout: Any) -> Figure:
    """Without a height, the figure is as tall as it is wide."""
    return {"data": data, "layout": {**({"height": height} if height else {}), **layout}}


def axis(title: str, **options: Any) -> Figure:
    return {"title": {"text": title}, **options}


def grid(cells: np.ndarray) -> Figure:
    """A matrix of bytes, in Plotly's binary form."""
    data = base64.b64encode(cells.astype(np.uint8).tobytes()).decode()
    return {"dtype": "u1", "bdata": data, "shape": ",".join(map(str, cells.shape))}


def categories(cells: np.ndarray, colours: Sequence[str], **options: Any) -> Figure:
    """A heatmap whose cells are indices into `colours`."""
    scale = [[(index + end) / len(colours), colour] for index, colour in enumerate(colours) for end in (0, 1)]
    limits = {"zmin": -0.5, "zmax": len(colours) - 0.5}
    return {"type": "heatmap", "z": grid(cells), "colorscale": scale, "showscale": False, **limits, **options}


def example_axis(title: str, segments: Segments, examples: Sequence[int], **options: Any) -> Figure:
    """An axis of tokens, labelled by example."""
    step = -(-len(segments) // _MOST_MARKS)
    middles = (segments.offsets[:-1] + segments.lengths / 2 - 0.5).tolist()
    ticks = {"tickvals": middles[::step], "ticktext": [str(number) for number in examples[::step]], "tickangle": 0}
    return axis(title, **{"range": [-0.5, segments.total - 0.5], "showgrid": False, **ticks, **options})


def boundaries(segments: Segments, both_ways: bool = False) -> list[Figure]:
    """Dotted lines down the plot, and with `both_ways` across it too. None if there would be too many."""
    if len(segments) > _MOST_MARKS:
        return []
    line = {"type": "line", "line": {"color": INK, "width": 1, "dash": "dot"}}
    places = (segments.offsets[1:-1] - 0.5).tolist()
    down = [{**line, "x0": place, "x1": place, "y0": 0, "y1": 1, "yref": "paper"} for place in places]
    across = [{**line, "y0": place, "y1": place, "x0": 0, "x1": 1, "xref": "paper"} for place in places]
    return down + across if both_ways else down


def square(data: list[Figure], segments: Segments, examples: Sequence[int], **layout: Any) -> Figure:
    """Tokens by tokens: queries down, keys across. `meta` asks cursors.js to link it to the row."""
    across = example_axis("looks at a token of example…", segments, examples)
    down = example_axis("a token of example…", segments, examples, range=[segments.total - 0.5, -0.5])
    return chart(
        data, None, xaxis=across, yaxis=down, shapes=boundaries(segments, both_ways=True), meta="tokens", **layout
    )
