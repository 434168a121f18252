"""What the self-check adds to a run of 1,000 steps, and to a step's peak memory.

python -m benchmarks.self_check [CHECKPOINT]      # default: the small Llama
"""

import statistics
import sys
import time
from typing import Any
from unittest.mock import patch

import packing
from packing.core.batch import Batch, to_device
from packing.core.collate import pad
from packing.core.display import text_table
from packing.isolation import dispatch
from packing.isolation.verify import verify_call
from packing.measure.arms import seconds_for
from packing.measure.throughput import made_up_features
from packing.models.checkpoints import load_model
from packing.models.devices import pick_device, pick_dtype
from packing.models.experiments import copy_sharing_weights
from packing.models.random_models import small_llama
from tests.harness.memory import peak_bytes

STEPS = 1000


def share_of_a_run(original: Any, batch: Batch) -> float:
    """The run's checks are made one after the other, and set against the median of a few steps."""
    model, check, spent = packing.autopack(copy_sharing_weights(original)).train(), verify_call, []

    def timed(*args: Any) -> None:
        start = time.perf_counter()
        check(*args)
        spent.append(time.perf_counter() - start)

    with patch.object(dispatch, "verify_call", timed):
        seconds_for(model, [batch])
        [standing] = model._packing_isolation.histories.values()
        while standing.next_check < STEPS:
            standing.calls = standing.next_check
            seconds_for(model, [batch])
    return sum(spent) / (STEPS * statistics.median(seconds_for(model, [batch]) for _ in range(3)))


def first_peak(original: Any, batch: Batch, check: bool) -> int:
    model = packing.autopack(copy_sharing_weights(original), check=check).train()
    with peak_bytes(model.device) as peak:
        seconds_for(model, [batch])
    return peak()


def main() -> None:
    device = pick_device()
    model = load_model(sys.argv[1]) if sys.argv[1:] else small_llama(device, pick_dtype("auto", device))
    unrelated, related = (made_up_features(model, "gsm8k", 2048, 1, prefix) for prefix in (0, 200))
    batches = {"padded": pad(unrelated), "padded, shared prefix": pad(related), "packed": packing.collate(unrelated)}
    rows = [["batch", f"time added to {STEPS:,} steps", "peak memory"]]
    for name, batch in batches.items():
        batch = to_device(batch, device)
        memory = first_peak(model, batch, check=True) / first_peak(model, batch, check=False)
        rows.append([name, f"{share_of_a_run(model, batch):.2%}", f"{memory:.1%}"])
    print(text_table(rows))


if __name__ == "__main__":
    main()
