"""A race or a curve on the page, whether it is being timed here or was brought from another machine."""

from typing import Any

from markupsafe import Markup

from packing.lab import Curve, Race, Timing, count

from ..figures.measurements import by_row_length, rates
from ..figures.parts import Figure
from ..ui.markup import figure, join, lead, notes, origin, part, plot, side_by_side, table, tag, verdict

_HEAD = ["", "Correct", "Tokens a second", "Waste", "Predicted", "Measured", "Memory"]
_CORRECT = {True: ("exact", "yes"), False: ("leaks", "no"), None: ("inconclusive", "cannot tell")}


# A race.


def race_figure(found: Race, title: str, examples: str, figures: dict[str, Figure]) -> Markup:
    """`examples` says where they come from. The plot is added to `figures`."""
    how = f"in rows of {found.capacity:,} tokens"
    if found.job:
        how = f"as steps of {found.job.batch_size} × {found.job.accumulation}"
    caption = (
        f"Forward and backward on {count(found.examples, 'example')}{examples}, {how}. The arms take turns. Gains are "
        f"over “{found.baseline.title}”, and the prediction counts computed tokens alone."
    )
    bars = None
    if any(timing.seconds for timing in found.timings):
        bars = _plot("rates", rates(found), figures, "Real tokens a second for each way of batching")
        bars = tag("div", bars, data_part="measured")
    lines = table(_HEAD, [_line(found, timing) for timing in found.timings], [each.arm for each in found.timings])
    return figure("speed", title, caption, lines, bars, tag("div", notes(_losers(found)), data_part="after-the-answer"))


def race_origin(found: Race, model: str) -> Markup:
    return origin(
        f"{model} · {found.device} · {found.dtype}, with the kernel under each name. Memory is the {found.memory}. "
        "Correct means that an example's logits are those that it gets alone, within rounding."
    )


def _losers(found: Race) -> list[str]:
    """A sentence for each cause of packing's being no faster."""
    by_cause: dict[str, list[str]] = {}
    for timing in found.timings if found.done == found.total else []:
        if timing.correct is not False and (why := found.why_no_gain(timing)):
            by_cause.setdefault(why, []).append(f"“{timing.title}” ({found.measured_gain(timing):.2f}×)")
    return [f"Packing does not win in {' or '.join(arms)}: {why}." for why, arms in by_cause.items()]


def _waste(timing: Timing) -> str:
    """Of what is computed. `autopack` gets padding, and computes none of it."""
    return f"{max(0, 1 - timing.real_share):.0%}"


def race_facts(found: Race) -> dict[str, str]:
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


def race_lead(found: Race) -> Markup:
    if found.done < found.total:
        return lead(f"Timing {len(found.timings)} ways to batch the same examples.")
    if not (leaders := found.leaders):
        return lead("No way of batching was shown to be correct here, so none is named the fastest.")
    names = [f"“{timing.title}”" for timing in leaders]
    if len(names) == 1:
        said = ["Timed, the fastest correct way is ", tag("b", names[0])]
    else:
        said = ["Timed, it is ", tag("b", "too close to call"), f" between {', '.join(names[:-1])} and {names[-1]}"]
    if found.baseline not in leaders:
        gain = f"{'up to ' * (len(names) > 1)}{found.measured_gain(leaders[0]):.2f}×"
        said += [", at ", tag("b", gain), f" the speed of “{found.baseline.title}”"]
    return lead(*said, ".")


def _line(found: Race, timing: Timing) -> list[Any]:
    gain = found.measured_gain(timing)
    spread = timing.rate and tag("small", f"{min(timing.rates):,.0f}–{max(timing.rates):,.0f}")
    return [
        join([timing.title, tag("small", timing.skipped or timing.kernel)]),
        "–" if timing.error is None else verdict(*_CORRECT[timing.correct]),
        part("measured", f"{timing.rate:,.0f}", spread) if timing.rate else "–",
        _waste(timing),
        f"{found.predicted_gain(timing):.2f}×",
        part("measured", tag("b", f"{gain:.2f}×")) if gain else "–",
        f"{timing.peak_bytes / 2**20:,.0f} MB" if timing.peak_bytes else "–",
    ]


# A curve.


def curve_lead(found: Curve) -> Markup:
    if found.progress < 1:
        return lead("Timing three ways to train on ever longer rows.")
    padding, dense, offsets = found.lines
    rivals = {"the dense mask": dense, "padding": padding}
    comparisons = [join(words) for name, line in rivals.items() if (words := _compared(name, line, offsets))]
    return lead(*comparisons) if comparisons else lead("Too few rows could be run to compare the three ways.")


def _compared(name: str, line: Any, offsets: Any) -> list[Any]:
    """At the longest row that both reached."""
    if not (pairs := list(zip(line.points, offsets.points, strict=False))):
        return []
    own, packed = pairs[-1]
    time, memory = own.seconds / packed.seconds, own.peak_bytes / max(packed.peak_bytes, 1)
    start = f"At {own.row_length:,} tokens, {name} takes "
    return [start, tag("b", f"{time:.1f}×"), f" the time of cu_seqlens, and {memory:.1f}× the memory. "]


def curve_figure(found: Curve, title: str, figures: dict[str, Figure]) -> Markup:
    caption = (
        "One training step on the examples that fill a row. A dense mask has a cell for each pair of tokens, so its "
        "line bends upwards. Where a line starts flat, the device is idle and the step's time goes into launching work."
    )
    seconds = by_row_length(found, lambda point: 1000 * point.seconds, "ms")
    memory = by_row_length(found, lambda point: point.peak_bytes / 2**20, "MB")
    plots = side_by_side(
        _plot("time", seconds, figures, "Time against row length", "Time of a step"),
        _plot("memory", memory, figures, "Memory against row length", "Memory"),
    )
    stops = [f"{line.title} goes no further: {line.stopped}." for line in found.lines if line.stopped]
    return figure("curve", title, caption, plots, notes(stops))


def curve_origin(found: Curve, model: str) -> Markup:
    kernels = "; ".join(f"{line.title}: {line.kernel}" for line in found.lines if line.kernel)
    return origin(f"{model} · {found.device} · {found.dtype} · {kernels}. Memory is the {found.memory}.")


def _plot(name: str, drawing: Figure, figures: dict[str, Figure], description: str, heading: Any = None) -> Markup:
    """A report may hold several of a kind, so each after the first gets a number."""
    name = f"{name}-{len(figures)}" if name in figures else name
    figures[name] = drawing
    return plot(name, description, heading)
