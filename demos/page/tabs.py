"""The page's tabs, and all the settings that they bring."""

from dataclasses import make_dataclass
from typing import Any

from .. import views
from ..lessons import summary
from ..state.settings import Settings, setting

VIEWS = [*views.VIEWS, summary.VIEW]
_TABS = {view.inside or view.name: view.inside.title() if view.inside else view.title for view in VIEWS}
_PARTS = {view.name: view.title for view in VIEWS if view.inside}
_WITH_OWN_SETTINGS = dict.fromkeys(each.settings for each in views.SECTIONS.values() if each.settings is not Settings)

AllSettings: Any = make_dataclass(
    "AllSettings",
    [
        ("view", str, setting("pack", "View", choices=_TABS, can_be_undone=False)),
        ("part", str, setting("leak", "Part", choices=_PARTS, can_be_undone=False)),
    ],
    bases=tuple(_WITH_OWN_SETTINGS),
    frozen=True,
)
