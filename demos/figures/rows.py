"""Rows of examples, padded or packed. They are HTML, so that rows.js can slide each example to its packed place."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from packing.lab import Packed

from ..ui.markup import colour, tag

MOST_ROWS = 24


def padded_rows(segments: np.ndarray, packed: Packed, padded_widths: np.ndarray) -> Markup:
    """A row for each segment, which also shows how far the longest example of its batch reaches."""
    lines = []
    for number, segment in enumerate(segments, 1):
        share = (padded_widths[segment] - packed.lengths[segment]) / packed.plan.capacity
        padding = tag("span.to-longest", style=f"width: {share:.3%}", data_part="longest")
        lines.append(tag("div.row", tag("span.number", number), tag("span.slots", _bar(segment, packed), padding)))
    return tag("div.rows", *lines, data_rows="padded")


def packed_rows(rows: Sequence[np.ndarray], first: int, packed: Packed, chosen: int) -> Markup:
    """Rows of segments, numbered from `first`. Each opens on a click, and the `chosen` one is outlined."""
    lines = []
    for number, segments in enumerate(rows, first):
        parts = tag("span.number", number), tag("span.slots", *(_bar(segment, packed) for segment in segments))
        label = f"Row {number}: {len(segments)} examples, {packed.lengths[segments].sum()} tokens"
        state = {"aria_label": label, "aria_pressed": "true" if number == chosen else "false"}
        lines.append(tag("button.row", *parts, id=f"row-{number}", data_set=f'{{"row": {number}}}', **state))
    return tag("div.rows", *lines, data_rows="packed")


def _bar(segment: int, packed: Packed) -> Markup:
    number, share = int(packed.examples[segment]) + 1, packed.lengths[segment] / packed.plan.capacity
    wide_enough = share > 0.02 * len(str(number))
    style = f"width: {share:.3%}; background: {colour(number)}"
    return tag("i", style=style, data_segment=segment, data_number=number if wide_enough else None)
