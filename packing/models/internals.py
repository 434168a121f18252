"""Every private name of torch and transformers that this library uses. Look here first after an upgrade."""

from typing import Any

import torch
from torch import Tensor, nn

_IMPLEMENTATION = "_attn_implementation_internal"

# Where transformers and torch's CheckpointWrapper keep the function that checkpoints a layer.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
CHECKPOINT_FUNCTIONS = (CHECKPOINT_FUNCTION, "checkpoint_fn")


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str | None) -> None:
    """For the config and its sub-configs, without the checks and downloads of `set_attn_implementation`."""
    config._attn_implementation = name


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers: writing to it changes the module."""
    return module._buffers


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_registered_operator(function: Any) -> bool:
    """Whether it is called as `torch.ops.*`, as the kernels of bitsandbytes and flash-attn are."""
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
