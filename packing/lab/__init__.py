"""All that the app uses of the library: at most 40 names, which a test counts. They are not public.

Each is imported on first use, because on ZeroGPU the app must start before torch does.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..core.collate import collate as collate
    from ..core.errors import Message as Message
    from ..core.errors import PackingError as PackingError
    from ..core.errors import brief as brief
    from ..core.errors import count as count
    from ..core.errors import require_choice as require_choice
    from ..core.labels import Feature as Feature
    from ..core.segments import IGNORE as IGNORE
    from ..core.segments import Segments as Segments
    from ..hardware.report import MachineReport as MachineReport
    from ..hardware.running import run_parts as run_parts
    from ..hardware.setup import Setup as Setup
    from ..measure.attention_maps import Attention as Attention
    from ..measure.curve import Curve as Curve
    from ..measure.edited_mask import HandMadeRow as HandMadeRow
    from ..measure.edited_mask import MaskEdit as MaskEdit
    from ..measure.forecast import Forecast as Forecast
    from ..measure.forecast import Job as Job
    from ..measure.gradients import GradientError as GradientError
    from ..measure.one_head import Head as Head
    from ..measure.stats import Stats as Stats
    from ..measure.timings import Race as Race
    from ..measure.timings import Timing as Timing
    from ..recipes import RECIPES as RECIPES
    from ..reference import Answer as Answer
    from ..steps.api import explain as explain
    from .device import Device as Device
    from .examples import Packed as Packed
    from .examples import Reader as Reader
    from .examples import Tokenised as Tokenised
    from .files import ModelFiles as ModelFiles
    from .memorising import Memorising as Memorising
    from .model import LiveModel as LiveModel
    from .model import Run as Run
    from .reports import Reports as Reports
    from .stopwatch import Stopwatch as Stopwatch
    from .tokens import TokenTable as TokenTable

_HOMES = {
    "core.errors": ["Message", "PackingError", "brief", "count", "require_choice"],
    # Examples, and how they pack.
    "lab.examples": ["Reader", "Tokenised", "Packed"],
    "lab.tokens": ["TokenTable"],
    "core.segments": ["Segments", "IGNORE"],
    "core.labels": ["Feature"],
    "core.collate": ["collate"],
    "measure.forecast": ["Job", "Forecast"],
    "measure.stats": ["Stats"],
    # A model, and what it makes of a packed row.
    "lab.files": ["ModelFiles"],
    "lab.device": ["Device"],
    "lab.model": ["LiveModel", "Run"],
    "lab.memorising": ["Memorising"],
    "recipes": ["RECIPES"],
    "reference": ["Answer"],
    "steps.api": ["explain"],
    "measure.attention_maps": ["Attention"],
    "measure.edited_mask": ["MaskEdit", "HandMadeRow"],
    "measure.gradients": ["GradientError"],
    "measure.one_head": ["Head"],
    "detector.report": ["Report"],
    "lab.reports": ["Reports"],
    # Speed.
    "lab.stopwatch": ["Stopwatch"],
    "measure.timings": ["Race", "Timing"],
    "measure.curve": ["Curve"],
    "hardware.report": ["MachineReport"],
    "hardware.running": ["run_parts"],
    "hardware.setup": ["Setup"],
}
NAMES = {name: home for home, names in _HOMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"..{NAMES[name]}", __name__), name)
