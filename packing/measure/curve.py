"""Time and memory against the length of a row, for padding, the dense mask and `cu_seqlens`.

A dense mask has a cell for each pair of the row's tokens, so its cost grows with the square of the row's length.
The other two grow in proportion to it, and padding pays for its empty slots.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..core.batch import to_device
from ..core.labels import Feature
from ..models.devices import (
    device_name,
    dtype_name,
    free_memory,
    input_device,
    is_accelerator,
    peak_memory,
    release_memory,
)
from ..models.experiments import copy_sharing_weights
from .arms import (
    ARMS,
    OUT_OF_MEMORY,
    SHARE_OF_MEMORY,
    Pace,
    batches_of,
    kernel_of,
    seconds_for,
    set_up,
    what_the_peak_is,
    why_it_failed,
)

CURVE_ARMS = {"padded_to_longest": "Padding", "dense_mask": "Dense mask", "isolate": "cu_seqlens"}
_LONGEST_ROW = 65_536
_QUICK_STEP = 0.2  # seconds; a shorter one is timed three times


@dataclass(frozen=True)
class Point:
    row_length: int
    tokens: int  # real ones, which fill the row as far as they can
    seconds: float
    peak_bytes: int


@dataclass
class Line:
    """One arm's points."""

    arm: str
    kernel: str = ""
    points: list[Point] = field(default_factory=list)
    stopped: str | None = None  # why it has no point for the longer rows

    @property
    def title(self) -> str:
        return CURVE_ARMS[self.arm]


@dataclass
class Curve:
    device: str
    dtype: str
    memory: str  # what `peak_bytes` measures
    lines: list[Line]
    progress: float = 1.0

    @property
    def has_run_out_of_memory(self) -> bool:
        """Before its first point."""
        return all(line.stopped == OUT_OF_MEMORY and not line.points for line in self.lines)

    def to_dict(self) -> dict[str, Any]:
        return {"format": "packing-lab/curve", "version": 1, **asdict(self)}


def first_row_length(model: Any, longest_example: int) -> int:
    least = 512 if is_accelerator(input_device(model)) else 128
    return max(least, 1 << (longest_example - 1).bit_length())


def curve(
    model: Any, fill_a_row: Callable[[int], list[Feature]], row_length: int, pace: Pace, seconds: float
) -> Iterator[Curve]:
    """Double the row from `row_length` for about `seconds`, and yield the curve so far after each point.

    `fill_a_row` gives the examples for a row of a length. An arm stops before it would run out of memory.
    """
    device = input_device(model)
    found = Curve(device_name(device), dtype_name(model.dtype), what_the_peak_is(device), [*map(Line, CURVE_ARMS)], 0)
    yield found
    models = {arm: set_up(copy_sharing_weights(model), ARMS[arm]).train() for arm in CURVE_ARMS}
    spent = 0.0
    while row_length <= _LONGEST_ROW and (lines := [line for line in found.lines if not line.stopped]):
        features = fill_a_row(row_length)
        for line in lines:
            start = time.perf_counter()
            _add_point(line, models[line.arm], features, row_length, pace)
            spent += time.perf_counter() - start
            found.progress = min(spent / seconds, 0.99)
            yield found
        going_on = [line for line in lines if not line.stopped]
        next_round = sum(2 * _after([point.seconds for point in line.points]) for line in going_on)
        if spent + next_round > seconds and all(len(line.points) > 1 for line in going_on):
            break
        row_length *= 2
    found.progress = 1.0
    yield found


def _add_point(line: Line, model: Any, features: list[Feature], row_length: int, pace: Pace) -> None:
    device, arm = input_device(model), ARMS[line.arm]
    [batch] = batches_of(arm, [[features]], row_length)
    share_of_memory = _after([point.peak_bytes for point in line.points]) / max(free_memory(device), 1)
    if share_of_memory > 2 * SHARE_OF_MEMORY or batch["labels"].numel() > pace.slots_in_memory:
        line.stopped = OUT_OF_MEMORY
        return
    if share_of_memory > SHARE_OF_MEMORY / 2:  # the allocator's cache is full of smaller blocks
        release_memory()
    try:
        batches = [to_device(batch, device)]
        with peak_memory(device, model.parameters()) as peak:  # also the warm-up
            repeats = 3 if seconds_for(model, batches) < _QUICK_STEP else 1
        peak_bytes = peak()
        seconds = min(seconds_for(model, batches) for _ in range(repeats))
    except Exception as error:  # a model may refuse this arm's inputs
        line.stopped = why_it_failed(error)
    else:
        tokens = sum(len(feature["input_ids"]) for feature in features)
        line.points.append(Point(row_length, tokens, seconds, peak_bytes))
        line.kernel = kernel_of(model, arm)


def _after(costs: Sequence[float]) -> float:
    """The most that a row of twice the length will cost. The growth quickens as the square term takes over."""
    if len(costs) < 2:
        return 2.5 * sum(costs)
    return 1.25 * max(2, costs[-1] / max(costs[-2], 1e-9)) * costs[-1]
