"""Form controls. Each names the setting that it shows, and controls.js keeps the two in step."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from ..state.settings import CHOICES, JOB
from .markup import tag

# What the page calls each setting: on its control, and in the note on a result that was made with another value.
TITLES = {
    "text": "Examples",
    "file": "File",
    "format": "Format",
    "columns": "Columns",
    "paragraphs": "Blank lines separate plain-text examples",
    "chat": "Put prompts through the chat template",
    "per_turn": "One example for each turn",
    "encoding": "Encoding",
    "sheet": "Sheet",
    "header_line": "Header's line",
    "control_tokens": "Typed control tokens",
    "answers": "Answers of pairs",
    "model": "Model",
    "own_checkpoint": "Model",
    "own_uploads": "Model",
    "own_saved": "Model",
    "capacity": "Capacity",
    "strategy": "Strategy",
    "overflow": "Too long",
    "share_prefixes": "Share prefixes, in Pack",
    "row": "Row",
    "attention": "Attention under",
    "layer": "Layer",
    "head": "Head",
    "reset_positions": "Reset the position ids",
    "boundary_labels": "No loss on the first label after a boundary",
    "batch_size": "Batch size",
    "accumulation": "Accumulation",
    "trainer": "Trainer",
    "raced": "Compare",
    "timed": "Model to time",
    "effort": "Length of the run",
    "neighbours": "Neighbours in a row",
    "seed": "Seed",
    "checked": "What to check",
    "checkpoint": "Checkpoint",
    "uploads": "Uploaded files",
    "recipes": "Recipes",
}


def field(title: str, control: Markup, hint: str | None = None) -> Markup:
    return tag("label.field", tag("span", title, hint and tag("small", hint)), control)


def box(name: str, kind: str, hint: str | None = None, **attributes: Any) -> Markup:
    return field(TITLES[name], tag("input", type=kind, id=f"set-{name}", data_setting=name, **attributes), hint)


def job_boxes(view: str) -> Markup:
    """Several views have them, so their ids name the view."""
    boxes = ((name, tag("input", type="number", min=1, id=f"{view}-{name}", data_setting=name)) for name in JOB)
    return Markup().join(field(TITLES[name], control) for name, control in boxes)


def options(choices: Mapping[str, str], selected: str | None = None) -> list[Markup]:
    return [tag("option", title, value=value, selected=value == selected) for value, title in choices.items()]


def select(name: str, choices: Mapping[str, str] | None = None) -> Markup:
    return field(TITLES[name], tag("select", *options(choices or CHOICES[name]), id=f"set-{name}", data_setting=name))


def switch(name: str) -> Markup:
    return tag("label.switch", tag("input", type="checkbox", id=f"set-{name}", data_setting=name), TITLES[name])


def chips(name: str, kind: str = "radio") -> Markup:
    """One of the setting's choices, or with "checkbox" several."""
    entries = (
        tag("label.chip", tag("input", type=kind, name=name, value=value, data_setting=name), title)
        for value, title in CHOICES[name].items()
    )
    return tag("fieldset", tag("legend", TITLES[name]), *entries, id=f"set-{name}")


def file_picker(name: str, title: str, multiple: bool = False) -> Markup:
    picker = tag("input", type="file", id=f"set-{name}", data_upload=name, multiple=multiple)
    return tag("label.button", picker, title)
