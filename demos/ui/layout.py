"""The page's HTML: where the controls and panels stand. The browser fills in their values."""

from typing import Any

from markupsafe import Markup

from ..checkpoints.checkpoint import OFFERED
from ..lessons.cards import menu
from ..lessons.summary import summary
from ..server.hosting import MB, Hosting
from ..state.samples import samples
from ..state.settings import CHOICES, OWN
from ..views import architectures
from .controls import box, chips, field, file_picker, job_boxes, options, select, switch
from .markup import join, tag

_ABOUT = "Packing joins short examples into one row, to save padding. Done wrong, they read each other."


def page(hosting: Hosting) -> Markup:
    header = tag(
        "header",
        tag("h1", tag("span.logo", tag("i"), tag("i"), tag("i")), "Packing Lab"),
        tag("p", _ABOUT),
        tag("button.small", "Paste your examples", id="to-examples"),
        tag("button.small", "Make a link", id="share"),
        tag("button.small", "Light / dark", id="theme"),
    )
    views = {
        "pack": _panel("pack"),
        "leak": _leak(),
        "speed": _speed(),
        "train": _train(),
        "stats": join([tag("div.actions", job_boxes("stats")), _panel("stats")]),
        "detector": _detector(hosting),
        "home": join([tag("div.actions", chips("trainer"), job_boxes("home")), _panel("home")]),
        "summary": summary(),
    }
    return join(
        [
            header,
            menu(),
            tag("div", id="link", aria_live="polite"),
            tag("div", id="notices", role="alert"),
            tag(
                "div",
                tag("aside", tag("div", id="lesson"), tag("div", _examples(hosting), _packing(hosting), id="controls")),
                tag("div", _tabs("view", views), id="views"),
                id="body",
            ),
        ]
    )


def _tabs(setting: str, contents: dict[str, Markup]) -> Markup:
    tabs, pages = [], []
    for value, content in contents.items():
        name = f"{setting}-{value}"
        title = CHOICES[setting][value]
        tabs.append(tag("button", title, role="tab", id=f"tab-{name}", value=value, aria_controls=name))
        pages.append(tag("div", content, role="tabpanel", id=name, aria_labelledby=f"tab-{name}", hidden=""))
    return join([tag("div", *tabs, role="tablist", data_tabs=setting), *pages])


def _panel(name: str, invitation: str | None = None) -> Markup:
    content = tag("div.content", invitation and tag("p.lead.waiting", invitation))
    return tag("div.panel", tag("div.status", role="status"), content, data_panel=name)


def _actions(name: str, title: str, *controls: Any) -> Markup:
    run = tag("button.button.primary", title, id=f"run-{name}", data_run=name)
    cancel = tag("button.button", "Cancel", id=f"cancel-{name}", data_cancel=name, disabled="")
    return tag("div.actions", *controls, run, cancel)


def _examples(hosting: Hosting) -> Markup:
    sample_titles = {name: sample.title for name, sample in samples().items()}
    sources = [tag("optgroup", *options(sample_titles), label="Samples"), tag("optgroup", label="Yours", id="drafts")]
    text_box = tag("textarea", id="set-text", data_setting="text", rows=10, spellcheck="false", aria_label="Their text")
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
            tag("div.line", box("header_line", "number", "0 for none", min=0), box("sheet", "text")),
            _panel("reading"),
            select("format"),
            tag("div.line", box("encoding", "text", placeholder="recognise it"), select("answers")),
            select("control_tokens"),
            switch("paragraphs"),
            switch("chat"),
            switch("per_turn"),
            id="reading",
        ),
    )


def _packing(hosting: Hosting) -> Markup:
    models = {"": _short(hosting.model)}
    models |= {name: f"{_short(name)} ({kind})" for name, kind in OFFERED.items() if name != hosting.model}
    settings = tag(
        "section.group",
        tag(
            "div.line",
            box("capacity", "number", "tokens", min=1, placeholder="to fit"),
            box("row", "number", "to look into", min=1),
        ),
        tag("div.line", select("strategy"), select("overflow")),
        switch("share_prefixes"),
        select("model", models | {OWN: "Your checkpoint"}),
    )
    kept = tag("small", "Your work is kept in this browser. ", tag("button.link", "Forget my work", id="forget"))
    return join([settings, kept])


def _leak() -> Markup:
    switches = switch("reset_positions"), switch("boundary_labels")
    editor_controls = tag("div.actions", *switches, data_part="switches", data_for="editor")
    head_controls = tag(
        "div.actions",
        chips("attention"),
        *(box(name, "number", min=0, placeholder="strongest") for name in ("layer", "head")),
    )
    parts = {
        "leak": _panel("leak"),
        "editor": join([editor_controls, _panel("editor")]),
        "attention": join([head_controls, _panel("attention")]),
    }
    return _tabs("part", parts)


def _speed() -> Markup:
    invitation = "Does packing really train faster? Time real training steps on examples as long as yours."
    what = tag("div.actions", chips("raced"), job_boxes("speed"))
    how = tag("span", "Make them with ", tag("code", "packing-lab gpu"), " or ", tag("code", "packing bench --json"))
    picker = file_picker("timings", "Open timings from another machine")
    elsewhere = tag("div.actions.not-in-lessons", picker, tag("small", how))
    run = [what, _actions("speed", "Time it", chips("effort"), select("timed")), _panel("speed", invitation)]
    return join([*run, elsewhere, tag("div.not-in-lessons", _panel("timings"))])


def _train() -> Markup:
    invitation = "Would you notice a leak while training? Train one tiny model three ways, and see what each learns."
    actions = _actions("train", "Train", chips("neighbours"), box("seed", "number", min=0))
    return join([actions, _panel("train", invitation)])


def _detector(hosting: Hosting) -> Markup:
    invitation = "Does your checkpoint keep packed examples apart? Test each recipe against the examples run alone."
    kinds = "a public Hub id" if hosting.public else "a Hub id or a folder"
    name_box = box("checkpoint", "text", kinds, placeholder=hosting.model, spellcheck="false")
    uploads = tag(
        "div",
        file_picker("uploads", "Add files", multiple=True),
        tag("small", "config.json, safetensors and tokenizer.json, or a LoRA adapter's files"),
        tag("ul", id="upload-list"),
        data_if_checked="uploaded",
    )
    sources = chips("checked"), tag("div", name_box, data_if_checked="named"), uploads
    recipes = tag("details", tag("summary", "Choose recipes"), chips("recipes", "checkbox"))
    own_job = tag(
        "div.actions.not-in-lessons",
        file_picker("report", "Open a report of your own job"),
        tag("small", "Make one with ", tag("code", "packing check -o report.json -- COMMAND")),
    )
    check = [_actions("detector", "Check", *sources), recipes, _panel("detector", invitation)]
    return join([own_job, tag("div.not-in-lessons", _panel("report")), *check, architectures.html()])


def _short(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]
