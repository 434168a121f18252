"""The truth about a job's data: the examples that each row holds, and what each is to be trained on."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...batch import BOUNDARY_NAMES
from ...batch.contents import read_contents
from ...errors import PackingError
from ...labels import PER_TOKEN, masked_labels, real_tokens
from ...models.anatomy import is_plain
from ...segments import IGNORE

_DIMENSIONS_OF_ONE_IMAGE = {"pixel_values": 3, "image_grid_thw": 1, "video_grid_thw": 1, "image_sizes": 1}
_NO_CONTENT = {*PER_TOKEN, *BOUNDARY_NAMES, "shift_labels", "logits_to_keep", "use_cache", "num_items_in_batch"}
MARKS = ("attention_mask", "position_ids", "seq_idx", "seq_lengths", "cu_seq_lens_q")


@dataclass(frozen=True, eq=False)
class Example:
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
class Reader:
    """How the rows of one dataset are to be read."""

    inputs: frozenset[str] = frozenset()  # the columns that are further inputs of the model
    unused: frozenset[str] = frozenset()  # columns that the job is told to ignore
    shifted: bool = False  # its labels are the next tokens
    ends_examples: int | None = None  # a token that does, in rows that join examples and mark no boundary
    width: int | None = None  # to which all its rows are padded
    labels_of: Callable[[Any, Example], Example] | None = None  # for rows that do not say what to train on

    def read(self, columns: Any) -> "Row":
        """
        >>> [example.ids for example in Reader().read({"input_ids": [5, 6, 7], "seq_lengths": [2, 1]}).examples]
        [(5, 6), (7,)]
        """
        if not is_tokenised(columns):
            raise PackingError("An example has no input_ids. Pass tokenised examples, as packing.tokenize makes them.")
        ids = array(columns["input_ids"])
        if np.shape(ids if columns.get("labels") is None else columns["labels"]) != ids.shape:
            raise PackingError(f"An example has {ids.size:,} input_ids but {np.size(columns['labels']):,} labels.")
        names = [name for name in PER_TOKEN if columns.get(name) is not None and name not in self.unused]
        arrays = {name: array(columns[name])[: len(ids)] for name in names}  # TRL truncates only some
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
            examples.append(Example((*ids[span].tolist(), *last), (*labels[span].tolist(), *last), own))
        if self.labels_of and len(examples) == 1:
            examples = [self.labels_of(columns, examples[0])]
        return Row(columns, examples, spans, self)

    def _spans(self, columns: Mapping[str, Any], arrays: dict[str, NDArray]) -> list[NDArray]:
        ids = arrays["input_ids"]
        marks = {name: torch.as_tensor(arrays[name])[None] for name in ("input_ids", *MARKS) if name in arrays}
        if columns.get("seq_lengths") is not None:
            ends = np.append(array(columns["seq_lengths"]).cumsum().clip(max=len(ids)), len(ids))
            marks["seq_lengths"] = np.diff(ends, prepend=0)  # type: ignore[assignment]
        spans = spans_in(marks)
        if self.ends_examples is None:
            return spans
        starts = np.append(False, (ids[:-1] == self.ends_examples) & (ids[1:] != self.ends_examples))
        return [piece for span in spans for piece in np.split(span, np.flatnonzero(starts[span][1:]) + 1)]


@dataclass(frozen=True, eq=False)
class Row:
    """One item of a dataset."""

    columns: Any  # as the collator takes it
    examples: list[Example]
    spans: list[NDArray] | None = None  # of each example in the columns; None if those hold no tokens yet
    reader: Reader = Reader()

    @classmethod
    def of(cls, ids: Sequence[int], labels: Sequence[int]) -> "Row":
        example = Example(tuple(ids), tuple(labels))
        return cls({"input_ids": list(ids), "labels": list(labels)}, [example], [np.arange(len(ids))])

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))

    @property
    def can_be_resized(self) -> bool:
        is_one_text = self.spans is not None and len(self.examples) == 1 and not self.examples[0].extras
        return is_one_text and not (self.reader.width or self.reader.shifted)

    def renamed(self, tokens: Mapping[int, int]) -> "Row":
        """The same row, in which each of these tokens has become another, as an input and as a label."""
        columns = dict(self.columns)
        for name in ("input_ids", "labels"):
            if columns.get(name) is not None:
                columns[name] = like(columns[name], [tokens.get(old, old) for old in array(columns[name]).tolist()])
        return self.reader.read(columns)

    def only(self, example: int) -> "Row":
        """The row as it would be if it held just this example."""
        return self if len(self.examples) == 1 or self.spans is None else self._of_tokens(self.spans[example])

    def resized(self, length: int) -> "Row":
        """Its one example, cut short or with its middle repeated. It keeps its last token, which may end it."""
        assert self.spans is not None
        [span], [example] = self.spans, self.examples
        first_target = next((index for index, label in enumerate(example.labels) if index and label != IGNORE), 0)
        middle = span[min(first_target, max(len(span) - 2, 0)) : max(len(span) - 1, 1)]
        longer = np.append(span[:-1], np.resize(middle, max(length - len(span), 0)))
        return self._of_tokens(np.append(longer[: length - 1], span[-1]))

    def _of_tokens(self, indices: NDArray) -> "Row":
        size, length = len(self.columns["input_ids"]), len(indices)
        own = {"attention_mask": np.ones(length, int), "position_ids": np.arange(length)}
        columns = dict(self.columns)
        for name, values in self.columns.items():
            if name == "seq_lengths":
                columns[name] = like(values, [length])
            elif type(values) is int and values == size:  # the example's length, under any name
                columns[name] = length
            elif _is_per_token(values, size):
                padding = (0, (self.reader.width or length) - length)
                filler = IGNORE if name == "labels" else 0
                chosen = np.pad(own.get(name, array(values)[indices]), padding, constant_values=filler)
                columns[name] = like(values, chosen.tolist())
        return (
            replace(self.reader, labels_of=None).read(columns) if len(self.examples) > 1 else self.reader.read(columns)
        )


@dataclass(frozen=True)
class Case:
    """Rows that go into one batch."""

    name: str  # completes "Seen in ..."
    rows: list[Row]
    batch: Any = None  # as the job made it; otherwise the collator makes it
    is_real: bool = False  # the set-up must take it; a probe it may refuse
    counts: bool = True  # false for a probe with something that the job's own data never has

    @cached_property
    def examples(self) -> list[Example]:
        return [example for row in self.rows for example in row.examples]

    @property
    def tokens(self) -> int:
        return sum(row.tokens for row in self.rows)


def spans_in(inputs: Mapping[str, Any]) -> list[NDArray]:
    """The slots of each example in a batch, by the library's one reader of boundaries."""
    contents = read_contents(inputs) or read_contents({**inputs, "attention_mask": None})
    is_empty = torch.is_tensor(mask := inputs.get("attention_mask")) and mask.ndim == 2 and not mask.any()
    return [] if contents is None or is_empty else [contents.slots[place] for place in contents.segments.slices]


def rows_of_batch(batch: Mapping[str, Any], inputs: frozenset[str]) -> list[dict[str, Any]]:
    """For a batch of model inputs whose rows we were not shown: the columns of each example that it marks."""
    shape = batch["input_ids"].shape
    marks = {name: batch.get(name) for name in ("input_ids", *MARKS)}
    spans, rows = spans_in(marks), list[dict[str, Any]]()
    for span in spans:
        row, places = span[0] // shape[1], span % shape[1]
        columns = {}
        for name, values in batch.items():
            if not torch.is_tensor(values) or name not in {*PER_TOKEN, *inputs} - {*MARKS}:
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


def array(values: Any) -> NDArray:
    return np.asarray(values.cpu() if torch.is_tensor(values) else values)


def _is_per_token(values: Any, size: int) -> bool:
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) == 1
    return is_sequence and len(values) == size and isinstance(values[0], int | float | np.number | torch.Tensor)


def like(original: Any, values: list[Any]) -> Any:
    if torch.is_tensor(original):
        return original.new_tensor(values)
    return np.array(values, original.dtype) if isinstance(original, np.ndarray) else values


def _own(extras: Mapping[str, Any], shape: tuple[int, ...], span: NDArray, examples: int) -> dict[str, Any]:
    own = {}
    for name, values in extras.items():
        if np.shape(values) != shape and examples > 1:
            raise PackingError(f"A row holds several examples and one {name}, so no example can be run alone.")
        own[name] = array(values)[span].tolist() if np.shape(values) == shape else values
    return own
