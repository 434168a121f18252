"""Planning a source's rows, and making them as Arrow batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..core.errors import PackingError, Remedy, brief, count, require_choice
from ..core.labels import MASKS, PER_TOKEN, masked_labels
from ..core.segments import IGNORE, ramps
from ..planning.plan import Plan, flat_rows, plan_rows
from ..planning.sharing import PrefixTree, plan_sharing, row_token_limit
from .source import ExampleColumn, Numbers, Origins, Source

# Whatever the source has, so that any two packed datasets can be concatenated.
_TYPES = dict.fromkeys(("input_ids", "labels", "seq_lengths", "position_ids"), pa.int32())
_TYPES |= {"completion_mask": pa.int8(), "assistant_masks": pa.int8(), "loss_mask": pa.float32()}
_TOKENS_PER_BATCH = 1 << 21
_THREADS = 2  # that make batches, while the caller's thread writes them


@dataclass(frozen=True)
class PackSettings:
    """The options of `pack_dataset` that decide what the rows are."""

    capacity: int
    strategy: str = "optimal"
    seed: int | None = 0
    overflow: str = "error"
    share_prefixes: bool = False
    max_row_tokens: int | None = None
    keep_rows_without_targets: bool = False

    def __post_init__(self) -> None:
        """Refuse bad options before any work is done."""
        require_choice("overflow", self.overflow, OVERFLOWS)
        plan_rows([], self.capacity, self.strategy, self.seed)
        if self.share_prefixes:
            row_token_limit(self.capacity, self.strategy, self.max_row_tokens)
        elif self.max_row_tokens is not None:
            raise PackingError(
                "max_row_tokens limits rows that share prefixes. Leave it out.",
                Remedy("share_prefixes", True, "To share them"),
            )


class Rows:
    """The packed rows of one source. `tally` is brought up to date as they are planned and made."""

    def __init__(self, source: Source, settings: PackSettings, tally: Tally) -> None:
        self._source, self._settings, self._tally = source, settings, tally
        # A segment is an example, or the part of one that `overflow` leaves.
        self._example, self._start, self._length = fit(
            source.lengths, settings.capacity, settings.overflow, tally, source.origins
        )
        self.tokens = int(self._length.sum())
        self.plan = self._plan()
        self._kept = bytearray()  # for each row that has been made, whether it was written

        positions = pa.array(np.arange(self._length.max(initial=1), dtype=np.int32))
        self._positions = Numbers([positions], positions.type)
        types = {name: column.type for name, column in source.columns.items() if name != "attention_mask"}
        # Masks go into the labels as well, because Trainer drops columns that the model has no argument for.
        self._has_masks = any(name in types for name in MASKS)
        names = [*types, *["labels"] * self._has_masks, "seq_lengths", "position_ids"]
        types |= {name: _TYPES[name] for name in names if name in _TYPES}
        self.schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})

    def _plan(self) -> Plan:
        settings = self._settings
        if not settings.share_prefixes:
            self._tally.distinct_tokens += self.tokens
            return plan_rows(self._length, settings.capacity, settings.strategy, settings.seed)
        tree = self._source.prefix_tree(self._example, self._start, self._length, settings.seed)
        plan, distinct = plan_sharing(
            tree, settings.capacity, settings.strategy, settings.seed, settings.max_row_tokens
        )
        self._tally.distinct_tokens += distinct
        return plan

    def as_written(self) -> tuple[Plan, NDArray, NDArray, NDArray]:
        """The plan of the rows that `batches` gives, and the example, start and length of each segment in it.

        It makes every row, and so completes the tally.
        """
        deque(self.batches(), maxlen=0)
        rows = [row for row, is_kept in zip(self.plan, self._kept, strict=True) if is_kept]
        segments = np.sort(np.concatenate([np.zeros(0, int), *rows]))
        indices = np.searchsorted(segments, np.concatenate([np.zeros(0, int), *rows]))
        offsets = np.cumsum([0, *map(len, rows)])
        bound = max(self.plan.lower_bound - self._tally.rows_without_targets, min(len(rows), 1))
        plan = Plan((indices, offsets), None, self.plan.capacity, self._tally.distinct_tokens, bound)
        return plan, self._example[segments], self._start[segments], self._length[segments]

    def batches(self) -> Iterator[pa.RecordBatch]:
        step = max(1, _TOKENS_PER_BATCH * len(self.plan) // max(self.tokens, 1))
        with ThreadPoolExecutor(_THREADS) as threads:
            waiting: deque[Future[tuple[pa.RecordBatch, int, NDArray]]] = deque()
            for first in range(0, len(self.plan), step):
                waiting.append(threads.submit(self._batch, slice(first, first + step)))
                if len(waiting) > _THREADS:
                    yield self._counted(*waiting.popleft().result())
            for future in waiting:
                yield self._counted(*future.result())

    def _counted(self, batch: pa.RecordBatch, segments_without_targets: int, has_target: NDArray) -> pa.RecordBatch:
        """Update the tally, and leave out rows with no target: a batch of only such rows has a loss of 0 / 0."""
        tally = self._tally
        tally.without_targets += segments_without_targets
        self._kept += (has_target | self._settings.keep_rows_without_targets).tobytes()
        if not has_target.all() and not self._settings.keep_rows_without_targets:
            left_out = batch.filter(pa.array(~has_target))
            tally.leave_out_rows(left_out["seq_lengths"].to_pylist(), self._distinct_tokens(left_out))
            batch = batch.filter(pa.array(has_target))
        tally.rows += len(batch)
        return batch

    def _distinct_tokens(self, batch: pa.RecordBatch) -> int:
        if not self._settings.share_prefixes:
            return len(batch["input_ids"].flatten())
        rows = zip(batch["input_ids"].to_pylist(), batch["seq_lengths"].to_pylist(), strict=True)
        return sum(PrefixTree.of(np.split(ids, np.cumsum(lengths)[:-1])).distinct_tokens for ids, lengths in rows)

    def _batch(self, rows: slice) -> tuple[pa.RecordBatch, int, NDArray[np.bool_]]:
        """Some rows, how many of their segments have no target, and whether each row has one."""
        segments, widths = flat_rows(self.plan, rows)
        example = self._source.row_numbers(self._example[segments])
        start, length = self._start[segments], self._length[segments]
        values = {}
        for name, column in self._source.columns.items():
            if isinstance(column, ExampleColumn):
                values[name] = column.take(example)
            else:
                values[name] = column.gather(self._source.starts[name][example] + start, length)
        if "attention_mask" in values:  # all ones say nothing, and would make transformers ignore the boundaries
            _require_all_ones(np.asarray(values.pop("attention_mask")))
        if self._has_masks:
            arrays = {name: np.asarray(values[name]) for name in PER_TOKEN if name in values}
            values["labels"] = pa.array(masked_labels(arrays))
        values["seq_lengths"] = pa.array(length.astype(np.int32))
        values["position_ids"] = self._positions.gather(np.zeros_like(length), length)

        segment_offsets = np.append(0, np.cumsum(length))
        example_offsets = np.append(0, np.cumsum(widths)).astype(np.int32)
        token_offsets = segment_offsets[example_offsets].astype(np.int32)
        columns = []
        for name in self.schema.names:
            is_per_token = name in PER_TOKEN or name in self._source.starts
            offsets = token_offsets if is_per_token else example_offsets
            columns.append(pa.ListArray.from_arrays(offsets, _in_its_type(name, values[name])))
        has_target = _has_target(values.get("labels"), segment_offsets)
        row_has_target = np.logical_or.reduceat(has_target, example_offsets[:-1])
        return pa.RecordBatch.from_arrays(columns, schema=self.schema), int((~has_target).sum()), row_has_target


def _in_its_type(name: str, values: pa.Array) -> pa.Array:
    try:
        return values.cast(_TYPES[name]) if name in _TYPES else values
    except pa.ArrowInvalid as error:
        raise PackingError(f"{name} holds a number that it cannot have ({brief(error)}). Check the data.") from None


def _require_all_ones(mask: NDArray) -> None:
    if mask.max() > 1:
        raise PackingError("This dataset is packed already: its attention_mask numbers examples. Pack the originals.")
    if mask.min() < 1:
        raise PackingError("The examples are padded (attention_mask holds zeros). Tokenise without padding.")


def _has_target(labels: pa.Array | None, offsets: NDArray) -> NDArray[np.bool_]:
    """For each segment. Nothing predicts a segment's first token, so that one does not count."""
    if labels is None:
        return np.diff(offsets) > 1
    is_target = np.asarray(labels) != IGNORE
    is_target[offsets[:-1]] = False
    return np.logical_or.reduceat(is_target, offsets[:-1])


# Examples that do not fit a row, and the count of all that was cut or left out.


OVERFLOWS = ("error", "truncate", "split", "drop")


@dataclass
class Tally:
    examples: int = 0
    tokens: int = 0
    rows: int = 0
    packed_tokens: int = 0
    empty: int = 0  # examples, left out
    truncated: int = 0
    split: int = 0
    dropped: int = 0
    dropped_with_their_pairs: int = 0  # of those, the ones that fit, but whose pair has a side that does not
    without_targets: int = 0  # segments, kept
    rows_without_targets: int = 0  # left out
    tokens_without_targets: int = 0  # in those rows
    distinct_tokens: int = 0  # what counts against the capacity: `packed_tokens`, unless prefixes are shared

    def leave_out_rows(self, segment_lengths: list[list[int]], distinct_tokens: int) -> None:
        """Take rows with no target out of the counts of what was packed."""
        tokens = sum(map(sum, segment_lengths))
        self.rows_without_targets += len(segment_lengths)
        self.tokens_without_targets += tokens
        self.without_targets -= sum(map(len, segment_lengths))
        self.packed_tokens -= tokens
        self.distinct_tokens -= distinct_tokens

    def losses(self) -> str | None:
        """A sentence on everything that was cut, left out or has no target. None if there is nothing to say."""
        cut = count(self.tokens - self.packed_tokens - self.tokens_without_targets, "token")
        said = []
        if self.empty:
            said.append(f"left out {count(self.empty, 'empty example')}")
        if self.truncated:
            said.append(f"truncated {count(self.truncated, 'example')}, cutting {cut}")
        if self.dropped:
            said.append(f"dropped {count(self.dropped, 'example')} of {cut}")
        if self.dropped_with_their_pairs:
            said[-1] += f" ({self.dropped_with_their_pairs:,} of them fit, but a preference pair goes whole)"
        if self.split:
            said.append(f"split {count(self.split, 'example')}, whose later parts do not see the earlier ones")
        if self.without_targets:
            said.append(f"kept {count(self.without_targets, 'segment')} with no target to train on")
        if self.rows_without_targets:
            rows, tokens = count(self.rows_without_targets, "row"), count(self.tokens_without_targets, "token")
            said.append(f"left out {rows} of {tokens} with no target at all, as the loss of such a row is 0 / 0")
        return f"Of {count(self.examples, 'example')}, packing {'; '.join(said)}." if said else None


def fit(
    lengths: NDArray[np.integer], capacity: int, overflow: str, tally: Tally, origins: Origins | None = None
) -> tuple[NDArray, NDArray, NDArray]:
    """The segments to pack: which example each is from, where in it each starts, and its length."""
    over = np.flatnonzero(lengths > capacity)
    if overflow == "error" and len(over):
        place = f"index {tally.examples + over[0]}"
        if origins is not None and origins.numbers is not None:
            place = f"{origins.unit} {origins.numbers[over[0]]}"
        raise PackingError(
            f"The capacity of {capacity:,} tokens is too small for {count(len(over), 'example')}, the first at "
            f"{place} with {lengths[over[0]]:,}. Raise the capacity to {lengths.max():,}.",
            Remedy("overflow", when="To truncate, split or drop what is too long"),
        )
    empty = len(lengths) - int(np.count_nonzero(lengths))
    tally.examples += len(lengths)
    tally.tokens += int(lengths.sum())
    tally.empty += empty

    example: NDArray = np.arange(len(lengths), dtype=np.int32 if len(lengths) < 2**31 else np.int64)
    start: NDArray = np.broadcast_to(np.int64(0), len(lengths))  # takes no memory
    if overflow == "split" and len(over):
        tally.split += len(over)
        parts = -(-lengths // capacity)
        example, start = np.repeat(example, parts), ramps(parts) * capacity
        lengths = np.minimum(lengths[example] - start, capacity)
    elif empty or len(over):
        kept = lengths > 0
        if overflow == "drop":
            with_pairs = over if origins is None else origins.with_their_pairs(over)
            tally.dropped += len(with_pairs)
            tally.dropped_with_their_pairs += len(with_pairs) - len(over)
            over = with_pairs
            kept[over] = False
        else:
            tally.truncated += len(over)
        example, lengths = example[kept], np.minimum(lengths[kept], capacity)
        start = start[: len(example)]
    tally.packed_tokens += int(lengths.sum())
    return example, start, lengths
