"""Sequence packing that gives every example the logits, loss and gradients it would get alone.

The names in `__all__` are the public interface; the submodules are not. Each name is imported on
first use, so that `import packing`, reading and planning load no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .core.batch import unpack
    from .core.collate import collate
    from .core.errors import PackingError, PackingWarning
    from .core.show import show
    from .dataset.packer import pack_dataset
    from .detector.api import check, survey
    from .detector.trainer import check_trainer
    from .examples.reading import read_examples
    from .examples.tokenizing import tokenize
    from .isolation.install import isolate
    from .planning.plan import plan_rows
    from .steps.api import autopack, explain, restore, step
    from .steps.losses import EqualExampleWeight, example_losses

__all__ = [
    "EqualExampleWeight",
    "PackingError",
    "PackingWarning",
    "autopack",
    "check",
    "check_trainer",
    "collate",
    "example_losses",
    "explain",
    "isolate",
    "pack_dataset",
    "plan_rows",
    "read_examples",
    "restore",
    "show",
    "step",
    "survey",
    "tokenize",
    "unpack",
]

_HOMES = {
    "core.batch": ["unpack"],
    "core.collate": ["collate"],
    "core.errors": ["PackingError", "PackingWarning"],
    "core.show": ["show"],
    "dataset.packer": ["pack_dataset"],
    "detector.api": ["check", "survey"],
    "detector.trainer": ["check_trainer"],
    "examples.reading": ["read_examples"],
    "examples.tokenizing": ["tokenize"],
    "isolation.install": ["isolate"],
    "planning.plan": ["plan_rows"],
    "steps.api": ["autopack", "explain", "restore", "step"],
    "steps.losses": ["EqualExampleWeight", "example_losses"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
