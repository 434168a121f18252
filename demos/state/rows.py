"""A visitor's settings -> examples -> tokens -> plan -> the chosen row. Every view starts here."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from packing import PackingError, collate, plan_rows
from packing.errors import count, require_choice
from packing.examples.formats import Options
from packing.examples.reading import Examples, parse_columns, read_bytes, read_paste
from packing.examples.tokenizing import Tokenizing
from packing.planning import STRATEGIES, Plan
from packing.segments import Segments

from ..checkpoints import holding
from ..server.hosting import CAPACITY, MB, PASTE_CHARACTERS, TURNS, Hosting
from .settings import Settings, whole

Feature = dict[str, np.ndarray]
_PLAIN_CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


class OverCapacity(PackingError):
    def __init__(self, message: str, enough: int) -> None:
        super().__init__(message)
        self.enough = enough


@dataclass(frozen=True, eq=False)
class Data:
    features: list[Feature]
    description: str
    notes: list[str]
    tokenizer: Any

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(feature["input_ids"]) for feature in self.features])

    def words(self, ids: Iterable[int]) -> list[str]:
        """Each token as text, or by its id if it is only part of a character."""
        ids, size = [int(each) for each in ids], len(self.tokenizer)
        known = {each: self.tokenizer.decode([each])[:100] if each < size else "\ufffd" for each in set(ids)}
        return [f"#{each}" if "\ufffd" in known[each] else known[each] for each in ids]


@dataclass(frozen=True)
class Row:
    data: Data
    plan: Plan
    number: int  # from 1, as are the examples' numbers on the page
    features: list[Feature]

    @property
    def examples(self) -> list[int]:
        return (self.plan[self.number - 1][: len(self.features)] + 1).tolist()

    @cached_property
    def segments(self) -> Segments:
        return Segments([len(feature["input_ids"]) for feature in self.features])

    def to_dict(self) -> dict[str, Any]:
        batch = collate(self.features)
        lists = {name: batch[name][0].tolist() for name in ("input_ids", "labels", "position_ids", "seq_idx")}
        lists |= {"tokens": self.data.words(lists["input_ids"]), "cu_seqlens": batch["cu_seq_lens_q"].tolist()}
        return {"number": self.number, "examples": self.examples, **lists}


def data_of(settings: Settings, hosting: Hosting) -> Data:
    how = settings.columns or "", bool(settings.paragraphs), bool(settings.chat), settings.chosen(hosting)
    if settings.file:
        return _uploaded(str(settings.file), hosting.data_bytes, *how)
    text = settings.text or ""
    if len(text) > PASTE_CHARACTERS:
        raise PackingError(f"The box takes {PASTE_CHARACTERS:,} characters, and has {len(text):,}. Upload a file.")
    return _pasted(text, *how)


def capacity_of(settings: Settings) -> int:
    return whole("capacity", settings.capacity, 1, CAPACITY)


def row_of(settings: Settings, hosting: Hosting) -> Row:
    """A row past the last is the last, as an edit may leave fewer rows."""
    data = data_of(settings, hosting)
    require_choice("strategy", settings.strategy, STRATEGIES)
    plan = _plan(data.lengths.tobytes(), capacity_of(settings), settings.strategy)
    number = min(whole("row", settings.row, 1, 10**9), len(plan))
    return Row(data, plan, number, [data.features[index] for index in plan[number - 1]])


@lru_cache(16)
def _plan(packed_lengths: bytes, capacity: int, strategy: str) -> Plan:
    lengths = np.frombuffer(packed_lengths, np.int64)
    if len(over := np.flatnonzero(lengths > capacity)):
        others = f", as are {count(len(over) - 1, 'other')}" if len(over) > 1 else ""
        fix = f"Raise the capacity to {lengths.max():,}, or shorten" if lengths.max() <= CAPACITY else "Shorten"
        raise OverCapacity(
            f"Example {over[0] + 1} has {lengths[over[0]]:,} tokens and is over the capacity of {capacity:,}{others}. "
            f"{fix} what is too long.",
            1 << (int(lengths.max()) - 1).bit_length(),
        )
    return plan_rows(lengths, capacity, strategy, seed=None)  # unshuffled, so that rows stay put while one types


@lru_cache(24)
def _pasted(text: str, columns: str, paragraphs: bool, chat: bool, checkpoint: holding.Checkpoint) -> Data:
    return _tokenised(read_paste(text, Options(parse_columns([columns]), paragraphs)), chat, checkpoint)


@lru_cache(3)
def _uploaded(path: str, most: int, columns: str, paragraphs: bool, chat: bool, checkpoint: holding.Checkpoint) -> Data:
    file = Path(path)
    if file.stat().st_size > most:
        raise PackingError(f"{file.name} is over {most // MB} MB. Upload a part of it, or use `packing stats`.")
    examples = read_bytes(file.read_bytes(), file.name, Options(parse_columns([columns]), paragraphs, None, most))
    examples.description = f"{file.name}, in place of the text box. {examples.description}"
    return _tokenised(examples, chat, checkpoint)


def _tokenised(examples: Examples, chat: bool, checkpoint: holding.Checkpoint) -> Data:
    for number, example in enumerate(examples, 1):
        if len(example.get("messages", ())) > TURNS or len(str(example)) > 2 * PASTE_CHARACTERS:
            raise PackingError(f"Example {number} has over {TURNS} turns or a million characters. Split it.")
    tokenizer, notes = holding.tokenizer_of(checkpoint), list(examples.notes)
    template = None if tokenizer.chat_template else _PLAIN_CHAT
    if template and (chat or any("messages" in example for example in examples)):
        notes.append(f"No chat template is loaded for {checkpoint.name}, so each turn is written as “role: text”.")
    try:
        stream = Tokenizing(tokenizer, chat=chat, chat_template=template).run(examples, notes.append)
        features = [{name: np.asarray(feature[name]) for name in ("input_ids", "labels")} for feature in stream]
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's, which has no name to import and is no Exception
            raise
        raise PackingError(f"The tokenizer of {checkpoint.name} fails on this text. Choose another model.") from None
    if empty := [number for number, feature in enumerate(features, 1) if not len(feature["input_ids"])]:
        raise PackingError(f"Example {empty[0]} has no tokens. Remove it.")
    return Data(features, examples.description, notes, tokenizer)
