"""The attention and mask functions that transformers calls during a packed pass.

`torch.compile` traces this file. On its usual paths it reads only the call's tensors and constants.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ...batch import BOUNDARY_NAMES
from ...errors import PackingError
from ...models import internals
from ..context import IMPLEMENTATION, UNFOLLOWED_CHECKPOINT, Call, NeedsWholeSegments, current_call, implementation_now
from . import choosing, kernels
from .masks import DeferredMask, defer
from .operator import attend_as_operator
from .spans import Offsets, Sight

_NOT_FOR_ATTENTION = ("position_ids", "cache_position", "layer_idx", *BOUNDARY_NAMES)


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, packed_attention)
    AttentionMaskInterface.register(IMPLEMENTATION, deferred_mask)
    internals.override_attention_implementation(implementation_now)


def deferred_mask(**request: Any) -> DeferredMask:
    return defer(request, _call())


def packed_attention(
    module: nn.Module,
    query: Tensor,  # (1, H, T, D)
    key: Tensor,  # (1, H_kv, T, D)
    value: Tensor,  # (1, H_kv, T, D_v)
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    """Attention within each segment, (1, T, H, D_v). It refuses whatever it would otherwise ignore."""
    call = _call()
    for name, given in other.items():
        expected = name in _NOT_FOR_ATTENTION or name in call.input_names
        if given is not None and not isinstance(given, bool) and not expected:
            raise NeedsWholeSegments(f"its attention takes `{name}`")
    if not (query.shape[0] == 1 and query.shape[2] == key.shape[2] == call.tokens):
        raise NeedsWholeSegments("its attention does not have one query and one key for each token")
    if isinstance(attention_mask, DeferredMask):
        sight = attention_mask.sight
    elif attention_mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        sight = Sight(window=sliding_window)
    else:
        raise NeedsWholeSegments("it builds its own attention mask")
    if call.shares and (sight.custom or not sight.causal):
        raise NeedsWholeSegments("its attention is not plainly causal")

    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (tensor.to(dtype).transpose(1, 2) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    needs = kernels.Needs(scale, sight, dropout, softcap, s_aux, attention_mask.allowed if sight.custom else None)
    features = (bool(dropout), bool(softcap), s_aux is not None, sight.custom)
    kernel = _choose(call.kernel, query.device, dtype, int(query.shape[-1]), int(value.shape[-1]), *features)
    return _attend(kernel, query, key, value, needs, call), None


def _attend(kernel: str, query: Tensor, key: Tensor, value: Tensor, needs: kernels.Needs, call: Call) -> Tensor:
    if needs.sight.custom or not (call.shares or torch.compiler.is_compiling()):
        return _attend_directly(kernel, query, key, value, needs, call)
    if kernel == "sdpa" or call.shares or needs.sight.chunk:
        return attend_as_operator(kernel, query, key, value, call.row, needs)
    # Compiled, with nothing shared: a fused kernel is an operator already, and has its own backward pass.
    offsets = call.offsets.to(query.device)
    return kernels.fused(kernel, query, key, value, Offsets(offsets, offsets, call.longest, call.longest), needs)


@torch.compiler.disable
def _attend_directly(
    kernel: str, query: Tensor, key: Tensor, value: Tensor, needs: kernels.Needs, call: Call
) -> Tensor:
    return kernels.attend(kernel, query, key, value, call.spans(needs.sight), needs)


@torch.compiler.assume_constant_result
def _choose(wanted: str, *layer: Any) -> str:
    """Compiled code runs this once, while it is traced."""
    kernel, why = choosing.choose(choosing.Layer(*layer), wanted)
    _call().kernels_used.setdefault(kernel, why)
    return kernel


def _call() -> Call:
    call = current_call()
    if call is None:
        raise PackingError(UNFOLLOWED_CHECKPOINT)
    return call
