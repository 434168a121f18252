"""Speed: the job's forecast, and then real training steps on examples like the visitor's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from packing.lab import Curve, Device, LiveModel, Race, Stopwatch

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..checkpoints.inspecting import why_no_weights
from ..checkpoints.worker import OutOfMemory, model_work
from ..data.rows import row_of
from ..data.training import training_of
from ..figures.parts import Figure
from ..server.hosting import Hosting
from ..state.settings import JOB, PLAN, Settings, setting
from ..ui.controls import Controls
from ..ui.markup import join, notes, setter, tag
from ..ui.panels import Panel, Section, View
from ..ui.problems import explanation
from . import forecast, timings
from . import speed_results as results
from .notes import on_examples

SECONDS = {"cpu": {"quick": 14, "full": 55}, "accelerator": {"quick": 8, "full": 30}}
_MASKS = ("padded_to_longest", "naive", "dense_mask", "isolate")
_RACES = {"job": "My job", "rows": "All ways to fill rows", "masks": "Only the masks", "curve": "Ever longer rows"}
_MODELS = {"small": "A small random Llama", "chosen": "Your model"}
_EFFORTS = {"quick": "Quick, about 15 s", "full": "Full, up to a minute"}
_SMALL = "A random Llama, 384 wide and 4 deep"


@dataclass(frozen=True)
class Options(Settings):
    raced: str = setting("job", "Compare", choices=_RACES)
    timed: str = setting("small", "Model to time", choices=_MODELS)
    effort: str = setting("quick", "Length of the run", choices=_EFFORTS)


def _gpu_seconds(checkpoint: Checkpoint | None, device: str, effort: str, *_: Any) -> int:
    loading = 30 if checkpoint and checkpoint.is_copy else 15
    return loading + SECONDS["accelerator"][effort]


@model_work(_gpu_seconds)
def _time(checkpoint: Checkpoint | None, device: str, effort: str, method: str, *args: Any) -> Iterator[Race | Curve]:
    """`method` is that of `Stopwatch`."""
    live = holding.for_training(checkpoint) if checkpoint else LiveModel.small_llama(device)
    seconds = SECONDS["accelerator" if Device(device).is_accelerator else "cpu"][effort]
    yield from getattr(Stopwatch(live, seconds), method)(*args)


def _work(settings: Options, hosting: Hosting) -> tuple[tuple[Any, ...], Markup]:
    """The last arguments of `_time`, and what to say of the examples."""
    raced = settings.choice("raced")
    if raced == "job":
        training = training_of(settings, hosting)
        said = ["This times supervised steps on these examples. GRPO's own are not timed."] * (
            training.trainer == "grpo"
        )
        return ("job", *Stopwatch.draw_a_step(training.data, training.job)), notes(said)
    row = row_of(settings, hosting)
    examples, capacity = Stopwatch.draw(row.data, row.packed), row.packed.plan.capacity
    work = {"curve": ("curve", examples), "rows": ("rows", examples, capacity)}
    said = ["Only the first pairs are timed, so that both sides of each stay together."] * bool(row.data.sides)
    remarks = join([on_examples(row.data, row.packed, settings, hosting), notes(said)])
    return work.get(raced, ("rows", examples, capacity, _MASKS)), remarks


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Sizing the work to this machine")
    work, on_the_examples = _work(settings, hosting)
    checkpoint = chosen(settings, hosting) if settings.choice("timed") == "chosen" else None
    said: list[str] = []
    if checkpoint and (why := why_no_weights(checkpoint)):
        said.append(f"A small random Llama stands in for {checkpoint.name}. {explanation(why, hosting)}")
        checkpoint = None
    name = checkpoint.name if checkpoint else _SMALL
    for found in _time.run(checkpoint, hosting.device, settings.choice("effort"), *work, notes=said):
        if found.has_run_out_of_memory:
            raise OutOfMemory
        remarks = join([on_the_examples, notes(said)])
        yield _race_panel(found, name, remarks) if isinstance(found, Race) else _curve_panel(found, name, remarks)


def _race_panel(found: Race, model: str, remarks: Markup) -> Panel:
    figures: dict[str, Figure] = {}
    like_yours = " with the lengths and shared prefixes of yours, repeated if need be"
    shown = results.race_figure(
        found, "Training speed", ", your job's first step" if found.job else like_yours, figures
    )
    onwards = tag(
        "p",
        setter("Take it to your training run", "button.primary", view="home"),
        tag(
            "small",
            " This times a sample, which can waste more or less than the whole file that is counted above.",
            " Your script uses autopack(trainer).",
        ),
    )
    html = join([results.race_lead(found), remarks, shown, onwards, results.race_origin(found, model)])
    stage = "Timing" if found.done >= len(found.timings) else "Warming up and checking each arm"
    status = None if found.done == found.total else f"{stage}: pass {found.done + 1} of {found.total}"
    data = {"model": model, **found.to_dict()}
    return Panel(html, figures, data, results.race_facts(found), status=status, progress=found.done / found.total)


def _curve_panel(found: Curve, model: str, remarks: Markup) -> Panel:
    figures: dict[str, Figure] = {}
    shown = results.curve_figure(found, "As the row grows", figures)
    html = join([results.curve_lead(found), remarks, shown, results.curve_origin(found, model)])
    status = None if found.progress == 1 else "Timing ever longer rows"
    return Panel(html, figures, {"model": model, **found.to_dict()}, status=status, progress=found.progress)


def _body(_: Hosting) -> Markup:
    controls = Controls(Options)
    invitation = "That figure counts tokens. Is training really as much faster? Time real steps on this machine."
    job = tag("div.not-in-lessons", controls.job("speed"))
    what = tag("div.actions.not-in-lessons", controls.chips("raced"))
    how = SECTION.buttons("Time it", controls.chips("effort"), controls.select("timed"))
    return join([job, forecast.SECTION.place(), what, how, SECTION.place(invitation), timings.body()])


# The timed rows are always full, whatever the strategy.
_READS = tuple(name for name in (*PLAN, *JOB) if name != "strategy")
SECTION = Section("speed", show, _READS, Options, on_demand=True)
VIEW = View("speed", "Speed", _body, (SECTION, forecast.SECTION, timings.SECTION))
