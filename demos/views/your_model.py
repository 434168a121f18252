"""Your model: the one control that names it, and how much of it can be used here."""

from collections.abc import Callable, Iterator

from markupsafe import Markup

from packing.lab import PackingError

from ..checkpoints.checkpoint import OFFERED, Checkpoint, chosen
from ..checkpoints.inspecting import architecture_of, why_no_weights
from ..checkpoints.tokenizing import require_one_model, table_of
from ..server.hosting import Hosting
from ..state.settings import MODEL, Settings
from ..ui.controls import Controls, file_picker, options
from ..ui.markup import join, tag, verdict
from ..ui.panels import Panel, Section
from ..ui.problems import explanation


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    checkpoint = chosen(settings, hosting)
    if checkpoint.is_the_apps_own:
        yield Panel(Markup())
        return
    yield Panel(status="Looking at its files")
    require_one_model(settings, hosting)
    parts = {"Tokenizer": _tokenizer, "Config": _config, "Weights": _weights}
    found = {title: _tried(describe, checkpoint) for title, describe in parts.items()}
    if found["Tokenizer"] == found["Config"]:  # the same fault: the model itself is not to be had
        yield Panel(tag("p.problem", found["Tokenizer"][1], role="alert"), failed=True)
        return
    lines = (
        tag("li", verdict("exact" if works else "leaks", title), " ", said) for title, (works, said) in found.items()
    )
    yield Panel(tag("ul", *lines), failed=not all(works for works, _ in found.values()))  # so it is asked again


def _tried(describe: Callable[[Checkpoint], str], checkpoint: Checkpoint) -> tuple[bool, str]:
    try:
        return True, describe(checkpoint)
    except PackingError as error:
        return False, explanation(error, checkpoint.hosting)


def _tokenizer(checkpoint: Checkpoint) -> str:
    table = table_of(checkpoint)
    template = "its chat template" if table.has_chat_template else "no chat template"
    return f"{len(table.pieces):,} tokens, and {template}. Pack, Stats and the script use it."


def _config(checkpoint: Checkpoint) -> str:
    found = architecture_of(checkpoint)
    size = f"{found.parameters / 1e9:.1f}B" if found.parameters >= 1e9 else f"{found.parameters / 1e6:.3g}M"
    return f"{found.name}, with {size} parameters. Detector can check it."


def _weights(checkpoint: Checkpoint) -> str:
    if why := why_no_weights(checkpoint):
        raise PackingError(
            f"{explanation(why, checkpoint.hosting)} Leak and Speed use a stand-in, and Detector the config."
        )
    return "They fit. Leak, Speed and Detector load them."


def body(hosting: Hosting) -> Markup:
    kinds = "a public Hub id" if hosting.public else "a Hub id or a folder"
    looks = {"placeholder": hosting.model.rpartition("/")[2], "spellcheck": "false", "list": "models"}
    return tag(
        "section.group",
        Controls(Settings).box("model", kinds, data_when_done="", **looks),
        tag("datalist", *options({hosting.model: "the app's own", **OFFERED}), id="models"),
        join([file_picker("model_files", "Or upload its files", multiple=True), tag("ul", id="upload-list")]),
        tag(
            "small",
            "tokenizer.json, tokenizer_config.json and any chat_template.jinja are enough to count rows. ",
            "Add config.json to check for leaks.",
        ),
        SECTION.place(),
        id="your-model",
    )


SECTION = Section("model", show, MODEL, at_once=4)
