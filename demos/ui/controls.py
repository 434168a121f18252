"""Form controls. Each names the setting that it shows, and controls.js keeps the two in step."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from ..state.settings import Settings
from .markup import tag


class Controls:
    """The controls for the settings of one class."""

    def __init__(self, settings: type[Settings]) -> None:
        self._about = settings.declared()

    def box(self, name: str, hint: str | None = None, **attributes: Any) -> Markup:
        about = self._about[name]
        kind = {"type": "number", "min": about.between[0]} if about.between else {"type": "text"}
        control = tag("input", **{"id": f"set-{name}", "data_setting": name, **kind, **attributes})
        return field(about.title, control, hint)

    def job(self, view: str) -> Markup:
        """Several views have these, so their ids name the view."""
        boxes = [self.box(name, id=f"{view}-{name}") for name in ("batch_size", "accumulation")]
        capacity = self.box("pass_capacity", id=f"{view}-pass_capacity", placeholder="to suit")
        return tag("div.actions.job", self.select("trainer", id=f"{view}-trainer"), *boxes, capacity)

    def select(self, name: str, **attributes: Any) -> Markup:
        about = self._about[name]
        attributes = {"id": f"set-{name}", "data_setting": name, **attributes}
        return field(about.title, tag("select", *options(about.choices), **attributes))

    def switch(self, name: str) -> Markup:
        control = tag("input", type="checkbox", id=f"set-{name}", data_setting=name)
        return tag("label.switch", control, self._about[name].title)

    def chips(self, name: str, kind: str = "radio") -> Markup:
        """One of the setting's choices, or with "checkbox" several."""
        about = self._about[name]
        entries = (
            tag("label.chip", tag("input", type=kind, name=name, value=value, data_setting=name), title)
            for value, title in about.choices.items()
        )
        return tag("fieldset", tag("legend", about.title), *entries, id=f"set-{name}")


def field(title: str, control: Markup, hint: str | None = None) -> Markup:
    return tag("label.field", tag("span", title, hint and tag("small", hint)), control)


def options(choices: Mapping[str, str], selected: str | None = None) -> list[Markup]:
    return [tag("option", title, value=value, selected=value == selected) for value, title in choices.items()]


def history_buttons() -> Markup:
    """All of them drive the one history, in assets/scripts/undo.js."""
    buttons = (tag("button.small", title, data_history=title.lower()) for title in ("Undo", "Redo"))
    return tag("span.history", *buttons)


def file_picker(name: str, title: str, multiple: bool = False) -> Markup:
    picker = tag("input", type="file", id=f"set-{name}", data_upload=name, multiple=multiple)
    return tag("label.button", picker, title)
