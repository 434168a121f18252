"""The menu of lessons, and each step as a card. lessons.js shows them, and fills in their numbers from the panel."""

from typing import Any

from markupsafe import Markup

from ..ui.markup import code, join, tag
from .course import Step, all_steps, course, glossary, released_positions
from .prose import inline, prose


def menu() -> Markup:
    quick = tag("a.quick", "In ten minutes", href=f"?step={_quick_path()[0]}&path=quick", data_lesson="quick")
    entries = [
        tag("a", tag("b", number), lesson.title, href=f"?step={lesson.steps[0].id}", data_lesson=number)
        for number, lesson in enumerate(course(), 1)
    ]
    items = (tag("li", entry) for entry in (quick, *entries))
    return tag("nav", tag("span", "Lessons"), tag("ol", *items), aria_label="Lessons")


def course_data() -> dict[str, Any]:
    """The whole course goes to the browser at once, so that moving through it needs no server."""
    fields = ("settings", "section", "figure", "hide", "conceal", "formulas", "answer")
    steps = {
        step.id: {"html": _card(f"Lesson {number} · {lesson.title}", step)}
        | {name: getattr(step, name) for name in fields}
        | {"isTask": step.is_task}
        for number, lesson in enumerate(course(), 1)
        for step in lesson.steps
    }
    return {
        "steps": steps,
        "lessons": [[step.id for step in lesson.steps] for lesson in course()],
        "quickPath": _quick_path(),
        "releasedPositions": released_positions(),
        "glossary": glossary(),
    }


def _quick_path() -> list[str]:
    return [step.id for step in all_steps() if step.quick]


def _card(heading: str, step: Step) -> Markup:
    offered: set[str] = set()
    top = tag(
        "div.top",
        tag("span", heading),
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
        join([code(step.quoted_code), tag("small", "From examples/from_scratch.py")]) if step.quote else None,
        code(step.code.strip()) if step.code else None,
        tag("pre.prints", step.prints.strip(), aria_label="What it prints") if step.prints else None,
        tag("p.skipped"),
        tag("button.small.to-figure", "Go to the task ↓" if step.is_task else "See the picture ↓"),
    )
    steps = tag("div.steps", tag("button.back", "Back"), tag("span.count"), tag("button.next"))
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
