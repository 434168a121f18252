"""Time and memory per token of an isolated training step, as the row grows."""

from packing.core.display import text_table
from packing.measure.throughput import made_up_features, race
from packing.models.devices import pick_device, pick_dtype
from packing.models.random_models import small_llama


def main() -> None:
    device = pick_device()
    model = small_llama(device, pick_dtype("auto", device))
    rows = [["lengths", "row", "examples", "isolate, µs a token", "of the limit's speed", "KB a token"]]
    for spec in ("gsm8k", "short"):
        for capacity in (2048, 8192, 32_768):
            features = made_up_features(model, spec, capacity, rows=1)
            *_, found = race(model, features, capacity, arms=["limit", "isolate"], rounds=2 if capacity > 2048 else 7)
            own = found.timings[1]
            costs = [
                f"{1e6 / (own.rate or 1):.0f}",
                f"{found.measured_gain(own):.0%}",
                f"{(own.peak_bytes or 0) / own.tokens / 1024:.0f}",
            ]
            rows.append([spec, f"{capacity:,}", f"{len(features):,}", *costs])
    print(f"A random Llama, 384 wide, on {found.device} in {found.dtype}.\n{text_table(rows)}")


if __name__ == "__main__":
    main()
