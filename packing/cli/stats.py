"""`packing stats`."""

import json
import math
import textwrap
from argparse import Namespace
from dataclasses import asdict

import numpy as np

from ..core.display import text_table
from ..core.errors import count
from ..dataset.rows import PackSettings
from ..dataset.source import Spill
from ..measure.forecast import Batching, Forecast, Outlook, Sharing, stats_of, usual_capacities
from .inputs import say, tokenize_into

_LINES = {
    "examples over capacity": "{over_capacity:,}",
    "rows": "{rows:,}",
    "  no plan has fewer than": "{lower_bound:,}",
    "waste, padded to capacity": "{waste_padded_to_capacity:.1%}",
    "waste, padded to the longest": "{waste_padded_to_longest:.1%}",
    "waste, packed": "{waste_packed:.1%}",
    "batches per epoch, padded": "{steps_padded:,}",
    "batches per epoch, packed": "{steps_packed:,}",
    "examples per batch, packed": "{examples_per_step:,.1f}",
}


def run(args: Namespace) -> int:
    args.answers = args.answers or ("chosen" if args.grpo else "both")  # a preference trainer runs both sides
    PackSettings(1, args.strategy, overflow=args.overflow)  # refuses a bad option before any work is done
    with Spill() as spill:
        read = tokenize_into(spill, args)
        source = spill.source()
        capacities = args.capacity or usual_capacities(source.lengths.max(initial=1))
        say("Planning rows, and looking for shared prefixes")
        job = Batching(args.batch_size, args.accumulation, args.pass_capacity, args.max_length)
        stats = stats_of(source, capacities, job.for_grpo() if args.grpo else job, args.strategy, args.overflow)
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
        f"\nA batch is {count(args.batch_size, 'example')} when padded, and as many rows when packed."
        f"\nExamples over capacity count as under --overflow {args.overflow}."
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
    return "".join(f"\n{line} {bar}" for line, bar in zip(text_table(cells).splitlines(), bars, strict=True)) + "\n"


def _table(outlooks: list[Outlook], sharings: list[Sharing]) -> str:
    rows = [["capacity", *(f"{each.capacity:,}" for each in outlooks)]]
    rows += [[title, *(form.format(**asdict(each)) for each in outlooks)] for title, form in _LINES.items()]
    rows.append(["rows, sharing prefixes", *(f"{each.rows:,}" for each in sharings)])
    return text_table(rows)


def _advice(sharings: list[Sharing]) -> str:
    if not any(each.is_worth_it for each in sharings):
        return "Sharing prefixes would save next to nothing: few examples begin alike."
    return "The examples begin alike. Pack with --share-prefixes, and train with packing.autopack(model)."


def _job(job: Forecast) -> str:
    ways = {
        "padded": job.padded,
        "without padding": job.packed,
        "autopack(model)": job.shared_in_batches,
        "autopack(trainer), on a CPU": job.shared_in_steps,
        f"autopack(trainer, capacity={job.pass_capacity})": job.computed,
    }
    rows = [["one epoch of your job", "computed tokens"], *([way, f"{tokens:,}"] for way, tokens in ways.items())]
    answer = f"Your job computes {job.headline}: {job.breakdown} {job.basis} `packing bench` times it."
    return f"\n{text_table(rows)}\n\n{textwrap.fill(answer.replace('×', 'x'), 100)}"
