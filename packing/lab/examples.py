"""Text or a file -> examples -> tokens -> rows, all in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ..cli.column_names import parse_columns
from ..core.errors import PackingError
from ..core.labels import Feature
from ..dataset.origins import Origins, sides_of
from ..dataset.overflow import Tally
from ..dataset.rows import PackSettings, Rows
from ..dataset.source import Source, from_table
from ..examples.columns import UnknownColumns, tidy
from ..examples.formats import Options
from ..examples.reading import Examples, read_bytes, read_paste
from ..examples.tokenizing import Tokenizing
from ..measure.forecast import Forecast, Job
from ..measure.stats import Stats, chosen_in, forecast_for, stats_of
from ..planning import Plan
from ..planning.waste import WORTH_SHARING, usual_capacities

_ARGUMENTS = ("columns", "paragraphs", "encoding", "format", "sheet", "header_line")


class Reader(Options):
    """Reads pasted text, or the bytes of a file, with the options of `read_examples`."""

    parse_columns = staticmethod(parse_columns)

    @property
    def arguments(self) -> dict[str, Any]:
        """Of `read_examples`, where they are not its defaults."""
        return {name: getattr(self, name) for name in _ARGUMENTS if getattr(self, name) != getattr(Options(), name)}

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

    def padded_widths(self, job: Job) -> np.ndarray:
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

    def forecast(self, job: Job) -> Forecast:
        return forecast_for(self._source, job)

    def usual_capacities(self) -> list[int]:
        return usual_capacities(self.lengths.max())

    def stats(self, capacities: Sequence[int], job: Job, strategy: str, overflow: str) -> Stats:
        return stats_of(self._source, capacities, job, strategy, overflow)
