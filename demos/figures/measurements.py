"""Timings, loss curves, and what packing would gain on a dataset."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from packing.lab import Curve, Race, Stats, Timing

from .parts import ACCENT, INK, LEAK, MUTED, Figure, axis, chart


def rates(race: Race) -> Figure:
    ran = [timing for timing in race.timings if timing.seconds]
    medians = [timing.rate or 0 for timing in ran]
    spread = {
        "array": [max(timing.rates) - median for timing, median in zip(ran, medians, strict=True)],
        "arrayminus": [median - min(timing.rates) for timing, median in zip(ran, medians, strict=True)],
    }
    bars = {
        "type": "bar",
        "name": "measured, with its range",
        "orientation": "h",
        "y": [timing.title for timing in ran],
        "x": medians,
        "error_x": {**spread, "color": INK, "thickness": 1},
        "marker": {
            "color": [_arm_colour(timing) for timing in ran],
            "pattern": {"shape": ["" if timing.correct else "/" for timing in ran], "fillmode": "overlay"},
        },
        "hovertemplate": "%{x:,.0f} tokens a second<extra></extra>",
    }
    predicted = {
        "type": "scatter",
        "name": "predicted from token counts",
        "mode": "markers",
        "y": bars["y"],
        "x": [race.predicted_gain(timing) * (race.baseline.rate or 0) for timing in ran],
        "marker": {"symbol": "diamond-open", "size": 10, "color": INK},
        "hovertemplate": "predicted: %{x:,.0f}<extra></extra>",
    }
    down = {"categoryarray": [timing.title for timing in race.timings], "range": [len(race.timings) - 0.5, -0.5]}
    across = axis("real tokens a second", rangemode="tozero", tickformat=",")
    return chart([bars, predicted] if race.baseline.rate else [bars], 250, xaxis=across, yaxis=down, showlegend=True)


def _arm_colour(timing: Timing) -> str:
    if timing.correct is False:
        return LEAK
    return ACCENT if timing.arm in ("isolate", "autopack", "whole_step") else MUTED


def by_row_length(curve: Curve, height_of: Callable[[Any], float], unit: str) -> Figure:
    styles = {
        "padded_to_longest": (MUTED, "dash", "square"),
        "dense_mask": (INK, "dot", "diamond"),
        "isolate": (ACCENT, "solid", "circle"),
    }
    traces = []
    for line in curve.lines:
        colour, dash, symbol = styles[line.arm]
        points = {"x": [point.row_length for point in line.points], "y": [height_of(point) for point in line.points]}
        looks = {"line": {"color": colour, "dash": dash, "width": 2}, "marker": {"symbol": symbol, "size": 7}}
        trace = {"type": "scatter", "mode": "lines+markers", "name": line.title, **points, **looks}
        traces.append(trace | {"hovertemplate": f"%{{y:,.0f}} {unit}"})
    across = axis("tokens in a row", rangemode="tozero", tickformat=",")
    down = axis(unit, rangemode="tozero", tickformat=",")
    return chart(traces, 280, xaxis=across, yaxis=down, showlegend=True, hovermode="x unified")


def losses(curves: Mapping[str, Sequence[float]], titles: Mapping[str, str], steps: int) -> Figure:
    lines = {
        "padded": {"color": "var(--heat)", "width": 7},
        "naive": {"color": LEAK, "width": 2},
        "correct": {"color": ACCENT, "width": 2, "dash": "dot"},
    }
    traces = [
        {"type": "scatter", "mode": "lines", "x0": 1, "y": list(values), "name": titles[way]}
        | {"line": lines[way], "hovertemplate": "%{y:.4f}"}
        for way, values in curves.items()
    ]
    axes = {"xaxis": axis("step", range=[0, steps]), "yaxis": axis("training loss", rangemode="tozero")}
    return chart(traces, 320, showlegend=True, hovermode="x unified", **axes)


def histogram(lengths: np.ndarray) -> Figure:
    width = -(-int(lengths.max() + 1) // 60)
    counts = np.bincount(lengths // width)
    starts = np.arange(len(counts)) * width
    bars = {"type": "bar", "x": (starts + (width - 1) / 2).tolist(), "y": counts.tolist(), "marker": {"color": ACCENT}}
    ranges = [f"{start}–{start + width - 1}" if width > 1 else str(start) for start in starts]
    bars |= {"customdata": ranges, "hovertemplate": "%{y:,} of %{customdata} tokens<extra></extra>"}
    down = axis("examples", **({"dtick": 1} if counts.max() < 8 else {}))
    return chart([bars], 240, xaxis=axis("tokens in an example"), yaxis=down, bargap=0.08)


def by_capacity(stats: Stats, series: Mapping[str, str], title: str, form: str) -> Figure:
    """`series` maps fields of an outlook to their names. The last is the packed one."""
    styles = [(MUTED, "/"), (MUTED, ""), (ACCENT, "")][-len(series) :]
    traces = [
        {"type": "bar", "name": name, "x": [f"{each.capacity:,}" for each in stats.outlooks]}
        | {"y": [getattr(each, field) for each in stats.outlooks], "hovertemplate": f"%{{y:{form}}}"}
        | {"marker": {"color": tone, "pattern": {"shape": shape}}, "texttemplate": f"%{{y:{form}}}"}
        | {"textposition": "outside", "cliponaxis": False}
        for (field, name), (tone, shape) in zip(series.items(), styles, strict=True)
    ]
    axes = {"xaxis": axis("capacity", type="category"), "yaxis": axis(title, showticklabels=False, showgrid=False)}
    return chart(traces, 280, showlegend=True, **axes)
