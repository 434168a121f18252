"""Attention masks, and what a kernel makes of them."""

from collections.abc import Sequence

import numpy as np

from packing.lab import Segments

from ..ui.markup import colour
from .parts import ACCENT, EMPTY, LEAK, MUTED, PAPER, Figure, axis, categories, chart, square

MOST_TOKENS = 256  # drawn along a side; a longer row is sampled


def stride(segments: Segments) -> int:
    return -(-segments.total // MOST_TOKENS)


def mask(segments: Segments, examples: Sequence[int], isolated: bool, marks_leaks: bool = True) -> Figure:
    tokens = np.arange(0, segments.total, stride(segments))
    colours = [EMPTY, LEAK, *(colour(number) for number in range(1, 9))]  # closed, leaking, then each example's
    numbers = np.asarray(examples)[segments.segment_ids[tokens]]
    own = 2 + (numbers - 1) % 8
    cells = np.where(segments.mask(tokens), own[:, None], segments.mask(tokens, isolated=isolated))
    if not marks_leaks:
        colours[1:] = [MUTED] * 9
    gap = 1 if len(tokens) <= 64 else 0
    trace = categories(cells, colours, dx=stride(segments), dy=stride(segments), hoverinfo="skip", xgap=gap, ygap=gap)
    label = {"text": "<b>leak</b>", "font": {"color": PAPER}, "bgcolor": LEAK, "showarrow": False}
    middle = int(segments.offsets[max(1, len(segments) // 2)])
    label |= {"x": (middle - 1) / 2, "y": (middle + segments.total - 1) / 2}
    labels = [label] if segments.leaking_pairs and marks_leaks and not isolated else []
    return square([trace], segments, examples, annotations=labels)


def tree_mask(tree: Segments, examples: Sequence[int]) -> Figure:
    """Among the distinct tokens. A cell has the colour of the example that owns its column, or grey if several do."""
    step = -(-tree.distinct // MOST_TOKENS)
    tokens = np.arange(0, tree.distinct, step)
    colours = [EMPTY, MUTED, *(colour(number) for number in range(1, 9))]
    numbers = np.asarray(examples)[tree.segment_ids[tree.distinct_tokens[tokens]]]
    is_shared = np.bincount(tree.sources)[tokens] > 1
    cells = tree.tree_mask(tokens) * np.where(is_shared, 1, 2 + (numbers - 1) % 8)
    trace = categories(cells, colours, dx=step, dy=step, hoverinfo="skip", meta="tree")
    own_tokens = tree.lengths - tree.shared
    has_some = own_tokens > 0
    return square([trace], Segments(own_tokens[has_some]), np.asarray(examples)[has_some].tolist())


def tiles(segments: Segments, examples: Sequence[int], size: int) -> Figure:
    computed = segments.tiles(size)
    cells = np.tri(len(computed), dtype=np.uint8) + computed
    place = {"dx": size, "dy": size, "x0": (size - 1) / 2, "y0": (size - 1) / 2, "xgap": 1, "ygap": 1}
    trace = categories(cells, [PAPER, EMPTY, ACCENT], hoverinfo="skip", **place)
    return square([{**trace, "meta": "tiles"}], segments, examples)


def memory(lengths: Sequence[int], mask_bytes: Sequence[int], offset_bytes: Sequence[int]) -> Figure:
    lines = [("Dense mask", mask_bytes, LEAK, "square"), ("cu_seqlens", offset_bytes, ACCENT, "circle")]
    traces = [
        {"type": "scatter", "x": list(lengths), "y": list(sizes), "name": name, "line": {"color": tone}}
        | {"marker": {"symbol": symbol, "size": 7}, "hovertemplate": "%{x:,} tokens: %{y:,} bytes"}
        for name, sizes, tone, symbol in lines
    ]
    ticks = {"tickvals": [2**10, 2**20, 2**30], "ticktext": ["1 KB", "1 MB", "1 GB"]}
    across = axis("tokens in the row", type="log", tickvals=list(lengths), tickformat=",")
    return chart(traces, None, xaxis=across, yaxis=axis("memory", type="log", **ticks), showlegend=True)
