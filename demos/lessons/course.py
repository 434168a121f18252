"""The lessons as data."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ..server.hosting import Hosting
from ..state.samples import samples
from ..state.settings import Settings
from ..views import SECTIONS


@dataclass(frozen=True)
class Step:
    title: str
    text: str
    section: str
    figure: str
    set: dict[str, Any]
    question: str = ""
    choices: list[dict[str, str]] = field(default_factory=list)  # each has `text`, `why`, and maybe `when`
    answer: int | str = 0  # the right choice's number, or a fact: the choice whose `when` equals it is right
    reveal: str = ""
    code: str = ""
    holds: dict[str, Any] = field(default_factory=dict)  # what the text takes for granted: fact -> value or range

    def settings(self, hosting: Hosting) -> Settings:
        values = {"model": hosting.model, "view": SECTIONS[self.section].view, **self.set}
        sample = samples()[values.pop("sample", "secret")]
        return Settings(**{"text": sample.text, "capacity": sample.capacity, **values})


@dataclass(frozen=True)
class Lesson:
    title: str
    steps: list[Step]


@cache
def course() -> list[Lesson]:
    """A step keeps the section, figure and settings of the one before, unless it gives its own."""
    lessons = []
    for path in sorted(Path(__file__).parent.glob("*.toml")):
        given, steps = tomllib.loads(path.read_text(encoding="utf-8")), []
        kept: dict[str, Any] = {"set": {}}
        for entry in given["step"]:
            kept |= {name: entry[name] for name in ("section", "figure", "set") if name in entry}
            steps.append(Step(**entry | kept))
        lessons.append(Lesson(given["title"], steps))
    return lessons
