"""Stats: what `packing stats` prints, as plots."""

from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from packing.errors import count
from packing.measure.forecast import Forecast
from packing.measure.stats import stats_of
from packing.planning.waste import Outlook, Sharing, usual_capacities

from ..checkpoints.checkpoint import chosen
from ..figures.measurements import by_capacity, histogram
from ..server.hosting import CAPACITY, Hosting
from ..state.commands import command
from ..state.rows import row_of
from ..state.settings import JOB, PLAN, Settings
from ..ui.controls import Controls
from ..ui.markup import figure, join, lead, origin, part, plot, setter, side_by_side, table, tag
from ..ui.panels import Panel, Section, View
from .notes import next_step, on_examples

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
    first = min(usual_capacities(lengths.max())[0], CAPACITY // 8)  # the page takes none above CAPACITY
    others = [first << step for step in range(4) if settings.overflow != "drop" or first << step > capacity]
    capacities = sorted({capacity, *others})
    job = settings.job
    stats = stats_of(data.source, capacities, job, settings.strategy, settings.overflow)
    compared, stored = stats.outlooks, stats.to_dict(data.description, model)
    main, sharing = compared[capacities.index(capacity)], stats.sharings[capacities.index(capacity)]
    options: dict[str, Any] = {"capacity": capacities, "strategy": settings.strategy, "overflow": settings.overflow}
    options |= {"batch_size": job.batch_size, "accumulation": job.accumulation}
    strategy = Settings.declared()["strategy"].choices[settings.strategy]
    step, facts = _whole_step(stats.job)
    html = [
        lead(
            f"Packing your job, at {job.batch_size} × {job.accumulation}, would gain ",
            tag("b", f"{stats.job.gain(stats.job.packed):.1f}×"),
            f" over padding. At a capacity of {capacity:,}, the plan has {count(main.rows, 'row')}.",
        ),
        on_examples(data, row.packed, settings, hosting),
        _sharing(sharing),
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
            "At several capacities",
            f"Planned as “{strategy}”. A batch is {job.batch_size} examples when padded "
            f"and {job.batch_size} rows when packed. Gains count computed tokens: padding is computed, and the room "
            "left in a packed row is not. These batches are another shuffle than your job's, of single examples "
            "that fit the capacity, so the gain over the longest can differ from the job's.",
            side_by_side(
                plot("waste", "Waste by capacity", "Waste"), plot("steps", "Steps by capacity", "Steps per epoch")
            ),
            table(_HEAD, map(_line, compared)),
        ),
        next_step(command("stats", settings, data, chosen(settings, hosting), **options)),
        origin(f"{data.description} Tokenised for {model}; no model was run."),
    ]
    figures = {
        "lengths": histogram(lengths),
        "waste": by_capacity(compared, _WASTE, "share of slots", ".0%"),
        "steps": by_capacity(compared, {"steps_padded": "padded", "steps_packed": "packed"}, "steps", ","),
    }
    yield Panel(join(html), figures, stored, {"rows": f"{main.rows:,}", **facts})


def _whole_step(found: Forecast) -> tuple[Markup, dict[str, str]]:
    ways = {
        "padded": ("Padded", found.padded),
        "packed": ("Packed", found.packed),
        "batch": ("Prefixes shared in a batch", found.shared_in_batches),
        "step": ("Prefixes shared in a whole step", found.shared_in_steps),
    }
    if found.shared_with_room < found.shared_in_steps:
        ways["room"] = (f"The same, with room for {found.ample_capacity:,} tokens", found.shared_with_room)
    facts = {f"{name}_gain": f"{found.gain(tokens):.2f}×" for name, (_, tokens) in ways.items()}
    lines = [
        [title, part(name, f"{tokens:,}"), part(name, tag("b", facts[f"{name}_gain"]))]
        for name, (title, tokens) in ways.items()
    ]
    caption = f"The tokens that go through the model in one shuffled epoch, with {found.job.batch_size} in a batch and "
    caption += f"an accumulation of {found.job.accumulation}. Examples stay whole, whatever the capacity."
    caption += " They are estimated from its first steps." * found.is_estimate
    if "room" in ways:
        caption += f" By default a pass has room for {found.capacity:,} tokens, as the largest batch needs anyway."
        caption += " More room takes more memory, and shares more."
    return figure("step", "Your job as it is", caption, table(["Way", "Computed tokens", "Gain"], lines)), facts


def _sharing(found: Sharing) -> Markup:
    if not found.is_worth_it:
        return tag("p.which-row", "Sharing prefixes would save next to nothing: the examples hardly begin alike.")
    said = f"Sharing prefixes would gain another {found.gain:.1f}×, in {count(found.rows, 'row')}."
    return tag("p.which-row", tag("b", said), setter("See the tree", view="pack", share_prefixes=True))


def _line(each: Outlook) -> list[str]:
    counts = (f"{number:,}" for number in (each.capacity, each.over_capacity, each.rows))
    gains = (f"{gain:.2f}×" for gain in (each.gain_over_capacity, each.gain_over_longest))
    return [*counts, *gains, f"{each.examples_per_step:,.1f}"]


def _body(_: Hosting) -> Markup:
    return join([tag("div.actions", Controls(Settings).job_boxes("stats")), SECTION.place()])


SECTION = Section("stats", show, (*PLAN, *JOB))
VIEW = View("stats", "Stats", _body, (SECTION,))
