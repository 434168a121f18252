"""Leak, break it yourself: the visitor edits the mask, and the real model runs under it. editor.js draws the grid."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from markupsafe import Markup

from packing.lab import Feature, MaskEdit, PackingError, Run, count

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..checkpoints.worker import model_work
from ..data.rows import Row, row_of
from ..server.hosting import Hosting
from ..state.settings import ROW, Settings, setting
from ..ui.controls import Controls, history_buttons
from ..ui.markup import figure, join, notes, origin, setter, tag, verdict
from ..ui.panels import Panel, Section, View
from . import challenges
from .model_runs import gpu_seconds, run_to_dict, shortened
from .notes import on_row

MOST_TOKENS = 48
_TOOLS = {"cell": "Cell", "column": "Column", "block": "Block"}
_AN_EDIT: dict[str, Any] = {"in_link": "fragment", "is_tied_to_the_row": True, "unless_set": "edited_row"}


@dataclass(frozen=True)
class Options(Settings):
    flips: str = setting("", "Mask", **_AN_EDIT)  # the switched cells, as "line.column" with "_" between
    shifts: tuple[int, ...] = setting((), "Boundaries", **_AN_EDIT)  # by how many tokens each was moved
    # A fingerprint of the row that they were made on. They then wait while another row is on show, and do not lapse.
    edited_row: str = setting("", "Mask", in_link=None)
    reset_positions: bool = setting(True, "Reset the position ids")
    boundary_labels: bool = setting(True, "No loss on the first label after a boundary")
    challenge: str = setting("", "Challenge", choices=challenges.TITLES, is_tied_to_the_row=True)


@dataclass(frozen=True)
class EditedRun:
    alone: Run
    edited: Run
    judged: Any
    made_on: str


@model_work(gpu_seconds)
def _run_edited(checkpoint: Checkpoint, features: list[Feature], edit: MaskEdit) -> Iterator[EditedRun]:
    live = holding.for_comparing(checkpoint)
    live.require_runnable(features, sum(len(feature["input_ids"]) for feature in features))
    yield EditedRun(live.run(features, "alone"), *live.run_edited(features, edit), live.made_on())


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Running the model under your mask")
    checkpoint = chosen(settings, hosting)
    row, said = shortened(row_of(settings, hosting), MOST_TOKENS)
    fingerprint = f"{zlib.crc32(ascii([row.ids, row.segments.lengths.tolist()]).encode()):08x}"
    try:
        edit = _edit_of(
            settings if settings.edited_row in ("", fingerprint) else replace(settings, flips="", shifts=())
        )
        edit.mask(row.segments)
    except PackingError as error:
        problem = tag("p.problem", str(error), setter("Clear all edits", **challenges.NO_EDIT), role="alert")
        yield Panel(problem, failed=True)
        return
    found = _run_edited.result(checkpoint, row.features, edit, notes=said)
    kind, reason, opened = found.judged.verdict, found.judged.reason, found.judged.faults.opened
    data: dict[str, Any] = {
        "row": row.to_dict(),
        "fingerprint": fingerprint,
        "offsets": edit.moved(row.segments).offsets.tolist(),
        "right": row.segments.mask().astype(int).tolist(),
        "unswitched": replace(edit, flips=frozenset()).mask(row.segments).astype(int).tolist(),
        "runs": {
            "alone": run_to_dict("Alone", found.alone, row),
            "edited": run_to_dict("Under your mask", found.edited, row),
        },
    }
    attempt = challenges.Attempt(settings.text, row, edit, found.edited, opened, kind)
    is_solved, challenge = challenges.check(settings.choice("challenge"), attempt)
    results = tag(
        "div.results",
        challenge,
        tag("p.outcome", verdict(kind), " ", reason),
        tag("div.predictions", aria_live="polite"),
        _boundaries(row, edit),
        None if settings.challenge == "mend" else tag("p", setter("Clear all edits", **challenges.NO_EDIT)),
    )
    html = [
        figure(
            "editor",
            "Your mask",
            "A filled cell lets the token of its line read the token of its column. A red cell leaks, and a hollow one "
            "is missing. Choose a cell to switch it, or a line's token for its predictions. Arrows and Space work too.",
            tag("div.editor", tag("div", _tools(), tag("div.grid-holder", data_selected=_first_token(row))), results),
        ),
        on_row(row, MOST_TOKENS),
        notes(said),
        origin(f"{checkpoint.name} · {found.made_on}."),
    ]
    facts = {"verdict": kind, "opened": count(opened, "cell"), "solved": "yes" if is_solved else "no"}
    yield Panel(join(html), data=data, facts=facts)


def _edit_of(settings: Options) -> MaskEdit:
    cells = [re.fullmatch(r"(\d{1,5})\.(\d{1,5})", cell) for cell in settings.flips.split("_") if cell]
    if not all(cells):
        raise PackingError("The edits of the mask cannot be read.")
    flips = frozenset((int(cell[1]), int(cell[2])) for cell in cells if cell)
    return MaskEdit(settings.shifts, flips, settings.reset_positions, settings.boundary_labels)


def _first_token(row: Row) -> int:
    """The one to show until the visitor chooses: a few tokens into the second example."""
    own = row.segments.slices[min(1, len(row.segments) - 1)]
    return min(own.start + 3, own.stop - 1)


def _tools() -> Markup:
    tools = (
        tag("label.chip", tag("input", type="radio", name="tool", value=value, id=f"tool-{value}"), title)
        for value, title in _TOOLS.items()
    )
    return tag("fieldset.tools", tag("legend", "Switch a"), *tools, history_buttons())


def _boundaries(row: Row, edit: MaskEdit) -> Markup:
    shifts = [*edit.shifts, *[0] * (len(row.segments) - 1 - len(edit.shifts))]
    lengths = edit.moved(row.segments).lengths

    def mover(boundary: int, step: int) -> Markup:
        shrinking = lengths[boundary] if step < 0 else lengths[boundary + 1]
        arrow, way = ("◀", "earlier") if step < 0 else ("▶", "later")
        return tag(
            "button.small",
            arrow,
            id=f"move-{boundary + 1}-{way}",
            data_boundary=boundary,
            data_step=step,
            aria_label=f"Move boundary {boundary + 1} one token {way}",
            disabled=bool(shrinking == 1),
        )

    lines = (
        tag("p", mover(boundary, -1), mover(boundary, 1), f"Boundary {boundary + 1}") for boundary in range(len(shifts))
    )
    offsets = tag("code", f"cu_seqlens = {edit.moved(row.segments).offsets.tolist()}")
    return tag("div.boundaries", *lines, offsets, data_part="switches")


def _body(_: Hosting) -> Markup:
    switches = map(Controls(Options).switch, ("reset_positions", "boundary_labels"))
    return join([tag("div.actions", *switches, data_part="switches", data_for="editor"), SECTION.place()])


SECTION = Section("editor", show, ROW, Options, at_once=4, needs_weights=True)
VIEW = View("editor", "Break it yourself", _body, (SECTION,), script="editor", inside="leak")
