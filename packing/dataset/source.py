"""The examples to pack, as columns that can be read in any order. Bad tables are refused here."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..core.errors import PackingError
from ..core.labels import PER_TOKEN
from ..planning.prefixes import PrefixTree
from .columns import ExampleColumn, TokenColumn, is_list, list_lengths, token_column
from .origins import Origins


@dataclass
class Source:
    lengths: NDArray[np.integer]  # the tokens of each example
    columns: dict[str, TokenColumn | ExampleColumn]
    starts: dict[str, NDArray[np.integer]]  # for each token column, where each example's values start
    rows: NDArray[np.integer] | None = None  # each example's row in the columns; None if they are in order
    origins: Origins | None = None

    def row_numbers(self, examples: NDArray) -> NDArray:
        return examples if self.rows is None else self.rows[examples]

    def tokens_of(self, example: int, column: str = "input_ids") -> NDArray:
        start = self.starts[column][self.row_numbers(np.array([example]))]
        return np.asarray(cast(TokenColumn, self.columns[column]).gather(start, self.lengths[[example]]))

    def prefix_tree(self, examples: NDArray, start: NDArray | int, lengths: NDArray, seed: int | None) -> PrefixTree:
        """The tree of some segments: which example each is from, where in it each starts, and its length."""
        ids = cast(TokenColumn, self.columns["input_ids"])
        starts = self.starts["input_ids"][self.row_numbers(examples)].astype(np.int64) + start
        return PrefixTree.build(lambda *runs: np.asarray(ids.gather(*runs)), starts, lengths, seed)


def starts_of(lengths: NDArray[np.integer]) -> NDArray[np.integer]:
    starts: NDArray[np.integer] = np.zeros(len(lengths), np.uint32 if lengths.sum() < 2**32 else np.int64)
    starts[1:] = lengths[:-1]
    return np.cumsum(starts, out=starts)


def from_table(table: pa.Table, rows: NDArray | None, first_index: int, is_per_token: dict[str, bool]) -> Source:
    """`rows` chooses among the table's rows, and `first_index` is what errors call the first of them.

    A list column is per token if its lengths are those of `input_ids`. `is_per_token` remembers that from one
    part of a stream to the next, and is updated.
    """
    _require_token_ids(table)
    chosen = slice(None) if rows is None else rows
    all_lengths = list_lengths(table["input_ids"])
    source = Source(all_lengths[chosen], {}, {}, rows)
    token_starts = starts_of(all_lengths)
    for name in table.column_names:
        column = table[name]
        if name in PER_TOKEN and pa.types.is_null(column.type):
            continue
        stored = all_lengths if name == "input_ids" else list_lengths(column) if is_list(column.type) else None
        # Where datasets were joined, the examples of one may lack the labels or a mask of another.
        is_missing = column.is_null().to_numpy() if name in PER_TOKEN[1:] and column.null_count else None
        own_lengths = stored if stored is None or is_missing is None else np.where(is_missing, all_lengths, stored)
        matches = own_lengths is not None and np.array_equal(own_lengths[chosen], source.lengths)
        if not is_per_token.setdefault(name, matches or name in PER_TOKEN):
            source.columns[name] = ExampleColumn(column)
            continue
        if stored is None or own_lengths is None or not matches:
            index = 0 if own_lengths is None else int((own_lengths[chosen] != source.lengths).argmax())
            raise PackingError(
                f"The example at index {first_index + index} does not have one value of {name!r} for each of its "
                "input_ids. Make their lengths match."
            )
        if name in PER_TOKEN:
            _require_whole_numbers(name, column)
        if name == "position_ids":  # they are made anew
            _require_unpacked(column)
            continue
        source.columns[name] = token_column(column)
        source.starts[name] = token_starts if np.array_equal(stored, all_lengths) else starts_of(stored)
        if is_missing is not None:
            default = token_column(table["input_ids"]) if name == "labels" else None
            source.columns[name] = _Filled(token_column(column), starts_of(stored), is_missing, token_starts, default)
            source.starts[name] = token_starts
    if "chosen" in table.column_names and pa.types.is_boolean(table["chosen"].type):
        source.origins = Origins.of_sides(table["chosen"].fill_null(True).to_numpy()[chosen])
    return source


@dataclass
class _Filled:
    """Labels or a mask that some examples lack. All of their tokens are targets. Its starts are those of the tokens."""

    stored: TokenColumn
    stored_starts: NDArray[np.integer]
    is_missing: NDArray[np.bool_]
    token_starts: NDArray[np.integer]
    default: TokenColumn | None  # None for ones
    type: pa.DataType = field(init=False)

    def __post_init__(self) -> None:
        self.type = self.stored.type if self.default is None else pa.int64()

    def gather(self, starts: NDArray, lengths: NDArray) -> pa.Array:
        rows = np.searchsorted(self.token_starts, starts, "right") - 1
        is_stored, own_starts = ~self.is_missing[rows], self.stored_starts[rows] + (starts - self.token_starts[rows])
        values = np.ones(lengths.sum(), self.type.to_pandas_dtype())
        if self.default is not None:
            values[:] = self.default.gather(starts, lengths)
        if is_stored.any():
            values[np.repeat(is_stored, lengths)] = self.stored.gather(own_starts[is_stored], lengths[is_stored])
        return pa.array(values)


def _require_token_ids(table: pa.Table) -> None:
    if "seq_lengths" in table.column_names:
        raise PackingError("This dataset is packed already: it has seq_lengths. Pack the original examples.")
    if "input_ids" not in table.column_names or not is_list(table["input_ids"].type):
        raise PackingError(
            f"The dataset needs a column input_ids of token lists, and has: {', '.join(table.column_names)}. "
            "Tokenise it first: datasets.Dataset.from_list(packing.tokenize(examples, tokenizer))."
        )
    _require_whole_numbers("input_ids", table["input_ids"])


def _require_whole_numbers(name: str, column: pa.ChunkedArray) -> None:
    kind = column.type.value_type
    if is_list(kind):
        raise PackingError(
            f"Each example's {name} is a list of lists. Tokenise without return_tensors, or remove the batch axis."
        )
    is_mask = name not in ("input_ids", "labels")
    if not (pa.types.is_integer(kind) or pa.types.is_null(kind) or is_mask):
        raise PackingError(f"{name} must hold whole numbers, but holds {kind}. Cast the column to integers.")
    if any(chunk.flatten().null_count for chunk in column.iterchunks()):
        raise PackingError(f"{name} holds a None. Give every token a number; in labels, -100 means no loss.")


def _require_unpacked(positions: pa.ChunkedArray) -> None:
    for chunk in positions.iterchunks():
        if len(values := chunk.flatten()) and pc.sum(pc.equal(values, 0)).as_py() > len(chunk):
            raise PackingError("This dataset is packed already: its position_ids restart. Pack the original examples.")
