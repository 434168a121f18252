"""Speed: real training steps on the examples' lengths, batched in six ways."""

import copy
from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from packing import PackingError
from packing.errors import count, require_choice
from packing.measure.throughput import Race, Timing, fill_rows, race, random_features, trial_rate
from packing.models.checkpoints import pick_device, pick_dtype
from packing.models.properties import context_length
from packing.models.tiny import small_llama

from ..checkpoints import holding
from ..figures.measurements import rates
from ..server.hosting import Hosting
from ..server.worker import model_work
from ..state.rows import row_of
from ..state.settings import CHOICES, DATA, Settings
from ..ui.markup import figure, join, lead, plot, table, tag, verdict
from ..ui.panels import Panel, Section

_SECONDS = {"quick": 14, "full": 55}
_ROUND_COST = 9  # one round of all arms, in passes over the same tokens without padding
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}  # short rows share a step, or its fixed cost is all that would be timed
_LONGEST_SECONDS = 300
_HEAD = ["", "Tokens a second", "Waste", "Predicted", "Measured", "Memory", "Logit error", "Correct"]


@model_work(gpu_seconds=90)
def _race(checkpoint: holding.Checkpoint | None, lengths: list[int], capacity: int, seconds: int) -> Iterator[Race]:
    device = pick_device()
    model = holding.loaded(checkpoint).model if checkpoint else small_llama(device, pick_dtype("auto", device))
    if (context := context_length(model.config)) and capacity > context:
        raise PackingError(
            f"A row of {capacity:,} tokens is past the model's context. Lower the capacity to {context:,}."
        )
    rows_per_step = max(1, min(_STEP_TOKENS[device.type], context or 10**9) // capacity)
    passes = seconds * trial_rate(model) / (_ROUND_COST * rows_per_step * capacity)  # of one step through all arms
    if (least := 3 * seconds / passes) > _LONGEST_SECONDS:
        raise PackingError(
            f"Here this would take about {least / 60:.0f} minutes. Lower the capacity, time the small Llama, "
            "or use `packing bench`, which has no limit."
        )
    steps = min(max(int(passes / 6), 1), 32)
    rounds = min(max(int(passes / steps) - 1, 2), 12)
    features = random_features(model, [lengths[index] for index in fill_rows(lengths, capacity, steps * rows_per_step)])
    yield from map(copy.deepcopy, race(model, features, capacity, rounds=rounds, rows_per_step=rows_per_step))


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Sizing the work to this machine")
    for name in ("timed", "effort"):
        require_choice(name, getattr(settings, name), CHOICES[name])
    row = row_of(settings, hosting)
    checkpoint = settings.chosen(hosting) if settings.timed == "chosen" else None
    name = checkpoint.name if checkpoint else "A random Llama, 384 wide and 4 deep"
    for found in _race(checkpoint, row.data.lengths.tolist(), row.plan.capacity, _SECONDS[settings.effort]):
        timed = any(timing.seconds for timing in found.timings)
        html = [
            _lead(found),
            figure(
                "speed",
                "Training speed",
                f"Forward and backward on {count(found.examples, 'example')} with the lengths of yours, repeated if "
                f"need be, in rows of {found.capacity:,} tokens. The arms take turns. Gains are over "
                f"“{found.baseline.title}”, and the prediction counts token slots alone.",
                plot("rates", "Real tokens a second for each way of batching") if timed else None,
                table(_HEAD, [_line(found, timing) for timing in found.timings]),
            ),
            tag(
                "p.origin",
                f"{name} · {found.device} · {found.dtype}. Memory is the {found.memory}. "
                "Logit error is the distance from an example's logits alone, in units of their spread.",
            ),
        ]
        stage = "Timing" if found.done >= len(found.timings) else "Warming up and checking each arm"
        status = None if found.done == found.total else f"{stage}: pass {found.done + 1} of {found.total}"
        figures = {"rates": rates(found)} if timed else {}
        data = {"model": name, **found.to_dict()}
        yield Panel(join(html), figures, data, _facts(found), status=status, progress=found.done / found.total)


def _facts(found: Race) -> dict[str, str]:
    facts: dict[str, str] = {}
    for timing in (timing for timing in found.timings if found.measured_gain(timing)):
        facts |= {
            f"{timing.arm}_gain": f"{found.measured_gain(timing):.2f}×",
            f"{timing.arm}_predicted": f"{found.predicted_gain(timing):.2f}×",
            f"{timing.arm}_rate": f"{timing.rate:,.0f}",
            f"{timing.arm}_waste": f"{1 - timing.tokens / timing.slots:.0%}",
            f"{timing.arm}_correct": "yes" if timing.correct else "no",
            f"{timing.arm}_error": f"{timing.error:.2g}",
        }
    return facts


def _lead(found: Race) -> Markup:
    facts = _facts(found)
    if "isolate_gain" not in facts:
        return lead(
            "Timing six ways to batch the same examples." if found.done < found.total else "Packing could not be timed."
        )
    over = f"padding to the longest (token counts predict {facts['isolate_predicted']})"
    own, fixed = (next(t.rate for t in found.timings if t.arm == arm) for arm in ("isolate", "padded_to_capacity"))
    also = f", and {own / fixed:.1f}× as fast as padding to capacity" if own and fixed else ""
    return lead("Correct packing trains ", tag("b", facts["isolate_gain"]), f" as fast as {over}{also}.")


def _line(found: Race, timing: Timing) -> list[Any]:
    title = join([timing.title, tag("small", timing.skipped or timing.kernel)])
    gain = found.measured_gain(timing)
    spread = timing.rate and tag("small", f"{min(timing.rates):,.0f}–{max(timing.rates):,.0f}")
    checked = timing.correct is not None
    return [
        title,
        join([f"{timing.rate:,.0f}", spread]) if timing.rate else "–",
        f"{1 - timing.tokens / timing.slots:.0%}",
        f"{found.predicted_gain(timing):.2f}×",
        tag("b", f"{gain:.2f}×") if gain else "–",
        f"{timing.peak_bytes / 2**20:,.0f} MB" if timing.peak_bytes else "–",
        f"{timing.error:.2g}" if checked else "–",
        (verdict("exact", "yes") if timing.correct else verdict("leaks", "no")) if checked else "–",
    ]


SECTION = Section("speed", "speed", show, (*DATA, "capacity", "timed", "effort"), at_once=2, on_demand=True)
