"""The backward pass of a step's own passes, after those of the micro-batches.

DDP, FSDP and DeepSpeed prepare for a backward pass when their wrapper is called. So each of these is made to look like
one more micro-batch: the wrapper is called, gives a scalar, and that scalar's backward pass carries the gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...models import sharding
from ...models.trees import map_leaves

Gradients = list[tuple[Tensor, Tensor]]  # tensors in a graph, each with its gradient


class Backward:
    """For the model as the training loop calls it, with its wrappers."""

    def __init__(self, wrapper: nn.Module) -> None:
        self.wrapper = wrapper
        self.ddp = sharding.ddp_of(wrapper)
        self.is_deepspeed = sharding.is_deepspeed(wrapper)
        self._is_sharded = sharding.is_sharded(wrapper.modules())
        self.is_spread = self.ddp is not None or self.is_deepspeed or self._is_sharded

    @property
    def must_end_the_step(self) -> bool:
        """DDP averages gradients, and DeepSpeed updates weights, in the last backward pass, which must then be ours."""
        return self.ddp is not None or self.is_deepspeed

    @contextmanager
    def not_the_last(self) -> Iterator[None]:
        """Around a forward and a backward pass that must not end the step."""
        if self.ddp is None:
            yield
        else:
            with self.ddp.no_sync():
                yield

    def run(self, gradients: Callable[[], Gradients], body: nn.Module | None, ends_the_step: bool) -> None:
        """`gradients` may run `body` again to make its graph."""

        def scalar(*_: Any) -> Tensor:
            pairs = gradients()
            if ends_the_step and self.ddp is not None:
                pairs += self._zeros_outside(body if pairs else None)
            anchor = torch.empty(0, requires_grad=True, device=next(self.wrapper.parameters()).device)
            carried = _Carry.apply([gradient for _, gradient in pairs], anchor, *(tensor for tensor, _ in pairs))
            return carried if pairs else self.with_a_weight(carried)

        with torch.enable_grad():
            if ends_the_step:
                self.backward(self._through_the_wrapper(scalar))
            else:
                with self.not_the_last():
                    self.backward(self._through_the_wrapper(scalar))

    def with_a_weight(self, output: Any) -> Any:
        """ZeRO-2 fails on a backward pass that reaches no weight, as that of a frozen head would. So add a zero."""
        if not (self.is_deepspeed and torch.is_grad_enabled()) or self._is_sharded:
            return output
        trained = [weight for weight in self.wrapper.parameters() if weight.requires_grad]
        zero = min(trained, key=Tensor.numel).flatten()[:0].sum()
        return map_leaves(lambda _, leaf: leaf + zero if isinstance(leaf, Tensor) else leaf, output)

    def backward(self, scalar: Tensor) -> None:
        scalar.backward()

    def _zeros_outside(self, body: nn.Module | None) -> Gradients:
        """DDP waits for a gradient of every weight. The head's came earlier, so it gets a zero now."""
        inside = set() if body is None else set(body.parameters())
        outside = [weight for weight in self.wrapper.parameters() if weight.grad is not None and weight not in inside]
        return [(weight, weight.new_zeros(()).expand_as(weight)) for weight in outside]

    def _through_the_wrapper(self, scalar: Callable[..., Tensor]) -> Tensor:
        if not self.is_spread:
            return scalar()
        attributes = vars(sharding.beneath_wrappers(self.wrapper))
        own = attributes.get("forward")
        attributes["forward"] = torch.compiler.disable(scalar)
        try:
            return self.wrapper(torch.zeros(()))
        finally:
            del attributes["forward"]
            attributes.update({} if own is None else {"forward": own})


class _Carry(torch.autograd.Function):
    """A scalar whose backward pass hands out given gradients. They are scaled already, so it ignores its own."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return anchor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *gradients
