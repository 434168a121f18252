"""Rows, time and memory of `plan_rows`, beside lightbinpack's best-fit if that is installed."""

from argparse import ArgumentParser
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import packing
from packing.core.display import text_table
from packing.measure.arms import draw_lengths, read_histogram

from .measuring import apart

CASES = [  # lengths, examples, capacity
    ("gsm8k", 1_000_000, 512),
    ("gsm8k", 10_000_000, 512),
    ("uniform:573,798", 1_000_000, 2048),
    ("uniform:2293,3194", 1_000_000, 8192),
    ("uniform:2293,3194", 3_000, 8192),
    ("uniform:36700,51118", 1_000_000, 131_072),
    ("lognormal:2000,1.0", 1_000_000, 131_072),
]


def prepare(planner: str, spec: str, size: int, capacity: int) -> Callable[[], Any]:
    lengths = draw_lengths(spec, size, capacity) if size else np.repeat(*read_histogram(spec))
    np.random.default_rng(0).shuffle(lengths)
    if planner == "lightbinpack":
        import lightbinpack

        listed = lengths.tolist()
        return lambda: (len(lightbinpack.obfd(listed, capacity)), 0, len(listed))
    packing.plan_rows([5, 4, 3, 3, 3, 2], 10)  # imports are not timed

    def plan() -> tuple[int, int, int]:
        found = packing.plan_rows(lengths, capacity, planner)
        return len(found), found.lower_bound, len(lengths)

    return plan


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("histograms", nargs="*", help="CSV files of length,count; the longest length is the capacity")
    cases = [(path, 0, int(read_histogram(path)[0].max())) for path in parser.parse_args().histograms] + CASES
    planners = ["optimal", "bfd", *(["lightbinpack"] if find_spec("lightbinpack") else [])]
    rows = [["lengths", "examples", "capacity", "planner", "rows", "over bound", "seconds", "MB"]]
    for spec, size, capacity in cases:
        bound = 0
        for planner in planners:
            (found, proven, examples), seconds, memory = apart(prepare, planner, spec, size, capacity, repeats=3)
            bound = max(bound, proven)
            case = [Path(spec).name, f"{examples:,}", f"{capacity:,}", planner]
            rows.append([*case, f"{found:,}", f"{found / bound - 1:.3%}", f"{seconds:.3f}", f"{memory:.0f}"])
    print(text_table(rows))


if __name__ == "__main__":
    main()
