"""Making a model respect the boundaries between examples.

Two mechanisms cover every architecture. Attention goes through a kernel that takes the boundaries. Any other module
that mixes tokens is *cut*: it is called once for each *segment*, which is one example's place in the row.

`isolate` makes packed rows exact. `autopack` uses the same code, and also packs padded batches and shares prefixes.

Both set the model up in this way:

1. `install` puts an `Entry` in place of the model's `forward`, and applies the `global_patches` to transformers.
2. `probe` runs made-up rows, with the help of `cuts` and `watch`. The result is the *policy*: what this model needs in
   order to be exact. It is found again if the model gains modules.

Each call of the model then goes through:

1. `dispatch`, which finds the examples in the batch, and chooses the *packing mode*: how far this one call is packed.
   For the first call of each kind, `verify` compares that mode with the untouched model. That is the *self-check*.
2. `forward`, which turns the batch into one row, and runs the model's body on it.
3. `layers` and `attention/`, or `per_segment` for a cut module.
4. The model's own head and loss. Under `autopack`, `head` has them take each distinct token once.

`state` is what the model keeps between calls, and `call` what lasts for one. `refusals` lists what a packed row cannot
do, `explain` reports on all this, and `released` loads the pickles of earlier releases.
"""

from .released import register_old_paths

register_old_paths()
