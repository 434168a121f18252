"""What the self-check adds to a run of 1,000 steps, and to a step's peak memory.

python -m benchmarks.self_check [CHECKPOINT]      # default: the small Llama
"""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import packing
from packing.core.batch import Batch, to_device
from packing.core.collate import pad
from packing.core.display import text_table
from packing.isolation import dispatch
from packing.isolation.verify import verify_call
from packing.measure.arms import seconds_for
from packing.measure.forecast import Batching
from packing.measure.throughput import made_up_features
from packing.models.checkpoints import load_model
from packing.models.devices import pick_device, pick_dtype
from packing.models.experiments import copy_sharing_weights
from packing.models.random_models import small_llama
from tests.harness.memory import peak_bytes

STEPS, TOKENS = 1000, 2048


@contextmanager
def timing_self_checks() -> Iterator[list[float]]:
    """The list gets the seconds of each."""
    spent: list[float] = []

    def timed(*args: Any) -> None:
        start = time.perf_counter()
        verify_call(*args)
        spent.append(time.perf_counter() - start)

    with patch.object(dispatch, "verify_call", timed):
        yield spent


def share_of_a_run(original: Any, batches: list[Batch]) -> float:
    """The run's checks are made one after the other, and set against the median of a few steps."""
    model = packing.autopack(copy_sharing_weights(original)).train()
    with timing_self_checks() as spent:
        one_step(model, batches)
        history = max(model._packing_isolation.histories.values(), key=lambda each: each.calls)
        while history.next_check < STEPS * len(batches):
            history.calls = history.next_check
            one_step(model, batches)
    return sum(spent) / (STEPS * statistics.median(one_step(model, batches) for _ in range(3)))


def one_step(model: Any, batches: list[Batch]) -> float:
    return seconds_for(model, batches, Batching(accumulation=len(batches), capacity=TOKENS), len(batches) > 1)


def first_peak(original: Any, batches: list[Batch], check: bool) -> int:
    model = packing.autopack(copy_sharing_weights(original), check=check).train()
    with peak_bytes(model.device) as peak:
        one_step(model, batches)
    return peak()


def main() -> None:
    device = pick_device()
    model = load_model(sys.argv[1]) if sys.argv[1:] else small_llama(device, pick_dtype("auto", device))
    unrelated, related = (made_up_features(model, "gsm8k", TOKENS, 1, prefix) for prefix in (0, 200))
    steps = {
        "padded": [pad(unrelated)],
        "padded, shared prefix": [pad(related)],
        "packed": [packing.collate(unrelated)],
        "micro-batches of 1, shared prefix": [pad([feature]) for feature in related],
    }
    rows = [["step", f"time added to {STEPS:,} steps", "peak memory"]]
    for name, batches in steps.items():
        batches = [to_device(batch, device) for batch in batches]
        memory = first_peak(model, batches, check=True) / first_peak(model, batches, check=False)
        rows.append([name, f"{share_of_a_run(model, batches):.2%}", f"{memory:.1%}"])
    print(text_table(rows))


if __name__ == "__main__":
    main()
