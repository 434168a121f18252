"""The menu of lessons, and each step as a card. lessons.js shows them, and fills in their numbers from the panel."""

from typing import Any

from markupsafe import Markup

from ..ui.markup import code, join, tag
from .course import Step, course, glossary
from .prose import inline, prose


def menu() -> Markup:
    entries = [
        tag("a", tag("b", number), lesson.title, href=f"?lesson={number}", data_lesson=number)
        for number, lesson in enumerate(course(), 1)
    ]
    return tag("nav", tag("span", "Lessons"), tag("ol", *(tag("li", entry) for entry in entries)), aria_label="Lessons")


def course_data() -> dict[str, Any]:
    """The whole course goes to the browser at once, so that moving through it needs no server."""
    lessons = [
        [
            {
                "html": _card(number, at),
                "settings": step.settings,
                **{name: getattr(step, name) for name in ("section", "figure", "hide", "answer")},
            }
            for at, step in enumerate(lesson.steps, 1)
        ]
        for number, lesson in enumerate(course(), 1)
    ]
    return {"course": lessons, "glossary": glossary()}


def _card(number: int, at: int) -> Markup:
    lesson = course()[number - 1]
    step = lesson.steps[at - 1]
    offered: set[str] = set()
    top = tag(
        "div.top",
        tag("span", f"Lesson {number} · {lesson.title}"),
        tag("button.fold", "Fold", aria_expanded="true"),
        tag("button.close", "✕", aria_label="Close the lesson, and bring back my settings"),
    )
    changed = tag(
        "p.note.changed",
        "You have changed the controls. The numbers on this card are for the step's own settings.",
        tag("button.small.again", "Set the step up again"),
        hidden="",
    )
    words = tag(
        "div.words",
        tag("h2", step.title, tabindex=-1),
        changed,
        prose(step.text, offered),
        _question(step, offered),
        tag("p.waiting-for", aria_live="polite"),
        code(step.code.strip()) if step.code else None,
        tag("pre.prints", step.prints.strip(), aria_label="What it prints") if step.prints else None,
        tag("p.skipped") if at == len(lesson.steps) else None,
        tag("button.small.to-figure", "See the picture ↓"),
    )
    after_the_lesson = "Next lesson" if number < len(course()) else "Summary"
    onwards = "Next" if at < len(lesson.steps) else after_the_lesson
    back = tag("button.back", "Back", disabled=(number, at) == (1, 1))
    steps = tag("div.steps", back, tag("span", f"Step {at} of {len(lesson.steps)}"), tag("button.next", onwards))
    return tag("section.card", top, words, steps, aria_label="Lesson")


def _question(step: Step, offered: set[str]) -> Markup | None:
    if not step.question:
        return None
    choices = {choice.get("when", number): choice for number, choice in enumerate(step.choices, 1)}
    buttons = (tag("button.choice", inline(choice["text"]), data_choice=key) for key, choice in choices.items())
    asked = tag("div.question", prose(step.question, offered), *buttons)
    reasons = (tag("div", prose(choice.get("why", "")), data_why=key, hidden="") for key, choice in choices.items())
    revealed = tag("div", prose(step.reveal, offered), data_reveal="", hidden="")
    return join([asked, tag("div.reveal", tag("p.judgement"), *reasons, revealed, aria_live="polite")])
