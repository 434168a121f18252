"""Everything that a visitor can set. The browser owns the settings, and sends them with each request."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from packing import PackingError
from packing.errors import require_choice
from packing.measure.forecast import Job
from packing.recipes import RECIPES

from .samples import samples
from .uploads import Upload

OWN = "own"  # as the model: the checkpoint that the visitor took over from the Detector

# Which settings decide what. Each group adds to the one before.
SOURCE = (
    "text",
    "file",
    "format",
    "columns",
    "paragraphs",
    "chat",
    "per_turn",
    "encoding",
    "sheet",
    "header_line",
    "control_tokens",
    "answers",
)
TOKENS = (*SOURCE, "model", "own_checkpoint", "own_uploads", "own_saved")
PLAN = (*TOKENS, "capacity", "strategy", "overflow")
ROW = (*PLAN, "row")
JOB = ("batch_size", "accumulation")

CHOICES = {
    "view": {name: name.title() for name in ("pack", "leak", "speed", "train", "stats", "detector")}
    | {"home": "Take it home", "summary": "Summary"},
    "part": {"leak": "Five ways to pack", "editor": "Break it yourself", "attention": "Where it comes through"},
    "format": {"": "Recognise it", "text": "Plain text", "jsonl": "JSON Lines", "json": "JSON", "csv": "CSV"}
    | {"tsv": "TSV", "parquet": "Parquet"},
    "control_tokens": {"": "Text in conversations only", "text": "Always text", "tokens": "Always tokens"},
    "answers": {"": "Automatic", "both": "Both", "chosen": "Chosen only", "rejected": "Rejected only"},
    "strategy": {"optimal": "Optimal", "bfd": "Best-fit decreasing", "sequential": "In order"},
    "overflow": {"drop": "Drop", "truncate": "Truncate", "split": "Split"},
    "attention": {"naive": "Naive", "positions_4d_mask": "Block-diagonal mask"},
    "challenge": {"": "None", "banana": "Make it say “banana”", "mend": "Mend a broken mask"},
    "timed": {"small": "A small random Llama", "chosen": "The chosen model"},
    "raced": {"rows": "All ways to fill rows", "masks": "Only the masks", "job": "My batch size and accumulation"}
    | {"curve": "Ever longer rows"},
    "trainer": {"": "To suit the data", "sft": "SFT", "dpo": "DPO", "grpo": "GRPO", "loop": "A plain loop"},
    "effort": {"quick": "Quick, about 15 s", "full": "Full, up to a minute"},
    "neighbours": {"related": "Related neighbours", "shuffled": "Shuffled neighbours"},
    "checked": {"named": "A named checkpoint", "uploaded": "Uploaded files"},
    "recipes": {name: recipe.title for name, recipe in RECIPES.items()},
}


@dataclass(frozen=True)
class Settings:
    """A number is typed `Any`, because its box may hold anything. `whole` checks it where it is used."""

    view: str = "pack"
    part: str = "leak"  # of the Leak view

    text: str = samples()["secret"].text
    file: Upload | None = None  # takes the place of the text
    format: str = ""  # blank to recognise it
    columns: dict[str, str] = field(default_factory=dict)  # field -> column
    paragraphs: bool = False
    chat: bool = False
    per_turn: bool = False
    encoding: str = ""  # these five are blank for the library's default
    sheet: str = ""
    header_line: Any = None
    control_tokens: str = ""
    answers: str = ""  # but blank takes both sides of preference pairs

    model: str = ""  # blank for the app's default
    own_checkpoint: str = ""
    own_uploads: tuple[Upload, ...] = ()
    own_saved: float = 0.0  # when its folder was saved, so that no result of earlier weights is taken for the present

    capacity: Any = samples()["secret"].capacity  # None to fit the examples
    strategy: str = "optimal"
    overflow: str = "drop"
    share_prefixes: bool = False
    row: Any = 1

    token: Any = None  # its place in the whole row; None for the one that shows a leak best
    attention: str = "naive"
    layer: Any = None  # None for the highest in the ranking
    head: Any = None

    flips: str = ""  # the cells of the mask that the visitor switched, as "line.column" with "_" between
    shifts: tuple[int, ...] = ()  # by how many tokens the visitor moved each boundary
    reset_positions: bool = True
    boundary_labels: bool = True
    challenge: str = ""

    batch_size: Any = 8
    accumulation: Any = 1
    trainer: str = ""

    raced: str = "rows"
    timed: str = "small"
    effort: str = "full"
    timings: Upload | None = None  # of `packing-lab gpu` or `packing bench`
    neighbours: str = "related"
    seed: Any = 0

    checked: str = "named"
    checkpoint: str = ""  # blank for the app's default
    uploads: tuple[Upload, ...] = ()
    recipes: tuple[str, ...] = tuple(RECIPES)
    report: Upload | None = None  # of `packing check`

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        try:
            return _VALIDATOR.validate_python(json.loads(text))
        except (ValueError, RecursionError):
            raise PackingError("The settings cannot be read. Reload the page, or use “Forget my work”.") from None

    def choice(self, name: str) -> str:
        """The value of a setting that has a list of choices, checked against it."""
        require_choice(name, getattr(self, name), CHOICES[name])
        return getattr(self, name)


_VALIDATOR = TypeAdapter(Settings)


def job_of(settings: Settings) -> Job:
    return Job(whole("batch size", settings.batch_size, 1, 256), whole("accumulation", settings.accumulation, 1, 256))


def whole(what: str, value: Any, least: int, most: int) -> int:
    try:
        if float(value) == int(value) and least <= int(value) <= most:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise PackingError(f"The {what} must be a whole number from {least:,} to {most:,}.")


def whole_or_none(what: str, value: Any, least: int, most: int) -> int | None:
    return None if value in (None, "") else whole(what, value, least, most)
