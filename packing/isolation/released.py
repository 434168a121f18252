"""The names under which earlier releases pickled isolated models. A pickle looks each class up by its name."""

import sys
from types import ModuleType

from .attention.spans import AttentionPattern
from .entry import Entry
from .policy import Isolation
from .running import checkpointing, guard, head, layers
from .totals import LastCall


class Outdated:
    """Takes the place of a class that is gone. `Isolation` keeps the options, and has the model examined again."""


_OLD_NAMES: dict[str, dict[str, object]] = {
    "attention.spans": {"Sight": AttentionPattern},
    "cutting": {"Cut": Outdated},
    "guard": {"_before": guard.before_call, "_after": guard.after_call},
    "head": {"DistinctHead": head.DistinctHead, "DistinctLoss": head.DistinctLoss},
    "patches": {
        "Entry": Entry,
        "Isolation": Isolation,
        "PerSegment": layers.PerSegment,
        "FollowedCheckpoint": checkpointing.FollowedCheckpoint,
        "NoisePerExample": layers.NoisePerExample,
    },
    "policy": {"Wishes": Outdated, "Decision": Outdated, "LastCall": LastCall},
    "probe": {"examine": Outdated},
}


def register_old_names() -> None:
    for module, names in _OLD_NAMES.items():
        path = f"{__package__}.{module}"
        vars(sys.modules.setdefault(path, ModuleType(path))).update(names)
