"""Rows of examples, padded or packed. They are HTML, so that rows.js can slide each example to its packed place."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from ..state.rows import Packed
from ..ui.markup import colour, tag

MOST_ROWS = 24


def rows(members: Sequence[np.ndarray], first: int, packed: Packed, chosen: int | None = None) -> Markup:
    """Rows of segments, numbered from `first`. With `chosen`, that row is outlined and each row opens on a click."""

    def bar(segment: int) -> Markup:
        number, share = int(packed.examples[segment]) + 1, packed.lengths[segment] / packed.plan.capacity
        wide_enough = share > 0.02 * len(str(number))
        style = f"width: {share:.3%}; background: {colour(number)}"
        return tag("i", number if wide_enough else None, style=style, data_segment=segment)

    def line(number: int, segments: np.ndarray) -> Markup:
        parts = tag("span.number", number), tag("span.slots", *map(bar, segments))
        if chosen is None:
            return tag("div.row", *parts)
        label = f"Row {number}: {len(segments)} examples, {packed.lengths[segments].sum()} tokens"
        state = {"aria_label": label, "aria_pressed": "true" if number == chosen else "false"}
        return tag("button.row", *parts, id=f"row-{number}", data_set=f'{{"row": {number}}}', **state)

    lines = (line(number, segments) for number, segments in enumerate(members, first))
    return tag("div.rows", *lines, data_rows="padded" if chosen is None else "packed")
