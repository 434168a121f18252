"""Take it home: an archive with a script for this file, model and job, and the gain to expect of it."""

import base64
from collections.abc import Iterator
from contextlib import suppress

from markupsafe import Markup

from packing.lab import PackingError

from ..checkpoints.checkpoint import chosen
from ..checkpoints.inspecting import architecture_of
from ..home.archive import NAME, Archive
from ..server.hosting import Hosting
from ..state.settings import Settings
from ..ui.controls import Controls
from ..ui.markup import code, figure, join, notes, origin, setter, tag
from ..ui.panels import Panel, Section, View
from ..ui.problems import for_the_page
from . import forecast
from .notes import archive_button

_BYTES_TO_TRAIN = 16  # a weight in fp32, its gradient, and two moments
_A_SMALL_GPU = 12  # GB
_OWN_JOB = """\
packing check -- python train.py   # does it keep examples apart?
packing run -- python train.py     # run it under autopack"""


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Counting the tokens of an epoch")
    archive = Archive.of(settings, hosting)
    data, found = archive.training.data, archive.training.forecast
    holds = "It holds your examples, the tokenizer with its chat template, the script below, and this library."
    prints = f"about {found.computed:,}" if found.is_estimate else f"{found.computed:,}"
    about = f"It ends by printing the tokens that it computed: {prints}."
    about += " The reference model computes as many again." * (archive.training.trainer == "dpo")
    html = [
        forecast.answer(found),
        notes(for_the_page(note, hosting) for note in data.notes),
        figure(
            "archive",
            "Everything, in one archive",
            f"{holds} Unpack it, and run these in its folder.",
            notes(filter(None, [archive.still_needed])),
            tag("p.downloads", archive_button("button.primary")),
            tag("div", code(archive.commands, "shell"), data_command=""),
        ),
        figure("script", "Your script", about, _on_memory(archive), code(archive.script)),
        figure(
            "job",
            "A job that you have already",
            "Put your own command after the dashes. It needs no change.",
            tag("div", code(_OWN_JOB, "shell"), data_command=""),
        ),
        origin(f"{data.description} Tokenised for {chosen(settings, hosting).name}. The Speed view times the gain."),
    ]
    yield Panel(join(html), facts={"computed": f"{found.computed:,}"})


def _on_memory(archive: Archive) -> Markup:
    """What the script takes beyond the plain job, or beyond what a visitor may expect."""
    found, checkpoint, said = archive.training.forecast, chosen(archive.settings, archive.hosting), []
    if (largest := min(found.pass_capacity, found.ample_capacity)) > found.capacity:
        more = f"A pass takes up to {largest:,} tokens, where your largest batch has {found.capacity:,}. "
        more += "That keeps a GPU busy, and needs more memory for activations."
        said.append(tag("p.note", more, setter("Keep to my job's memory", pass_capacity=found.capacity)))
    with suppress(PackingError):  # it has no config
        model = None if checkpoint.is_the_apps_own else architecture_of(checkpoint)
        if model and not model.is_adapter and (size := _BYTES_TO_TRAIN * model.parameters / 2**30) > _A_SMALL_GPU:
            all_weights = f"It trains all weights, which takes {size:,.0f} GB with their gradients and Adam's state. "
            said.append(
                tag("p.note", all_weights, "For less, add LoRA or FSDP as usual; the one line works with both.")
            )
    return join(said)


def _download(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(files={f"{NAME}.zip": base64.b64encode(Archive.of(settings, hosting).zipped()).decode()})


def _body(_: Hosting) -> Markup:
    return join([Controls(Settings).job("home"), SECTION.place()])


SECTION = Section("home", show, forecast.READS)
ARCHIVE = Section("archive", _download, forecast.READS)
VIEW = View("home", "Take it home", _body, (SECTION, ARCHIVE))
