"""Computing each distinct token once in a whole optimiser step. `planning/steps` has the terms, and makes the plan.

1. `foresight` reads the step's micro-batches ahead, and recognises a call as one of them.
2. `step` hands such a call's body to a stream, and watches for weights that change.
3. A `stream` takes one model through the plan. It runs `passes` when a call needs them, and serves the call from their
   outputs. The model's head, the loss and its backward pass then run as ever, up to those outputs.
4. When a window's micro-batches have had their backward passes, `backward` sends the gradients that they left through
   the body, and through whatever wrapper spreads the model over several ranks.

`capacity` says how large a pass may be. On an accelerator it asks `memory`.
"""
