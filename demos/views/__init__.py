"""The views. To add one, write a module that has a `VIEW`, and name it below."""

from importlib import import_module

from ..ui.panels import View
from . import forecast, reading, your_model

_MODULES = (  # in the order of their tabs
    "pack",
    "leak",
    "gradient",
    "editor",
    "attention",
    "by_hand",
    "write",
    "speed",
    "train",
    "stats",
    "detector",
    "home",
)
VIEWS: list[View] = [import_module(f".{name}", __name__).VIEW for name in _MODULES]
_BESIDE_ALL = (reading.SECTION, your_model.SECTION, forecast.IN_BRIEF)
SECTIONS = {
    section.name: section for sections in (*(view.sections for view in VIEWS), _BESIDE_ALL) for section in sections
}
