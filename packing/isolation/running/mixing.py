"""Seeing operations that mix across the row, whatever values they are given today.

ESM scales each embedding by the row's share of <mask> tokens. No comparison shows that on a batch without one, but the
sum along the row is there on every batch.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...models.trees import tensors
from .call import Row
from .scopes import current_row

_REDUCTIONS = frozenset(
    {"sum", "mean", "prod", "any", "all", "max", "min", "amax", "amin", "argmax", "argmin", "std", "var", "median"}
    | {"norm", "linalg_vector_norm", "logsumexp", "count_nonzero", "unique", "bincount", "__contains__", "tolist"}
)
_SCANS = frozenset({"cumsum", "cumprod", "cummax", "cummin", "roll", "flip"})
# These use indices to move values about, as a mixture of experts does, and do not compute with them.
_MOVES = ("__getitem__", "__setitem__", "index_", "gather", "scatter", "take", "new_", "_like")


def value_inputs(name: str, inputs: list[Tensor]) -> list[Tensor]:
    """The inputs whose values go into the result of the function of this name."""
    if name == "embedding":
        return inputs[1:]
    return inputs[:1] if any(move in name for move in _MOVES) else inputs


class MixWatch(TorchFunctionMode):
    """Within `with MixWatch() as watch:`, `watch.mixes` turns true in two cases.

    One is a reduction or a scan, along the row, of anything that was worked out from the token ids. The other is such
    an operation on any tensor, if its result then goes into the tokens' values. A mere statistic does not count.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mixes = False
        self._from_ids: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._mixed: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    @property
    def reason(self) -> str | None:
        return "it computes across the whole row, so that examples could influence each other" if self.mixes else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name, row = getattr(function, "__name__", ""), current_row()
        if name != "__get__" and row is not None and row.tokens > 1:
            self._follow(name, args, kwargs or {}, result, row)
        return result

    def _follow(self, name: str, args: tuple, kwargs: dict[str, Any], result: Any, row: Row) -> None:
        outputs = list(tensors(args[0] if name == "__setitem__" else result).values())
        inputs = list(tensors((args, kwargs)).values())
        values = inputs if name == "__setitem__" else value_inputs(name, inputs)
        from_ids = any(id(tensor) in self._from_ids or _are_the_ids(tensor, row) for tensor in values)
        mixes_here = bool(inputs) and _goes_along_the_row(name, inputs[0], args, kwargs, outputs, row)
        self.mixes |= mixes_here and from_ids
        for output in outputs:
            is_hidden_state = output.is_floating_point() and output.ndim > 2 and _has_the_row(output, row)
            if from_ids and not is_hidden_state:
                self._from_ids[id(output)] = output
            if mixes_here or any(id(tensor) in self._mixed for tensor in values):
                self._mixed[id(output)] = output
                self.mixes |= is_hidden_state


def _has_the_row(tensor: Tensor, row: Row) -> bool:
    return tensor.shape[:2] == (1, row.tokens) or tensor.shape == (row.tokens,)


def _are_the_ids(tensor: Tensor, row: Row) -> bool:
    ids = row.input_ids
    is_alike = ids is not None and tensor.dtype == ids.dtype and tensor.shape == ids.shape
    return is_alike and ids is not None and torch.equal(tensor.to(ids.device), ids)


def _goes_along_the_row(
    name: str, tensor: Tensor, args: tuple, kwargs: dict[str, Any], outputs: list[Tensor], row: Row
) -> bool:
    if not _has_the_row(tensor, row):
        return False
    if name in _SCANS:
        axes = kwargs.get("dim", kwargs.get("dims", args[-1]))
        token_axis = min(tensor.ndim - 1, 1)
        axes = axes if isinstance(axes, tuple | list) else [axes]
        return any(isinstance(axis, int) and axis % tensor.ndim == token_axis for axis in axes)
    return name in _REDUCTIONS and not any(_has_the_row(output, row) for output in outputs)
