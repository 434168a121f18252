"""Whole optimiser steps: computing each distinct token once, across all the micro-batches of a step.

Only examples that go through the layers together can share a prefix. So a step reads its micro-batches ahead, and runs
the model's body in *passes* of its own. The model's head, the loss and `backward()` still run once for each
micro-batch.

1. `api` (for `packing.step`) or `trainer` (for `autopack(trainer)`) opens a `Step`.
2. `plans` reads the micro-batches, chooses a capacity, and asks `planning/steps` which tokens go into which pass.
3. The model is called on a micro-batch. `step` recognises it, and takes the body's output from `passes`.
4. The micro-batch's backward pass stops at that output, and leaves its gradient there.
5. When all the micro-batches that a pass serves have done so, `step` runs the pass's own backward pass. `api` has it
   look for such passes after each `backward()`, and `trainer` after each micro-batch.

`api` also has the other public functions that take a model or a trainer, and `losses` has the losses by example.
"""
