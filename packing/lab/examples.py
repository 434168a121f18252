"""Text or a file -> examples -> tokens -> rows, all in memory."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..core.errors import PackingError
from ..core.labels import Feature
from ..dataset.rows import PackSettings, Rows, Tally
from ..dataset.source import Origins, Source, from_table, sides_of
from ..examples.columns import UnknownColumns, tidy
from ..examples.formats import ReadOptions
from ..examples.reading import Examples, read_bytes, read_paste
from ..examples.recognising import parse_columns
from ..examples.tokenizing import Tokenizing
from ..measure.forecast import (
    WORTH_SHARING,
    Batching,
    Forecast,
    Stats,
    chosen_in,
    forecast_for,
    stats_of,
    usual_capacities,
)
from ..planning.plan import Plan

_ARGUMENTS = ("columns", "paragraphs", "encoding", "format", "sheet", "header_line")


class Reader(ReadOptions):
    """Reads pasted text, or the bytes of a file, with the options of `read_examples`."""

    parse_columns = staticmethod(parse_columns)

    @property
    def arguments(self) -> dict[str, Any]:
        """Of `read_examples`, where they are not its defaults."""
        return {name: getattr(self, name) for name in _ARGUMENTS if getattr(self, name) != getattr(ReadOptions(), name)}

    def read(self, content: str | bytes, name: str = "") -> Examples:
        return read_paste(content, self) if isinstance(content, str) else read_bytes(content, name, self)

    def columns_in(self, content: str | bytes, name: str = "") -> Sequence[str]:
        """The source's column names, also where they make no example."""
        try:
            return replace(self, columns=None).read(content, name).columns
        except UnknownColumns as error:
            return error.columns
        except PackingError:
            return ()

    @staticmethod
    def only_among(picked: Mapping[str, str], columns: Sequence[str]) -> dict[str, str]:
        return {field: column for field, column in picked.items() if tidy(column) in map(tidy, columns)}


@dataclass(frozen=True)
class Packed:
    """The plan, and the segments that it indexes: whole examples, or what is kept of those that are too long."""

    plan: Plan
    examples: np.ndarray  # for each segment, the index of its example
    starts: np.ndarray  # where in the example it starts
    lengths: np.ndarray
    left_out: str | None  # a sentence on what was dropped or cut
    distinct_tokens: int  # in all rows together; fewer than the tokens only if prefixes are shared
    records: np.ndarray  # for each segment, the number of its record in the source
    sides: int  # 2 if the segments are preference pairs

    @property
    def is_worth_sharing(self) -> bool:
        return self.lengths.sum() >= WORTH_SHARING * self.distinct_tokens

    def padded_widths(self, job: Batching) -> np.ndarray:
        """Each segment's slots, if it were padded to the longest of its batch in this job."""
        return job.padded_widths(self.lengths, self.sides)

    def feature(self, tokenised: "Tokenised", segment: int) -> Feature:
        kept = slice(self.starts[segment], self.starts[segment] + self.lengths[segment])
        return {name: values[kept] for name, values in tokenised.features[self.examples[segment]].items()}

    def numbers(self, row: np.ndarray) -> list[int]:
        """The examples in a row of the plan, numbered as in their source."""
        return self.records[row].tolist()


@dataclass(frozen=True, eq=False)
class Tokenised:
    features: list[Feature]
    notes: list[str]
    sides: dict[int, str]  # "chosen" or "rejected", by the index of the example, for preference data
    numbers: list[int]  # of each example's record in the source, from 1; the two sides of a pair have the same
    origins: Origins

    @staticmethod
    def of(examples: Sequence[Any], tokenizer: Any, **options: Any) -> "Tokenised":
        """`options` are those of `tokenize`."""
        features: list[Feature] = []
        sides, numbers, notes = {}, [], list[str]()
        for number, feature in Tokenizing(tokenizer, **options).numbered(examples, notes.append):
            if not len(feature["input_ids"]):
                raise PackingError(f"Example {number} has no tokens. Remove it.")
            if "chosen" in feature:
                sides[len(features)] = "chosen" if feature["chosen"] else "rejected"
            numbers.append(number)
            features.append({name: np.asarray(feature[name]) for name in ("input_ids", "labels")})
        if not features:
            raise PackingError("Every answer is labelled as bad, so there is nothing to train on.")
        return Tokenised(features, notes, sides, numbers, Origins.of([examples[number - 1] for number in numbers]))

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(feature["input_ids"]) for feature in self.features])

    @cached_property
    def has_pairs(self) -> bool:
        """Whether it holds both sides of preference pairs, and nothing else."""
        return sides_of(chosen_in(self._source)) == 2

    @cached_property
    def _source(self) -> Source:
        columns = {name: [feature[name] for feature in self.features] for name in ("input_ids", "labels")}
        if self.sides:
            columns["chosen"] = [side == "chosen" for side in self.sides.values()]
        return replace(from_table(pa.table(columns), None, 0, {}), origins=self.origins)

    def packed(self, capacity: int, strategy: str, overflow: str, share_prefixes: bool) -> Packed:
        """Just what `packing pack --seed none` writes."""
        settings, tally = PackSettings(capacity, strategy, None, overflow, share_prefixes), Tally()
        plan, examples, starts, lengths = Rows(self._source, settings, tally).as_written()
        records, sides = np.array(self.numbers)[examples], sides_of(chosen_in(self._source)[examples])
        return Packed(plan, examples, starts, lengths, tally.losses(), tally.distinct_tokens, records, sides)

    def forecast(self, job: Batching) -> Forecast:
        return forecast_for(self._source, job)

    def usual_capacities(self) -> list[int]:
        return usual_capacities(self.lengths.max())

    def stats(self, capacities: Sequence[int], job: Batching, strategy: str, overflow: str) -> Stats:
        return stats_of(self._source, capacities, job, strategy, overflow)


_BROKEN = "\ufffd"  # what part of a character decodes to
_LONGEST_CHARACTER = 8  # tokens; a token may end one character and begin the next
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # as byte-level BPE spells them


@dataclass(frozen=True, eq=False)
class TokenTable:
    """Its names are those of a tokenizer, so that the detector can take it for one."""

    pieces: list[bytes]  # in UTF-8, by id
    eos_token_id: int | None
    has_chat_template: bool

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenTable":
        """Each token is decoded after another, because at the start of a text some lose their leading space."""
        anchor = tokenizer("a", add_special_tokens=False)["input_ids"][-1]
        lists = [[anchor], *([anchor, token] for token in range(len(tokenizer)))]
        backend = getattr(tokenizer, "backend_tokenizer", None)
        start, *texts = backend.decode_batch(lists, False) if backend else tokenizer.batch_decode(lists)
        pieces = [_as_bytes(text.removeprefix(start), token, tokenizer) for token, text in enumerate(texts)]
        return cls(pieces, tokenizer.eos_token_id, bool(tokenizer.chat_template))

    def decode(self, ids: Iterable[int]) -> str:
        """The tokens read together, so that a character that takes several is whole."""
        return b"".join(self.pieces[token] for token in ids if token < len(self.pieces)).decode(errors="replace")

    def words(self, ids: Iterable[int]) -> list[str]:
        """Each token as text, or by its id if it is only part of a character."""
        texts = ((token, self.decode([token])[:100] or _BROKEN) for token in ids)
        return [f"#{token}" if _BROKEN in text else text for token, text in texts]

    def captions(self, ids: list[int]) -> list[str]:
        """`words` for running text: the two tokens that make "日" are "日¹" and "日²"."""
        captions, start = self.words(ids), 0
        while start < len(ids):
            size = self._tokens_of_character(ids, start) if captions[start] == f"#{ids[start]}" else 1
            if size > 1:
                character = self.decode(ids[start : start + size])
                captions[start : start + size] = [character + mark for mark in "¹²³⁴⁵⁶⁷⁸"[:size]]
            start += size
        return captions

    def _tokens_of_character(self, ids: list[int], start: int) -> int:
        sizes = range(2, min(_LONGEST_CHARACTER, len(ids) - start) + 1)
        return next((size for size in sizes if _BROKEN not in self.decode(ids[start : start + size])), 1)


def _as_bytes(text: str, token: int, tokenizer: Any) -> bytes:
    """Decoding has lost the bytes of a part of a character, but the token's name has them."""
    if _BROKEN in text:
        name = tokenizer.convert_ids_to_tokens(token) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if _BYTE_OF.keys() >= set(name):
            return bytes(map(_BYTE_OF.__getitem__, name))
    return text.encode()
