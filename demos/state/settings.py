"""What a visitor can set. The browser owns the settings, and sends them with each request.

A setting is declared once, with `setting`. Its control, its place in a link and what the browser does with it all
follow from that. `Settings` holds those that several views read, and a view adds its own in a subclass.
"""

import json
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal, Self

from pydantic import TypeAdapter

from packing.lab import Batching, PackingError, require_choice

from ..server.hosting import CAPACITY
from .samples import samples
from .uploads import Upload

_STAGES = ("source", "tokens", "plan", "row")  # from the visitor's text to the row on show


@dataclass(frozen=True)
class Setting:
    title: str  # on its control, and in the note on a result that was made with another value
    choices: Mapping[str, str] = field(default_factory=dict)  # value -> title
    between: tuple[int, int] | None = None  # the least and the most of a whole number
    decides: str | None = None  # the first of `_STAGES` that depends on it
    in_link: Literal["query", "fragment"] | None = "query"  # the fragment is for what the visitor wrote
    is_tied_to_the_row: bool = False  # it goes back to its default when the row changes
    unless_set: str | None = None  # while the setting of this name has a value, it is not tied to the row
    outlasts_lessons: bool = False  # a step does not reset it, and what is set in a lesson stays
    can_be_undone: bool = True  # where one looks is no part of one's work


def setting(default: Any, title: str, **about: Any) -> Any:
    """A field of `Settings`. `about` are the fields of `Setting`."""
    metadata = {"about": Setting(title, **about)}
    return field(default_factory=lambda: copy(default), metadata=metadata)


_FORMATS = {"": "Recognise it", "text": "Plain text", "jsonl": "JSON Lines", "json": "JSON", "csv": "CSV"}
_FORMATS |= {"tsv": "TSV", "parquet": "Parquet"}
_CONTROL_TOKENS = {"": "Text in conversations only", "text": "Always text", "tokens": "Always tokens"}
_ANSWERS = {"": "Automatic", "both": "Both", "chosen": "Chosen only", "rejected": "Rejected only"}
_STRATEGIES = {"optimal": "Optimal", "bfd": "Best-fit decreasing", "sequential": "In order"}
_OVERFLOWS = {"drop": "Drop", "truncate": "Truncate", "split": "Split"}
_TRAINERS = {"": "To suit the data", "sft": "SFT", "dpo": "DPO", "grpo": "GRPO", "loop": "A plain loop"}


@dataclass(frozen=True)
class Settings:
    """A number is typed `Any`, because its box may hold anything. `number` checks it where it is used."""

    text: str = setting(samples()["secret"].text, "Examples", decides="source", in_link="fragment")
    file: Upload | None = setting(None, "File", decides="source", in_link="fragment")  # takes the text's place
    format: str = setting("", "Format", choices=_FORMATS, decides="source")
    columns: dict[str, str] = setting({}, "Columns", decides="source", in_link="fragment")  # field -> column
    paragraphs: bool = setting(False, "Blank lines separate plain-text examples", decides="source")
    chat: bool = setting(False, "Put prompts through the chat template", decides="source")
    per_turn: bool = setting(False, "One example for each turn", decides="source")
    encoding: str = setting("", "Encoding", decides="source")
    sheet: str = setting("", "Sheet", decides="source")
    header_line: Any = setting(None, "Header's line", between=(0, 10**6), decides="source")
    control_tokens: str = setting("", "Typed control tokens", choices=_CONTROL_TOKENS, decides="source")
    answers: str = setting("", "Answers of pairs", choices=_ANSWERS, decides="source")  # blank takes both of a pair

    model: str = setting("", "Your model", decides="tokens")  # blank for the app's default
    model_files: tuple[Upload, ...] = setting((), "Your model's files", decides="tokens", in_link=None)
    # Of a folder, as the browser last heard of it. Its results are keyed by this too. Other callers leave it None.
    model_version: str | None = setting(
        None, "Your model's folder", decides="tokens", in_link=None, can_be_undone=False
    )
    trainer: str = setting("", "Trainer", choices=_TRAINERS, decides="tokens")  # only DPO takes rejected answers

    capacity: Any = setting(samples()["secret"].capacity, "Capacity", between=(1, CAPACITY), decides="plan")
    strategy: str = setting("optimal", "Strategy", choices=_STRATEGIES, decides="plan")
    overflow: str = setting("drop", "Too long", choices=_OVERFLOWS, decides="plan")
    share_prefixes: bool = setting(False, "Share prefixes, in Pack")
    row: Any = setting(1, "Row", between=(1, 10**9), decides="row")
    # None for the most telling.
    token: Any = setting(None, "Token", between=(0, CAPACITY), is_tied_to_the_row=True, can_be_undone=False)

    batch_size: Any = setting(8, "Batch size", between=(1, 256))
    accumulation: Any = setting(1, "Accumulation", between=(1, 256))
    pass_capacity: Any = setting(None, "Capacity of a pass", between=(1, 10**7))  # None for one that suits

    @classmethod
    @cache
    def declared(cls) -> dict[str, Setting]:
        return {each.name: each.metadata["about"] for each in fields(cls)}

    @classmethod
    @cache
    def _validator(cls) -> TypeAdapter:
        return TypeAdapter(cls)

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            return cls._validator().validate_python(json.loads(text))
        except (ValueError, RecursionError):
            raise PackingError("The settings cannot be read. Reload the page, or use “Forget my work”.") from None

    def choice(self, name: str) -> str:
        """The value of a setting that has a list of choices, checked against it."""
        require_choice(name, getattr(self, name), self.declared()[name].choices)
        return getattr(self, name)

    def number(self, name: str) -> int:
        return whole_number(getattr(self, name), self.declared()[name])

    def number_or_none(self, name: str) -> int | None:
        return None if getattr(self, name) in (None, "") else self.number(name)

    @property
    def job(self) -> Batching:
        return Batching(self.number("batch_size"), self.number("accumulation"))


def whole_number(value: Any, about: Setting) -> int:
    assert about.between
    least, most = about.between
    try:
        if float(value) == int(value) and least <= int(value) <= most:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise PackingError(f"The {about.title.lower()} must be a whole number from {least:,} to {most:,}.")


def _deciding(stage: str) -> tuple[str, ...]:
    stages = _STAGES[: _STAGES.index(stage) + 1]
    return tuple(name for name, about in Settings.declared().items() if about.decides in stages)


SOURCE, TOKENS, PLAN, ROW = map(_deciding, _STAGES)
MODEL = ("model", "model_files", "model_version")
JOB = ("batch_size", "accumulation", "pass_capacity")
