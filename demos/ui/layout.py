"""Where the controls and panels stand on the page. `page` wires them."""

from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from packing.models.checkpoints import pick_device

from .. import lessons
from ..checkpoints.holding import OFFERED
from ..server.hosting import MB, Hosting
from ..state.samples import samples
from ..state.settings import CHOICES, Settings
from ..views import architectures, pack
from .markup import tag
from .panels import Panel, component

TEXT_HINT = "One per line, as plain text or JSON."
_WAITING = {
    "leak": "The model runs when this view is opened.",
    "speed": "Does packing really train faster? Time real training steps on examples as long as yours, in six ways.",
    "train": "Would you notice a leak while training? Train one tiny model three ways, and see what each has learned.",
    "detector": "Does your checkpoint keep packed examples apart? Test each recipe against the examples run alone.",
}


@dataclass
class Layout:
    controls: dict[str, Any] = field(default_factory=dict)  # by the name of the setting
    parts: dict[str, Any] = field(default_factory=dict)  # all else, by its element's id

    def control(self, name: str, kind: Any, label: str, **options: Any) -> None:
        if name in CHOICES:
            options["choices"] = [(title, value) for value, title in CHOICES[name].items()]
        default = getattr(Settings(), name)
        options.setdefault("value", list(default) if isinstance(default, tuple) else default)
        self.controls[name] = kind(label=label, elem_id=f"set-{name}", interactive=True, **options)

    def panel(self, name: str, value: str | None = None) -> None:
        waiting = Panel(tag("p.lead.waiting", _WAITING[name]) if name in _WAITING else None)
        self.parts[name] = component(name, value or waiting.encoded())

    def button(self, name: str, title: str, **options: Any) -> None:
        self.parts[name] = gr.Button(title, elem_id=name, size="md", min_width=110, **options)

    def run_and_cancel(self, name: str, title: str) -> None:
        self.button(f"run-{name}", title, variant="primary", scale=0)
        self.button(f"cancel-{name}", "Cancel", scale=0)


def model_choices(hosting: Hosting, *more: str) -> list[tuple[str, str]]:
    names = dict.fromkeys([hosting.model, *OFFERED, *more])
    return [
        (name.rstrip("/").rpartition("/")[2] + (f" ({OFFERED[name]})" if name in OFFERED else ""), name)
        for name in names
    ]


def lay_out(hosting: Hosting) -> Layout:
    page = Layout()
    page.panel("menu", lessons.menu().encoded())
    with gr.Row(elem_id="body", equal_height=False):
        with gr.Column(elem_id="side", scale=0, min_width=300):
            page.panel("lesson")
            _examples(page, hosting)
        with gr.Column(elem_id="views", min_width=300), gr.Tabs(selected="pack") as page.parts["tabs"]:
            for name, title in CHOICES["view"].items():
                with gr.Tab(title, id=name, elem_id=f"view-{name}", render_children=True) as page.parts[f"view-{name}"]:
                    _VIEWS[name](page, hosting)
    page.controls["view"] = gr.Textbox("pack", visible="hidden", elem_id="set-view")
    page.controls["own"] = gr.State()
    return page


def _examples(page: Layout, hosting: Hosting) -> None:
    choices = [(sample.title, name) for name, sample in samples().items()]
    page.parts["sample"] = gr.Dropdown(choices, value="secret", label="Sample", elem_id="sample", filterable=False)
    page.control("text", gr.Textbox, "Examples", info=TEXT_HINT, lines=10, max_lines=10, autoscroll=False)
    with gr.Row():
        page.control("capacity", gr.Number, "Capacity", info="Tokens in a row", min_width=110)
        page.control("row", gr.Number, "Row", info="The one to look into", min_width=110)
    page.control("strategy", gr.Radio, "Strategy")
    with gr.Accordion("Upload a file, or change the model", open=False, elem_id="more"):
        formats = f"JSON(L), CSV, Parquet, text; {hosting.data_bytes // MB} MB"
        page.control("file", gr.File, formats, height=130)
        page.control(
            "columns",
            gr.Textbox,
            "Columns",
            placeholder="prompt=query, completion=reply",
            info="Only if they are not recognised",
        )
        page.control("paragraphs", gr.Checkbox, "Blank lines separate plain-text examples")
        page.control("chat", gr.Checkbox, "Put prompts through the chat template")
        page.controls["model"] = gr.Dropdown(
            model_choices(hosting),
            value=hosting.model,
            label="Model",
            elem_id="set-model",
            filterable=False,
            interactive=True,
        )
    page.button("share", "Make a link to this")
    page.parts["link"] = gr.Textbox(
        label="Link", elem_id="link", visible="hidden", buttons=["copy"], max_lines=1, interactive=False
    )


def _pack(page: Layout, hosting: Hosting) -> None:
    page.panel("pack", next(pack.SECTION.panels(Settings(), hosting)))


def _leak(page: Layout, hosting: Hosting) -> None:
    page.panel("leak")
    with gr.Row(elem_id="attention-controls"):
        page.control("attention", gr.Radio, "Attention under", scale=2)
        for name in ("layer", "head"):
            page.control(name, gr.Textbox, name.title(), placeholder="most leaking", min_width=110, max_lines=1)
    page.panel("attention")


def _speed(page: Layout, hosting: Hosting) -> None:
    with gr.Row(elem_classes="actions"):
        page.control("effort", gr.Radio, "Length of the run", show_label=False, container=False)
        page.run_and_cancel("speed", "Time it")
    with gr.Accordion("What is timed", open=False):
        page.control("timed", gr.Radio, "Model to time", value="chosen" if pick_device().type == "cuda" else "small")
    page.panel("speed")


def _train(page: Layout, hosting: Hosting) -> None:
    with gr.Row(elem_classes="actions"):
        page.control("neighbours", gr.Radio, "Neighbours in a row", container=False)
        page.run_and_cancel("train", "Train")
    with gr.Accordion("Seed", open=False):
        page.control("seed", gr.Number, "Seed of the task, the weights and the order")
    page.panel("train")


def _detector(page: Layout, hosting: Hosting) -> None:
    kinds = "A public Hub id" if hosting.public else "A Hub id or a folder"
    with gr.Row(elem_classes="actions"):
        hint = f"{kinds}. Blank for {hosting.model.rpartition('/')[2]}."
        page.control("checkpoint", gr.Textbox, "Checkpoint", placeholder=hint, container=False, max_lines=1)
        page.run_and_cancel("detector", "Check")
    with gr.Accordion("Upload a checkpoint, or choose recipes", open=False):
        about = "config.json, safetensors and tokenizer.json, or a LoRA adapter's files"
        page.control("uploads", gr.File, about, file_count="multiple", height=150)
        page.control("recipes", gr.CheckboxGroup, "Recipes")
    page.panel("detector")
    page.button("adopt", "Use this checkpoint in the other views")
    page.panel("architectures", architectures.panel().encoded())


_VIEWS = {"pack": _pack, "leak": _leak, "speed": _speed, "train": _train, "detector": _detector}
_VIEWS["stats"] = lambda page, hosting: page.panel("stats")
