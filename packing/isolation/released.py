"""The module paths under which earlier releases pickled isolated models. A pickle looks each class up by its path."""

import sys
from types import ModuleType
from typing import Any

from . import call, dispatch, forward, layers, per_segment, state
from .attention.kernel import AttentionPattern
from .head import DistinctHead, DistinctLoss


class Outdated:
    """Takes the place of a class that is gone. `Isolation` keeps the options, and has the model probed again."""


def _by_name(*things: Any) -> dict[str, object]:
    return {thing.__name__: thing for thing in things}


_LAYER_PATCHES = _by_name(per_segment.PerSegment, layers.NoisePerExample, call.FollowedCheckpoint)
_STATE = _by_name(state.Isolation, state.Options, state.Policy, state.Cut, state.LastCall, state.Totals)

_OLD_PATHS: dict[str, dict[str, object]] = {
    "attention.spans": {"AttentionPattern": AttentionPattern, "Sight": AttentionPattern},
    "cutting": {"Cut": Outdated},
    "entry": _by_name(dispatch.Entry),
    "guard": {"_before": forward.before_call, "_after": forward.after_call},
    "patches": _by_name(dispatch.Entry, state.Isolation) | _LAYER_PATCHES,
    "policy": _STATE | {"Wishes": Outdated, "Decision": Outdated},
    "probe": {"examine": Outdated},
    "running": {},
    "running.checkpointing": _LAYER_PATCHES,
    "running.guard": _by_name(forward.before_call, forward.after_call),
    "running.head": _by_name(DistinctHead, DistinctLoss),
    "running.layers": _LAYER_PATCHES,
    "totals": _STATE,
}


def register_old_paths() -> None:
    for module, names in _OLD_PATHS.items():
        path = f"{__package__}.{module}"
        vars(sys.modules.setdefault(path, ModuleType(path))).update(names)
