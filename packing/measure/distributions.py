"""Example lengths for benchmarks and lessons, from a named distribution or a histogram file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..core.errors import PackingError

PRESETS = {
    "gsm8k": "lognormal:145,0.35",  # fitted to GSM8K's training set in GPT-2 tokens
    "skewed": "lognormal:150,1.0",
    "short": "uniform:2,16",
}
FORMS = f"{', '.join(PRESETS)}, uniform:LOW,HIGH, lognormal:MEDIAN,SIGMA, or a CSV file of length,count"


def draw_lengths(spec: str, size: int, longest: int) -> NDArray[np.int64]:
    """A seeded draw, clipped to between 2 and `longest`.

    >>> draw_lengths("uniform:5,5", 3, longest=4)
    array([4, 4, 4])
    """
    random = np.random.default_rng(0)
    kind, _, numbers = PRESETS.get(spec, spec).partition(":")
    try:
        if Path(spec).is_file():
            lengths, counts = read_histogram(spec)
            drawn = random.choice(lengths, size, p=counts / counts.sum())
        elif kind == "uniform":
            low, high = map(int, numbers.split(","))
            drawn = random.integers(low, high, size, endpoint=True)
        elif kind == "lognormal":
            median, sigma = map(float, numbers.split(","))
            drawn = median * random.lognormal(0, sigma, size)
        else:
            raise ValueError("no such distribution or file")
    except ValueError as error:
        raise PackingError(f"Cannot draw lengths from {spec!r} ({error}). Use {FORMS}.") from None
    return drawn.round().clip(2, longest).astype(np.int64)


def read_histogram(path: str | Path) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    lengths, counts = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, ndmin=2).T
    return lengths, counts
