"""A panel is what a view shows: HTML, Plotly figures and data, sent as one JSON value and drawn by panels.js."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup

from ..server.hosting import Hosting
from ..state.settings import Settings
from .problems import problem


@dataclass
class Panel:
    html: Markup | None = None  # None keeps what is on show, dimmed
    figures: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)  # for scripts, and for the download of results
    facts: Mapping[str, str] = field(default_factory=dict)  # the numbers that lessons quote
    files: Mapping[str, str] = field(default_factory=dict)  # name -> content, to download in place of `data`
    status: str | None = None  # what is under way; None once the result is whole
    progress: float | None = None
    failed: bool = False  # so the browser does not keep it, and a second try asks again

    def encoded(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True)
class Section:
    """A place on the page, and how its panel is made."""

    name: str
    show: Callable[[Settings, Hosting], Iterator[Panel]]
    reads: tuple[str, ...]  # the settings that it depends on. It gets no others, so its label cannot miss one.
    at_once: int  # how many visitors it serves at a time
    on_demand: bool = False  # it waits for a button, and does not follow edits

    def panels(self, settings_json: str, hosting: Hosting) -> Iterator[str]:
        read: dict[str, Any] = {}
        try:
            given = Settings.from_json(settings_json)
            read = {name: getattr(given, name) for name in self.reads}
            for panel in self.show(Settings(**read), hosting):
                yield panel.encoded()
        except Exception as error:  # a visitor gets a message, never a traceback
            yield Panel(problem(error, hosting, read), failed=True).encoded()
