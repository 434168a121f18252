"""Making a model respect the boundaries between examples.

Two mechanisms cover every architecture. Attention goes through a kernel that takes the boundaries. Any other module
that mixes tokens is *cut*: it is called once for each *segment*, which is one example's place in the row.

`isolate` runs once:

1. `install` puts an `Entry` in place of the model's `forward`.
2. `probe` runs made-up rows to choose a *policy*, with the help of `cuts` and `watch`.

Each call of the model then goes through:

1. `dispatch`, which finds the examples in the batch and chooses a *packing mode*. For the first call of each kind it
   has `verify` compare that mode with the untouched model. That is the *self-check*.
2. `forward`, which turns the batch into one row of its distinct tokens, and runs the model's body on it.
3. `layers` and `attention/`, or `per_segment` for a cut module.
4. `head`, which computes the logits and the loss.

`state` is what the model keeps between calls, and `call` what lasts for one. `refusals` lists what a packed row cannot
do.
"""

from .released import register_old_paths

register_old_paths()
