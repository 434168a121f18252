"""Is a column that no field takes really an input, such as the `source` of a translation?

Without its input, a model learns to answer a question that it was never shown. So such a file is refused until the
columns are named. The first examples decide.
"""

import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.errors import Message, Remedy
from .columns import ANY_PAIR, UnknownColumns, is_prose, tidy
from .recognising import SourcedExample
from .schemas import FIELDS, SCHEMAS

_SAMPLE = 256  # examples
_ENOUGH_TO_VARY = 8
_NAMES_OF_INPUTS = {"source", "src", "source_text", "input", "context", "passage", "document", "article", "background"}
_WORDS = re.compile(r"[^\W\d_]\S* +[^\W\d_]|[^\x00-\u024f]{2}")  # two words, or a script that needs no spaces


class _Seen(NamedTuple):
    prompt: int  # these two are digests
    value: int
    is_in_words: bool
    is_prose: bool


@dataclass
class LeftOut:
    seen: dict[str, list[_Seen]] = field(default_factory=dict)  # for each column of text
    examples: int = 0
    columns: Collection[str] = ()  # these two are those of the last example
    schema: str = ""

    def add(self, example: SourcedExample, kept: Collection[str]) -> None:
        if self.has_seen_enough or not example.unused or not example.keys() & {"prompt", "messages"}:
            return
        self.examples += 1
        prompt, whole = example.get("prompt") or example.get("messages", [])[:-1], str(example)
        for name, value in example.unused.items():
            is_text = name in example.columns and isinstance(value, str) and value.strip()
            if is_text and tidy(name) not in map(tidy, kept):
                is_in_words = bool(_WORDS.search(value)) and repr(value)[1:-1] not in whole
                found = _Seen(_digest(prompt), _digest(value), is_in_words, is_in_words and is_prose(value))
                self.seen.setdefault(name, []).append(found)
        self.columns = [str(column) for column in example.columns]
        self.schema = example.schema

    @property
    def has_seen_enough(self) -> bool:
        return self.examples >= _SAMPLE

    def merge(self, later: "LeftOut") -> None:
        if later.examples and not self.has_seen_enough:
            self.examples, self.columns, self.schema = self.examples + later.examples, later.columns, later.schema
            for name, seen in later.seen.items():
                self.seen.setdefault(name, []).extend(seen)

    def require_none_is_an_input(self) -> None:
        for name in (name for name, seen in self.seen.items() if _is_an_input(name, seen)):
            used = next((each for each in self.columns if tidy(each) in FIELDS and each not in self.seen), "MY_COLUMN")
            places = [
                own
                for each in SCHEMAS
                if each.name == self.schema
                for own in ("context", "input")
                if own in each.optional
            ]
            in_the_prompt = {places[0]: name} if places else ANY_PAIR | {"context": name}
            message = Message(
                f"The column {name!r:.60} reads like a part of the prompt, but no field takes it",
                Remedy("columns", in_the_prompt, "To put it into the prompt"),
                Remedy("columns", {tidy(used): used}, "To leave it out"),
            )
            raise UnknownColumns(message, self.columns)


def _digest(value: object) -> int:
    """The same in every process, which `hash` is not."""
    return zlib.crc32(ascii(value).encode())


def _is_an_input(name: str, seen: list[_Seen]) -> bool:
    """Metadata repeats a few short values. An input is new in each example, and may be all that tells them apart."""
    prompts, values = len({each.prompt for each in seen}), len({each.value for each in seen})
    is_new_each_time = values > 0.8 * len(seen) and 2 * sum(each.is_in_words for each in seen) >= len(seen)
    if tidy(name) in _NAMES_OF_INPUTS:
        varies_enough = prompts < values or values >= _ENOUGH_TO_VARY
        return (is_new_each_time and varies_enough) or any(each.is_prose for each in seen)
    return is_new_each_time and prompts == 1 < values
