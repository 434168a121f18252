"""Samples a trainer's dataset to learn how its rows mark boundaries, and lays probes out in the same way."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, pairwise
from os.path import commonprefix
from typing import Any

import numpy as np

from ...errors import count
from ...examples.labels import MASKS, PER_TOKEN, masked_labels
from ...models import internals
from ...segments import IGNORE, Segments
from ..cases import Example, example_spans, examples_in_row, extra_inputs
from ..causes.catalogue import finding
from ..probes import Probes
from ..report import Finding

_SAMPLE = 256
_TEMPLATE_CHOICES = 5  # a chat template lets only a few different tokens follow an EOS
_LONG_OPENING = 8  # tokens; a longer opening that all rows share is a system prompt, and not the mark of a turn


class DatasetSample:
    def __init__(self, trainer: Any) -> None:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self.eos = eos = Probes(trainer.model, getattr(tokenizer, "eos_token_id", None)).eos
        self._inputs = extra_inputs(trainer.model)
        self._several = trainer.args.per_device_train_batch_size > 1
        by_trl = internals.trl_prepared_its_dataset(trainer)
        self.capacity: int | None = getattr(trainer.args, "max_length", None) if by_trl else None
        # TRL leaves this column in place when it is told to train on prompts too.
        self._unused = {"completion_mask"} if getattr(trainer, "completion_only_loss", True) is False else set()

        names = {*PER_TOKEN, "seq_lengths"} - self._unused
        given = [row for row in islice(trainer.train_dataset, _SAMPLE) if is_tokenised(row)]
        self.rows = rows = [{n: np.asarray(row[n]) for n in names if row.get(n) is not None} for row in given]
        for row in rows:  # TRL truncates only the tokens and the labels
            row.update({n: row[n][: len(row["input_ids"])] for n in PER_TOKEN if n in row})
        self.columns = set(rows[0]) if rows else set()
        self.labelled = [row for row in rows if "labels" in row and row["labels"].shape == row["input_ids"].shape]

        self.restarts = any((row["position_ids"][1:] == 0).any() for row in rows if "position_ids" in row)
        self.numbered = any((row["attention_mask"] > 1).any() for row in rows if "attention_mask" in row)
        self.marked = "seq_lengths" in self.columns or self.restarts or self.numbered
        like_own = sum((row["labels"][:-1] == row["input_ids"][:-1]).sum() for row in self.labelled)
        like_next = sum((row["labels"][:-1] == row["input_ids"][1:]).sum() for row in self.labelled)
        self.shifted = like_next > like_own
        self.firsts_masked = self.restarts and all(
            (row["labels"][row["position_ids"] == 0] == IGNORE).all() for row in self.labelled
        )
        self.masks_say_more = any((masked_labels(row) != row.get("labels", row["input_ids"])).any() for row in rows)

        self._segments = [row["input_ids"][span].tolist() for row in rows for span in example_spans(row)]
        self._after_eos = [b for segment in self._segments for a, b in pairwise(segment[:-1]) if a == eos != b]
        wrapped_by_trl = by_trl and getattr(trainer.args, "packing", False) and not self.marked
        # Whether one segment holds several examples, with nothing but an EOS between them.
        self.joined = bool(wrapped_by_trl) or self._texts_follow_eos() or self._are_blocks() or self._reopen()

    @property
    def has_labels(self) -> bool:
        return bool(self.columns & {"labels", *MASKS})

    def examples(self, row: Mapping[str, Any]) -> list[Example]:
        """Of one row of the dataset."""
        columns = {name: value for name, value in row.items() if name not in self._unused}
        if self.shifted:
            columns["labels"] = np.append(IGNORE, np.asarray(row["labels"])[:-1])
        examples = examples_in_row(columns, self._inputs)
        if self.joined:
            examples = [piece for example in examples for piece in self._split_at_eos(example)]
        return [replace(examples[0], row=row)] if len(examples) == 1 else examples

    def holding(self, examples: list[Example]) -> list[Any]:
        """The rows in which this dataset would hold these examples."""
        if not (self.marked or self.joined):
            return [self._row([example]) if example.row is None else example.row for example in examples]
        groups: list[list[Example]] = [[]]
        room = self.capacity or float("inf")
        for index, example in enumerate(examples):
            starts_second_row = self._several and index == max(3, len(examples) * 2 // 3)
            if groups[-1] and (starts_second_row or sum(map(len, groups[-1])) + len(example) > room):
                groups.append([])
            groups[-1].append(example)
        return [self._row(group) for group in groups]

    def with_boundaries(self) -> list[dict[str, Any]]:
        """The sampled rows as they would be had they been packed with their `seq_lengths`, and no example cut."""
        rows = []
        for row in self.rows:
            whole = [example for example in self.examples(row) if example.ids[-1] == self.eos and example.targets]
            columns = {name: [v for e in whole for v in e.feature()[name]] for name in ("input_ids", "labels")}
            if whole:
                rows.append({**columns, "seq_lengths": [len(example) for example in whole]})
        return rows

    def _row(self, examples: list[Example]) -> dict[str, Any]:
        lengths = [len(example) for example in examples]
        segments = Segments([sum(lengths)] if self.joined else lengths)
        ids = np.concatenate([example.ids for example in examples])
        labels = np.concatenate([example.labels for example in examples])
        values = dict.fromkeys(MASKS, (labels != IGNORE).astype(int))
        if self.masks_say_more:
            labels = ids.copy()
        if self.firsts_masked or self.shifted:
            labels[segments.offsets[:-1]] = IGNORE
        values["labels"] = np.roll(labels, -1) if self.shifted else labels
        values["seq_lengths"] = segments.lengths
        values["position_ids"] = segments.position_ids if self.restarts else np.arange(len(ids))
        values["attention_mask"] = segments.segment_ids + 1 if self.numbered else np.ones(len(ids), int)
        return {"input_ids": ids.tolist(), **{name: values[name].tolist() for name in self.columns & set(values)}}

    def _split_at_eos(self, example: Example) -> list[Example]:
        if example.extras:
            return [example]
        ids = example.ids
        starts = [index for index in range(1, len(ids)) if ids[index - 1] == self.eos != ids[index]]
        return [Example(ids[a:b], example.labels[a:b]) for a, b in pairwise([0, *starts, len(ids)])]

    def _texts_follow_eos(self) -> bool:
        """In a conversation the template fixes what follows an EOS. In joined texts, anything can."""
        return len(set(self._after_eos)) > _TEMPLATE_CHOICES

    def _are_blocks(self) -> bool:
        """Text that was joined and cut into blocks: segments of one length that begin and end anywhere."""
        longest = max(map(len, self._segments), default=0)
        full = [segment for segment in self._segments if len(segment) == longest]
        if len(full) < 2 or len(full) < 0.75 * len(self._segments) or len({segment[0] for segment in full}) == 1:
            return False  # truncated conversations also have one length, but they all begin alike
        run_on = [self.eos in segment[:-2] and self.eos not in segment[-2:] for segment in full]
        is_padded = [segment[-1] == segment[-2] for segment in full]
        return sum(runs and not padded for runs, padded in zip(run_on, is_padded, strict=True)) > len(full) / 4

    def _reopen(self) -> bool:
        """Whether the system prompt that opens every segment turns up again after an EOS inside one."""
        opening = commonprefix([segment[:_LONG_OPENING] for segment in self._segments])
        if len(self._segments) < 2 or len(opening) < _LONG_OPENING:
            return False
        for segment in self._segments:
            for end in np.flatnonzero(np.array(segment) == self.eos).tolist():
                if any(segment[end + gap : end + gap + _LONG_OPENING] == opening for gap in (1, 2)):
                    return True
        return False

    def faults(self) -> Iterator[Finding]:
        """What the sampled rows show by themselves."""
        rows, eos = self.rows, self.eos
        read = f"of the first {count(len(rows), 'row')} of the dataset"
        if empty := sum((row["labels"][1:] == IGNORE).all() for row in self.labelled):
            yield finding("no_targets", f"{empty} {read} have none.")
        if cut := sum(row["seq_lengths"].sum() != len(row["input_ids"]) for row in rows if "seq_lengths" in row):
            evidence = f"{cut} {read} are shorter than their seq_lengths. With TRL, set max_length=None."
            yield finding("tokens_lost", evidence)
        ended = [segment for segment in self._segments if eos in segment[-2:]]
        cut = sum(len(segment) == self.capacity and eos not in segment[-2:] for segment in self._segments)
        if ended and cut and not self.joined:
            evidence = f"{cut} {read} stop at max_length = {self.capacity:,} with no EOS. Raise max_length."
            yield finding("tokens_lost", evidence)
        has_eos = [row for row in self.labelled if eos in row["input_ids"].tolist()]
        if has_eos and not any(eos in row["labels"].tolist() for row in self.labelled) and not empty:
            yield finding("eos_masked", f"{len(has_eos)} {read} hold an EOS, and none has it among its labels.")

    def notes(self) -> Iterator[str]:
        if self.joined:
            yield "The dataset's rows join several examples with only an EOS between them, so they were split there."
        elif self._after_eos:
            yield (
                "Examples in the dataset run on past an EOS. They were taken for conversations; "
                "if they are joined examples, those leak."
            )


def is_tokenised(row: Any) -> bool:
    return isinstance(row, Mapping) and row.get("input_ids") is not None
