"""Stats: what `packing stats` prints, as plots."""

from collections.abc import Iterator

import numpy as np

from packing.errors import count
from packing.planning.waste import BATCH_SIZE, outlook, summary, usual_capacities

from ..figures.measurements import by_capacity, histogram
from ..server.hosting import Hosting
from ..state.rows import capacity_of, data_of
from ..state.settings import DATA, Settings
from ..ui.markup import figure, join, lead, notes, plot, side_by_side, table, tag
from ..ui.panels import Panel, Section

_WASTE = {
    "waste_padded_to_capacity": "padded to capacity",
    "waste_padded_to_longest": "to the longest",
    "waste_packed": "packed",
}
_HEAD = ["Capacity", "Over capacity", "Rows", "Gain over capacity", "Gain over longest", "Examples a step"]


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Reading and planning")
    data, chosen = data_of(settings, hosting), capacity_of(settings)
    lengths = data.lengths
    capacities = sorted({chosen, *usual_capacities(lengths.max())})
    outlooks = [found for capacity in capacities if (found := outlook(lengths, capacity, BATCH_SIZE))]
    main = next(each for each in outlooks if each.capacity >= chosen and not each.over_capacity)
    lines = [
        [f"{each.capacity:,}", f"{each.over_capacity:,}", f"{each.rows:,}", f"{each.gain_over_capacity:.2f}×",
         f"{each.gain_over_longest:.2f}×", f"{each.examples_per_step:,.1f}"]
        for each in outlooks
    ]  # fmt: skip
    too_long = [] if main.capacity == chosen else [f"Some examples are over your capacity of {chosen:,}."]
    html = [
        lead(
            f"At a capacity of {main.capacity:,}, expect a gain of about ",
            tag("b", f"{main.gain_over_longest:.1f}×"),
            f" over padding each batch to its longest, with {len(lengths) / main.rows:,.1f} examples in a row.",
        ),
        notes([*data.notes, *too_long]),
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
            f"A step is {BATCH_SIZE} examples when padded and {BATCH_SIZE} rows when packed. Gains count token slots; "
            "the Speed view measures them. Examples over a capacity are counted, and left out of its other figures.",
            side_by_side(
                plot("waste", "Waste by capacity", "Waste"), plot("steps", "Steps by capacity", "Steps per epoch")
            ),
            table(_HEAD, lines),
        ),
        tag("p.origin", f"{data.description} Tokenised for {settings.chosen(hosting).name}; no model was run."),
    ]
    figures = {
        "lengths": histogram(lengths),
        "waste": by_capacity(outlooks, _WASTE, "share of slots", ".0%"),
        "steps": by_capacity(outlooks, {"steps_padded": "padded", "steps_packed": "packed"}, "steps", ","),
    }
    stored = summary(lengths, outlooks, BATCH_SIZE, data.description, settings.chosen(hosting).name)
    yield Panel(join(html), figures, stored)


SECTION = Section("stats", "stats", show, (*DATA, "capacity"), at_once=2)
