"""Small tasks for the mask editor, on the password sample, and their checks."""

from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from packing.lab import MaskEdit, Run, count

from ..data.rows import Row
from ..state.samples import samples
from ..ui.markup import setter, tag

TITLES = {"": "None", "banana": "Make it say “banana”", "mend": "Mend a broken mask"}
NO_EDIT: dict[str, Any] = {
    "flips": "",
    "shifts": [],
    "edited_row": "",
    "reset_positions": True,
    "boundary_labels": True,
}
_STAGE = {"source": "secret", "capacity": samples()["secret"].capacity, "strategy": "optimal", "row": 1}
_STAGE |= {"model": "", "model_files": []}
_AFTER_IS = 16  # the token "is" of example 2
BEST_KNOWN = ((13, 5), (16, 4))  # the fewest cells found to make the default model say "banana" there
_HINTS = {
    "banana": "Let “is” read “banana”. Then let example 2's first token read the full stop after it.",
    "mend": "One cell is open by itself, one boundary is a token early, and one switch above the mask is off.",
}
_MANY_CELLS = 10
STARTS: dict[str, dict[str, Any]] = {
    "banana": {**NO_EDIT, "token": _AFTER_IS},
    "mend": {**NO_EDIT, "token": _AFTER_IS, "flips": "27.4", "shifts": [-1, 0], "boundary_labels": False},
}


@dataclass(frozen=True)
class Attempt:
    text: str  # of the examples
    row: Row
    edit: MaskEdit
    run: Run
    opened: int  # cells across a boundary
    verdict: str


def check(name: str, attempt: Attempt) -> tuple[bool, Markup]:
    """Whether the challenge is solved, and the box that says how it stands. With none under way, it offers them."""
    on_stage = attempt.text == samples()["secret"].text and attempt.row.examples == [1, 2, 3]
    if not name or not on_stage or attempt.row.segments.total <= _AFTER_IS:
        offers = (setter(TITLES[each], challenge=each, **_STAGE, **STARTS[each]) for each in STARTS)
        return False, tag("div.challenge", tag("b", "Challenges"), *offers)
    is_solved, state = _banana(attempt) if name == "banana" else _mend(attempt)
    title = tag("b", "✓ Solved. " if is_solved else f"{TITLES[name]}. ")
    leave = setter("Leave", challenge="", **NO_EDIT)
    hint = tag("details", tag("summary", "Hint"), _HINTS[name], id="hint")
    is_puzzling = name == "banana" and not is_solved and attempt.opened >= _MANY_CELLS
    parts = title, state, leave, _on_positions() if is_puzzling and attempt.edit.reset_positions else None, hint
    return is_solved, tag("div.challenge.solved" if is_solved else "div.challenge", *parts)


def _on_positions() -> Markup:
    """Why opening all that the naive row opens does not give its answer."""
    said = "Unlike in the naive row, each example here counts its positions from 0, which changes what “is” picks up."
    return tag("p", said, setter("Let them count on", reset_positions=False))


def _banana(attempt: Attempt) -> tuple[bool, str]:
    word = attempt.row.data.table.decode([attempt.run.top_ids[_AFTER_IS, 0]]).strip()
    cells = count(attempt.opened, "open cell")
    if word != "banana":
        return False, f"After “is”, example 2 says “{word}”, with {cells} across the boundary. Open as few as you can."
    if attempt.opened > len(BEST_KNOWN):
        return True, f"It says “banana”, with {cells}. It can be done with {len(BEST_KNOWN)}."
    return True, f"It says “banana”, with only {cells}."


def _mend(attempt: Attempt) -> tuple[bool, str]:
    if attempt.verdict == "exact":
        return True, "All three faults are gone."
    return False, "It began with three faults. Make the verdict “exact”."
