"""What each input of a call is, and so what must become of it when the batch turns into one row."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ...batch import BOUNDARY_NAMES, PER_EXAMPLE
from ...models import internals
from ...models.trees import leaves

_REBUILT = ("attention_mask", "position_ids", "cache_position", "logits_to_keep", PER_EXAMPLE, *BOUNDARY_NAMES)
_TEXT = ("input_ids", "inputs_embeds", "labels", "shift_labels")
_FROM_TOKENIZERS = ("special_tokens_mask", "offset_mapping", "word_ids", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Request:
    """The arguments with which a model or its body was called, and the `forward` that they were meant for."""

    module: nn.Module
    forward: Callable[..., Any]
    parameters: Mapping[str, Any]  # those of `forward`: name -> kind
    args: tuple
    kwargs: dict[str, Any]
    inputs: dict[str, Any]  # both of those, by name
    is_body: bool
    compiler: Any  # what `torch.compile` had in force when the call arrived, or None

    def run_as_it_came(self) -> Any:
        return internals.call_under(self.compiler, self.forward, self.args, self.kwargs)

    def with_inputs(self, inputs: dict[str, Any]) -> "Request":
        return replace(self, args=(), kwargs=inputs, inputs=inputs)

    def run_with(self, inputs: dict[str, Any]) -> Any:
        return internals.call_under(self.compiler, self.forward, (), inputs)

    @property
    def is_stock(self) -> bool:
        """transformers' own models read only the inputs that they name. Anyone else's may read any in `**kwargs`."""
        return type(self.module).__module__.startswith(("transformers.", "torch."))

    def may_read(self, name: str) -> bool:
        return name in self.parameters or not (self.is_stock or name in _FROM_TOKENIZERS)

    def accepted(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Without the inputs that packing added and the module has no parameter for."""
        takes_any_keyword = inspect.Parameter.VAR_KEYWORD in self.parameters.values()
        optional = [PER_EXAMPLE] if takes_any_keyword else [PER_EXAMPLE, "use_cache", *BOUNDARY_NAMES]
        if self.is_stock or not takes_any_keyword:
            optional.append("position_ids")
        return {name: value for name, value in inputs.items() if name in self.parameters or name not in optional}


class BodyInputs:
    """The inputs of the model's body, sorted by what becomes of them."""

    def __init__(self, request: Request, shape: tuple[int, int]) -> None:
        self.per_token: dict[str, Tensor] = {}  # these go into the row
        self.constant: dict[str, Any] = {}  # these are passed on as they are
        self.token_marks: list[str] = []  # per-token inputs that can single out tokens, as token types do
        self.by_row: list[str] = []  # constant inputs with a part for each row of the batch, which cannot be packed
        for name, value in request.inputs.items():
            if name in _REBUILT:
                continue
            is_tensor = isinstance(value, Tensor)
            is_for_cross_attention = name.startswith(("encoder_", "cross_attention")) and value is not None
            if is_for_cross_attention or not (is_tensor and value.shape[:2] == shape):
                self.constant[name] = value
                if name in request.parameters and (is_for_cross_attention or (is_tensor and value.ndim > 1)):
                    self.by_row.append(name)
            elif request.may_read(name):
                self.per_token[name] = value
                if value.ndim == 2 and name not in _TEXT:
                    self.token_marks.append(name)


def unused_columns(request: Request, shape: tuple[int, int]) -> Iterator[str]:
    """The columns that look meant for a loss, and that the model will ignore. Ids and other metadata do not count."""
    for name, value in request.inputs.items():
        per_token = isinstance(value, Tensor) and value.shape[:2] == shape
        if per_token and name not in (*_REBUILT, *_TEXT, *_FROM_TOKENIZERS) and not request.may_read(name):
            yield name
    if PER_EXAMPLE not in request.parameters:
        for name, values in request.inputs.get(PER_EXAMPLE, {}).items():
            numbers = [value for _, value in leaves(values) if isinstance(value, int | float)]
            if any(isinstance(number, float) or "weight" in name for number in numbers):
                yield name
