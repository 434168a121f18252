"""Which attention kernel runs a layer, and why the others do not."""

import re
from functools import cache

import torch

from ...errors import PackingError
from .flash import FlashAttention2, FlashAttention3, FlashAttention4, FusedKernel, TorchVarlen
from .kernel import Kernel, Layer
from .proof import fault_of
from .sdpa import Sdpa

_FASTEST_FIRST = (FlashAttention3, FlashAttention4, FlashAttention2, TorchVarlen, Sdpa)
NAMES = tuple(kind.name for kind in _FASTEST_FIRST)
KERNELS: dict[str, Kernel] = {kind.name: kind() for kind in _FASTEST_FIRST}  # those from the Hub are added when used

_ON_THE_HUB = re.compile(r"kernels-community/(?:vllm-)?flash-attn(?P<generation>[234]?)(?:@.+)?")
_GENERATIONS = {"": FlashAttention2, "2": FlashAttention2, "3": FlashAttention3, "4": FlashAttention4}


def choose(layer: Layer, device: torch.device, wanted: str = "auto", loaded_with: str | None = None) -> tuple[str, str]:
    """The name of a kernel in `KERNELS`, and why it was chosen.

    Args:
        wanted: the user's choice.
        loaded_with: the model's own `attn_implementation`. If that is a FlashAttention, it is tried first.
    """
    if wanted != "auto":
        if problem := KERNELS[wanted].obstacle(layer) or _fault_of(wanted, layer, device):
            raise PackingError(f"The {wanted} kernel cannot run here: {problem}. Use kernel='auto'.")
        return wanted, "it was asked for"

    own = _flash_attention_named(loaded_with or "")
    passed_over: dict[str, list[str]] = {}  # an obstacle -> the kernels that it stops
    for name in dict.fromkeys([own, *NAMES] if own else NAMES):
        problem = KERNELS[name].obstacle(layer)
        if problem is None and name == FlashAttention3.name != own and layer.gpu != (9, 0):
            problem = "it is faster only on a Hopper GPU"
        problem = problem or _fault_of(name, layer, device)
        if problem is None:
            break
        passed_over.setdefault(problem, []).append(name)
    if name == own:
        return name, "the model was loaded with it"
    why = "; ".join(f"not {' or '.join(names)}, as {problem}" for problem, names in passed_over.items())
    return name, why or "it is the fastest kernel, and it supports this layer"


def _fault_of(name: str, layer: Layer, device: torch.device) -> str | None:
    return fault_of(KERNELS[name], layer, device) if isinstance(KERNELS[name], FusedKernel) else None


def _flash_attention_named(implementation: str) -> str | None:
    """The kernel behind one of transformers' names for attention, if that is a FlashAttention."""
    name = implementation.removeprefix("paged|")
    if name not in KERNELS and (match := _ON_THE_HUB.fullmatch(name)):
        KERNELS[name] = _GENERATIONS[match["generation"]](name)
    return name if "flash" in name and name in KERNELS else None


@cache
def gpu_capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
