"""The leakage detector: does a job give each example the logits, loss and gradients that it gets alone?

It judges what is computed, and never how. A job in half precision is *upcast* to fp32, so that rounding hides nothing.
If it passes, it runs once more in its own precision. A check goes through these files:

1. `api`, `trainer` or `loop` turns what the user has into a `job`. `rows` reads its data, and `probes` makes batches.
2. `examination` sends each batch through the `checks`, and the check of the `loss`.
3. A check works on a `trial`: one batch, in which `locate` has found the examples, and whose call `observe` recorded.
4. If a check fails, `causes` finds out why, and `fixes` tries remedies.
5. The `findings` make the verdict, and the `report` shows it.

`stand_in` copies a Trainer, and `calls` serves losses such as DPO's.
"""
