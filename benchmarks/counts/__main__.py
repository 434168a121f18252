from packing.cli.tables import table

from .steps import against_targets, count_steps

steps = count_steps()
rows = [["a step", "operators", "custom", "Python calls", "GB moved", "waits", "calls after the wait"]]
for name, counts in steps.items():
    calls = (counts.operators.total(), counts.custom_operators, counts.python_calls)
    others = (round(counts.bytes_moved.total() / 1e9), counts.waits, counts.idle_calls)
    rows.append([name, *(f"{number:,}" for number in (*calls, *others))])
print(table(rows), end="\n\n")

rows = [["", "counted", "target", ""]]
for name, value, most in against_targets(steps):
    rows.append([name, f"{value:,.4g}", f"{most:,}", "met" if value <= most else "MISSED"])
print(table(rows))
