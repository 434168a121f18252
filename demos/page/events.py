"""The Gradio app: one component that holds the page, and the queued events that the page calls.

The browser owns all state (assets/scripts/store.js), and each event is a function of the settings that come with it.
So nothing is lost with a session, and a result always knows what it was made from.
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import gradio as gr

from packing.lab import Device, PackingError

from ..checkpoints import admitting, holding
from ..checkpoints.checkpoint import named
from ..lessons.cards import course_data
from ..server.forgetting import empty_caches
from ..server.hosting import LINK_BYTES, Hosting
from ..state.samples import samples
from ..state.settings import ROW, SOURCE
from ..state.uploads import Upload
from ..ui.panels import Section
from ..views import SECTIONS
from . import api, layout, links
from .tabs import VIEWS, AllSettings

_START = """import(new URL("lab/scripts/main.js", location.origin + location.pathname.replace(/[/]?$/, "/")))
    .then((main) => main.start(element, JSON.parse(props.value)));"""


def build(hosting: Hosting) -> Any:
    with gr.Blocks(title="Packing Lab", analytics_enabled=False, fill_width=True, delete_cache=(300, 3600)) as blocks:
        # Gradio only carries the value. Its own rendering would undo what the scripts draw.
        gr.HTML(_page_data(hosting), html_template="", js_on_load=_START, elem_id="holder", apply_default_css=False)
        for section in SECTIONS.values():
            _add_section(section, hosting)
        _add_small_events(hosting, blocks)
        api.add(hosting)
    return blocks


def _page_data(hosting: Hosting) -> str:
    """All that the browser needs to start, the first result included."""
    has_gpu = Device(hosting.device).is_accelerator
    *_, first_panel = SECTIONS["pack"].panels("{}", hosting)
    declared = AllSettings.declared()
    data = {
        "html": layout.page(hosting),
        "defaults": asdict(
            AllSettings(timed="chosen" if has_gpu else "small", model_version=named("", hosting).version)
        ),
        "server": f"{hosting.model} on {Device(hosting.device).place}",
        "groups": {
            "source": SOURCE,
            "row": ROW,
            "tiedToTheRow": {name: about.unless_set for name, about in declared.items() if about.is_tied_to_the_row},
            "outlastLessons": [name for name, about in declared.items() if about.outlasts_lessons],
            "neverUndone": [name for name, about in declared.items() if not about.can_be_undone],
        },
        "titles": {name: about.title for name, about in declared.items()},
        "choices": {name: about.choices for name, about in declared.items()},
        "scripts": [view.script for view in VIEWS if view.script],
        "samples": {name: asdict(sample) for name, sample in samples().items()},
        "sections": {
            name: {"reads": each.reads, "onDemand": each.on_demand, "pauseMs": each.pause_ms}
            for name, each in SECTIONS.items()
        },
        "limits": {"inBrowser": LINK_BYTES, "file": hosting.data_bytes, "uploads": hosting.checkpoint_bytes},
        "address": hosting.address,
        "firstPanel": json.loads(first_panel),
        **course_data(),
    }
    return json.dumps(data).replace("<", "\\u003c")


def _add_section(section: Section, hosting: Hosting) -> None:
    def panels(settings: str) -> Iterator[str]:
        yield from section.panels(settings, hosting)

    _add_event(section.name, panels, section.at_once)


def _add_small_events(hosting: Hosting, blocks: Any) -> None:
    def make_link(settings: str) -> str:
        try:
            link, left_out = links.encode(AllSettings.from_json(settings), hosting)
        except PackingError as error:
            return json.dumps({"problem": str(error)})
        return json.dumps({"link": link, "leftOut": left_out})

    def open_link(link: str) -> str:
        return json.dumps(asdict(links.decode(json.loads(link), hosting)))

    def forget(ids: str) -> str:
        upload_ids = set(map(str, json.loads(ids)))
        for each in upload_ids:
            Upload("", 0, each).delete()
        admitting.forget(upload_ids)
        holding.forget.result(None, upload_ids)
        empty_caches()
        _drop_finished_requests(blocks)
        return "{}"

    for function in (make_link, open_link, forget):
        _add_event(function.__name__, function, at_once=8)


_SECONDS_TO_FETCH = 3


def _drop_finished_requests(blocks: Any) -> None:
    """Gradio keeps the latest requests and results, and all that nobody came to fetch. The app needs none."""
    queue, sessions = blocks._queue, blocks.server_app.state_holder
    with sessions.lock:
        sessions.session_data.clear()
    under_way = {event.session_hash for event in list(queue.event_ids_to_events.values())}
    waiting = {session for session, messages in list(queue.pending_messages_per_session.items()) if messages.qsize()}
    if unfetched := waiting - under_way:
        time.sleep(_SECONDS_TO_FETCH)  # another tab, or another visitor, may be about to fetch its answer
    for session in unfetched:
        queue.pending_messages_per_session.pop(session, None)
        queue.pending_event_ids_session.pop(session, None)


def _add_event(name: str, function: Callable[[str], Any], at_once: int) -> None:
    """An event takes JSON text and gives JSON text. gradio.js calls it by this name."""
    queue = {"concurrency_id": name, "concurrency_limit": at_once}
    gr.api(function, api_name=f"page_{name}", api_visibility="undocumented", **queue)
