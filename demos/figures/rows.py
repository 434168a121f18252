"""Rows of examples, padded or packed."""

from collections.abc import Sequence

import numpy as np

from ..ui.markup import colour
from .parts import EMPTY, INK, MUTED, PAPER, Figure, axis, figure

MOST_ROWS = 24


def rows(
    members: Sequence[np.ndarray], first: int, lengths: np.ndarray, capacity: int, lines: int, chosen: int = 0
) -> Figure:
    """Rows numbered from `first`, as thick as suits `lines` of them. `chosen` is outlined, and makes rows clickable."""
    numbers = list(range(first, first + len(members)))
    flat = np.concatenate(members)
    used = [int(lengths[row].sum()) for row in members]
    bars = {"type": "bar", "orientation": "h", "width": 0.82}
    examples = {
        **bars,
        "y": np.repeat(numbers, [len(row) for row in members]).tolist(),
        "x": lengths[flat].tolist(),
        "base": np.concatenate([np.cumsum(lengths[row]) - lengths[row] for row in members]).tolist(),
        "marker": {"color": [colour(index + 1) for index in flat], "line": {"color": PAPER, "width": 1}},
        "text": (flat + 1).tolist(),
        "textposition": "inside" if len(flat) <= 400 else "none",
        "textfont": {"color": "#111"},
        "textangle": 0,
        "insidetextanchor": "middle",
        "customdata": lengths[flat].tolist(),
        "hovertemplate": "Example %{text}: %{customdata} tokens<extra></extra>",
    }
    padding = {
        **bars,
        "y": numbers,
        "x": [capacity - tokens for tokens in used],
        "base": used,
        "marker": {"color": EMPTY, "pattern": {"shape": "/", "fgcolor": MUTED, "bgcolor": EMPTY, "solidity": 0.08}},
        "customdata": [capacity - tokens for tokens in used],
        "hovertemplate": "%{customdata} slots of padding<extra></extra>",
    }
    outline = {"type": "rect", "x0": 0, "x1": capacity, "y0": chosen - 0.47, "y1": chosen + 0.47}
    return figure(
        [examples, padding],
        46 + len(members) * (26 if lines <= 10 else 18),
        barmode="overlay",
        xaxis=axis("token slots", range=[-capacity / 200, capacity * 1.005], showgrid=False, fixedrange=True),
        yaxis=axis(
            "row",
            range=[first + len(members) - 0.4, first - 0.6],
            tickvals=numbers[:: 1 + len(members) // 13],
            showgrid=False,
            fixedrange=True,
        ),
        shapes=[{**outline, "line": {"color": INK, "width": 2}}] if chosen else [],
        meta="rows" if chosen else "",
    )
