"""The `features` of `check` and `survey` -> the rows that their collator gets, and the first cases."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...errors import PackingError
from ...labels import MASKS, PER_TOKEN
from ..causes.repair import attempt
from ..checks.layout import check_layout
from ..running.subject import Subject
from .collated import as_labelled_alone, read_row
from .reach import NEAR, Limits
from .real import RealProbes
from .rows import Case, Reader, Row, extra_inputs, is_tokenised, like
from .sample import SAMPLE

_EXAMPLES_RUN = 16


def first_of(features: Sequence[Any] | None) -> list[Any]:
    return [] if features is None else [features[index] for index in range(min(len(features), SAMPLE))]


def plain_rows(features: list[Any], model: Any) -> list[Row]:
    """For our own collators: one row for each example, with its labels and the other inputs of the model."""
    reader, rows = Reader(extra_inputs(model)), []
    for packed in map(reader.read, features):
        for number, example in enumerate(packed.examples):
            columns = packed.only(number).columns
            own = {name: value for name, value in columns.items() if name in PER_TOKEN or name in reader.inputs}
            is_unpadded = len(own["input_ids"]) == len(example)
            labelled = {"input_ids": list(example.ids), "labels": list(example.labels)}
            rows.append(reader.read(own | labelled if is_unpadded else {**example.extras, **labelled}))
    if features and not rows:
        raise PackingError("The features hold no tokens. Pass tokenised examples, as packing.tokenize makes them.")
    return rows


def own_rows(features: list[Any], subject: Subject) -> list[Row]:
    """For the user's collator: each feature with all of its columns, as their dataset has it."""
    reader, rows = Reader(extra_inputs(subject.model)), []
    asks_for_labels = replace(reader, labels_of=partial(as_labelled_alone, subject))
    for feature in features:
        if not is_tokenised(feature):
            rows.append(read_row(subject, reader, feature))
        elif len((row := reader.read(feature)).examples) != 1 or row.tokens < len(feature["input_ids"]):
            rows += plain_rows([feature], subject.model)  # it is packed or padded already
        else:
            says_what_to_train = any(feature.get(name) is not None for name in ("labels", *MASKS))
            rows.append((reader if says_what_to_train else asks_for_labels).read(_with_labels(feature, row)))
    return rows


def _with_labels(feature: Mapping[str, Any], row: Row) -> dict[str, Any]:
    return {**feature, "labels": like(feature["input_ids"], list(row.examples[0].labels))}


def probes_from(rows: list[Row], subject: Subject, reach: Limits, set_ups: int, must_fit: bool) -> RealProbes | None:
    """The first batch holds as many of the user's examples as are affordable, and as their collator takes."""
    if not rows:
        return None
    room = min(reach.row, max(reach.backward // min(set_ups, 2), NEAR // 3))
    most = max(room // 3, 2) if len(rows) > 1 else room  # so that long examples still get neighbours
    chosen: list[Row] = []
    for row in rows[:_EXAMPLES_RUN]:
        if room > 1 or len(chosen) < 1 + (not row.can_be_resized):
            chosen.append(row.resized(min(room, most, row.tokens)) if row.can_be_resized else row)
            room -= chosen[-1].tokens

    def fits(rows: list[Row]) -> bool:
        layout = attempt(lambda: check_layout(subject.batch(rows), Case("", rows).examples))
        return layout is not None and all(fault.code != "tokens_lost" for fault in layout.findings)

    # We chose how many go together. That is no fault if each fits by itself, unless the user asked for such a row.
    while len(chosen) > 2 and not must_fit and not fits(chosen) and all(fits([row]) for row in chosen):
        chosen = chosen[: (len(chosen) + 1) // 2]
    own = [Case("your examples", chosen, is_real=True)]
    longest = max(rows, key=lambda row: row.tokens)
    if longest.tokens > max(row.tokens for row in chosen) and longest.can_be_resized and set_ups == 1:
        own.append(Case("your longest example", [longest.resized(min(longest.tokens, reach.row))], is_real=True))
    return RealProbes(own, [*chosen, *rows[len(chosen) :]], subject.vocabulary, batch_size=None)
