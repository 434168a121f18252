"""Models whose weights are spread over several processes.

FSDP gathers a layer's weights each time the layer is called, and every rank must take part. Ranks hold unequal
numbers of examples, so a module that runs once per example, with such a layer inside, runs in *lockstep*: as often on
each rank as on the rank with the most.
"""

from collections.abc import Iterable
from typing import Any

import torch
from accelerate.state import AcceleratorState, is_initialized
from torch import distributed, nn

from ..errors import PackingError


def is_sharded(modules: Iterable[nn.Module]) -> bool:
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in modules)


def holds_shards(module: nn.Module) -> bool:
    """Whether a module inside it is sharded. Its own weights do not count: they are gathered once for the row."""
    return is_sharded(inner for inner in module.modules() if inner is not module)


def largest_on_any_rank(number: int, model: nn.Module) -> int:
    largest = torch.tensor(number, device=next(model.parameters()).device)
    for group in _groups(model):
        distributed.all_reduce(largest, distributed.ReduceOp.MAX, group)
    return int(largest)


def _groups(model: nn.Module) -> list[Any]:
    """The process groups that hold the model's shards. None stands for all processes."""
    meshes = (getattr(parameter, "device_mesh", None) for parameter in model.parameters())
    mesh = next((mesh for mesh in meshes if mesh is not None), None)
    return [None] if mesh is None else mesh.get_all_groups()


def first_offer(offer: Any, model: nn.Module) -> Any:
    """The offer of the lowest rank that has one, or None if all offer None."""
    for group in _groups(model):
        offers: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(offers, offer, group)
        offer = next((each for each in offers if each is not None), None)
    return offer


def refuse_zero_3(model: nn.Module) -> None:
    """ZeRO-3 gathers weights in every submodule, so no module can run a different number of times on each rank."""
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise PackingError(
            "This model's weights are partitioned by DeepSpeed ZeRO-3, under which packing cannot examine a model "
            "or run a layer once per example. Use ZeRO-2 or FSDP2."
        )


def refuse_split_rows() -> None:
    parallelism = getattr(AcceleratorState(), "parallelism_config", None) if is_initialized() else None
    if max(getattr(parallelism, "cp_size", 1), getattr(parallelism, "sp_size", 1)) > 1:
        raise PackingError(
            "Context parallelism and sequence parallelism give each rank a part of every row, and packing needs "
            "whole examples. Set cp_size and sp_size to 1, and lower the capacity if a row does not fit."
        )
