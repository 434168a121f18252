"""The views. To add one, write a module that has a `VIEW`, and name it below."""

from importlib import import_module

from ..ui.panels import View
from . import reading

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
SECTIONS = {section.name: section for view in VIEWS for section in view.sections} | {"reading": reading.SECTION}
