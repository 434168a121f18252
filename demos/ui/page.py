"""The page's events. Controls hold all the state: lessons and links set them, and the panels follow."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from html import escape
from typing import Any

import gradio as gr

from packing import PackingError

from .. import api, lessons
from ..checkpoints import holding
from ..checkpoints.admitting import admit
from ..server.hosting import Hosting
from ..state import links
from ..state.samples import samples
from ..state.settings import VIEWS, Settings
from ..views import SECTIONS
from .layout import TEXT_HINT, Layout, lay_out, model_choices
from .panels import Panel, Section, explanation, is_result

_QUIET = {"api_visibility": "private", "show_progress": "hidden"}
_WHOLE_LINK = """(query) => {
    setTimeout(() => document.querySelector("#link").scrollIntoView({block: "nearest"}), 100);
    return `${location.origin}${location.pathname}?${query}`;
}"""
_ALL = tuple(field.name for field in fields(Settings))


def build(hosting: Hosting) -> Any:
    with gr.Blocks(title="Packing Lab", analytics_enabled=False, fill_width=True, delete_cache=(300, 3600)) as blocks:
        page = lay_out(hosting)
        for view in VIEWS:
            page.parts[f"view-{view}"].select(None, None, page.controls["view"], js=f"() => '{view}'", **_QUIET)
        for section in SECTIONS.values():
            _fill(page, section, hosting)
        _samples(page)
        _navigation(page, blocks, hosting)
        _sharing(page, hosting)
        _adoption(page, hosting)
        api.add(hosting)
    return blocks


def _on(
    page: Layout,
    triggers: list[Any],
    reads: Sequence[str],
    handler: Callable[..., Any],
    outputs: Any,
    *more: Any,
    **options: Any,
) -> Any:
    """Call a generator with the settings that it reads, and then the values of `more` inputs."""

    def handle(*values: Any) -> Iterator[Any]:
        yield from handler(Settings(**dict(zip(reads, values, strict=False))), *values[len(reads) :])

    return gr.on(triggers, handle, [*(page.controls[name] for name in reads), *more], outputs, **_QUIET, **options)


def _fill(page: Layout, section: Section, hosting: Hosting) -> None:
    panel, queue = page.parts[section.name], {"concurrency_id": section.name, "concurrency_limit": section.at_once}
    if section.on_demand:
        run, fill = page.parts[f"run-{section.name}"], partial(section.panels, hosting=hosting)
        running = _on(page, [run.click], section.reads, fill, panel, trigger_mode="multiple", **queue)
        page.parts[f"cancel-{section.name}"].click(None, cancels=running, **_QUIET)
        outdate = f"() => document.dispatchEvent(new CustomEvent('outdated', {{detail: '{section.name}'}}))"
        gr.on([page.controls[name].change for name in section.reads if name != "own"], None, js=outdate, **_QUIET)
        return

    def follow(settings: Settings, shown: Any) -> Iterator[Any]:
        """Only while its view is open, and only if what it reads has changed."""
        wanted = section.key(settings, hosting), settings.own
        if settings.view != section.view or shown == wanted:
            yield gr.skip()
            return
        for value in section.panels(settings, hosting):
            yield value, wanted if is_result(value) else None

    reads, shown = ("view", *section.reads), gr.State()
    changes = [page.controls[name].change for name in reads]
    _on(page, changes, reads, follow, [panel, shown], shown, trigger_mode="always_last", **queue)


def _samples(page: Layout) -> None:
    def choose(name: str) -> tuple[Any, ...]:
        return samples()[name].text, samples()[name].capacity, 1, None

    outputs = [page.controls[name] for name in ("text", "capacity", "row", "file")]
    page.parts["sample"].select(choose, page.parts["sample"], outputs, **_QUIET)
    names = json.dumps([[sample.text, name] for name, sample in samples().items()])
    text, capacity, _, file = outputs
    text.change(None, text, page.parts["sample"], js=f"(text) => new Map({names}).get(text) ?? null", **_QUIET)
    file.upload(None, capacity, capacity, js="(capacity) => Math.max(capacity, 2048)", **_QUIET)

    def give_way(path: str | None) -> Any:
        about = "The uploaded file is in use. Remove it to use this box." if path else TEXT_HINT
        return gr.Textbox(interactive=not path, info=about)

    file.change(give_way, file, text, **_QUIET)


def _navigation(page: Layout, blocks: Any, hosting: Hosting) -> None:
    """A lesson borrows the controls, and gives the visitor's own values back when it closes."""
    card, borrowed = page.parts["lesson"], gr.State()
    controls = {name: control for name, control in page.controls.items() if name != "own"}

    def updates(values: Mapping[str, Any]) -> dict[Any, Any]:
        found = {
            controls[name]: list(v) if isinstance(v, tuple) else v for name, v in values.items() if name in controls
        }
        return found | ({page.parts["tabs"]: gr.Tabs(selected=values["view"])} if "view" in values else {})

    def opened(lesson: Any, step: Any, own: Mapping[str, Any]) -> dict[Any, Any]:
        settings, panel = lessons.step(lesson, step, hosting)
        return updates(vars(settings)) | {card: panel.encoded(), borrowed: own}

    def go(event: gr.EventData, saved: Any, *values: Any) -> dict[Any, Any]:
        if event.lesson:
            return opened(event.lesson, event.step, saved or dict(zip(controls, values, strict=True)))
        return updates(saved or {}) | {card: Panel(lessons.CLOSED).encoded(), borrowed: None}

    def arrive(request: gr.Request) -> Any:
        query = dict(request.query_params)
        values, problems = links.decode(query, hosting)
        result = updates(values)
        if "lesson" in query:
            try:
                result = opened(query["lesson"], query.get("step", 1), vars(Settings(model=hosting.model)) | values)
            except PackingError as error:
                problems.append(str(error))
        for problem in problems:
            gr.Warning(escape(problem), title="Part of the link was not used")
        return result or gr.skip()

    outputs = [*controls.values(), page.parts["tabs"], card, borrowed]
    queue = {"concurrency_id": "navigation", "concurrency_limit": 8, **_QUIET}
    card.select(go, [borrowed, *controls.values()], outputs, trigger_mode="always_last", **queue)
    blocks.load(arrive, None, outputs, **queue)


def _sharing(page: Layout, hosting: Hosting) -> None:
    def share(settings: Settings) -> Iterator[Any]:
        query, left_out = links.encode(settings, hosting)
        about = (
            f"It leaves out {' and '.join(left_out)}."
            if left_out
            else "It holds the view, the settings and the examples."
        )
        yield gr.Textbox(query, visible=True, info=about)

    link = page.parts["link"]
    made = _on(page, [page.parts["share"].click], _ALL, share, link)
    made.then(None, link, link, js=_WHOLE_LINK, **_QUIET)


def _adoption(page: Layout, hosting: Hosting) -> None:
    def adopt(settings: Settings) -> Iterator[Any]:
        try:
            checkpoint = admit(settings, hosting)
            holding.tokenizer_of(checkpoint)
        except Exception as error:
            raise gr.Error(escape(explanation(error, hosting)), print_exception=False) from None
        choice = gr.Dropdown(model_choices(hosting, checkpoint.name), value=checkpoint.name)
        yield checkpoint, choice, "leak", gr.Tabs(selected="leak")

    outputs = [*(page.controls[name] for name in ("own", "model", "view")), page.parts["tabs"]]
    _on(
        page,
        [page.parts["adopt"].click],
        ("checkpoint", "uploads"),
        adopt,
        outputs,
        concurrency_id="detector",
        concurrency_limit=1,
    )
