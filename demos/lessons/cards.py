"""The menu of lessons, and a step as a card. lessons.js fills in the card's numbers from the live panel."""

import re
import uuid
from typing import Any

from markupsafe import Markup

from ..server.hosting import Hosting
from ..state.settings import Settings, whole
from ..ui.markup import code, join, table, tag
from ..ui.panels import Panel
from ..views import SECTIONS
from .course import Step, course

CLOSED = Markup()
_INLINE = re.compile(r"(\{\w+\}|`[^`]+`|\*\*[^*]+\*\*)")


def menu() -> Panel:
    entries = (
        tag("li", tag("a", tag("b", number), lesson.title, href=f"?lesson={number}", data_lesson=number, data_step=1))
        for number, lesson in enumerate(course(), 1)
    )
    about = "Packing joins short examples into one row, to save padding. Done wrong, they read each other."
    return Panel(
        join(
            [
                tag(
                    "header",
                    tag("h1", tag("span.logo", *[tag("i")] * 3), "Packing Lab"),
                    tag("p", about),
                    tag("button.small", "Light / dark", data_theme=""),
                ),
                tag("nav", tag("span", "New to this? Eight short lessons:"), tag("ol", *entries), aria_label="Lessons"),
            ]
        )
    )


def step(lesson_number: Any, step_number: Any, hosting: Hosting) -> tuple[Settings, Panel]:
    number = whole("lesson", lesson_number, 1, len(course()))
    lesson = course()[number - 1]
    at = whole("step", step_number, 1, len(lesson.steps))
    found = lesson.steps[at - 1]
    settings, section = found.settings(hosting), SECTIONS[found.section]

    def link(title: str, to_lesson: int, to_step: int, kind: str = "") -> Markup:
        hint = "Set this step up again" if kind == ".again" else None
        return tag(f"button{kind}", title, data_lesson=to_lesson, data_step=to_step, title=hint)

    if at > 1:
        back = link("Back", number, at - 1)
    elif number > 1:
        back = link("Back", number - 1, len(course()[number - 2].steps))
    else:
        back = tag("span")
    if at < len(lesson.steps):
        forward = link("Next", number, at + 1, ".next")
    elif number < len(course()):
        forward = link("Next lesson", number + 1, 1, ".next")
    else:
        forward = link("Finish", 0, 0, ".next")
    close = tag(
        "button.close",
        "✕",
        data_lesson=0,
        data_step=0,
        aria_label="Close the lesson and restore my settings",
        title="Close, and restore my settings",
    )
    html = tag(
        "section.card",
        tag("div.top", tag("span", f"Lesson {number} · {lesson.title}"), close),
        tag(
            "div.words",
            tag("h2", found.title, tabindex=-1),
            _prose(found.text),
            _question(found),
            code(found.code.strip()) if found.code else None,
        ),
        tag("div.steps", back, link(f"Step {at} of {len(lesson.steps)} ↻", number, at, ".again"), forward),
        aria_label="Lesson",
    )
    data = {"lesson": number, "step": at, "section": section.name, "key": section.key(settings, hosting)}
    return settings, Panel(
        html, data=data | {"figure": found.figure, "answer": found.answer, "visit": uuid.uuid4().hex}
    )


def _question(found: Step) -> Markup | None:
    if not found.question:
        return None
    numbered = [(choice.get("when", number), choice) for number, choice in enumerate(found.choices, 1)]
    return join(
        [
            tag(
                "div.question",
                _prose(found.question),
                *(tag("button.choice", _inline(c["text"]), data_choice=key) for key, c in numbered),
            ),
            tag(
                "div.reveal",
                tag("p.judgement"),
                *(tag("div", _prose(choice.get("why", "")), data_why=key, hidden="") for key, choice in numbered),
                tag("div", _prose(found.reveal), data_reveal="", hidden=""),
                aria_live="polite",
            ),
        ]
    )


def _prose(text: str) -> Markup:
    """Paragraphs, and tables whose lines start with a bar."""
    blocks = []
    for block in filter(None, text.strip().split("\n\n")):
        if block.startswith("|"):
            head, *rows = (
                [_inline(cell.strip()) for cell in line.strip("|").split("|")] for line in block.splitlines()
            )
            blocks.append(table(head, rows))
        else:
            blocks.append(tag("p", _inline(block)))
    return join(blocks)


def _inline(text: str) -> Markup:
    kinds = {"{": lambda part: tag("b.fact", "…", data_fact=part[1:-1]), "`": lambda part: tag("code", part[1:-1])}
    kinds["*"] = lambda part: tag("b", part[2:-2])
    return join(kinds[part[0]](part) if index % 2 else part for index, part in enumerate(_INLINE.split(text)))
