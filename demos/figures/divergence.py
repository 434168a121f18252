"""What a real model does with a packed row."""

from collections.abc import Mapping, Sequence

import numpy as np

from packing.lab import Attention, Segments

from ..ui.markup import colour
from .parts import ACCENT, EMPTY, HEAT, INK, LEAK, MUTED, Figure, axis, boundaries, chart, example_axis, grid, square


def by_token(heights: np.ndarray, top: float, segments: Segments, examples: Sequence[int]) -> Figure:
    """A strip with a bar for each token."""
    colours = [colour(examples[segment]) for segment in segments.segment_ids]
    bars = {
        "type": "bar",
        "y": heights.tolist(),
        "hoverinfo": "skip",
        "marker": {"color": colours, "line": {"width": 0}},
    }
    up = {"range": [0, 1.05 * top], "nticks": 3, "showgrid": False, "zeroline": True, "zerolinecolor": MUTED}
    return chart(
        [bars],
        76,
        xaxis=example_axis("", segments, examples),
        yaxis=up,
        margin={"b": 18, "t": 2},
        shapes=boundaries(segments),
        bargap=0.1,
        meta="tokens",
    )


def shares_by_layer(lines: Mapping[str, np.ndarray], title: str) -> Figure:
    styles = [(LEAK, "solid"), ("var(--warn)", "dash"), (MUTED, "solid"), (ACCENT, "dot")]
    traces = [
        {"type": "scatter", "mode": "lines+markers", "y": np.nan_to_num(shares).astype(float).round(4).tolist()}
        | {"name": name, "line": {"color": tone, "dash": dash}, "marker": {"size": 4}, "hovertemplate": "%{y:.1%}"}
        for (name, shares), (tone, dash) in zip(lines.items(), styles, strict=False)
    ]
    axes = {"xaxis": axis("layer", tickformat="d"), "yaxis": axis(title, rangemode="tozero", tickformat=".0%")}
    return chart(traces, 250, showlegend=len(lines) > 1, hovermode="x unified", **axes)


def weights(found: Attention, segments: Segments, examples: Sequence[int]) -> Figure:
    """A cell is 100 plus the weight in percent, or 100 minus it where it crosses a boundary."""
    percent = np.nan_to_num(found.weights * 100).round()
    crossing = segments.segment_ids[:, None] != segments.segment_ids
    scale = [[0, LEAK], [0.375, "var(--leak-soft)"], *([0.5 + at / 2, tone] for at, tone in HEAT)]  # type: ignore[operator]
    cells = grid(100 + np.where(crossing, -percent, percent))
    trace = {"type": "heatmap", "z": cells, "colorscale": scale, "zmin": 0, "zmax": 200, "showscale": False}
    traced = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": found.token - 0.5, "y1": found.token + 0.5}
    drawn = square([{**trace, "hoverinfo": "skip", "meta": "percent"}], segments, examples)
    drawn["layout"]["shapes"].append({**traced, "line": {"color": ACCENT, "width": 1}})
    return drawn


def effects(found: Attention) -> Figure:
    most = max(float(np.abs(found.effects).max()), 0.01)
    trace = {
        "type": "heatmap",
        "z": found.effects.T.astype(float).round(3).tolist(),
        "colorscale": [[0, ACCENT], [0.5, EMPTY], [1, LEAK]],
        "zmin": -most,
        "zmax": most,
        "xgap": 1,
        "ygap": 1,
        "colorbar": {"thickness": 8, "outlinewidth": 0},
        "hovertemplate": "Layer %{x}, head %{y}: %{z:+.2f}<extra></extra>",
    }
    box = {"x0": found.layer - 0.5, "x1": found.layer + 0.5, "y0": found.head - 0.5, "y1": found.head + 0.5}
    outline = {"type": "rect", **box, "line": {"color": INK, "width": 2}}
    across, down = (axis(title, showgrid=False, tickformat="d") for title in ("layer", "head"))
    return chart([trace], 240, shapes=[outline], meta="heads", xaxis=across, yaxis=down)
