"""Timings that a visitor brings: a report of `packing-lab gpu`, the JSON of `packing bench`, or a download of Speed."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup
from pydantic import TypeAdapter

from packing.lab import Curve, MachineReport, PackingError, Race

from ..figures.parts import Figure
from ..server.hosting import Hosting
from ..state.settings import Settings, setting
from ..state.uploads import Upload
from ..ui.controls import file_picker
from ..ui.markup import figure, join, lead, notes, setter, table, tag, verdict
from ..ui.panels import Panel, Section
from . import speed_results as results

_RACE, _CURVE = "packing-lab/bench", "packing-lab/curve"
_VERSIONS = {MachineReport.format: MachineReport.version, _RACE: 2, _CURVE: 1}
_MARKS = {"passed": "exact", "failed": "leaks"}


@dataclass(frozen=True)
class Options(Settings):
    timings: Upload | None = setting(None, "Timings", in_link=None)


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    if (file := settings.timings) is None:
        yield Panel(Markup())
        return
    close = setter("Close these timings", timings=None)
    figures: dict[str, Figure] = {}
    try:
        if file.stored_size() > hosting.data_bytes:
            raise ValueError("it is far too large")
        shown = _shown(json.loads(file.read()), file.name, figures)
        json.dumps(figures, allow_nan=False)
    except PackingError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        said = f"{file.name} holds no timings, or is damaged. Make them with: packing-lab gpu"
        yield Panel(tag("p.problem", said, close, role="alert"), failed=True)
        return
    yield Panel(join([tag("p.which-row", f"From {file.name}. No model was run here.", close), shown]), figures)


def _shown(stored: dict[str, Any], title: str, figures: dict[str, Figure]) -> Markup:
    if stored["version"] > _VERSIONS[stored["format"]]:
        raise PackingError("These timings are from a newer version of Packing Lab. Update the app.")
    model = stored.get("model", "A random model")
    if stored["format"] == _RACE:
        race = TypeAdapter(Race).validate_python(Race.fields_in(stored))
        shown = results.race_figure(race, title, "", figures)
        return join([results.race_lead(race), shown, results.race_origin(race, model)])
    if stored["format"] == _CURVE:
        curve = TypeAdapter(Curve).validate_python(stored)
        shown = results.curve_figure(curve, title, figures)
        return join([results.curve_lead(curve), shown, results.curve_origin(curve, model)])
    return _report(stored, figures)


def _report(stored: dict[str, Any], figures: dict[str, Figure]) -> Markup:
    machine, parts = stored["machine"], stored["parts"]
    checks = [(name, check) for name, part in parts.items() for check in MachineReport.checks_in(part)]
    failed, passed = (sum(check.status == status for _, check in checks) for status in ("failed", "passed"))
    remarks = [f"The part “{name}” is unfinished." for name in parts if parts[name]["status"] == "unfinished"]
    remarks += [MachineReport.rehearsal] * bool(machine["rehearsal"])
    lines = [
        [
            f"{name}: {check.name}",
            verdict(_MARKS.get(check.status, "inconclusive"), check.status),
            tag("span.prose", check.summary),
        ]
        for name, check in checks
    ]
    about = " · ".join(f"{name} {value}" for name, value in machine.items() if name != "rehearsal")
    timed = [_shown(check.figures, check.name, figures) for _, check in checks if "format" in check.figures]
    return join(
        [
            lead(f"On {machine['device']}, {passed} of the checks passed and {failed} failed."),
            notes(remarks),
            figure("checks", "The checks", about, table(["", "Status", "Result"], lines)),
            *timed,
        ]
    )


def body() -> Markup:
    how = tag("span", "Make them with ", tag("code", "packing-lab gpu"), " or ", tag("code", "packing bench --json"))
    picker = file_picker("timings", "Open timings from another machine")
    return tag("div.not-in-lessons", tag("div.actions", picker, tag("small", how)), SECTION.place())


SECTION = Section("timings", show, (), Options)
