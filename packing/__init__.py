"""Sequence packing that gives every example the logits, loss and gradients it would get alone.

The names in `__all__` are the public interface; the submodules are not. Each name is imported on
first use, so that `import packing`, reading and planning load no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .batch import collate, unpack
    from .batch.showing import show
    from .dataset import pack_dataset
    from .detector import check, check_trainer, survey
    from .errors import PackingError, PackingWarning
    from .examples.reading import read_examples
    from .examples.tokenizing import tokenize
    from .isolation import isolate
    from .planning import plan_rows
    from .training import EqualExampleWeight, autopack, example_losses, explain, restore, step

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
    "batch": ["collate", "unpack"],
    "batch.showing": ["show"],
    "dataset": ["pack_dataset"],
    "detector": ["check", "check_trainer", "survey"],
    "errors": ["PackingError", "PackingWarning"],
    "examples.reading": ["read_examples"],
    "examples.tokenizing": ["tokenize"],
    "isolation": ["isolate"],
    "training": ["EqualExampleWeight", "autopack", "example_losses", "explain", "restore", "step"],
    "planning": ["plan_rows"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
