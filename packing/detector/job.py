"""The job under test: a model, a collator, and the code that calls the model.

A call of `check`, a Trainer and a plain loop all become a `Job`, and the rest of the detector knows only that.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..core.batch import Batch
from ..core.errors import count
from ..core.segments import IGNORE
from ..models import sharding
from ..models.anatomy import Vocabulary, model_inside
from ..models.experiments import reseed
from .locate import BatchTargets, locate
from .probes import Probes, probes_from_rows
from .rows import (
    BOUNDARY_COLUMNS,
    Case,
    DatasetRow,
    DatasetSample,
    RowReader,
    TokenisedExample,
    is_tokenised,
    rows_of_batch,
    spans_in,
)

Collator = Callable[[list[Any]], Any]
# Runs a batch, and hands the output or the loss to the function that stands for the backward pass.
TrainStep = Callable[[Batch, Callable[[Any], None]], None]


@dataclass(frozen=True)
class Job:
    """How to make a batch of some rows, and how to run a training step on it."""

    model: Any
    collate: Collator
    step: TrainStep
    vocabulary: Vocabulary
    longest_row: int | None = None  # in tokens, if it is known to take no longer one
    equal_examples: bool = False  # its loss is meant to weigh examples equally
    has_labels: bool = True  # false if its loss is not about next tokens, as in DPO
    upcast: bool = True  # it is run in fp32, whatever its own precision
    only_small_gradients: bool = False  # those of norms and biases, which are quick to compute

    @classmethod
    def of(
        cls,
        given: Any,
        collate: Collator,
        forward: Callable[[Any, Batch], Any],
        eos: int | None = None,
        tokenizer: Any = None,
    ) -> "Job":
        model = model_inside(given)
        vocabulary = Vocabulary(model, getattr(collate, "tokenizer", tokenizer), eos)
        return cls(model, collate, lambda batch, backward: backward(forward(given, batch)), vocabulary)

    def batch(self, rows: list[DatasetRow]) -> Any:
        reseed(self.model, 0)
        return self.collate([copy.deepcopy(row.columns) for row in rows])


def call_model(model: Any, batch: Batch) -> Any:
    return model(**batch)


# What a row does not say, the collator shows when it gets that row alone: its tokens, its labels, an added BOS or EOS.


def read_row(job: Job, reader: RowReader, columns: Any) -> DatasetRow:
    """A row that holds text has no tokens yet, so the collator is asked for them."""
    if is_tokenised(columns):
        return reader.read(columns)
    return DatasetRow(columns, Case("", read_batch(reader, job.batch([DatasetRow(columns, [])]))).examples)


def read_batch(reader: RowReader, batch: Any) -> list[DatasetRow]:
    return list(map(replace(reader, labels_of=None, width=None).read, rows_of_batch(batch, reader.inputs)))


def as_labelled_alone(job: Job, columns: Any, example: TokenisedExample) -> TokenisedExample:
    """The example with the labels that the collator gives it alone, as it may mask a prompt.

    The EOS that ends an answer stays a target whatever the collator says, so that masking it is found.
    """
    batch = job.batch([DatasetRow(columns, [example])])
    found = locate(batch, [example])
    given, slots = BatchTargets(batch, found, [example]).given, found.slots[0]
    if given is None or (slots[:-1] < 0).any():
        return example
    is_target = np.append(False, given[slots[:-1]] != IGNORE)
    is_target[1:] |= (np.array(example.ids[1:]) == job.vocabulary.eos) & is_target[:-1]
    return replace(example, labels=tuple(np.where(is_target, example.ids, IGNORE).tolist()))


def with_additions(job: Job, rows: list[DatasetRow]) -> tuple[list[DatasetRow], list[str]]:
    """The rows, with any BOS or EOS that the collator adds made a part of their examples, and a note on that."""
    completed, notes = {row: row for row in rows}, list[str]()
    for row in completed:
        if len(row.examples) != 1 or row.spans is None or row.examples[0].extras:
            continue
        with suppress(Exception):  # a collator may refuse a single example
            example, before, after = _alone(job, row)
            longer = row.resized(row.tokens + 1) if before and row.can_be_resized else None
            if longer and _alone(job, longer)[1] != before:  # what changes with the length is padding
                example, before, after = _alone(job, row, is_padded_before=True)
            if before or after:
                completed[row] = replace(row, examples=[example])
                notes = notes or [_note(before, after, job.vocabulary)]
    return [completed[row] for row in rows], notes


def _alone(job: Job, row: DatasetRow, is_padded_before: bool = False) -> tuple[TokenisedExample, list[int], list[int]]:
    """The example in a batch of its own, and the tokens that are new before it and after it."""
    [example], batch = row.examples, job.batch([row])
    found = locate(batch, [example])
    [slots], ids = found.slots, found.ids.ravel()
    if len(found.intact(0)) < len(example):
        return example, [], []
    targets = BatchTargets(batch, found, [example]).given  # what each slot is to predict
    if targets is None:
        targets = np.append(ids[1:], IGNORE)
    marks = {"input_ids": batch[found.key], **{name: batch.get(name) for name in BOUNDARY_COLUMNS}}
    own = next(span for span in spans_in(marks) if slots[0] in span)

    before = own[own < slots[0]]
    after, slot = [], slots[-1]
    while slot in own and targets[slot] != IGNORE:
        # Shifted labels, or a mask that takes EOS for padding, leave the last token only as a label.
        is_an_input = slot + 1 in own and ids[slot + 1] == targets[slot]
        if is_an_input or targets[slot] == job.vocabulary.eos:
            after.append(int(targets[slot]))
        slot = slot + 1 if is_an_input else -1

    # A token that goes on repeating itself is padding.
    is_padded_before |= len(before) > 1 and bool(ids[before[0]] == ids[before[1]])
    before = before[:0] if is_padded_before else before
    after = [] if len(after) > 1 and after[-1] == after[-2] else after
    labels = [IGNORE, *targets[before].tolist()] if len(before) else example.labels[:1]
    whole = TokenisedExample((*ids[before].tolist(), *example.ids, *after), (*labels, *example.labels[1:], *after))
    return whole, ids[before].tolist(), after


def _note(before: list[int], after: list[int], vocabulary: Vocabulary) -> str:
    def named(tokens: list[int]) -> str:
        special: dict[tuple, str] = {(vocabulary.bos,): "a BOS", (vocabulary.eos,): "an EOS"}
        return special.get(tuple(tokens), f"{count(len(tokens), 'token')} ({', '.join(map(str, tokens)):.60})")

    added = [f"{named(tokens)} {where}" for tokens, where in ((before, "before"), (after, "after")) if tokens]
    return f"The collator adds {' and '.join(added)} an example, so each was judged with that."


# From a job's loader to its probes.


IN_THIS_PROCESS = {
    "num_workers": 0,
    "persistent_workers": False,
    "pin_memory": False,
    "timeout": 0,
    "prefetch_factor": None,
}


@dataclass(frozen=True)
class LoadedBatch:
    rows: list[Any]  # whole, with the columns that the trainer removes; empty if its loader does not show them
    batch: Any
    is_binned: bool = False  # the collator got lists of rows, one for each packed row, as Axolotl's does

    @classmethod
    def of(cls, collate: Callable[[Any], Any], given: Any) -> "LoadedBatch":
        rows = copy.deepcopy(given) if isinstance(given, list) else []
        is_binned = bool(rows) and all(isinstance(row, list) and row and isinstance(row[0], Mapping) for row in rows)
        return cls([row for each in rows for row in each] if is_binned else rows, collate(given), is_binned)


def on_all_shards(model: Any, own: Any) -> Any:
    """The ranks of a sharded model must make the same calls, so they all check the first rank's data."""
    return sharding.first_offer(own, model) if sharding.is_sharded(model.modules()) else own


def probes_of(
    job: Job, sample: DatasetSample, loaded: list[LoadedBatch], whose: str, can_collate: bool = True
) -> Probes:
    """The job's own batches, and probes from its rows. `whose` is what the report calls its loader."""
    reader = sample.reader if sample.has_labels else replace(sample.reader, labels_of=partial(as_labelled_alone, job))
    own = [
        Case(f"batch {number} of {whose}", _rows(job, reader, each), each.batch, is_real=True)
        for number, each in enumerate(loaded, 1)
    ]
    by_length = sorted(sample.columns if loaded[0].rows and can_collate else [], key=lambda row: len(row["input_ids"]))
    others = [reader.read(row) for row in by_length[:8] + by_length[8:][-1:]]
    size = len(loaded[0].rows)
    # A longer row than those that were drawn may cross a window, or a limit of the collator's.
    if others and others[-1].tokens > max(row.tokens for case in own for row in case.rows):
        own.append(Case("the longest of the dataset's first rows", [*others[:-1][: min(size - 1, 1)], others[-1]]))
    return probes_from_rows(own, others, job.vocabulary, size)


def _rows(job: Job, reader: RowReader, loaded: LoadedBatch) -> list[DatasetRow]:
    return [read_row(job, reader, columns) for columns in loaded.rows] or read_batch(reader, loaded.batch)
