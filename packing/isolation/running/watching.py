"""What a comparison of results cannot show: what the user's hooks do, and whether the model talks to other ranks."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...models.trees import tensors
from .scopes import current_row

_READ_OUT = ("item", "tolist", "numpy", "__float__", "__array__")


class HookWatch(TorchFunctionMode):
    """Stands in for each of the user's hooks, and calls it."""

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
    """A rank that checks must not wait for the ranks that do not."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(function, "__module__", None) or "").startswith("torch.distributed.distributed_c10d"):
            raise TalksToOtherRanks
        return function(*args, **(kwargs or {}))
