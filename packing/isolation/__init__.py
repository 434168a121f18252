"""Making a model respect the boundaries between examples.

Two mechanisms cover every architecture. Attention goes through a variable-length kernel. Any other module that mixes
tokens is *cut*: it is called once for each *segment*, which is one example's place in the row.

A *slot* is one cell of the batch, (B, T). Only the *distinct* tokens are computed, which leaves out padding and the
repeats of a shared prefix: the batch [_ a b c], [a b d e] runs as the row [a b c d e]. `segments` defines such rows.

To follow a padded batch from the model's entry to its output, read these in order:

1. `entry` receives the call, finds the examples in the batch, and makes the call's state.
2. `running/call` is that state, and the `Row` that the layers see. `running/scopes` is how they find it.
3. `routing` gives the call the fastest way that `checking/` has found right, or lets it run as it came.
4. `running/body` turns the batch into one row, runs the model's *body* (all but its head), and restores the shape.
5. `running/layers` is what the layers do with the row.
6. `running/head` computes the logits and the loss once for each distinct token. `running/padding` has the rule for
   the slots that were not computed.

Imports run one way, down this list:

- `install`, `explaining` and `released`: the public functions, and the names in old pickles.
- `entry` and `routing`, and `upkeep`, which has the policy decided again when the model has changed.
- `deciding/`: experiments on made-up rows, which return a frozen policy.
- `checking/`: real calls against the untouched model.
- `stepping/`: serving the calls of a whole optimiser step from passes of its own.
- `running/`: one call under that policy.
- `policy` and `totals`: what is known about the model, and what its calls have cost.
- `attention/`: the kernels.
- `indexing` and `patch`: small tools.
"""

from . import released
from .explaining import explain
from .install import autopack, is_isolated, isolate, restore, temporarily_isolated

__all__ = ["autopack", "explain", "is_isolated", "isolate", "restore", "temporarily_isolated"]

released.register_old_names()
