"""`packing stats`."""

import json
import math
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import numpy as np

from ..dataset.columns import ExampleColumn
from ..dataset.source import Source
from ..dataset.spill import Spill
from ..errors import PackingError, count
from ..planning import plan_rows
from ..planning.waste import Outlook, Sharing, outlook, sharing, sizes, summary, usual_capacities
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
    with Spill() as spill:
        read = tokenize_into(spill, args)
        source = spill.source()
        lengths = source.lengths.astype(np.int64)
        if not lengths.any():
            raise PackingError("No example has any token. Check the data, and --answers.")
        outlooks = [
            _outlook(lengths, each, args.batch_size) for each in args.capacity or usual_capacities(lengths.max())
        ]
        say("Looking for shared prefixes")
        tree = source.prefix_tree(np.arange(len(lengths)), 0, lengths, seed=0)
        sharings = [found for each in outlooks if (found := sharing(tree, each.capacity))]
    result = summary(lengths, outlooks, args.batch_size, read.description, args.tokenizer, sharings)
    result["sides"] = _sides(source)
    if args.json:
        print(json.dumps(result, indent=1))
        return 0
    print(f"{len(lengths):,} examples, {lengths.sum():,} tokens ({read.tokenizer or 'tokenised already'})")
    print("Lengths:", _listed(result["lengths"]))
    for name, side in result["sides"].items():
        print(f"  {name}: {count(side['examples'], 'example')}, {side['tokens']:,} tokens; {_listed(side['lengths'])}")
    print(_histogram(lengths))
    print(_table(outlooks, sharings))
    print(
        f"\nA step is {args.batch_size} examples when padded and {args.batch_size} rows when packed. "
        "Gains count token slots;\n"
        "`packing bench` measures them. Examples over capacity are left out of the other lines."
    )
    print(_advice(sharings))
    return 0


def _outlook(lengths: np.ndarray, capacity: int, batch_size: int) -> Outlook:
    fitting = lengths[(lengths > 0) & (lengths <= capacity)]
    if not len(fitting):
        raise PackingError(f"No example fits a capacity of {capacity:,}: they have up to {lengths.max():,} tokens.")
    return outlook(fitting, plan_rows(fitting, capacity), int((lengths > capacity).sum()), batch_size)


def _sides(source: Source) -> dict[str, Any]:
    """The chosen and the rejected answers apart, if there are any rejected ones."""
    column = source.columns.get("chosen")
    if not isinstance(column, ExampleColumn):
        return {}
    is_chosen = column.take(np.arange(len(source.lengths))).to_numpy(zero_copy_only=False)
    if is_chosen.all():
        return {}
    sides = {"chosen": source.lengths[is_chosen], "rejected": source.lengths[~is_chosen]}
    return {name: sizes(lengths) for name, lengths in sides.items() if len(lengths)}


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
