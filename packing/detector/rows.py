"""A job's data: the examples that each row of its dataset holds, and what each is to be trained on."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.batch import BOUNDARY_NAMES, are_shifted, read_contents
from ..core.errors import PackingError, count
from ..core.labels import MASKS, PER_TOKEN, masked_labels, real_tokens
from ..core.segments import IGNORE
from ..models.anatomy import Vocabulary, is_plain
from .findings import Result, finding

_DIMENSIONS_OF_ONE_IMAGE = {"pixel_values": 3, "image_grid_thw": 1, "video_grid_thw": 1, "image_sizes": 1}
_NO_CONTENT = {*PER_TOKEN, *BOUNDARY_NAMES, "shift_labels", "logits_to_keep", "use_cache", "num_items_in_batch"}
BOUNDARY_COLUMNS = ("attention_mask", "position_ids", "seq_idx", "seq_lengths", "cu_seq_lens_q")


@dataclass(frozen=True, eq=False)
class TokenisedExample:
    ids: tuple[int, ...]
    labels: tuple[int, ...]  # not shifted
    extras: Mapping[str, Any] = field(default_factory=dict)  # further inputs of the model, such as an image

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def targets(self) -> int:
        return sum(label != IGNORE for label in self.labels[1:])

    @property
    def key(self) -> tuple:
        """Equal for examples that give the same logits."""
        return (self.ids, self) if self.extras else (self.ids,)

    def as_inputs(self) -> dict[str, torch.Tensor]:
        """As a batch of one."""
        tensors = {name: torch.as_tensor(values) for name, values in {"input_ids": self.ids, **self.extras}.items()}
        for name, tensor in tensors.items():
            if tensor.shape == (len(self),) or tensor.ndim == _DIMENSIONS_OF_ONE_IMAGE.get(name):
                tensors[name] = tensor[None]
        return tensors


@dataclass(frozen=True)
class RowReader:
    """How the rows of one dataset are to be read."""

    inputs: frozenset[str] = frozenset()  # the columns that are further inputs of the model
    unused: frozenset[str] = frozenset()  # columns that the job is told to ignore
    shifted: bool = False  # its labels are the next tokens
    separator: int | None = None  # the separator token, in rows that join examples and mark no boundary
    width: int | None = None  # to which all its rows are padded
    # Gives an example its labels, if its row does not say what to train on.
    labels_of: Callable[[Any, TokenisedExample], TokenisedExample] | None = None

    def read(self, columns: Any) -> "DatasetRow":
        """
        >>> [example.ids for example in RowReader().read({"input_ids": [5, 6, 7], "seq_lengths": [2, 1]}).examples]
        [(5, 6), (7,)]
        """
        if not is_tokenised(columns):
            raise PackingError("An example has no input_ids. Pass tokenised examples, as packing.tokenize makes them.")
        ids = as_array(columns["input_ids"])
        if np.shape(ids if columns.get("labels") is None else columns["labels"]) != ids.shape:
            raise PackingError(f"An example has {ids.size:,} input_ids but {np.size(columns['labels']):,} labels.")
        names = [name for name in PER_TOKEN if columns.get(name) is not None and name not in self.unused]
        arrays = {name: as_array(columns[name])[: len(ids)] for name in names}  # TRL truncates only some
        next_tokens = arrays["labels"] if self.shifted else np.full(len(ids), IGNORE)
        if self.shifted:
            arrays["labels"] = np.append(IGNORE, next_tokens[:-1])
        labels = masked_labels(arrays)
        labels[labels < 0] = IGNORE
        if "attention_mask" in arrays and arrays["attention_mask"].max(initial=0) == 1:
            arrays["attention_mask"] = real_tokens(arrays)

        spans = self._spans(columns, arrays)
        extras = {name: columns[name] for name in self.inputs if columns.get(name) is not None}
        examples = []
        for span in spans:
            # With shifted labels, an example's last token may be only a label.
            after, following = int(next_tokens[span[-1]]), ids[span[-1] + 1 : span[-1] + 2].tolist()
            last = [after] if after >= 0 and [after] != following else []
            own = _own(extras, ids.shape, span, len(spans))
            examples.append(TokenisedExample((*ids[span].tolist(), *last), (*labels[span].tolist(), *last), own))
        if self.labels_of and len(examples) == 1:
            examples = [self.labels_of(columns, examples[0])]
        return DatasetRow(columns, examples, spans, self)

    def _spans(self, columns: Mapping[str, Any], arrays: dict[str, NDArray]) -> list[NDArray]:
        ids = arrays["input_ids"]
        marks = {
            name: torch.as_tensor(arrays[name])[None] for name in ("input_ids", *BOUNDARY_COLUMNS) if name in arrays
        }
        if columns.get("seq_lengths") is not None:
            ends = np.append(as_array(columns["seq_lengths"]).cumsum().clip(max=len(ids)), len(ids))
            marks["seq_lengths"] = np.diff(ends, prepend=0)  # type: ignore[assignment]
        spans = spans_in(marks)
        if self.separator is None:
            return spans
        starts = np.append(False, (ids[:-1] == self.separator) & (ids[1:] != self.separator))
        return [piece for span in spans for piece in np.split(span, np.flatnonzero(starts[span][1:]) + 1)]


@dataclass(frozen=True, eq=False)
class DatasetRow:
    """One item of a dataset."""

    columns: Any  # as the collator takes it
    examples: list[TokenisedExample]
    spans: list[NDArray] | None = None  # of each example in the columns; None if those hold no tokens yet
    reader: RowReader = RowReader()

    @classmethod
    def of(cls, ids: Sequence[int], labels: Sequence[int]) -> "DatasetRow":
        example = TokenisedExample(tuple(ids), tuple(labels))
        return cls({"input_ids": list(ids), "labels": list(labels)}, [example], [np.arange(len(ids))])

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))

    @property
    def can_be_resized(self) -> bool:
        is_one_text = self.spans is not None and len(self.examples) == 1 and not self.examples[0].extras
        return is_one_text and not (self.reader.width or self.reader.shifted)

    def renamed(self, tokens: Mapping[int, int]) -> "DatasetRow":
        """The same row, in which each of these tokens has become another, as an input and as a label."""
        columns = dict(self.columns)
        for name in ("input_ids", "labels"):
            if columns.get(name) is not None:
                columns[name] = same_type_as(
                    columns[name], [tokens.get(old, old) for old in as_array(columns[name]).tolist()]
                )
        return self.reader.read(columns)

    def only(self, example: int) -> "DatasetRow":
        """The row as it would be if it held just this example."""
        return self if len(self.examples) == 1 or self.spans is None else self._of_tokens(self.spans[example])

    def resized(self, length: int) -> "DatasetRow":
        """Its one example, cut short or with its middle repeated. It keeps its last token, which may end it."""
        assert self.spans is not None
        [span], [example] = self.spans, self.examples
        first_target = next((index for index, label in enumerate(example.labels) if index and label != IGNORE), 0)
        middle = span[min(first_target, max(len(span) - 2, 0)) : max(len(span) - 1, 1)]
        longer = np.append(span[:-1], np.resize(middle, max(length - len(span), 0)))
        return self._of_tokens(np.append(longer[: length - 1], span[-1]))

    def _of_tokens(self, indices: NDArray) -> "DatasetRow":
        size, length = len(self.columns["input_ids"]), len(indices)
        own = {"attention_mask": np.ones(length, int), "position_ids": np.arange(length)}
        columns = dict(self.columns)
        for name, values in self.columns.items():
            if name == "seq_lengths":
                columns[name] = same_type_as(values, [length])
            elif type(values) is int and values == size:  # the example's length, under any name
                columns[name] = length
            elif _is_per_token(values, size):
                padding = (0, (self.reader.width or length) - length)
                filler = IGNORE if name == "labels" else 0
                chosen = np.pad(own.get(name, as_array(values)[indices]), padding, constant_values=filler)
                columns[name] = same_type_as(values, chosen.tolist())
        return (
            replace(self.reader, labels_of=None).read(columns) if len(self.examples) > 1 else self.reader.read(columns)
        )


@dataclass(frozen=True)
class Case:
    """One batch to test: the rows that go into it."""

    name: str  # completes "Seen in ..."
    rows: list[DatasetRow]
    batch: Any = None  # as the job made it; otherwise the collator makes it
    is_real: bool = False  # the job must take it; a probe it may refuse
    affects_verdict: bool = True  # not if it has something that the job's own data never has

    @cached_property
    def examples(self) -> list[TokenisedExample]:
        return [example for row in self.rows for example in row.examples]

    @property
    def tokens(self) -> int:
        return sum(row.tokens for row in self.rows)


def spans_in(inputs: Mapping[str, Any]) -> list[NDArray]:
    """The slots of each example in a batch, by the boundaries that it marks."""
    contents = read_contents(inputs) or read_contents({**inputs, "attention_mask": None})
    is_empty = torch.is_tensor(mask := inputs.get("attention_mask")) and mask.ndim == 2 and not mask.any()
    return [] if contents is None or is_empty else [contents.slots[span] for span in contents.segments.slices]


def rows_of_batch(batch: Mapping[str, Any], inputs: frozenset[str]) -> list[dict[str, Any]]:
    """For a batch of model inputs whose rows we were not shown: the columns of each example that it marks."""
    shape = batch["input_ids"].shape
    marks = {name: batch.get(name) for name in ("input_ids", *BOUNDARY_COLUMNS)}
    spans, rows = spans_in(marks), list[dict[str, Any]]()
    for span in spans:
        row, places = span[0] // shape[1], span % shape[1]
        columns = {}
        for name, values in batch.items():
            if not torch.is_tensor(values) or name not in {*PER_TOKEN, *inputs} - {*BOUNDARY_COLUMNS}:
                continue
            if values.shape == shape:
                columns[name] = values[row].cpu()[places]
            elif name in inputs and len(spans) in (1, len(values)):
                columns[name] = values if len(spans) == 1 else values[len(rows) : len(rows) + 1]
            elif name in inputs:
                raise PackingError(
                    f"The batch's {name} cannot be divided among its examples, so none can be run alone."
                )
        rows.append(columns)
    return rows


def extra_inputs(model: Any) -> frozenset[str]:
    """The names of the model's inputs that carry content besides the tokens."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return frozenset(() if is_plain(model) else set(inspect.signature(type(inner).forward).parameters) - _NO_CONTENT)


def is_tokenised(columns: Any) -> bool:
    return isinstance(columns, Mapping) and columns.get("input_ids") is not None


def as_array(values: Any) -> NDArray:
    return np.asarray(values.cpu() if torch.is_tensor(values) else values)


def _is_per_token(values: Any, size: int) -> bool:
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) == 1
    return is_sequence and len(values) == size and isinstance(values[0], int | float | np.number | torch.Tensor)


def same_type_as(original: Any, values: list[Any]) -> Any:
    if torch.is_tensor(original):
        return original.new_tensor(values)
    return np.array(values, original.dtype) if isinstance(original, np.ndarray) else values


def _own(extras: Mapping[str, Any], shape: tuple[int, ...], span: NDArray, examples: int) -> dict[str, Any]:
    own = {}
    for name, values in extras.items():
        if np.shape(values) != shape and examples > 1:
            raise PackingError(f"A row holds several examples and one {name}, so no example can be run alone.")
        own[name] = as_array(values)[span].tolist() if np.shape(values) == shape else values
    return own


# A dataset's first rows show how to read it, and show some faults by themselves.


SAMPLE_SIZE = 256  # rows


class DatasetSample:
    """
    Args:
        reader: what the job's settings say about its rows.
        eos_ends_example: what the user says of an EOS inside a row. With None, the rows must show it.
        was_packed: the job's settings say that it joined examples.
    """

    def __init__(
        self,
        rows: Sequence[Any],
        vocabulary: Vocabulary,
        reader: RowReader,
        eos_ends_example: bool | None,
        was_packed: bool = False,
    ) -> None:
        self.columns: list[Mapping[str, Any]] = [row for row in rows if is_tokenised(row)]
        self.has_labels = any(row.get(name) is not None for row in self.columns for name in ("labels", *MASKS))
        self._vocabulary = vocabulary
        widths = {len(row["input_ids"]) for row in self.columns}
        is_padded = len(self.columns) > 1 and len(widths) == 1 and self.columns[0].get("attention_mask") is not None
        reader = replace(reader, shifted=self._labels_are_shifted(), width=widths.pop() if is_padded else None)

        self._rows = [reader.read(row) for row in self.columns]
        self._texts = [example.ids for row in self._rows for example in row.examples]
        self._after_eos = {b for ids in self._texts for a, b in pairwise(ids[:-1]) if a == vocabulary.eos != b}
        if eos_ends_example is None and self._after_eos:
            eos_ends_example = self._eos_ends_example(was_packed)
        self.is_unclear = bool(self._after_eos) and eos_ends_example is None
        self.is_joined = bool(self._after_eos and eos_ends_example)
        self.reader = replace(reader, separator=vocabulary.eos if self.is_joined else None)

    def _labels_are_shifted(self) -> bool:
        labelled = [row for row in self.columns if np.shape(row.get("labels", ())) == np.shape(row["input_ids"])]
        shifted = [are_shifted(as_array(row["labels"]), as_array(row["input_ids"])) for row in labelled]
        with_targets = [row for row in labelled if (as_array(row["labels"]) >= 0).any()]
        return sum(shifted) > len(with_targets) / 2

    def _eos_ends_example(self, was_packed: bool) -> bool | None:
        """None unless the rows show it."""
        vocabulary, texts = self._vocabulary, self._texts
        if any(len(row.examples) > 1 for row in self._rows):  # they mark their boundaries
            return False
        opening = tuple(commonprefix(texts))  # type: ignore[type-var]
        first_turn = opening[: opening.index(vocabulary.eos)] if len(texts) > 1 and vocabulary.eos in opening else ()
        starts_again = vocabulary.bos in self._after_eos or any(_recurs(first_turn, ids) for ids in texts)
        is_cut_into_blocks = len(texts) > 2 and len({len(ids) for ids in texts[:-1]}) == 1 and not opening
        is_cut_into_blocks &= not any(ids[-1] == vocabulary.eos for ids in texts[:2])
        if starts_again or is_cut_into_blocks or (was_packed and "seq_lengths" not in self.columns[0]):
            return True
        words = [(vocabulary.text_of(token) or "").strip() for token in self._after_eos]
        template_carries_on = vocabulary.chat_template and all(word in vocabulary.chat_template for word in words)
        return False if template_carries_on else None

    def with_eos_question(self, results: list[Result]) -> list[Result]:
        """If it is unclear whether an EOS ends an example, add a finding that asks the user."""
        if not self.is_unclear:
            return results
        how = (
            "If the rows are joined examples, set eos_ends_example=True, or pass --eos-ends-example to packing check. "
            "If they are conversations, set it to False, or pass --no-eos-ends-example."
        )
        takes_eos_for_an_end = any(found.code == "inner_special_token" for each in results for found in each.findings)
        return [*([] if takes_eos_for_an_end else results), Result("dataset", [finding("eos_unclear", how)])]

    def result(self, longest_row: int | None) -> Result:
        """The faults that the rows show without running the model."""
        eos, rows, findings = self._vocabulary.eos, self._rows, []
        read = f"of the first {count(len(rows), 'row')} of the dataset"
        labelled = [row for row in rows if row.columns.get("labels") is not None]
        if empty := sum(not any(example.targets for example in row.examples) for row in labelled):
            findings.append(finding("no_targets", f"{empty} {read} have none."))
        stated = [row for row in self.columns if row.get("seq_lengths") is not None]
        if truncated := sum(sum(row["seq_lengths"]) != len(row["input_ids"]) for row in stated):
            evidence = f"{truncated} {read} are shorter than their seq_lengths. With TRL, set max_length=None."
            findings.append(finding("tokens_lost", evidence))
        unfinished = [ids for ids in self._texts if eos not in ids[-2:]]
        truncated = sum(len(ids) == longest_row for ids in unfinished)
        if truncated and len(unfinished) < len(self._texts) and not self.is_joined:
            evidence = f"{truncated} {read} stop at max_length = {longest_row:,} with no EOS. Raise max_length."
            findings.append(finding("tokens_lost", evidence))
        with_eos = [example for row in labelled for example in row.examples if eos in example.ids]
        if with_eos and not any(eos in example.labels for example in with_eos) and not empty:
            findings.append(finding("eos_masked", f"The examples {read} hold an EOS, and none has it as a label."))
        return Result("dataset", findings, self.notes())

    def notes(self) -> list[str]:
        if not self._after_eos or self.is_unclear:
            return []
        what = "joined examples, so each EOS ends one" if self.is_joined else "conversations, so an EOS ends a turn"
        return [f"The rows run on past an EOS. They are {what}. eos_ends_example overrides that."]


def _recurs(run: tuple[int, ...], ids: tuple[int, ...]) -> bool:
    starts = (start for start in range(1, len(ids)) if run and ids[start] == run[0])
    return any(ids[start : start + len(run)] == run for start in starts)
