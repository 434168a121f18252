"""A view is a tab of the page, and has one or more sections. What a section shows at any moment is a panel.

A panel is HTML, Plotly figures and data, sent as one JSON value and drawn by panels.js.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from markupsafe import Markup

from ..checkpoints.checkpoint import chosen
from ..checkpoints.inspecting import why_no_weights
from ..server.hosting import Hosting
from ..state.settings import Settings
from .markup import tag
from .problems import problem, stand_in_note


@dataclass
class Panel:
    html: Markup | None = None  # None keeps what is on show, dimmed
    figures: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)  # for scripts, and for the download of results
    facts: Mapping[str, str] = field(default_factory=dict)  # the numbers that lessons quote
    files: Mapping[str, str] = field(default_factory=dict)  # name -> text, or base64 for a .zip, to download
    status: str | None = None  # what is under way; None once the result is whole
    progress: float | None = None
    failed: bool = False  # so the browser does not keep it, and a second try asks again

    def encoded(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True)
class Section:
    """A place on the page, and how its panel is made."""

    name: str
    show: Callable[[Any, Hosting], Iterator[Panel]]
    shared: tuple[str, ...]  # those of `Settings` that it depends on
    settings: type[Settings] = Settings  # or a subclass, with settings of its own
    at_once: int = 2  # how many visitors it serves at a time
    on_demand: bool = False  # it waits for a button, and does not follow edits
    pause_ms: int = 120  # how long typing must pause before it follows
    needs_weights: bool = False  # where the model's cannot be had, the app's own model stands in
    is_quiet: bool = False  # it shows nothing of a problem, as the open view has the same one

    @property
    def reads(self) -> tuple[str, ...]:
        """It gets no other settings, so the label on its result cannot miss one."""
        own = (name for name in self.settings.declared() if name not in Settings.declared())
        return *self.shared, *own

    def panels(self, settings_json: str, hosting: Hosting) -> Iterator[str]:
        read: dict[str, Any] = {}
        try:
            given = self.settings.from_json(settings_json)
            read = {name: getattr(given, name) for name in self.reads}
            for panel in self._shown(self.settings(**read), hosting):
                yield panel.encoded()
        except Exception as error:  # a visitor gets a message, never a traceback
            said = problem(error, hosting, read)
            yield Panel(Markup() if self.is_quiet else said, failed=True).encoded()

    def _shown(self, settings: Settings, hosting: Hosting) -> Iterator[Panel]:
        checkpoint = chosen(settings, hosting)
        if settings.model_version not in (None, version := checkpoint.version):
            yield Panel(data={"reset": {"model_version": version}}, failed=True)
            return
        note = None
        if self.needs_weights and (why := why_no_weights(checkpoint)):
            note = stand_in_note(checkpoint.name, why, hosting)
            settings = replace(settings, model="", model_files=())
        for panel in self.show(settings, hosting):
            yield replace(panel, html=note + panel.html) if note and panel.html is not None else panel

    def place(self, invitation: str | None = None) -> Markup:
        """Where its panel is shown. The invitation stands there until then."""
        content = tag("div.content", invitation and tag("p.lead.waiting", invitation))
        return tag("div.panel", tag("div.status", role="status"), content, data_panel=self.name)

    def buttons(self, title: str, *controls: Any) -> Markup:
        """For a section that runs on demand."""
        run = tag("button.button.primary", title, id=f"run-{self.name}", data_run=self.name)
        cancel = tag("button.button", "Cancel", id=f"cancel-{self.name}", data_cancel=self.name, disabled="")
        return tag("div.actions", *controls, run, cancel)


@dataclass(frozen=True)
class View:
    name: str
    title: str
    body: Callable[[Hosting], Markup]  # its controls, and the places of its sections
    sections: tuple[Section, ...] = ()
    script: str | None = None  # a module in assets/scripts
    inside: str | None = None  # the tab under which it stands, beside other views

    @property
    def opened_by(self) -> dict[str, str]:
        """The settings that bring it on screen."""
        return {"view": self.inside, "part": self.name} if self.inside else {"view": self.name}
