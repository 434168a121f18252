"""Which attention kernel can serve a layer on this device, and why the faster ones cannot."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch

from ...errors import PackingError

_FUSED = {  # fastest first
    "flash_attention_3": ("flash_attn_interface", "flash_attn_varlen_func"),
    "flash_attention_2": ("flash_attn", "flash_attn_varlen_func"),
    "torch_varlen": ("torch.nn.attention.varlen", "varlen_attn"),
}
KERNELS = (*_FUSED, "sdpa")


class Layer(NamedTuple):
    """All that the choice depends on."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    value_size: int
    dropout: bool = False
    softcap: bool = False
    sinks: bool = False
    custom_mask: bool = False


class Function(NamedTuple):
    call: Callable[..., Any]
    groups_heads: bool  # it takes `enable_gqa`


LOADED: dict[str, Function] = {}  # the kernels that have been chosen; compiled code cannot import one


def choose(layer: Layer, wanted: str = "auto") -> tuple[str, str]:
    """The fastest kernel that can do the job, and why."""
    if wanted != "auto":
        if wanted != "sdpa" and (problem := obstacle(wanted, layer)):
            raise PackingError(f"The {wanted} kernel cannot run here: {problem}. Use kernel='auto'.")
        return wanted, "it was asked for"
    chosen = "sdpa"
    passed_over: dict[str, list[str]] = {}
    for name in _FUSED:
        problem = obstacle(name, layer)
        if problem is None:
            chosen = name
            break
        passed_over.setdefault(problem, []).append(name)
    why = "; ".join(f"not {' or '.join(names)}, as {problem}" for problem, names in passed_over.items())
    return chosen, why or "it is the fastest kernel, and it supports this layer"


def obstacle(name: str, layer: Layer) -> str | None:
    """Why this fused kernel cannot serve the layer. If it can, it is in `LOADED` afterwards."""
    capability = gpu_capability(layer.device)
    if capability is None:
        return "the model is not on a CUDA device"
    if capability < (8, 0):
        return "the GPU is older than Ampere (SM80)"
    if layer.dtype not in (torch.float16, torch.bfloat16):
        return "attention does not run in fp16 or bf16"
    if layer.head_size > 256 or layer.head_size % 8 or layer.head_size != layer.value_size:
        return "the head size is over 256, not a multiple of 8, or different for values"
    if layer.sinks or layer.custom_mask:
        return "the layer has attention sinks or a mask pattern of its own"
    function = load(name)
    if function is None:
        return "it is not installed"
    if name == "flash_attention_3" and capability[0] != 9:
        return "it needs a Hopper GPU"
    if layer.dropout and layer.softcap:
        return "the layer needs attention dropout with a softcap"
    if layer.dropout and name != "flash_attention_2":
        return "the layer needs attention dropout"
    if name == "torch_varlen":
        if layer.softcap:
            return "the layer needs a softcap"
        if not torch.backends.cuda.is_flash_attention_available():
            return "this PyTorch was built without flash attention"
        if not {"window_size", "scale"} <= _parameters(function):
            return "this PyTorch's version takes no window or scale"
    LOADED[name] = Function(function, "enable_gqa" in _parameters(function))
    return None


@cache
def gpu_capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


@cache
def load(name: str) -> Any:
    module, function = _FUSED[name]
    try:
        return getattr(import_module(module), function, None)
    except (ImportError, OSError):  # missing, or built for another torch or CUDA
        return None


@cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
