"""Sequence packing that gives every example the logits, loss and gradients it would get alone.

Most jobs need one line, `packing.autopack(trainer)`. docs/reading-the-code.md follows an example through the code.

    examples/    a file -> examples -> tokens                 `read_examples`, `tokenize`
    planning/    lengths -> rows, and a step -> its passes    `plan_rows`
    dataset/     a plan, applied to a dataset                 `pack_dataset`
    core/        what a row is, and the batch made of it      `collate`, `unpack`, `show`
    isolation/   a model that keeps a row's examples apart    `isolate`
    steps/       sharing prefixes across a whole step         `autopack`, `step`, `explain`, `restore`
    detector/    finding leaks in anyone's job                `check`, `check_trainer`, `survey`

All of them judge "the same as alone" by `reference`, and handle models through `models/`. The rest serves the command
(`cli/`, `launching/`) and the Gradio app (`lab/`), which both use `measure/` and the ways of packing in `recipes`.

The names in `__all__` are the public interface; the submodules are not. Each name is imported on first use, so that
`import packing`, reading and planning load no torch.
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
