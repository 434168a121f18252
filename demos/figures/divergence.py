"""What a real model does with a packed row."""

from collections.abc import Mapping, Sequence

import numpy as np

from packing.measure.attention_maps import Attention
from packing.segments import Segments

from ..ui.markup import colour
from .parts import HEAT, LEAK, Figure, axis, boundaries, example_axis, figure, grid, square


def by_token(values: Mapping[str, np.ndarray], segments: Segments, examples: Sequence[int], floor: float) -> Figure:
    """A strip of bars for each recipe, all on one scale, which reaches at least `floor` so that noise looks flat."""
    top = 1.05 * max(floor, *(float(each.max()) for each in values.values()))
    colours = [colour(examples[segment]) for segment in segments.segment_ids]
    traces, layout, titles = [], {}, []
    for index, (title, heights) in enumerate(values.items()):
        suffix, upper = str(index + 1) if index else "", 1 - (index + 0.24) / len(values)
        bars = {"y": heights.tolist(), "yaxis": f"y{suffix}", "marker": {"color": colours, "line": {"width": 0}}}
        traces.append({"type": "bar", "hoverinfo": "none", **bars})
        lower = max(0, 1 - (index + 0.96) / len(values))
        layout[f"yaxis{suffix}"] = {"domain": [lower, upper], "range": [0, top], "nticks": 3, "showgrid": False}
        layout[f"yaxis{suffix}"] |= {"zeroline": True, "zerolinecolor": "var(--muted)", "zerolinewidth": 2}
        place = {"x": 0, "y": upper, "xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
        titles.append(
            {
                "text": f"<b>{title}</b>, up to {heights.max():.2g}",
                "showarrow": False,
                "bgcolor": "var(--paper)",
                **place,
            }
        )
    across = example_axis(
        "tokens of example…", segments, examples, anchor=f"y{len(values)}" if len(values) > 1 else "y"
    )
    return figure(
        traces,
        50 + 84 * len(values),
        xaxis=across,
        shapes=boundaries(segments),
        annotations=titles,
        bargap=0.1,
        meta="tokens",
        **layout,
    )


def weights(found: Attention, segments: Segments, examples: Sequence[int]) -> Figure:
    percent = np.nan_to_num(found.weights * 100).round()
    crossing = segments.segment_ids[:, None] != segments.segment_ids
    scale = [[0, LEAK], [0.375, "var(--leak-soft)"], *([0.5 + at / 2, tone] for at, tone in HEAT)]  # type: ignore[operator]
    cells = grid(100 + np.where(crossing, -percent, percent))
    trace = {"type": "heatmap", "z": cells, "colorscale": scale, "zmin": 0, "zmax": 200, "showscale": False}
    return square([{**trace, "hoverinfo": "none", "meta": "percent"}], segments, examples)


def shares(found: Attention) -> Figure:
    trace = {
        "type": "heatmap",
        "z": np.nan_to_num(found.shares).astype(float).round(3).tolist(),
        "colorscale": [[0, "var(--empty)"], [1, LEAK]],
        "zmin": 0,
        "zmax": 1,
        "xgap": 1,
        "ygap": 1,
        "colorbar": {"tickformat": ".0%", "thickness": 8, "outlinewidth": 0},
        "hovertemplate": "Layer %{y}, head %{x}: %{z:.0%}<extra></extra>",
    }
    box = {"x0": found.head - 0.5, "x1": found.head + 0.5, "y0": found.layer - 0.5, "y1": found.layer + 0.5}
    outline = {"type": "rect", **box, "line": {"color": "var(--ink)", "width": 2}}
    axes = {
        "xaxis": axis("head", showgrid=False, tickformat="d"),
        "yaxis": axis("layer", showgrid=False, tickformat="d"),
    }
    return figure([trace], None, shapes=[outline], meta="heads", **axes)
