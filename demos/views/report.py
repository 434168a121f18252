"""A detector's report on the page: its measured mask, and a report that a visitor brings from `packing check`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from markupsafe import Markup
from pydantic import TypeAdapter

from packing.lab import PackingError, Report, Reports

from ..server.hosting import Hosting
from ..state.settings import Settings, setting
from ..state.uploads import Upload
from ..ui.controls import file_picker
from ..ui.markup import code, colour, figure, join, lead, origin, setter, side_by_side, tag, verdict
from ..ui.panels import Panel, Section

_MOST_TOKENS = 4096  # that are spelled out above the masks


@dataclass(frozen=True)
class Options(Settings):
    report: Upload | None = setting(None, "Report", in_link=None)


def measured_mask(report: Report) -> Markup:
    """Beside the right one. measured.js links them to the tokens."""
    if report.mask is None:
        return Markup()
    mask = TypeAdapter(type(report.mask)).validate_python(
        report.measurements["mask"]
    )  # a visitor's file may hold anything
    owners = [(example + 1, word) for example, words in zip(mask.examples, mask.tokens, strict=True) for word in words]
    tokens = (
        tag(
            "span.token", word.replace("\n", "↵"), data_place=place, data_example=number, style=f"--c: {colour(number)}"
        )
        for place, (number, word) in enumerate(owners[:_MOST_TOKENS])
    )
    blocks = [
        [each.readers.start, each.readers.stop, each.read.start, each.read.stop, each.is_leak]
        for each in mask.blocks(True)
    ]
    sides = {"As measured": True, "As it should be": False}
    return tag(
        "div.measured",
        tag("p.which-row", f"{mask.caption} Red is a leak."),
        tag(
            "div.tokens", *tokens, tabindex=0, role="group", aria_label="Tokens. Arrow keys show what each depends on."
        ),
        tag("p.reach", "Point at a token or a mask to see what it depends on.", aria_live="polite"),
        side_by_side(*(tag("div.cell", tag("h4", title), Markup(mask.svg(side))) for title, side in sides.items())),
        data_blocks=json.dumps(blocks),
        data_causal=int(mask.is_causal),
    )


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    if (file := settings.report) is None:
        yield Panel(Markup())
        return
    close = setter("Close this report", report=None)
    try:
        if file.stored_size() > hosting.data_bytes:
            raise ValueError("it is far too large")
        shown = [
            _shown(name or file.name, report) for name, report in Reports.from_dict(json.loads(file.read())).items()
        ]
    except PackingError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError):
        said = f"{file.name} is no report of the detector, or is damaged. "
        said += "Make one with: packing check -o report.json -- COMMAND"
        yield Panel(tag("p.problem", said, close, role="alert"), failed=True)
        return
    yield Panel(join([tag("p.which-row", f"From {file.name}. No model was run here.", close), *shown]))


def _shown(name: str, report: Report) -> Markup:
    lines = tag("ul.findings", *(tag("li", line) for line in report.lines))
    fix = join([tag("p", "This fix was applied, and checked again:"), code(report.fix)]) if report.fix else None
    said = lead(verdict(report.verdict), ". ", report.meaning)
    where = origin(" · ".join(f"{key} {value}" for key, value in report.environment.items()), ". ", Reports.scope)
    return figure("report", name, report.environment.get("command", ""), said, measured_mask(report), lines, fix, where)


def body() -> Markup:
    how = tag("small", "Make one with ", tag("code", "packing check -o report.json -- COMMAND"))
    picker = file_picker("report", "Open a report of your own job")
    return tag("div.not-in-lessons", tag("div.actions", picker, how), SECTION.place())


SECTION = Section("report", show, (), Options)
