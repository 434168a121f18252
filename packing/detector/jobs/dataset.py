"""From a job's dataset and its loaded batches to the cases that judge it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from ...models import internals
from ...models.anatomy import model_inside
from ...models.vocabulary import Vocabulary
from ...training.loader import LoadedBatch, on_all_shards
from ..catalogue import finding
from ..data.collated import as_labelled_alone, read_batch, read_row
from ..data.real import RealProbes
from ..data.rows import Case, Reader, Row, extra_inputs
from ..data.sample import SAMPLE, Sample
from ..report import Finding
from ..running.subject import Subject

_MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "pixel_values", "input_features"}
_MEDIA_INPUTS = ("pixel", "image", "video", "audio", "input_features", "input_values")


def sample_of(trainer: Any, eos_ends_example: bool | None) -> Sample:
    model = model_inside(trainer.model)
    # TRL leaves this column in place when it is told to train on prompts too.
    unused = {"completion_mask"} if getattr(trainer, "completion_only_loss", True) is False else set()
    was_packed = internals.trl_prepared_its_dataset(trainer) and getattr(trainer.args, "packing", False)
    rows = on_all_shards(model, list(islice(trainer.train_dataset, SAMPLE)))
    reader = Reader(extra_inputs(model), frozenset(unused))
    return Sample(rows, Vocabulary(model, trainer.processing_class), reader, eos_ends_example, was_packed)


def probes_of(
    subject: Subject, sample: Sample, loaded: list[LoadedBatch], whose: str, can_collate: bool = True
) -> RealProbes:
    reader = (
        sample.reader if sample.has_labels else replace(sample.reader, labels_of=partial(as_labelled_alone, subject))
    )
    own = [
        Case(f"batch {number} of {whose}", _rows(subject, reader, each), each.batch, is_real=True)
        for number, each in enumerate(loaded, 1)
    ]
    by_length = sorted(sample.columns if loaded[0].rows and can_collate else [], key=lambda row: len(row["input_ids"]))
    others = [reader.read(row) for row in by_length[:8] + by_length[8:][-1:]]
    size = len(loaded[0].rows)
    # A longer row than those that were drawn may cross a window, or a limit of the collator's.
    if others and others[-1].tokens > max(row.tokens for case in own for row in case.rows):
        own.append(Case("the longest of the dataset's first rows", [*others[:-1][: min(size - 1, 1)], others[-1]]))
    return RealProbes(own, others, subject.vocabulary, size)


def _rows(subject: Subject, reader: Reader, loaded: LoadedBatch) -> list[Row]:
    return [read_row(subject, reader, columns) for columns in loaded.rows] or read_batch(reader, loaded.batch)


def lost_media(model: Any, loaded: list[LoadedBatch]) -> Iterator[Finding]:
    """Images that are still files or pictures in the dataset cannot be run alone, but a batch without them shows."""
    if not any(word in name for name in extra_inputs(model) for word in _MEDIA_INPUTS):
        return  # a text model has no use for them
    for each in loaded:
        held = {name for row in each.rows if isinstance(row, Mapping) for name in row if _is_filled(row[name])}
        for name in sorted(held & _MEDIA_COLUMNS):
            if not any(word in key for key in each.batch for word in _MEDIA_INPUTS):
                yield finding("inputs_lost", f"The rows have {name}, and the batch only {', '.join(each.batch)}.")


def _is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, list | str) and len(value) == 0)


def with_boundaries(sample: Sample) -> list[dict[str, Any]]:
    """The sampled rows as they would be had they been packed with their `seq_lengths`, and no example cut."""
    rows = []
    for row in map(sample.reader.read, sample.columns):
        if whole := [each for each in row.examples if each.ids[-1] == sample.reader.ends_examples and each.targets]:
            ids, labels = [token for each in whole for token in each.ids], [v for each in whole for v in each.labels]
            rows.append({"input_ids": ids, "labels": labels, "seq_lengths": [len(each) for each in whole]})
    return rows
