"""Speed: real training steps on the examples' lengths, batched in several ways, in a size that suits the device."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup

from packing import PackingError
from packing.batch import Feature
from packing.devices import is_accelerator, pick_device, pick_dtype
from packing.measure.arms import JOB_ARMS, MAIN_ARMS
from packing.measure.curve import Curve, curve, first_row_length
from packing.measure.forecast import Job
from packing.measure.pace import pace_of
from packing.measure.steps import OUT_OF_MEMORY
from packing.measure.throughput import draw_for, fill_rows, race
from packing.measure.timings import Race
from packing.models.properties import context_length, ordinary_tokens
from packing.models.tiny import small_llama

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..figures.parts import Figure
from ..server.hosting import Hosting
from ..server.worker import OutOfMemory, model_work
from ..state.rows import Row, row_of
from ..state.settings import JOB, PLAN, Settings, setting
from ..ui.controls import Controls
from ..ui.markup import join, notes, setter, tag
from ..ui.panels import Panel, Section, View
from . import speed_results as results
from . import timings
from .notes import on_examples

SECONDS = {"cpu": {"quick": 14, "full": 55}, "accelerator": {"quick": 8, "full": 30}}
_ROUND_COST = 10  # one round of all arms, in passes over the same tokens without padding
_LONGEST_SECONDS = 300
_MOST_EXAMPLES = 2048  # in a round; more would keep the host busy making batches
_ARMS = {
    "rows": tuple(dict.fromkeys([*MAIN_ARMS, "autopack"])),
    "masks": ("padded_to_longest", "naive", "dense_mask", "isolate"),
}
_RACES = {"rows": "All ways to fill rows", "masks": "Only the masks", "job": "My batch size and accumulation"}
_RACES |= {"curve": "Ever longer rows"}
_MODELS = {"small": "A small random Llama", "chosen": "The chosen model"}
_EFFORTS = {"quick": "Quick, about 15 s", "full": "Full, up to a minute"}
_LIKE_YOURS = " with the lengths and shared prefixes of yours, repeated if need be"

Examples = list[np.ndarray]  # their token ids


@dataclass(frozen=True)
class Options(Settings):
    raced: str = setting("rows", "Compare", choices=_RACES)
    timed: str = setting("small", "Model to time", choices=_MODELS)
    effort: str = setting("full", "Length of the run", choices=_EFFORTS)


def _gpu_seconds(checkpoint: Checkpoint | None, device: str, effort: str, *_: Any) -> int:
    loading = 30 if checkpoint and checkpoint.is_copy else 15
    return loading + SECONDS["accelerator"][effort]


@model_work(_gpu_seconds)
def _race(
    checkpoint: Checkpoint | None, device: str, effort: str, examples: Examples, capacity: int, arms: tuple[str, ...]
) -> Iterator[Race]:
    model, seconds = _prepare(checkpoint, device, effort)
    _require_context(model, capacity, "A row", "Lower the capacity to {context:,}.")
    pace, lengths = pace_of(model), [len(ids) for ids in examples]
    most_rows = max(int(_MOST_EXAMPLES * np.mean(lengths)) // capacity, 1)
    rows_per_step = min(pace.rows_in_a_step(lengths, capacity), most_rows)
    one_round = _ROUND_COST * rows_per_step * capacity / pace.rate  # seconds for one step in all arms
    _require_time(3 * one_round, "Lower the capacity")
    steps = max(min(int(seconds / one_round / 6), 32, most_rows // rows_per_step), 1)
    rounds = _rounds(seconds, steps * one_round)
    features = _features(model, examples, capacity, steps * rows_per_step)
    races = race(model, features, capacity, arms=arms, rounds=rounds, rows_per_step=rows_per_step, pace=pace)
    yield from map(copy.deepcopy, races)


@model_work(_gpu_seconds)
def _race_a_job(
    checkpoint: Checkpoint | None, device: str, effort: str, examples: Examples, job: Job
) -> Iterator[Race]:
    (model, seconds), longest = _prepare(checkpoint, device, effort), max(map(len, examples))
    _require_context(model, longest, "An example", "Choose another model.")
    pace = pace_of(model)
    one_batch = max(job.batch_size * longest / pace.rate, pace.launch_seconds)  # in seconds, at most
    one_round = len(JOB_ARMS) * len(examples) / job.batch_size * one_batch
    _require_time(3 * one_round, "Lower the batch size or the accumulation")
    features = [{"input_ids": ordinary_tokens(model).take(ids, mode="wrap")} for ids in examples]
    races = race(model, features, longest, arms=JOB_ARMS, rounds=_rounds(seconds, one_round), job=job, pace=pace)
    yield from map(copy.deepcopy, races)


@model_work(_gpu_seconds)
def _curve(checkpoint: Checkpoint | None, device: str, effort: str, examples: Examples) -> Iterator[Curve]:
    (model, seconds), longest = _prepare(checkpoint, device, effort), max(map(len, examples))
    _require_context(model, longest, "An example", "Lower the capacity to {context:,}.")
    pace, shortest_row = pace_of(model), first_row_length(model, longest)
    _require_time(3 * _ROUND_COST * shortest_row / pace.rate, "Lower the capacity")
    fill_a_row = partial(_features, model, examples, rows=1)
    yield from map(copy.deepcopy, curve(model, fill_a_row, shortest_row, pace, seconds))


def _prepare(checkpoint: Checkpoint | None, device_name: str, effort: str) -> tuple[Any, int]:
    """The model, and the seconds to spend on it."""
    device = pick_device(device_name)
    model = holding.for_training(checkpoint).model if checkpoint else small_llama(device, pick_dtype("auto", device))
    return model, SECONDS["accelerator" if is_accelerator(device) else "cpu"][effort]


def _rounds(seconds: float, one_round: float) -> int:
    """One more is spent on warming up."""
    return min(max(int(seconds / one_round) - 1, 2), 12)


def _require_context(model: Any, tokens: int, what: str, remedy: str) -> None:
    if (context := context_length(model.config)) and tokens > context:
        raise PackingError(f"{what} of {tokens:,} tokens is past the model's context. {remedy.format(context=context)}")


def _require_time(seconds: float, remedy: str) -> None:
    if seconds > _LONGEST_SECONDS:
        raise PackingError(
            f"Here this would take about {seconds / 60:.0f} minutes. {remedy}, time the small Llama, "
            "or run `packing bench` on your machine."
        )


def _results(row: Row, start: tuple[Any, ...], settings: Options, said: list[str]) -> Iterator[Race | Curve]:
    """`start` holds the arguments with which each job begins."""
    raced = settings.choice("raced")
    if raced == "job":
        sides = row.data.sides
        features = [{**each, "chosen": sides.get(n) != "rejected"} for n, each in enumerate(row.data.features)]
        drawn, job = draw_for(settings.job, features, steps=1)
        return _race_a_job.run(*start, [each["input_ids"] for each in drawn], job, notes=said)
    said += ["Only the first pairs are timed, so that both sides of each stay together."] * bool(row.data.sides)
    if raced == "curve":
        return _curve.run(*start, _drawn(row), notes=said)
    return _race.run(*start, _drawn(row), row.packed.plan.capacity, _ARMS[raced], notes=said)


def _drawn(row: Row) -> list[np.ndarray]:
    """The token ids of the examples to choose from, in their order."""
    segments = np.sort(np.random.default_rng(0).permutation(len(row.packed.lengths))[:_MOST_EXAMPLES])
    if row.data.sides:  # a draw would part the two sides of a pair
        tokens_so_far = np.cumsum(row.packed.lengths)
        segments = np.arange(len(tokens_so_far))[: max(2, int((tokens_so_far <= row.packed.plan.capacity).sum()))]
    return [row.packed.feature(row.data, segment)["input_ids"] for segment in segments]


def _features(model: Any, examples: list[np.ndarray], capacity: int, rows: int) -> list[Feature]:
    """Enough to fill the rows, in this model's vocabulary. A repeat gets other tokens, or it would be shared whole."""
    vocabulary = ordinary_tokens(model)
    times = Counter(fill_rows([len(ids) for ids in examples], capacity, rows))
    repeats = sorted((repeat, index) for index, number in times.items() for repeat in range(number))
    return [{"input_ids": vocabulary[(examples[index] + repeat) % len(vocabulary)]} for repeat, index in repeats]


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Sizing the work to this machine")
    row = row_of(settings, hosting)
    checkpoint = chosen(settings, hosting) if settings.choice("timed") == "chosen" else None
    name = checkpoint.name if checkpoint else "A random Llama, 384 wide and 4 deep"
    said: list[str] = []
    for found in _results(row, (checkpoint, hosting.device, settings.choice("effort")), settings, said):
        remarks = join([on_examples(row.data, row.packed, settings, hosting), notes(said)])
        yield _race_panel(found, name, remarks) if isinstance(found, Race) else _curve_panel(found, name, remarks)


def _race_panel(found: Race, model: str, remarks: Markup) -> Panel:
    if all(timing.skipped == OUT_OF_MEMORY for timing in found.timings):
        raise OutOfMemory
    figures: dict[str, Figure] = {}
    shown = results.race_figure(found, "Training speed", _LIKE_YOURS, figures)
    onwards = tag(
        "p",
        setter("Take it to your training run", "button.primary", view="home"),
        tag("small", " A sample can waste more or less than the whole file, for which Stats has the figures."),
    )
    html = join([results.race_lead(found), remarks, shown, onwards, results.race_origin(found, model)])
    stage = "Timing" if found.done >= len(found.timings) else "Warming up and checking each arm"
    status = None if found.done == found.total else f"{stage}: pass {found.done + 1} of {found.total}"
    data = {"model": model, **found.to_dict()}
    return Panel(html, figures, data, results.race_facts(found), status=status, progress=found.done / found.total)


def _curve_panel(found: Curve, model: str, remarks: Markup) -> Panel:
    if all(line.stopped == OUT_OF_MEMORY and not line.points for line in found.lines):
        raise OutOfMemory
    figures: dict[str, Figure] = {}
    shown = results.curve_figure(found, "As the row grows", figures)
    html = join([results.curve_lead(found), remarks, shown, results.curve_origin(found, model)])
    status = None if found.progress == 1 else "Timing ever longer rows"
    return Panel(html, figures, {"model": model, **found.to_dict()}, status=status, progress=found.progress)


def _body(_: Hosting) -> Markup:
    controls = Controls(Options)
    invitation = "Does packing really train faster? Time real training steps on examples as long as yours."
    what = tag("div.actions.not-in-lessons", controls.chips("raced"), controls.job_boxes("speed"))
    how = SECTION.buttons("Time it", controls.chips("effort"), controls.select("timed"))
    return join([what, how, SECTION.place(invitation), timings.body()])


# The timed rows are always full, whatever the strategy.
_READS = tuple(name for name in (*PLAN, *JOB) if name != "strategy")
SECTION = Section("speed", show, _READS, Options, on_demand=True)
VIEW = View("speed", "Speed", _body, (SECTION, timings.SECTION))
