"""Stats: what `packing stats` prints, as plots."""

from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from packing.lab import Stats, count

from ..checkpoints.checkpoint import chosen
from ..data.rows import row_of
from ..data.training import training_of
from ..figures.measurements import by_capacity, histogram
from ..home.commands import command
from ..server.hosting import CAPACITY, Hosting
from ..state.settings import JOB, PLAN, Settings
from ..ui.controls import Controls
from ..ui.markup import figure, join, origin, plot, setter, side_by_side, table, tag
from ..ui.panels import Panel, Section, View
from . import forecast
from .notes import next_step, on_examples

_WASTE = {
    "waste_padded_to_capacity": "padded to capacity",
    "waste_padded_to_longest": "to the longest",
    "waste_packed": "packed: room left",
}
_HEAD = ["Capacity", "Over capacity", "Rows", "Rows, sharing prefixes", "Examples a batch"]


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Reading and planning")
    row, model = row_of(settings, hosting), chosen(settings, hosting).name
    data, lengths, capacity = row.data, row.data.lengths, row.packed.plan.capacity
    first = min(data.usual_capacities()[0], CAPACITY // 8)  # the page takes none above CAPACITY
    others = [first << step for step in range(4) if settings.overflow != "drop" or first << step > capacity]
    capacities = sorted({capacity, *others})
    job = training_of(settings, hosting).forecast.job
    stats = data.stats(capacities, job, settings.strategy, settings.overflow)
    stored = stats.to_dict(data.description, model)
    main, sharing = stats.outlooks[capacities.index(capacity)], stats.sharings[capacities.index(capacity)]
    options: dict[str, Any] = {"capacity": capacities, "strategy": settings.strategy, "overflow": settings.overflow}
    options |= {"batch_size": job.batch_size, "accumulation": job.accumulation, "pass_capacity": job.capacity}
    options |= {"max_length": job.max_length, "grpo": job.generations > 1}
    strategy = Settings.declared()["strategy"].choices[settings.strategy]
    step, facts = forecast.ways(stats.job)
    html = [
        forecast.answer(stats.job),
        step,
        figure(
            "lengths",
            "Lengths",
            f"{count(len(lengths), 'example')} and {lengths.sum():,} tokens: "
            f"shortest {lengths.min():,}, median {stored['lengths']['median']:,}, longest {lengths.max():,}."
            + " Each answer of a pair counts as an example."
            * bool(data.sides),
            plot("lengths", "A histogram of the examples' lengths"),
        ),
        figure(
            "outlook",
            "If you pack the dataset into rows",
            f"At a capacity of {capacity:,}, the plan has {count(main.rows, 'row')}. Planned as “{strategy}”. A batch "
            f"is {count(job.batch_size, 'example')} when padded, in your job's order, and as many rows when packed.",
            on_examples(data, row.packed, settings, hosting),
            _sharing(sharing),
            side_by_side(
                plot("waste", "Waste by capacity", "Waste"), plot("steps", "Batches by capacity", "Batches per epoch")
            ),
            table(_HEAD, _lines(stats)),
        ),
        next_step(command("stats", settings, data, hosting, **options)),
        origin(f"{data.description} Tokenised for {model}; no model was run."),
    ]
    figures = {
        "lengths": histogram(lengths),
        "waste": by_capacity(stats, _WASTE, "share of slots", ".0%"),
        "steps": by_capacity(stats, {"steps_padded": "padded", "steps_packed": "packed"}, "batches", ","),
    }
    yield Panel(join(html), figures, stored, {"rows": f"{main.rows:,}", **facts})


def _sharing(found: Any) -> Markup:
    if not found.is_worth_it:
        return tag("p.which-row", "Sharing prefixes would save next to nothing: the examples hardly begin alike.")
    said = f"With their prefixes shared, they take {count(found.rows, 'row')}."
    return tag("p.which-row", said, setter("See the tree", view="pack", share_prefixes=True))


def _lines(stats: Stats) -> Iterator[list[str]]:
    for each, sharing in zip(stats.outlooks, stats.sharings, strict=True):
        counts = (f"{number:,}" for number in (each.capacity, each.over_capacity, each.rows, sharing.rows))
        yield [*counts, f"{each.examples_per_step:,.1f}"]


def _body(_: Hosting) -> Markup:
    return join([Controls(Settings).job("stats"), SECTION.place()])


SECTION = Section("stats", show, (*PLAN, *JOB))
VIEW = View("stats", "Stats", _body, (SECTION,))
