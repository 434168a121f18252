"""A visitor's text or file -> examples -> tokens."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from packing import PackingError
from packing.batch import Feature
from packing.dataset.origins import Origins
from packing.dataset.source import Source, from_table
from packing.examples.columns import UnknownColumns
from packing.examples.formats import Options
from packing.examples.reading import Examples, read_bytes, read_paste
from packing.examples.tokenizing import Tokenizing

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.holding import tokenizer_of
from ..server.hosting import MB, PASTE_CHARACTERS, TURNS, Hosting
from .settings import SOURCE, Settings

_PLAIN_CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
_BROKEN = "\ufffd"  # what part of a character decodes to
_READING = [threading.Lock() for _ in range(64)]
_LONGEST_CHARACTER = 8  # tokens; a token may end one character and begin the next


@dataclass(frozen=True, eq=False)
class Data:
    features: list[Feature]
    description: str
    notes: list[str]
    tokenizer: Any
    columns: Sequence[str]  # the source's own names
    sides: dict[int, str]  # "chosen" or "rejected", by the index of the example, for preference data
    origins: Origins
    numbers: list[int]  # of each example's record in the source, from 1; the two sides of a pair have the same
    options: dict[str, Any]  # of `tokenize`
    has_conversations: bool

    def title(self, index: int) -> str:
        return f"Example {self.numbers[index]}" + (f", {self.sides[index]}" if index in self.sides else "")

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(feature["input_ids"]) for feature in self.features])

    @cached_property
    def source(self) -> Source:
        """As the library's packer and its statistics take them."""
        columns = {name: [feature[name] for feature in self.features] for name in ("input_ids", "labels")}
        if self.sides:
            columns["chosen"] = [side == "chosen" for side in self.sides.values()]
        return replace(from_table(pa.table(columns), None, 0, {}), origins=self.origins)

    def text(self, ids: Iterable[int]) -> str:
        """The tokens read together, so that a character that takes several is whole."""
        size = len(self.tokenizer)
        return self.tokenizer.decode([int(each) for each in ids if each < size])

    def words(self, ids: Iterable[int]) -> list[str]:
        """Each token as text, or by its id if it is only part of a character."""
        ids = [int(each) for each in ids]
        known = {each: self.text([each])[:100] or _BROKEN for each in set(ids)}
        return [f"#{each}" if _BROKEN in known[each] else known[each] for each in ids]

    def captions(self, ids: list[int]) -> list[str]:
        """`words` for running text: the two tokens that make "日" are "日¹" and "日²"."""
        captions, start = self.words(ids), 0
        while start < len(ids):
            size = self._tokens_of_character(ids, start) if captions[start] == f"#{ids[start]}" else 1
            if size > 1:
                character = self.text(ids[start : start + size])
                captions[start : start + size] = [character + mark for mark in "¹²³⁴⁵⁶⁷⁸"[:size]]
            start += size
        return captions

    def _tokens_of_character(self, ids: list[int], start: int) -> int:
        sizes = range(2, min(_LONGEST_CHARACTER, len(ids) - start) + 1)
        return next((size for size in sizes if _BROKEN not in self.text(ids[start : start + size])), 1)


@dataclass(frozen=True)
class _Request:
    """Equal to another if both would give the same tokens."""

    identity: str
    checkpoint: Checkpoint
    settings: Settings = field(compare=False)


def data_of(settings: Settings, checkpoint: Checkpoint) -> Data:
    request = _Request(repr([getattr(settings, name) for name in SOURCE]), checkpoint, settings)
    is_large = settings.file and settings.file.id
    if not is_large:
        return _from_browser(request)
    with _READING[hash(request) % len(_READING)]:  # several panels ask at once, and one reading serves them all
        return _from_large_file(request)


def columns_of(settings: Settings, hosting: Hosting) -> Sequence[str]:
    """The source's column names, also where the visitor's choice of columns makes no example."""
    try:
        return _read(replace(settings, columns={}), hosting.data_bytes).columns
    except UnknownColumns as error:
        return error.columns
    except PackingError:
        return ()


def is_plain_text(settings: Settings, hosting: Hosting) -> bool:
    """Whether it is pasted sentences, which have no columns."""
    first_line = settings.text.strip().partition("\n")[0]
    is_a_sentence = settings.file is None and first_line.endswith((".", "?", "!"))
    return is_a_sentence and not columns_of(settings, hosting)


def _tokenised(request: _Request) -> Data:
    settings, checkpoint = request.settings, request.checkpoint
    examples = _read(settings, checkpoint.hosting.data_bytes)
    for number, example in enumerate(examples, 1):
        if len(example.get("messages", ())) > TURNS or len(str(example)) > 2 * PASTE_CHARACTERS:
            raise PackingError(f"Example {number} has over {TURNS} turns or a million characters. Split it.")
    tokenizer, notes = tokenizer_of(checkpoint), list(examples.notes)
    template = None if tokenizer.chat_template else _PLAIN_CHAT
    has_turns = settings.chat or any("messages" in each or isinstance(each.get("chosen"), list) for each in examples)
    if template and has_turns:
        notes.append(f"No chat template is loaded for {checkpoint.name}, so each turn is written as “role: text”.")
    answers = settings.choice("answers") or ("both" if examples.pairs else None)
    if answers == "both" and examples.pairs:
        notes.append("Each preference pair counts as two examples, as a preference loss needs both sides.")
    options: dict[str, Any] = {
        "chat": settings.chat or None,
        "chat_template": template,
        "per_turn": settings.per_turn or None,
        "answers": answers,
        "control_tokens": settings.choice("control_tokens") or None,
    }
    features: list[Feature] = []
    sides, numbers = {}, []
    try:
        for number, feature in Tokenizing(tokenizer, **options).numbered(examples, notes.append):
            if "chosen" in feature:
                sides[len(features)] = "chosen" if feature["chosen"] else "rejected"
            numbers.append(number)
            features.append({name: np.asarray(feature[name]) for name in ("input_ids", "labels")})
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's, which has no name to import and is no Exception
            raise
        raise PackingError(f"The tokenizer of {checkpoint.name} fails on this text. Choose another model.") from None
    if settings.per_turn and len(features) == len(examples) * (1 + bool(examples.pairs)):
        notes.append("“One example for each turn” changes nothing here: this chat template rewrites no earlier turn.")
    if empty := [number for number, feature in enumerate(features, 1) if not len(feature["input_ids"])]:
        raise PackingError(f"Example {empty[0]} has no tokens. Remove it.")
    if not features:
        raise PackingError("Every answer is labelled as bad, so there is nothing to train on.")
    origins = Origins.of([examples[number - 1] for number in numbers])
    description, columns = examples.description, examples.columns
    return Data(features, description, notes, tokenizer, columns, sides, origins, numbers, options, has_turns)


_from_browser = lru_cache(24)(_tokenised)
_from_large_file = lru_cache(3)(_tokenised)


def reading_options(settings: Settings) -> Options:
    named: dict[str, Any] = {name: getattr(settings, name).strip() or None for name in ("encoding", "format", "sheet")}
    header_line = settings.number_or_none("header_line")
    return Options(settings.columns, settings.paragraphs, header_line=header_line, **named)


def _read(settings: Settings, most_bytes: int) -> Examples:
    options = replace(reading_options(settings), max_bytes=most_bytes)
    if (file := settings.file) is None:
        if (size := len(settings.text)) > PASTE_CHARACTERS:
            raise PackingError(f"The box takes {PASTE_CHARACTERS:,} characters, and has {size:,}. Upload a file.")
        return read_paste(settings.text, options)
    if file.stored_size() > most_bytes:
        raise PackingError(f"{file.name} is over {most_bytes // MB} MB. Upload a part of it.")
    examples = read_bytes(file.read(), file.name, options)
    examples.description = f"{file.name}: {examples.description}"
    return examples
