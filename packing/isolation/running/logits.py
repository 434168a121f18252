"""Logits in the batch's shape, which are copied there from the distinct tokens' only if someone reads them.

A training step that takes the model's own loss never does. The copy would be the step's largest tensor: 2 GB for
8,192 slots and a vocabulary of 128,000, and twice that again once Accelerate has cast it to fp32.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...models import internals
from ...models.trees import map_leaves
from ..indexing import Gather


class LazyLogits(Tensor):
    """To autograd it is an ordinary tensor, (B, T, V). Each operator that is given it gets its `dense` copy instead."""

    distinct: Tensor  # (N, V)
    entries: Tensor  # (B * T,): the distinct token in each slot
    __torch_function__ = internals.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, distinct: Tensor, entries: Tensor, shape: Any, dtype: torch.dtype) -> "LazyLogits":
        logits = internals.tensor_without_memory(cls, shape, dtype, distinct.device)
        logits.distinct, logits.entries = distinct, entries
        return logits

    @cached_property
    def dense(self) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            return self.distinct.index_select(0, self.entries).to(self.dtype).view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Accelerate casts every output of the model to fp32, and DDP clones them. Neither needs the values.
        if operator in internals.COPIES and "dense" not in vars(args[0]):
            logits, dtype = args[0], kwargs.get("dtype", args[0].dtype)
            if dtype in (logits.dtype, torch.float32) and kwargs.get("device", logits.device) == logits.device:
                return cls(logits.distinct, logits.entries, logits.shape, dtype)
        args, kwargs = map_leaves(lambda _, leaf: leaf.dense if isinstance(leaf, cls) else leaf, (args, kwargs))
        return operator(*args, **kwargs)

    # These methods read a tensor's memory without calling an operator.

    def data_ptr(self) -> int:
        return self.dense.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.dense.untyped_storage()

    def tolist(self) -> list:
        return self.dense.tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


class LazyGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, distinct: Tensor, entries: Tensor, batch_shape: tuple[int, int]) -> Tensor:
        ctx.shape, ctx.index = distinct.shape, entries
        ctx.set_materialize_grads(False)  # DDP sends None for an unused output, which would become a tensor of zeros
        return LazyLogits(distinct.detach(), entries, (*batch_shape, distinct.shape[1]), distinct.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if gradient is None else Gather.backward(ctx, gradient.flatten(0, 1))[0], None, None
