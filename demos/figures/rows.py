"""Rows of examples, padded or packed. They are HTML, so that rows.js can slide each example to its packed place."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from packing.planning.waste import padded_widths

from ..state.rows import Packed
from ..ui.markup import colour, tag

MOST_ROWS = 24


def rows(members: Sequence[np.ndarray], first: int, packed: Packed, chosen: int | None = None) -> Markup:
    """Rows of segments, numbered from `first`. With `chosen`, that row is outlined and each row opens on a click.

    Without it they are padded rows, which also show how far the longest example of their batch reaches.
    """
    widths = padded_widths(packed.lengths) if chosen is None else packed.lengths

    def bar(segment: int) -> Markup:
        number, share = int(packed.examples[segment]) + 1, packed.lengths[segment] / packed.plan.capacity
        wide_enough = share > 0.02 * len(str(number))
        style = f"width: {share:.3%}; background: {colour(number)}"
        return tag("i", number if wide_enough else None, style=style, data_segment=segment)

    def padding_to_longest(segment: int) -> Markup:
        share = (widths[segment] - packed.lengths[segment]) / packed.plan.capacity
        return tag("span.to-longest", style=f"width: {share:.3%}", data_part="longest")

    def line(number: int, segments: np.ndarray) -> Markup:
        bars = [bar(segment) for segment in segments]
        if chosen is None:
            return tag("div.row", tag("span.number", number), tag("span.slots", *bars, padding_to_longest(segments[0])))
        parts = tag("span.number", number), tag("span.slots", *bars)
        label = f"Row {number}: {len(segments)} examples, {packed.lengths[segments].sum()} tokens"
        state = {"aria_label": label, "aria_pressed": "true" if number == chosen else "false"}
        return tag("button.row", *parts, id=f"row-{number}", data_set=f'{{"row": {number}}}', **state)

    lines = (line(number, segments) for number, segments in enumerate(members, first))
    return tag("div.rows", *lines, data_rows="padded" if chosen is None else "packed")
