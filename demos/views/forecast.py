"""The one figure for the visitor's job: beside every view, and at the top of Stats, Speed and Take it home."""

from collections.abc import Iterator

from markupsafe import Markup

from packing.lab import Forecast

from ..data.training import training_of
from ..server.hosting import Hosting
from ..state.settings import JOB, TOKENS, Settings
from ..ui.markup import figure, join, lead, part, setter, table, tag
from ..ui.panels import Panel, Section

READS = (*TOKENS, *JOB)


def answer(found: Forecast) -> Markup:
    gain = tag("b.gain", found.headline)
    why = "as these batches have little padding, and their examples hardly begin alike"
    start = "Packed, your job computes " if found.is_worth_it else f"Packing saves next to nothing here, {why}: "
    headline = lead(start, gain, ".")
    return join([headline, tag("p.which-row", f"{found.breakdown} {found.basis}")])


def ways(found: Forecast) -> tuple[Markup, dict[str, str]]:
    """The steps from padding to the job's figure, and their facts."""
    counts = {
        "padded": ("Padded", found.padded),
        "packed": ("Padding removed", found.packed),
        "batch": ("Prefixes also shared in a batch", found.shared_in_batches),
        "step": ("Prefixes shared in a whole step: your job", found.computed),
    }
    facts = {f"{name}_gain": f"{found.padded / tokens:.2f}×" for name, (_, tokens) in counts.items()}
    lines = [
        [title, part(name, f"{tokens:,}"), part(name, tag("b" if name == "step" else "span", facts[f"{name}_gain"]))]
        for name, (title, tokens) in counts.items()
    ]
    caption = f"The tokens that go through the model in one shuffled epoch, with {found.job.batch_size} in a batch and "
    caption += f"an accumulation of {found.job.accumulation}. Examples stay whole, whatever the capacity of a row."
    return figure("step", "Where the gain comes from", caption, table(["Way", "Computed tokens", "Gain"], lines)), facts


def _show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Counting the tokens of an epoch")
    yield Panel(answer(training_of(settings, hosting).forecast))


def _show_in_brief(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    found = training_of(settings, hosting).forecast
    summary = tag("summary", "Your job, packed: ", tag("b.gain", found.headline))
    about = tag("p", f"{found.breakdown} {found.basis} ", setter("Describe your job", "link", view="stats"))
    yield Panel(tag("details", summary, about, id="gain-details"))


SECTION = Section("forecast", _show, READS, at_once=4)
IN_BRIEF = Section("gain", _show_in_brief, READS, at_once=4, pause_ms=500, is_quiet=True)
