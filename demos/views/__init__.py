"""The views. To add one, write a module like `gradient.py`, and name it below.

Its tab, its controls, its place in links and in storage, and the tests that visit every view all follow from:

- `Options`: a subclass of `Settings`, with one `setting(...)` for each setting of its own.
- `show(settings, hosting)`: yields a `Panel` whenever there is more to see.
- `SECTION`: `show`, and the shared settings that it reads.
- `VIEW`: its title, controls and sections, and a script in `assets/scripts/` if it needs one.

`ui.formulas.formula` typesets LaTeX as MathML. It fills in only numbers, never a visitor's text.
"""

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
