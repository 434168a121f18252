"""Everything that a visitor can set. Each field is a control on the page, and lessons and links set the same fields."""

from dataclasses import dataclass
from typing import Any

from packing import PackingError
from packing.errors import require_choice
from packing.recipes import RECIPES

from ..checkpoints import holding
from ..server.hosting import Hosting
from .samples import samples

VIEWS = ("pack", "leak", "speed", "train", "stats", "detector")
DATA = ("text", "file", "columns", "paragraphs", "chat", "model", "own")  # the fields that decide the tokens
ROW = (*DATA, "capacity", "strategy", "row")  # and those that decide the chosen row
CHOICES = {
    "view": {name: name.title() for name in VIEWS},
    "strategy": {"optimal": "Optimal", "bfd": "Best-fit decreasing", "sequential": "In order"},
    "attention": {"naive": "Naive", "positions_4d_mask": "Block-diagonal mask"},
    "timed": {"small": "A small random Llama", "chosen": "The chosen model"},
    "effort": {"quick": "Quick, about 15 s", "full": "Full, about a minute"},
    "neighbours": {"related": "Related neighbours", "shuffled": "Shuffled neighbours"},
    "recipes": {name: recipe.title for name, recipe in RECIPES.items()},
}


@dataclass(frozen=True)
class Settings:
    view: str = "pack"
    text: str = samples()["secret"].text
    file: str | None = None  # an upload, which takes the place of the text
    columns: str = ""
    paragraphs: bool = False
    chat: bool = False
    model: str | None = None  # None for the app's own
    own: holding.Checkpoint | None = None  # the visitor's checkpoint, once the Detector has loaded it
    capacity: int = samples()["secret"].capacity
    strategy: str = "optimal"
    row: int = 1
    attention: str = "naive"
    layer: str = ""  # blank for the one that reads other examples most
    head: str = ""
    timed: str = "small"
    effort: str = "full"
    neighbours: str = "related"
    seed: int = 0
    checkpoint: str = ""  # blank for the app's own
    uploads: tuple[str, ...] | None = None
    recipes: tuple[str, ...] = tuple(RECIPES)

    def chosen(self, hosting: Hosting) -> holding.Checkpoint:
        if self.own and self.model == self.own.name:
            return self.own
        if self.model in (None, hosting.model):
            return holding.default(hosting)
        require_choice("model", self.model, [hosting.model, *holding.OFFERED])
        return holding.Checkpoint(str(self.model), str(self.model))


def whole(what: str, value: Any, least: int, most: int) -> int:
    """A number box may hold anything, or nothing."""
    try:
        if float(value) == int(value) and least <= int(value) <= most:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise PackingError(f"The {what} must be a whole number from {least:,} to {most:,}.")
