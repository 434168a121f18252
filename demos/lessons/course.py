"""The lessons as data."""

import ast
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from .. import EXAMPLES
from ..state.samples import samples
from ..views import SECTIONS, VIEWS
from ..views.challenges import STARTS

_FOLDER = Path(__file__).parent
_CARRIED_OVER = ("section", "figure", "hide", "set")


@dataclass(frozen=True)
class Step:
    id: str  # links and stored progress hold it, so it never changes
    title: str
    text: str
    section: str
    figure: str
    set: dict[str, Any] = field(default_factory=dict)
    hide: list[str] = field(default_factory=list)  # parts of the figure that the course has not reached
    formulas: list[str] = field(default_factory=list)  # those of the figure to show
    quick: bool = False  # it is on the ten-minute path
    is_task: bool = False  # it is done once its panel's fact `solved` says so
    question: str = ""
    conceal: list[str] = field(default_factory=list)  # parts of the figure that give the answer away
    choices: list[dict[str, str]] = field(default_factory=list)  # each has `text`, `why`, and maybe `when`
    answer: int | str = 0  # the right choice's number, or a fact: the choice whose `when` equals it is right
    reveal: str = ""
    quote: list[str] = field(default_factory=list)  # functions of examples/from_scratch.py
    code: str = ""  # a program that uses the library
    prints: str = ""  # what it prints
    holds: dict[str, Any] = field(default_factory=dict)  # what the text takes for granted: fact -> value or range

    @property
    def settings(self) -> dict[str, Any]:
        """Those that differ from the defaults. `source` names the sample."""
        given = STARTS.get(self.set.get("challenge", ""), {}) | self.set
        sample = given.pop("sample", "secret")
        [view] = (view for view in VIEWS if SECTIONS[self.section] in view.sections)
        start = {"source": sample, "capacity": samples()[sample].capacity, "timed": "small", "raced": "rows"}
        return start | view.opened_by | given

    @property
    def quoted_code(self) -> str:
        source = (EXAMPLES / "from_scratch.py").read_text(encoding="utf-8")
        functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
        return "\n\n".join(ast.get_source_segment(source, functions[name]) or "" for name in self.quote)


@dataclass(frozen=True)
class Lesson:
    title: str
    steps: list[Step]


@cache
def course() -> list[Lesson]:
    """A step keeps the section, figure, hidden parts and settings of the one before, unless it gives its own."""
    lessons = []
    for path in sorted(_FOLDER.glob("[0-9]*.toml")):
        given, steps = _read(path), []
        kept: dict[str, Any] = {}
        for entry in given["step"]:
            kept |= {name: entry[name] for name in _CARRIED_OVER if name in entry}
            steps.append(Step(**entry | kept))
        lessons.append(Lesson(given["title"], steps))
    return lessons


def all_steps() -> list[Step]:
    return [step for lesson in course() for step in lesson.steps]


@cache
def released_positions() -> list[list[str]]:
    return _read(_FOLDER / "positions.toml")["lessons"]


@cache
def glossary() -> dict[str, str]:
    return _read(_FOLDER / "glossary.toml")


@cache
def summary_text() -> dict[str, Any]:
    return _read(_FOLDER / "summary.toml")


def _read(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))
