"""Models that are spread over several processes, or *ranks*.

FSDP and ZeRO-3 gather a layer's weights each time the layer is called, and every rank must take part. So the ranks must
work in *lockstep*: make the same decisions, and call each layer equally often, although they hold different examples.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ..core.errors import PackingError
from . import internals
from .experiments import overridden
from .tensors import map_leaves


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_sharded(modules: Iterable[nn.Module]) -> bool:
    return is_distributed() and any(is_fsdp_unit(module) or internals.is_partitioned(module) for module in modules)


def is_fsdp_unit(module: nn.Module) -> bool:
    return type(module).__name__.startswith(("FSDP", "FullyShardedDataParallel"))


def units_shared_with_the_head(body: nn.Module) -> list[Any]:
    """FSDP2's units with modules both in the body and outside it. Accelerate makes one of the last norm and the head.

    FSDP gathers such a unit when its first module runs. If the body runs without the head, we must gather it ourselves.
    """
    inside = set(body.modules())
    return [module for module in body.modules() if not inside.issuperset(internals.modules_of_unit(module))]


def is_deepspeed(module: nn.Module) -> bool:
    return type(module).__module__.startswith("deepspeed.")


def ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    return next((each for each in _wrappers(model) if isinstance(each, DistributedDataParallel)), None)


def beneath_wrappers(model: nn.Module) -> nn.Module:
    """The module whose `forward` is called by DDP, FSDP, DeepSpeed's engine and `torch.compile`."""
    return _wrappers(model)[-1]


def _wrappers(model: nn.Module) -> list[nn.Module]:
    """From the outside in, and then the module inside."""
    only_wraps = type(model).__name__ in ("OptimizedModule", "FullyShardedDataParallel")
    if only_wraps or isinstance(model, DistributedDataParallel) or is_deepspeed(model):
        return [model, *_wrappers(next(model.children()))]
    return [model]


def holds_shards(module: nn.Module) -> bool:
    """Whether a module inside it is sharded. Its own weights do not count: they are gathered once for the row."""
    return is_sharded(inner for inner in module.modules() if inner is not module)


def largest_on_any_rank(number: int, model: nn.Module) -> int:
    largest = torch.tensor(int(number), device=next(model.parameters()).device)
    for group in _groups(model):
        distributed.all_reduce(largest, distributed.ReduceOp.MAX, group)
    return int(largest)


def _groups(model: nn.Module) -> list[Any]:
    """The process groups that hold the model's shards. None stands for all processes."""
    meshes = (getattr(parameter, "device_mesh", None) for parameter in model.parameters())
    mesh = next((mesh for mesh in meshes if mesh is not None), None)
    return [None] if mesh is None else mesh.get_all_groups()


def from_all_ranks(own: Any, model: nn.Module) -> list[Any]:
    """What each rank passes as `own`, in the same order on all of them."""
    found = [own]
    for group in _groups(model):
        gathered: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(gathered, found, group)
        found = [each for part in gathered for each in part]
    return found


def first_offer(offer: Any, model: nn.Module) -> Any:
    """The value of the lowest rank that passes one, or None if all pass None."""
    return next((each for each in from_all_ranks(offer, model) if each is not None), None)


def refuse_split_rows() -> None:
    state = sys.modules.get("accelerate.state")  # a job in another environment may not have Accelerate
    is_set_up = state is not None and state.is_initialized()
    parallelism = getattr(state.AcceleratorState(), "parallelism_config", None) if state and is_set_up else None
    if max(getattr(parallelism, "cp_size", 1), getattr(parallelism, "sp_size", 1)) > 1:
        raise PackingError(
            "Context parallelism and sequence parallelism give each rank a part of every row, and packing needs "
            "whole examples. Set cp_size and sp_size to 1, and pack shorter rows if one does not fit."
        )


# A backward pass that the training loop did not ask for. DDP, FSDP and DeepSpeed prepare for one when their wrapper is
# called. So it is made to look like one more micro-batch: the wrapper returns a scalar, whose backward pass it is.


TensorGradients = list[tuple[Tensor, Tensor]]  # tensors in a graph, each with its gradient


class ExtraBackward:
    """Runs extra backward passes on the model as the training loop calls it, inside its wrappers."""

    def __init__(self, wrapper: nn.Module) -> None:
        self.wrapper = wrapper
        self.ddp = ddp_of(wrapper)
        self.is_deepspeed = is_deepspeed(wrapper)
        self._is_sharded = is_sharded(wrapper.modules())
        self.is_on_several_ranks = self.ddp is not None or self.is_deepspeed or self._is_sharded

    @property
    def must_end_the_step(self) -> bool:
        """DDP averages gradients, and DeepSpeed updates weights, in the last backward pass, which must then be ours."""
        return self.ddp is not None or self.is_deepspeed

    @contextmanager
    def not_the_last(self) -> Iterator[None]:
        """Around a forward and a backward pass that must not end the step. For DDP that is `no_sync`."""
        if self.ddp is None:
            yield
        else:
            with self.ddp.no_sync():
                yield

    def run(self, gradients: Callable[[], TensorGradients], body: nn.Module | None, ends_the_step: bool) -> None:
        """Send the gradients that `gradients()` returns backward. It may run `body` again to make their graph."""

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

    def _zeros_outside(self, body: nn.Module | None) -> TensorGradients:
        """DDP waits for a gradient of every weight. The head's came earlier, so it gets a zero now."""
        inside = set() if body is None else set(body.parameters())
        outside = [weight for weight in self.wrapper.parameters() if weight.grad is not None and weight not in inside]
        return [(weight, weight.new_zeros(()).expand_as(weight)) for weight in outside]

    def _through_the_wrapper(self, scalar: Callable[..., Tensor]) -> Tensor:
        """Call the wrapper with `scalar` in place of the model's `forward`, so that it prepares for a backward pass."""
        if not self.is_on_several_ranks:
            return scalar()
        with overridden([beneath_wrappers(self.wrapper)], forward=torch.compiler.disable(scalar)):
            return self.wrapper(torch.zeros(()))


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
