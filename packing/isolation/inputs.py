"""What each input of a call is, and so what must become of it when the batch turns into one row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..batch import BOUNDARY_NAMES, PER_EXAMPLE
from .trees import leaves

if TYPE_CHECKING:
    from .entry import Entry

_REBUILT = ("attention_mask", "position_ids", "cache_position", "logits_to_keep", PER_EXAMPLE, *BOUNDARY_NAMES)
_TEXT = ("input_ids", "inputs_embeds", "labels", "shift_labels")
_FROM_TOKENIZERS = ("special_tokens_mask", "offset_mapping", "word_ids", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class BodyInputs:
    per_token: dict[str, Tensor]  # these go into the row
    constant: dict[str, Any]  # these are passed on as they are
    may_mark: list[str]  # per-token inputs that can single out tokens, as token types do, and so shape the mask
    by_row: list[str]  # constant inputs that have a part for each row of the batch, which one row cannot keep apart

    @classmethod
    def of(cls, entry: "Entry", inputs: Mapping[str, Any], shape: tuple[int, int]) -> "BodyInputs":
        found = cls({}, {}, [], [])
        for name, value in inputs.items():
            if name in _REBUILT:
                continue
            is_tensor = isinstance(value, Tensor)
            attended = name.startswith(("encoder_", "cross_attention")) and value is not None
            if attended or not (is_tensor and value.shape[:2] == shape):
                found.constant[name] = value
                if name in entry.parameters and (attended or (is_tensor and value.ndim > 1)):
                    found.by_row.append(name)
            elif _may_read(entry, name):
                found.per_token[name] = value
                if value.ndim == 2 and name not in _TEXT:
                    found.may_mark.append(name)
        return found


def _may_read(entry: "Entry", name: str) -> bool:
    return name in entry.parameters or not (entry.is_stock or name in _FROM_TOKENIZERS)


def unused_columns(entry: "Entry", inputs: Mapping[str, Any], shape: tuple[int, int]) -> Iterator[str]:
    """The columns that look meant for a loss, and that the model will ignore. Ids and other metadata do not."""
    for name, value in inputs.items():
        per_token = isinstance(value, Tensor) and value.shape[:2] == shape
        if per_token and name not in (*_REBUILT, *_TEXT, *_FROM_TOKENIZERS) and not _may_read(entry, name):
            yield name
    if PER_EXAMPLE not in entry.parameters:
        for name, values in inputs.get(PER_EXAMPLE, {}).items():
            numbers = [value for _, value in leaves(values) if isinstance(value, int | float)]
            if any(isinstance(number, float) or "weight" in name for number in numbers):
                yield name
