"""Stats: what `packing stats` prints, as plots."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from markupsafe import Markup

from packing.errors import count
from packing.planning.waste import BATCH_SIZE, Outlook, Sharing, outlook, summary, usual_capacities

from ..checkpoints.checkpoint import chosen
from ..figures.measurements import by_capacity, histogram
from ..server.hosting import Hosting
from ..state.examples import Data
from ..state.rows import OverCapacity, pack, row_of
from ..state.settings import CHOICES, PLAN, Settings
from ..ui.markup import figure, join, lead, origin, plot, setter, side_by_side, table, tag
from ..ui.panels import Panel, Section
from .notes import on_examples

_WASTE = {
    "waste_padded_to_capacity": "padded to capacity",
    "waste_padded_to_longest": "to the longest",
    "waste_packed": "packed: room left",
}
_HEAD = ["Capacity", "Over capacity", "Rows", "Gain over capacity", "Gain over longest", "Examples a step"]


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Reading and planning")
    row, model = row_of(settings, hosting), chosen(settings, hosting).name
    data, lengths, capacity = row.data, row.data.lengths, row.packed.plan.capacity
    outlooks = {}
    for each in sorted({capacity, *usual_capacities(lengths.max())}):
        with suppress(OverCapacity):
            outlooks[each] = _outlook(data, each, settings)
    main, compared = outlooks[capacity], list(outlooks.values())
    shared = pack(data, capacity, replace(settings, share_prefixes=True, strategy="optimal"))
    gain = int(shared.lengths.sum()) / shared.distinct_tokens
    sharing = Sharing(capacity, len(shared.plan), shared.distinct_tokens, gain)
    html = [
        lead(
            f"At a capacity of {capacity:,}, the plan has {count(main.rows, 'row')}. Expect a gain of about ",
            tag("b", f"{main.gain_over_longest:.1f}×"),
            " over padding each batch to its longest.",
        ),
        on_examples(data, row.packed, settings, hosting),
        _sharing(sharing),
        figure(
            "lengths",
            "Lengths",
            f"{count(len(lengths), 'example')} and {lengths.sum():,} tokens: "
            f"shortest {lengths.min():,}, median {np.median(lengths):,.0f}, longest {lengths.max():,}.",
            plot("lengths", "A histogram of the examples' lengths"),
        ),
        figure(
            "outlook",
            "At several capacities",
            f"Planned as “{CHOICES['strategy'][settings.strategy]}”. A step is {BATCH_SIZE} examples when padded and "
            f"{BATCH_SIZE} rows when packed. Gains count computed tokens: padding is computed, and the room left in a "
            "packed row is not. The Speed view measures them.",
            side_by_side(
                plot("waste", "Waste by capacity", "Waste"), plot("steps", "Steps by capacity", "Steps per epoch")
            ),
            table(_HEAD, map(_line, compared)),
        ),
        origin(f"{data.description} Tokenised for {model}; no model was run."),
    ]
    figures = {
        "lengths": histogram(lengths),
        "waste": by_capacity(compared, _WASTE, "share of slots", ".0%"),
        "steps": by_capacity(compared, {"steps_padded": "padded", "steps_packed": "packed"}, "steps", ","),
    }
    stored = summary(lengths, compared, BATCH_SIZE, data.description, model, [sharing])
    stored |= {"strategy": settings.strategy, "overflow": settings.overflow}
    yield Panel(join(html), figures, stored, {"rows": f"{main.rows:,}"})


def _sharing(found: Sharing) -> Markup:
    if not found.is_worth_it:
        return tag("p.which-row", "Sharing prefixes would save next to nothing: the examples hardly begin alike.")
    said = f"Sharing prefixes would gain another {found.gain:.1f}×, in {count(found.rows, 'row')}."
    return tag("p.which-row", tag("b", said), setter("See the tree", view="pack", share_prefixes=True))


def _outlook(data: Data, capacity: int, settings: Settings) -> Outlook:
    """For the segments that Pack keeps at this capacity."""
    packed = pack(data, capacity, settings)
    return outlook(packed.lengths, packed.plan, over_capacity=int((data.lengths > capacity).sum()))


def _line(each: Outlook) -> list[str]:
    counts = (f"{number:,}" for number in (each.capacity, each.over_capacity, each.rows))
    gains = (f"{gain:.2f}×" for gain in (each.gain_over_capacity, each.gain_over_longest))
    return [*counts, *gains, f"{each.examples_per_step:,.1f}"]


SECTION = Section("stats", show, PLAN, at_once=2)
