"""Watching the operations of a forward pass, for faults that a comparison of today's outputs would miss.

ESM scales each embedding by the row's share of <mask> tokens. No output shows that on a batch without one, but the sum
along the row is there on every batch.
"""

import weakref
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.segments import Segments
from ..models.tensors import tensors
from .call import PackedRow, Passthrough, current_row, current_scope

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

    def _follow(self, name: str, args: tuple, kwargs: dict[str, Any], result: Any, row: PackedRow) -> None:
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


def _has_the_row(tensor: Tensor, row: PackedRow) -> bool:
    return tensor.shape[:2] == (1, row.tokens) or tensor.shape == (row.tokens,)


def _are_the_ids(tensor: Tensor, row: PackedRow) -> bool:
    ids = row.input_ids
    is_alike = ids is not None and tensor.dtype == ids.dtype and tensor.shape == ids.shape
    return is_alike and ids is not None and torch.equal(tensor.to(ids.device), ids)


def _goes_along_the_row(
    name: str, tensor: Tensor, args: tuple, kwargs: dict[str, Any], outputs: list[Tensor], row: PackedRow
) -> bool:
    if not _has_the_row(tensor, row):
        return False
    if name in _SCANS:
        axes = kwargs.get("dim", kwargs.get("dims", args[-1]))
        token_axis = min(tensor.ndim - 1, 1)
        axes = axes if isinstance(axes, tuple | list) else [axes]
        return any(isinstance(axis, int) and axis % tensor.ndim == token_axis for axis in axes)
    return name in _REDUCTIONS and not any(_has_the_row(output, row) for output in outputs)


class RowWatch(MixWatch):
    """A `MixWatch` that also sees a dependence on the row's length, which only a long row would show in its outputs.

    Llama 4's temperature is 1 for the first 8,191 tokens, and dynamic RoPE is plain RoPE up to the trained length. But
    the operations show: row indices that become floats, and position ids that are reduced to one number.
    """

    def __init__(self, segments: Segments) -> None:
        super().__init__()
        self._positions = torch.from_numpy(segments.position_ids)
        self._from_row_index: dict[int, Tensor] = {}  # holding each tensor keeps its id unique
        self.uses_row_index = False
        self.uses_longest = False

    @property
    def reason(self) -> str | None:
        if self.uses_longest:
            return "it depends on the longest example in the row"
        return "it depends on a token's index in the row" if self.uses_row_index else super().reason

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        name = getattr(function, "__name__", "")
        on_one_segment = isinstance(current_scope(), Passthrough)
        outputs = list(tensors(result).values())
        if not outputs or on_one_segment:
            return result
        inputs = list(tensors((args, kwargs)).values())
        if name != "split" and outputs[0].numel() == 1 and any(map(self._is_positions, inputs)):
            self.uses_longest = True
        derived = any(map(self._comes_from_row_index, inputs if name == "embedding" else value_inputs(name, inputs)))
        for output in outputs:
            if derived or is_row_index(output, len(self._positions)):
                self.uses_row_index |= output.is_floating_point()
                self._from_row_index[id(output)] = output
        return result

    def _comes_from_row_index(self, tensor: Tensor) -> bool:
        return id(tensor) in self._from_row_index or is_row_index(tensor, len(self._positions))

    def _is_positions(self, tensor: Tensor) -> bool:
        return tensor.shape[-1:] == self._positions.shape and bool((tensor.cpu() == self._positions).all())


def is_row_index(tensor: Tensor, tokens: int) -> bool:
    """Whether it counts up by one along the row, with an entry for each token and perhaps one for the end."""
    if tensor.numel() not in (tokens, tokens + 1) or tensor.dtype == torch.bool or tensor.is_complex():
        return False
    return bool((tensor.flatten().diff() == 1).all())


_READ_OUT = ("item", "tolist", "numpy", "__float__", "__array__")

HOOK_COMPUTES = "a hook computes in the layers, and may do so in another way for each micro-batch"


class HookWatch(TorchFunctionMode):
    """Calls each of the user's hooks, and sees whether it computes with its tensors or keeps them."""

    def __init__(self) -> None:
        super().__init__()
        self.is_active = False  # some hook computes with its tensors, and so may treat each row in its own way
        self._reads_out = False
        self._from_the_row: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @property
    def keeps_values(self) -> bool:
        """Once the call is over: whether a hook has taken away values, which it got in the row's shape."""
        return self._reads_out or len(self._from_the_row) > 0

    def call(self, hook: Callable[..., Any], *args: Any) -> Any:
        if current_row() is not None:
            self._note([tensor for tensor in tensors(args).values() if tensor.is_floating_point()])
        with self:
            result = hook(*args)
        self.is_active |= result is not None and not any(result is given for given in args)
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name, made = getattr(function, "__name__", ""), list(tensors(result).values())
        self.is_active |= name == "__setitem__" or (bool(made) and name != "requires_grad_")
        if any(id(tensor) in self._from_the_row for tensor in tensors((args, kwargs)).values()):
            self._reads_out |= name in _READ_OUT
            self._note(made)
        return result

    def _note(self, found: list[Tensor]) -> None:
        self._from_the_row.update({id(tensor): tensor for tensor in found})


class TalksToOtherRanks(Exception):
    pass


class NoCollectives(TorchFunctionMode):
    """Raises if the model talks to other ranks. A rank that checks by itself must not wait for them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(function, "__module__", None) or "").startswith("torch.distributed.distributed_c10d"):
            raise TalksToOtherRanks
        return function(*args, **(kwargs or {}))
