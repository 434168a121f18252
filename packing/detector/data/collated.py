"""What a row does not say, its collator says when it gets that row alone.

That is the tokens of a text, the labels of a row that has none, and any BOS or EOS that the collator adds.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import count
from ...models.vocabulary import Vocabulary
from ...segments import IGNORE
from ..running.subject import Subject
from .locate import locate
from .rows import MARKS, Case, Example, Reader, Row, is_tokenised, rows_of_batch, spans_in
from .targets import BatchTargets


def read_row(subject: Subject, reader: Reader, columns: Any) -> Row:
    if is_tokenised(columns):
        return reader.read(columns)
    return Row(columns, Case("", read_batch(reader, subject.batch([Row(columns, [])]))).examples)


def read_batch(reader: Reader, batch: Any) -> list[Row]:
    return list(map(replace(reader, labels_of=None, width=None).read, rows_of_batch(batch, reader.inputs)))


def as_labelled_alone(subject: Subject, columns: Any, example: Example) -> Example:
    """The collator may mask a prompt. But the EOS that ends an answer stays a target, and padding is none."""
    batch = subject.batch([Row(columns, [example])])
    found = locate(batch, [example])
    given, places = BatchTargets(batch, found, [example]).given, found.places[0]
    if given is None or (places[:-1] < 0).any():
        return example
    is_target = np.append(False, given[places[:-1]] != IGNORE)
    is_target[1:] |= (np.array(example.ids[1:]) == subject.vocabulary.eos) & is_target[:-1]
    return replace(example, labels=tuple(np.where(is_target, example.ids, IGNORE).tolist()))


def with_additions(subject: Subject, rows: list[Row]) -> tuple[list[Row], list[str]]:
    """The rows with their examples as the collator makes them, and a note on what it adds."""
    completed, notes = {row: row for row in rows}, list[str]()
    for row in completed:
        if len(row.examples) != 1 or row.spans is None or row.examples[0].extras:
            continue
        with suppress(Exception):  # a collator may refuse a single example
            example, before, after = _alone(subject, row)
            longer = row.resized(row.tokens + 1) if before and row.can_be_resized else None
            if longer and _alone(subject, longer)[1] != before:  # what changes with the length is padding
                example, before, after = _alone(subject, row, is_padded_before=True)
            if before or after:
                completed[row] = replace(row, examples=[example])
                notes = notes or [_note(before, after, subject.vocabulary)]
    return [completed[row] for row in rows], notes


def _alone(subject: Subject, row: Row, is_padded_before: bool = False) -> tuple[Example, list[int], list[int]]:
    """The example in a batch of its own, and the tokens that are new before it and after it."""
    [example], batch = row.examples, subject.batch([row])
    found = locate(batch, [example])
    [places], ids = found.places, found.ids.ravel()
    if len(found.intact(0)) < len(example):
        return example, [], []
    targets = BatchTargets(batch, found, [example]).given  # what each slot is to predict
    if targets is None:
        targets = np.append(ids[1:], IGNORE)
    marks = {"input_ids": batch[found.key], **{name: batch.get(name) for name in MARKS}}
    own = next(span for span in spans_in(marks) if places[0] in span)

    before = own[own < places[0]]
    after, slot = [], places[-1]
    while slot in own and targets[slot] != IGNORE:
        # Shifted labels, or a mask that takes EOS for padding, leave the last token only as a label.
        is_an_input = slot + 1 in own and ids[slot + 1] == targets[slot]
        if is_an_input or targets[slot] == subject.vocabulary.eos:
            after.append(int(targets[slot]))
        slot = slot + 1 if is_an_input else -1

    # A token that goes on repeating itself is padding.
    is_padded_before |= len(before) > 1 and bool(ids[before[0]] == ids[before[1]])
    before = before[:0] if is_padded_before else before
    after = [] if len(after) > 1 and after[-1] == after[-2] else after
    labels = [IGNORE, *targets[before].tolist()] if len(before) else example.labels[:1]
    whole = Example((*ids[before].tolist(), *example.ids, *after), (*labels, *example.labels[1:], *after))
    return whole, ids[before].tolist(), after


def _note(before: list[int], after: list[int], vocabulary: Vocabulary) -> str:
    def named(tokens: list[int]) -> str:
        special: dict[tuple, str] = {(vocabulary.bos,): "a BOS", (vocabulary.eos,): "an EOS"}
        return special.get(tuple(tokens), f"{count(len(tokens), 'token')} ({', '.join(map(str, tokens)):.60})")

    added = [f"{named(tokens)} {where}" for tokens, where in ((before, "before"), (after, "after")) if tokens]
    return f"The collator adds {' and '.join(added)} an example, so each was judged with that."
