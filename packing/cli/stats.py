"""`packing stats`."""

import json
from argparse import Namespace
from dataclasses import asdict

import numpy as np

from ..errors import PackingError
from ..planning.waste import Outlook, outlook, summary, usual_capacities
from .inputs import examples_of, features_of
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
    examples = examples_of(args)
    lengths = np.array([len(feature["input_ids"]) for feature in features_of(examples, args, args.tokenizer)])
    outlooks = []
    for capacity in args.capacity or usual_capacities(lengths.max()):
        if not (found := outlook(lengths, capacity, args.batch_size)):
            raise PackingError(f"No example fits a capacity of {capacity:,}: they have up to {lengths.max():,} tokens.")
        outlooks.append(found)
    result = summary(lengths, outlooks, args.batch_size, examples.description, args.tokenizer)
    if args.json:
        print(json.dumps(result, indent=1))
    else:
        print(f"{len(lengths):,} examples, {lengths.sum():,} tokens ({args.tokenizer})")
        print("Lengths:", ", ".join(f"{name} {value:,}" for name, value in result["lengths"].items()))
        print(_histogram(lengths), _outlooks(outlooks, args.batch_size), sep="\n")
    return 0


def _histogram(lengths: np.ndarray) -> str:
    width = -(-int(np.ptp(lengths) + 1) // 10)
    counts = np.bincount((lengths - lengths.min()) // width)
    starts = lengths.min() + width * np.arange(len(counts))
    lines = table([[f"{a:,}-{a + width - 1:,}", f"{n:,}"] for a, n in zip(starts, counts, strict=True)]).splitlines()
    bars = ("#" * -(-40 * n // counts.max()) for n in counts)
    return "".join(f"\n{line} {bar}" for line, bar in zip(lines, bars, strict=True)) + "\n"


def _outlooks(outlooks: list[Outlook], batch_size: int) -> str:
    rows = [["capacity", *(f"{each.capacity:,}" for each in outlooks)]]
    rows += [[title, *(form.format(**asdict(each)) for each in outlooks)] for title, form in _LINES.items()]
    return (
        f"{table(rows)}\n\nA step is {batch_size} examples when padded and {batch_size} rows when packed. "
        "Gains count token slots;\n"
        "`packing bench` measures them. Examples over capacity are left out of the other lines."
    )
