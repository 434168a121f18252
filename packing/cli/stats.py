"""`packing stats`."""

import json
import math
from argparse import Namespace
from dataclasses import asdict

import numpy as np

from ..dataset.rows import PackSettings
from ..dataset.spill import Spill
from ..errors import count
from ..measure.forecast import Forecast, Job
from ..measure.stats import stats_of
from ..planning.waste import Outlook, Sharing, usual_capacities
from .inputs import say
from .streaming import tokenize_into
from .tables import table

_LINES = {
    "examples over capacity": "{over_capacity:,}",
    "rows": "{rows:,}",
    "  no plan has fewer than": "{lower_bound:,}",
    "waste, padded to capacity": "{waste_padded_to_capacity:.1%}",
    "waste, padded to the longest": "{waste_padded_to_longest:.1%}",
    "waste, packed": "{waste_packed:.1%}",
    "gain over padding to capacity": "{gain_over_capacity:.2f}x",
    "gain over padding to the longest": "{gain_over_longest:.2f}x",
    "steps per epoch, padded": "{steps_padded:,}",
    "steps per epoch, packed": "{steps_packed:,}",
    "examples per step, packed": "{examples_per_step:,.1f}",
}


def run(args: Namespace) -> int:
    args.answers = args.answers or "both"  # nothing is trained on here, and a preference trainer runs both sides
    PackSettings(1, args.strategy, overflow=args.overflow)  # refuses a bad option before any work is done
    with Spill() as spill:
        read = tokenize_into(spill, args)
        source = spill.source()
        capacities = args.capacity or usual_capacities(source.lengths.max(initial=1))
        say("Planning rows, and looking for shared prefixes")
        stats = stats_of(source, capacities, Job(args.batch_size, args.accumulation), args.strategy, args.overflow)
    result, lengths = stats.to_dict(read.description, args.tokenizer), stats.lengths
    if args.json:
        print(json.dumps(result, indent=1))
        return 0
    print(f"{len(lengths):,} examples, {lengths.sum():,} tokens ({read.tokenizer or 'tokenised already'})")
    print("Lengths:", _listed(result["lengths"]))
    for name, side in result["sides"].items():
        print(f"  {name}: {count(side['examples'], 'example')}, {side['tokens']:,} tokens; {_listed(side['lengths'])}")
    print(_histogram(lengths))
    print(_table(stats.outlooks, stats.sharings))
    print(
        f"\nA step is {args.batch_size} examples when padded and {args.batch_size} rows when packed. "
        "Gains count token slots;\n"
        f"`packing bench` measures them. Examples over capacity count as under --overflow {args.overflow}."
    )
    print(_advice(stats.sharings))
    print(_job(stats.job))
    return 0


def _listed(numbers: dict[str, int]) -> str:
    return ", ".join(f"{name} {number:,}" for name, number in numbers.items())


def _histogram(lengths: np.ndarray) -> str:
    width = math.ceil((np.ptp(lengths) + 1) / 10)
    counts = np.bincount((lengths - lengths.min()) // width)
    starts = lengths.min() + width * np.arange(len(counts))
    cells = [[f"{start:,}-{start + width - 1:,}", f"{number:,}"] for start, number in zip(starts, counts, strict=True)]
    bars = ["#" * math.ceil(40 * number / counts.max()) for number in counts]
    return "".join(f"\n{line} {bar}" for line, bar in zip(table(cells).splitlines(), bars, strict=True)) + "\n"


def _table(outlooks: list[Outlook], sharings: list[Sharing]) -> str:
    rows = [["capacity", *(f"{each.capacity:,}" for each in outlooks)]]
    rows += [[title, *(form.format(**asdict(each)) for each in outlooks)] for title, form in _LINES.items()]
    rows.append(["rows, sharing prefixes", *(f"{each.rows:,}" for each in sharings)])
    rows.append(["further gain from sharing", *(f"{each.gain:.2f}x" for each in sharings)])
    return table(rows)


def _advice(sharings: list[Sharing]) -> str:
    best = max(sharings, key=lambda each: each.gain)
    if not best.is_worth_it:
        return f"Sharing prefixes would gain nothing to speak of ({best.gain - 1:.1%}): few examples begin alike."
    return (
        f"Sharing prefixes would gain up to {best.gain:.2f}x more, as the examples begin alike.\n"
        "Pack with --share-prefixes, and train with packing.autopack(model)."
    )


def _job(job: Forecast) -> str:
    ways = {
        "padded": job.padded,
        "without padding": job.packed,
        "autopack(model): shared in a batch": job.shared_in_batches,
        "autopack(trainer): shared in a step": job.shared_in_steps,
        f"autopack(trainer, capacity={job.ample_capacity})": job.shared_with_room,
    }
    rows = [[way, f"{tokens:,}", f"{job.gain(tokens):.2f}x"] for way, tokens in ways.items()]
    heading = f"Your trainer as it is, at {job.job.batch_size} x {job.job.accumulation} (--batch-size, --accumulation):"
    sample = " These are estimates from the epoch's first steps." * job.is_estimate
    return (
        f"\n{heading}\n{table([['one epoch', 'computed tokens', 'gain'], *rows])}\n"
        f"With the default capacity, {job.capacity:,} here, the count moves a little with the model.{sample}"
    )
