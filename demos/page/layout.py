"""The page's HTML: where the controls and panels stand. The browser fills in their values."""

from markupsafe import Markup

from ..lessons.cards import menu
from ..server.hosting import MB, Hosting
from ..state.samples import samples
from ..state.settings import Settings
from ..ui.controls import Controls, field, file_picker, history_buttons, options
from ..ui.markup import join, tag
from ..views import forecast, reading, your_model
from .tabs import VIEWS, AllSettings

_CONTROLS = Controls(Settings)
_ABOUT = "Packing joins short examples into one row, to save padding. Done wrong, they read each other."


def page(hosting: Hosting) -> Markup:
    header = tag(
        "header",
        tag("h1", tag("span.logo", tag("i"), tag("i"), tag("i")), "Packing Lab"),
        tag("p", _ABOUT),
        tag("button.small", "Paste your examples", id="to-examples"),
        history_buttons(),
        tag("button.small", "Make a link", id="share"),
        tag("button.small", "Light / dark", id="theme"),
    )
    views = {
        view.inside or view.name: _parts(view.inside, hosting) if view.inside else view.body(hosting) for view in VIEWS
    }
    gain = tag("div.not-in-lessons", forecast.IN_BRIEF.place(), id="gain")
    controls = _examples(hosting), your_model.body(hosting), _packing()
    to_card = tag("button.small.only-in-lessons", "Back to the lesson (Esc)", id="to-card")
    return join(
        [
            header,
            menu(),
            tag("div", id="link", aria_live="polite"),
            tag("div", id="notices", role="alert"),
            tag(
                "div",
                tag("aside", tag("div", id="lesson"), gain, tag("div", *controls, id="controls")),
                tag("div", _tabs("view", views), to_card, id="views"),
                id="body",
            ),
        ]
    )


def _tabs(setting: str, contents: dict[str, Markup]) -> Markup:
    tabs, pages = [], []
    for value, content in contents.items():
        name = f"{setting}-{value}"
        title = AllSettings.declared()[setting].choices[value]
        tabs.append(tag("button", title, role="tab", id=f"tab-{name}", value=value, aria_controls=name))
        pages.append(tag("div", content, role="tabpanel", id=name, aria_labelledby=f"tab-{name}", hidden=""))
    return join([tag("div", *tabs, role="tablist", data_tabs=setting), *pages])


def _parts(tab: str, hosting: Hosting) -> Markup:
    return _tabs("part", {view.name: view.body(hosting) for view in VIEWS if view.inside == tab})


def _examples(hosting: Hosting) -> Markup:
    sample_titles = {name: sample.title for name, sample in samples().items()}
    sources = [tag("optgroup", *options(sample_titles), label="Samples"), tag("optgroup", label="Yours", id="drafts")]
    text_box = tag("textarea", id="set-text", data_setting="text", rows=8, spellcheck="false", aria_label="Their text")
    formats = f"Text, JSON or cells. A file may also be CSV, Excel or Parquet, up to {hosting.data_bytes // MB} MB."
    return tag(
        "section.group",
        field("Examples", tag("select", *sources, id="source")),
        text_box,
        tag("p", id="file-in-use", hidden=""),
        tag("small", formats),
        tag(
            "div.line",
            file_picker("file", "Upload a file"),
            tag("button.button", "Remove these", id="remove-draft", hidden=""),
        ),
        tag(
            "details",
            tag("summary", "How they are read"),
            tag("div.line", _CONTROLS.box("header_line", "0 for none"), _CONTROLS.box("sheet")),
            reading.SECTION.place(),
            _CONTROLS.select("format"),
            tag("div.line", _CONTROLS.box("encoding", placeholder="recognise it"), _CONTROLS.select("answers")),
            _CONTROLS.select("control_tokens"),
            _CONTROLS.switch("paragraphs"),
            _CONTROLS.switch("chat"),
            _CONTROLS.switch("per_turn"),
            id="reading",
        ),
    )


def _packing() -> Markup:
    settings = tag(
        "section.group",
        tag(
            "div.line",
            _CONTROLS.box("capacity", "tokens", placeholder="to fit"),
            _CONTROLS.box("row", "to look into"),
        ),
        tag("div.line", _CONTROLS.select("strategy"), _CONTROLS.select("overflow")),
        _CONTROLS.switch("share_prefixes"),
    )
    kept = tag("small", "Your work is kept in this browser. ", tag("button.link", "Forget my work", id="forget"))
    return join([settings, kept])
