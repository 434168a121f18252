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
from . import choosing, operator
from .flash import FusedKernel
from .kernel import AttentionOptions, Layer
from .masks import DeferredMask, defer
from .spans import AttentionPattern, Offsets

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
        pattern = attention_mask.pattern
    elif attention_mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        pattern = AttentionPattern(window=sliding_window)
    else:
        raise NeedsWholeSegments("it builds its own attention mask")
    if call.shares and (pattern.custom or not pattern.causal):
        raise NeedsWholeSegments("its attention is not plainly causal")

    device = query.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    query = query.to(dtype).squeeze(0).transpose(0, 1)  # (T, H, D)
    key = key.to(dtype).squeeze(0).transpose(0, 1)
    value = value.to(dtype).squeeze(0).transpose(0, 1)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    mask = attention_mask.allowed if pattern.custom else None
    options = AttentionOptions(scale, pattern, dropout, softcap, s_aux, mask)
    extras = (bool(dropout), bool(softcap), s_aux is not None, pattern.custom)
    name = _choose(call.kernel, call.loaded_with, device, dtype, int(query.shape[-1]), int(value.shape[-1]), *extras)
    if not torch.compiler.is_compiling():
        output = choosing.KERNELS[name].attend(query, key, value, call.spans(pattern), options)
    else:
        output = _attend_compiled(name, query, key, value, options, call)
    return output.unsqueeze(0), None


def _attend_compiled(
    name: str, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, call: Call
) -> Tensor:
    kernel = choosing.KERNELS[name]
    if options.pattern.custom:
        return _attend_outside_the_graph(name, query, key, value, options, call)
    if isinstance(kernel, FusedKernel) and kernel.can_be_compiled and not (call.shares or options.pattern.chunk):
        offsets = call.offsets.to(query.device)  # the spans are the examples
        return kernel.varlen(query, key, value, Offsets(offsets, offsets, call.longest, call.longest), options)
    return operator.attend(name, query, key, value, call.row, options)


@torch.compiler.disable
def _attend_outside_the_graph(
    name: str, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, call: Call
) -> Tensor:
    return choosing.KERNELS[name].attend(query, key, value, call.spans(options.pattern), options)


@torch.compiler.assume_constant_result
def _choose(wanted: str, loaded_with: str | None, device: torch.device, *facts: Any) -> str:
    """Once in a call for each kind of layer. Compiled code runs this only while it is traced."""
    chosen = _call().kernels
    if (device, facts) not in chosen:
        chosen[device, facts] = choosing.choose(Layer(choosing.gpu_capability(device), *facts), wanted, loaded_with)
    return chosen[device, facts][0]


def _call() -> Call:
    call = current_call()
    if call is None:
        raise PackingError(UNFOLLOWED_CHECKPOINT)
    return call
