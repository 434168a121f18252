"""Speed: real training steps on the examples' lengths, batched in several ways."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from packing import PackingError
from packing.batch import Feature
from packing.devices import pick_device, pick_dtype
from packing.errors import count
from packing.measure.arms import JOB_ARMS, MAIN_ARMS
from packing.measure.forecast import Job
from packing.measure.throughput import Race, Timing, draw_for, fill_rows, race, trial_rate
from packing.models.properties import context_length, ordinary_tokens
from packing.models.tiny import small_llama

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..figures.measurements import rates
from ..server.hosting import Hosting
from ..server.worker import model_work
from ..state.rows import Row, row_of
from ..state.settings import JOB, PLAN, Settings, job_of
from ..ui.markup import figure, join, lead, notes, origin, plot, setter, table, tag, verdict
from ..ui.panels import Panel, Section
from .notes import on_examples

SECONDS = {"cpu": {"quick": 14, "full": 55}, "cuda": {"quick": 8, "full": 30}}
_ROUND_COST = 10  # one round of all arms, in passes over the same tokens without padding
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}  # short rows share a step, or its fixed cost is all that would be timed
_LONGEST_SECONDS = 300
_MOST_EXAMPLES = 2048
_ARMS = {
    "rows": tuple(dict.fromkeys([*MAIN_ARMS, "autopack"])),
    "masks": ("padded_to_longest", "naive", "dense_mask", "isolate"),
}
_HEAD = ["", "Correct", "Tokens a second", "Waste", "Predicted", "Measured", "Memory"]
_CORRECT = {True: ("exact", "yes"), False: ("leaks", "no"), None: ("inconclusive", "cannot tell")}


def _gpu_seconds(checkpoint: Checkpoint | None, examples: list[np.ndarray], work: Any, effort: str, *_: Any) -> int:
    loading = 30 if checkpoint and checkpoint.is_copy else 15
    return loading + SECONDS["cuda"][effort]


@model_work(_gpu_seconds)
def _race(
    checkpoint: Checkpoint | None, examples: list[np.ndarray], capacity: int, effort: str, arms: tuple[str, ...]
) -> Iterator[Race]:
    device = pick_device()
    seconds = SECONDS[device.type][effort]
    model = holding.for_training(checkpoint).model if checkpoint else small_llama(device, pick_dtype("auto", device))
    if (context := context_length(model.config)) and capacity > context:
        raise PackingError(
            f"A row of {capacity:,} tokens is past the model's context. Lower the capacity to {context:,}."
        )
    rows_per_step = max(1, min(_STEP_TOKENS[device.type], context or 10**9) // capacity)
    passes = seconds * trial_rate(model) / (_ROUND_COST * rows_per_step * capacity)  # of one step through all arms
    if (least := 3 * seconds / passes) > _LONGEST_SECONDS:
        raise PackingError(
            f"Here this would take about {least / 60:.0f} minutes. Lower the capacity, time the small Llama, "
            "or run `packing bench` on your machine."
        )
    steps = min(max(int(passes / 6), 1), 32)
    rounds = min(max(int(passes / steps) - 1, 2), 12)
    features = _features(model, examples, capacity, steps * rows_per_step)
    yield from map(
        copy.deepcopy, race(model, features, capacity, arms=arms, rounds=rounds, rows_per_step=rows_per_step)
    )


@model_work(_gpu_seconds)
def _race_a_job(checkpoint: Checkpoint | None, examples: list[np.ndarray], job: Job, effort: str) -> Iterator[Race]:
    device, longest = pick_device(), max(map(len, examples))
    model = holding.for_training(checkpoint).model if checkpoint else small_llama(device, pick_dtype("auto", device))
    if (context := context_length(model.config)) and longest > context:
        raise PackingError(f"An example of {longest:,} tokens is past the model's context. Choose another model.")
    one_round = len(JOB_ARMS) * len(examples) * longest / trial_rate(model)  # in seconds, at most
    if 3 * one_round > _LONGEST_SECONDS:
        raise PackingError(
            f"Here this would take up to {one_round / 20:.0f} minutes. Lower the batch size or the accumulation, time "
            "the small Llama, or run `packing bench` on your machine."
        )
    rounds = min(max(int(SECONDS[device.type][effort] / one_round) - 1, 2), 12)
    features = [{"input_ids": ordinary_tokens(model).take(ids, mode="wrap")} for ids in examples]
    yield from map(copy.deepcopy, race(model, features, longest, arms=JOB_ARMS, rounds=rounds, job=job))


def _races(row: Row, checkpoint: Checkpoint | None, settings: Settings, said: list[str]) -> Iterator[Race]:
    if arms := _ARMS.get(settings.choice("raced")):
        said += ["Only the first pairs are timed, so that both sides of each stay together."] * bool(row.data.sides)
        return _race.run(checkpoint, _drawn(row), row.packed.plan.capacity, settings.choice("effort"), arms, notes=said)
    features = [{**each, "chosen": row.data.sides.get(n) != "rejected"} for n, each in enumerate(row.data.features)]
    drawn, job = draw_for(job_of(settings), features, steps=1)
    return _race_a_job.run(
        checkpoint, [each["input_ids"] for each in drawn], job, settings.choice("effort"), notes=said
    )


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


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Sizing the work to this machine")
    row = row_of(settings, hosting)
    checkpoint = chosen(settings, hosting) if settings.choice("timed") == "chosen" else None
    name = checkpoint.name if checkpoint else "A random Llama, 384 wide and 4 deep"
    said: list[str] = []
    for found in _races(row, checkpoint, settings, said):
        how = f"repeated if need be, in rows of {found.capacity:,} tokens"
        how = f"as one step of {found.job.batch_size} × {found.job.accumulation}" if found.job else how
        timed = any(timing.seconds for timing in found.timings)
        html = [
            _lead(found),
            on_examples(row.data, row.packed, settings, hosting),
            notes(said),
            figure(
                "speed",
                "Training speed",
                f"Forward and backward on {count(found.examples, 'example')} with the lengths and shared prefixes of "
                f"yours, {how}. The arms take turns. Gains are "
                f"over “{found.baseline.title}”, and the prediction counts computed tokens alone. "
                "A sample can waste more or less than the whole file, for which Stats has the figures.",
                plot("rates", "Real tokens a second for each way of batching") if timed else None,
                table(_HEAD, [_line(found, timing) for timing in found.timings]),
            ),
            tag("p", setter("Take it to your training run", "button.primary", view="home")),
            origin(
                f"{name} · {found.device} · {found.dtype}. Memory is the {found.memory}. "
                "Correct means that an example's logits are those that it gets alone, within rounding."
            ),
        ]
        stage = "Timing" if found.done >= len(found.timings) else "Warming up and checking each arm"
        status = None if found.done == found.total else f"{stage}: pass {found.done + 1} of {found.total}"
        figures = {"rates": rates(found)} if timed else {}
        data = {"model": name, **found.to_dict()}
        yield Panel(join(html), figures, data, _facts(found), status=status, progress=found.done / found.total)


def _waste(timing: Timing) -> str:
    """Of what is computed. `autopack` gets padding, and computes none of it."""
    return f"{max(0, 1 - timing.real_share):.0%}"


def _facts(found: Race) -> dict[str, str]:
    facts: dict[str, str] = {}
    for timing in (timing for timing in found.timings if found.measured_gain(timing)):
        facts |= {
            f"{timing.arm}_gain": f"{found.measured_gain(timing):.2f}×",
            f"{timing.arm}_predicted": f"{found.predicted_gain(timing):.2f}×",
            f"{timing.arm}_rate": f"{timing.rate:,.0f}",
            f"{timing.arm}_waste": _waste(timing),
            f"{timing.arm}_correct": _CORRECT[timing.correct][1],
        }
    return facts


def _lead(found: Race) -> Markup:
    if found.done < found.total:
        return lead(f"Timing {len(found.timings)} ways to batch the same examples.")
    gains = {timing.title: gain for timing in found.timings if timing.correct and (gain := found.measured_gain(timing))}
    if not gains:
        return lead("No way of batching was shown to be correct here, so none is named the fastest.")
    fastest = max(gains, key=gains.__getitem__)
    sentences = ["The fastest correct way is ", tag("b", f"“{fastest}”")]
    if fastest != found.baseline.title:
        sentences += [", at ", tag("b", f"{gains[fastest]:.2f}×"), f" the speed of “{found.baseline.title}”"]
    facts = _facts(found)
    arm, call = ("whole_step", "autopack(trainer)") if found.job else ("isolate", "isolate")
    if f"{arm}_gain" in facts:
        predicted = f"token counts predict {facts[f'{arm}_predicted']}"
        sentences.append(f". With {call} the gain is {facts[f'{arm}_gain']}, and {predicted}")
    return lead(*sentences, ".")


def _line(found: Race, timing: Timing) -> list[Any]:
    gain = found.measured_gain(timing)
    spread = timing.rate and tag("small", f"{min(timing.rates):,.0f}–{max(timing.rates):,.0f}")
    return [
        join([timing.title, tag("small", timing.skipped or timing.kernel)]),
        "–" if timing.error is None else verdict(*_CORRECT[timing.correct]),
        join([f"{timing.rate:,.0f}", spread]) if timing.rate else "–",
        _waste(timing),
        f"{found.predicted_gain(timing):.2f}×",
        tag("b", f"{gain:.2f}×") if gain else "–",
        f"{timing.peak_bytes / 2**20:,.0f} MB" if timing.peak_bytes else "–",
    ]


# The timed rows are always full, whatever the strategy.
_READS = tuple(name for name in (*PLAN, *JOB, "timed", "effort", "raced") if name != "strategy")
SECTION = Section("speed", show, _READS, at_once=2, on_demand=True)
