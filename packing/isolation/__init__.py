"""Making a model respect boundaries.

Two mechanisms cover every architecture. Attention goes through a variable-length function (`attention/`), and any
other module that mixes tokens is called once per segment (`cutting`).

Deciding how: `deciding` and `trials` experiment on the model itself, never going by names, and leave a `policy`.
Doing it: `entry` receives each call, `upkeep` checks that the policy still fits the model, `body` runs the row,
and `head` takes over from there.
"""

from .explaining import explain
from .install import autopack, is_isolated, isolate, temporarily_isolated

__all__ = ["autopack", "explain", "is_isolated", "isolate", "temporarily_isolated"]
