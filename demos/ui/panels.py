"""A panel is what a view shows: HTML, Plotly figures and data, sent as one JSON value and drawn by panels.js."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gradio as gr
import torch
from markupsafe import Markup

from packing import PackingError
from packing.errors import brief

from ..checkpoints import holding
from ..server.hosting import CAPACITY, Hosting
from ..server.worker import THREAD
from ..state.rows import OverCapacity
from ..state.settings import Settings
from .markup import tag

_MOUNT = """import(new URL("lab/scripts/panels.js", location.origin + location.pathname.replace(/[/]?$/, "/")))
    .then((panels) => panels.mount("NAME", element, props, watch, trigger));"""


@dataclass
class Panel:
    html: Markup | None = None  # None keeps what is on show, dimmed
    figures: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)  # for scripts, and for the download of results
    facts: Mapping[str, str] = field(default_factory=dict)  # the numbers that lessons quote
    files: Mapping[str, str] = field(default_factory=dict)  # name -> content, to download in place of `data`
    status: str | None = None  # what is under way; None once the result is whole
    progress: float | None = None

    def encoded(self, key: str = "") -> str:
        return json.dumps({**vars(self), "key": key}, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


@dataclass(frozen=True)
class Section:
    """A panel on the page, and how it is filled."""

    name: str
    view: str
    show: Callable[[Settings, Hosting], Iterator[Panel]]
    reads: tuple[str, ...]  # the settings that it depends on
    at_once: int  # how many visitors it serves at a time
    on_demand: bool = False  # it waits for a button, and does not follow edits

    def key(self, settings: Settings, hosting: Hosting) -> str:
        """Tells a lesson whether the panel on show was made from its settings."""
        values = {name: getattr(settings, name) for name in self.reads if name != "own"}
        values |= {"model": settings.model or hosting.model} if "model" in values else {}
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]

    def panels(self, settings: Settings, hosting: Hosting) -> Iterator[str]:
        key = self.key(settings, hosting)
        try:
            for panel in self.show(settings, hosting):
                yield panel.encoded(key)
        except Exception as error:  # a visitor gets a message, never a traceback
            mend = None
            if isinstance(error, OverCapacity) and error.enough <= CAPACITY:
                mend = tag("button.small", f"Use {error.enough:,}", data_capacity=error.enough)
            yield Panel(tag("p.problem", explanation(error, hosting), mend, role="alert")).encoded(key)


def is_result(value: str) -> bool:
    """Whether an encoded panel is finished, and not a problem that a second try might get past."""
    panel = json.loads(value)
    return bool(panel["data"]) and not panel["status"]


def component(name: str, value: str) -> Any:
    """Gradio only carries the value. Its own rendering would undo what Plotly draws."""
    return gr.HTML(
        value, html_template="", js_on_load=_MOUNT.replace("NAME", name), elem_id=name, apply_default_css=False
    )


def explanation(error: Exception, hosting: Hosting) -> str:
    if isinstance(error, PackingError):
        return str(error)
    if isinstance(error, gr.Error):  # ZeroGPU's, about its quota
        return Markup(error.message).striptags()
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        THREAD.submit(holding.release)
        return "The server ran out of memory. Try a smaller capacity or a smaller model."
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    cause = type(error).__name__ if hosting.public else brief(error)
    return f"This could not be run ({cause}). Try other examples or another model; the server's log has the details."
