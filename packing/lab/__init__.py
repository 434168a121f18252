"""All that the app uses of the library: at most 40 names, which a test counts. They are not public.

Each is imported on first use, because on ZeroGPU the app must start before torch does.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..cli.arguments import DEVICE_HELP as DEVICE_HELP
    from ..core.collate import collate as collate
    from ..core.errors import Message as Message
    from ..core.errors import PackingError as PackingError
    from ..core.errors import brief as brief
    from ..core.errors import causes_of as causes_of
    from ..core.errors import count as count
    from ..core.errors import require_choice as require_choice
    from ..core.labels import Feature as Feature
    from ..core.segments import IGNORE as IGNORE
    from ..core.segments import Segments as Segments
    from ..detector.report import Report as Report
    from ..detector.report import Reports as Reports
    from ..measure.attention import Attention as Attention
    from ..measure.attention import Head as Head
    from ..measure.curve import Curve as Curve
    from ..measure.divergence import GradientError as GradientError
    from ..measure.divergence import HandMadeRow as HandMadeRow
    from ..measure.divergence import MaskEdit as MaskEdit
    from ..measure.forecast import Batching as Batching
    from ..measure.forecast import Forecast as Forecast
    from ..measure.forecast import Stats as Stats
    from ..measure.machine import MachineReport as MachineReport
    from ..measure.machine import Setup as Setup
    from ..measure.machine import run_parts as run_parts
    from ..measure.throughput import Race as Race
    from ..measure.throughput import Timing as Timing
    from ..recipes import RECIPES as RECIPES
    from ..reference import Answer as Answer
    from ..steps.api import explain as explain
    from .examples import Packed as Packed
    from .examples import Reader as Reader
    from .examples import Tokenised as Tokenised
    from .examples import TokenTable as TokenTable
    from .files import ModelFiles as ModelFiles
    from .memorising import Memorising as Memorising
    from .model import Device as Device
    from .model import LiveModel as LiveModel
    from .model import Run as Run
    from .model import Stopwatch as Stopwatch

_HOMES = {
    "cli.arguments": ["DEVICE_HELP"],
    "core.collate": ["collate"],
    "core.errors": ["Message", "PackingError", "brief", "causes_of", "count", "require_choice"],
    "core.labels": ["Feature"],
    "detector.report": ["Report", "Reports"],
    "core.segments": ["IGNORE", "Segments"],
    "measure.attention": ["Attention", "Head"],
    "measure.curve": ["Curve"],
    "measure.divergence": ["GradientError", "HandMadeRow", "MaskEdit"],
    "measure.forecast": ["Batching", "Forecast", "Stats"],
    "measure.machine": ["MachineReport", "Setup", "run_parts"],
    "measure.throughput": ["Race", "Timing"],
    "recipes": ["RECIPES"],
    "reference": ["Answer"],
    "steps.api": ["explain"],
    "lab.examples": ["Packed", "Reader", "Tokenised", "TokenTable"],
    "lab.files": ["ModelFiles"],
    "lab.memorising": ["Memorising"],
    "lab.model": ["Device", "LiveModel", "Run", "Stopwatch"],
}
NAMES = {name: home for home, names in _HOMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"..{NAMES[name]}", __name__), name)
