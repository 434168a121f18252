"""The host's work in one training step of the 1.2B Llama, counted on meta tensors. It needs no GPU.

python -m benchmarks.counts
"""

from packing.core.display import text_table
from tests.harness.host_counts import against_targets, count_steps

steps = count_steps()
rows = [["a step", "operators", "custom", "Python calls", "GB moved", "waits", "calls after the wait"]]
for name, counts in steps.items():
    calls = (counts.operators.total(), counts.custom_operators, counts.python_calls)
    others = (round(counts.bytes_moved.total() / 1e9), counts.waits, counts.idle_calls)
    rows.append([name, *(f"{number:,}" for number in (*calls, *others))])
print(text_table(rows), end="\n\n")

rows = [["", "counted", "target", ""]]
for name, value, most in against_targets(steps):
    rows.append([name, f"{value:,.4g}", f"{most:,}", "met" if value <= most else "MISSED"])
print(text_table(rows))
