"""Take it home: a script for this file, model and job, and the gain to expect of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from markupsafe import Markup

from packing import PackingError
from packing.dataset.origins import sides_of
from packing.measure.forecast import Forecast, Job
from packing.measure.stats import chosen_in, forecast_for
from packing.planning.waste import WORTH_SHARING
from packing.segments import IGNORE

from ..checkpoints.checkpoint import chosen
from ..server.hosting import Hosting
from ..state import commands
from ..state.examples import Data, data_of
from ..state.settings import JOB, TOKENS, Settings, setting
from ..ui.controls import Controls
from ..ui.markup import code, figure, join, lead, notes, origin, tag
from ..ui.panels import Panel, Section, View
from ..ui.problems import for_the_page
from .scripts import script

_TRAINERS = {"": "To suit the data", "sft": "SFT", "dpo": "DPO", "grpo": "GRPO", "loop": "A plain loop"}
_MOST_ROOM = 8192  # tokens that a script gives one pass; more would surprise the memory of a small GPU
_ANSWERS = 8  # to each prompt, which is GRPO's default
_OWN_JOB = """\
packing check -- python train.py   # does it keep examples apart?
packing run -- python train.py     # run it under autopack"""


@dataclass(frozen=True)
class Options(Settings):
    trainer: str = setting("", "Trainer", choices=_TRAINERS)


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Counting the tokens of an epoch")
    checkpoint, job, trainer = chosen(settings, hosting), settings.job, settings.choice("trainer")
    data = data_of(settings, checkpoint)
    has_pairs = sides_of(chosen_in(data.source)) == 2
    trainer = trainer or ("dpo" if has_pairs else "sft")
    if trainer == "dpo" and not has_pairs:
        raise PackingError("DPO needs both answers of preference pairs, and these are none. Choose another trainer.")
    if trainer != "dpo" and data.sides and not settings.answers:
        data = data_of(settings := replace(settings, answers="chosen"), checkpoint)

    job, own, said, facts = (_for_grpo if trainer == "grpo" else _for_an_epoch)(data, job, trainer)
    name, model = commands.file_name(settings, data), commands.model_name(checkpoint)
    text = script(
        trainer, model, name, commands.reading_arguments(settings), commands.tokenizing_arguments(data), job, **own
    )
    needs = "Install this project" + (" and TRL" if trainer != "loop" else "")
    how = f"{needs}, put {name} beside the script, and run it. It trains on whole examples, whatever the capacity."
    html = [
        said,
        notes(for_the_page(note, hosting) for note in data.notes),
        figure("script", "Your script", how, code(text)),
        figure(
            "job",
            "A job that you have already",
            "Put your own command after the dashes. It needs no change.",
            code(_OWN_JOB, "shell"),
        ),
        origin(f"{data.description} Tokenised for {checkpoint.name}. Gains count tokens; the Speed view times them."),
    ]
    yield Panel(join(html), facts=facts, files={"train.py": text} | ({} if settings.file else {name: settings.text}))


def _for_an_epoch(data: Data, job: Job, trainer: str) -> tuple[Job, dict[str, Any], Markup, dict[str, str]]:
    found: Forecast = forecast_for(data.source, job)
    if found.shared_in_batches / found.shared_with_room >= WORTH_SHARING:
        job = replace(job, capacity=min(found.ample_capacity, max(_MOST_ROOM, found.capacity)))
        found = forecast_for(data.source, job)
    models = 2 if trainer == "dpo" else 1
    computed, gain = models * found.shared_in_steps, found.gain(found.shared_in_steps)
    about = "about " * (found.is_estimate or found.capacity < found.ample_capacity)
    tokens = f"An epoch computes {about}{computed:,} tokens in place of {models * found.padded:,}"
    tokens += ", those of the reference model included." if models == 2 else "."
    if gain < WORTH_SHARING:
        why = "these batches have little padding, and the examples of a step hardly begin alike"
        said = lead(tag("b", "Packing would gain nothing here"), f": {why}. {tokens}")
    else:
        said = lead("Expect up to ", tag("b", f"{gain:.1f}×"), f" at {job.batch_size} × {job.accumulation}. {tokens}")
    return job, {"max_length": None}, said, {"computed": str(computed)}


def _for_grpo(data: Data, job: Job, _: str) -> tuple[Job, dict[str, Any], Markup, dict[str, str]]:
    prompts = np.array([np.argmax(feature["labels"] != IGNORE) for feature in data.features])
    if not prompts.all():
        raise PackingError("GRPO needs a prompt in every example, and some are all answer. Choose another trainer.")
    size = job.batch_size * job.accumulation
    answers = next((number for number in range(_ANSWERS, 1, -1) if size % number == 0), None)
    if answers is None:
        raise PackingError(
            f"GRPO compares 2 to {_ANSWERS} answers to a prompt, and a step of {job.batch_size} × {job.accumulation} "
            f"cannot be split into such groups. Set the batch size to {_ANSWERS}."
        )
    if len(prompts) < size // answers:
        raise PackingError(
            f"One step of {job.batch_size} × {job.accumulation} takes {size // answers:,} prompts, and there are only "
            f"{len(prompts):,}. Lower the batch size or the accumulation."
        )
    own = data.lengths - prompts
    gain = answers * data.lengths.sum() / (prompts.sum() + answers * own.sum())
    said = lead(
        "Expect about ",
        tag("b", f"{gain:.1f}×"),
        f" fewer tokens in scoring, with {answers} answers to each prompt, if they are as long as this file's. "
        "Generating them is no faster.",
    )
    return job, {"num_generations": answers, "max_completion_length": int(own.max())}, said, {}


def _body(_: Hosting) -> Markup:
    controls = Controls(Options)
    return join([tag("div.actions", controls.chips("trainer"), controls.job_boxes("home")), SECTION.place()])


SECTION = Section("home", show, (*TOKENS, *JOB), Options)
VIEW = View("home", "Take it home", _body, (SECTION,))
