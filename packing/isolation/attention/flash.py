"""The fused kernels. Each needs one launch for a whole row, a recent GPU and half precision.

All of them take grouped heads, and align a causal mask at the bottom right, as `Spans` needs. Their windows count
the tokens on each side of a query, without the query itself, and -1 means no limit.
"""

import inspect
from abc import abstractmethod
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...models import internals
from ...models.internals import Capability
from .kernel import AttentionOptions, AttentionPattern, Kernel, LayerFacts, Offsets, Spans

_LARGE_SHARED_MEMORY = ((8, 0), (9, 0), (10, 0))  # A100, H100 and B200


class FusedKernel(Kernel):
    """A subclass states what it supports, and calls its function."""

    gpus: tuple[int, ...] = (8, 9, 10, 11, 12)  # the major CUDA capabilities on which it can train
    takes_dropout = False
    takes_softcap = False
    can_be_compiled = False  # `torch.compile` can trace it

    def obstacle(self, layer: LayerFacts) -> str | None:
        if layer.gpu is None:
            return "the model is not on a CUDA or ROCm device"
        if layer.gpu < (8, 0):
            return "the GPU is older than Ampere (SM80)"
        if layer.dtype not in (torch.float16, torch.bfloat16):
            return "attention does not run in fp16 or bf16"
        if layer.head_size > 256 or layer.head_size % 8 or layer.head_size != layer.value_size:
            return "the head size is over 256, not a multiple of 8, or different for values"
        if layer.sinks or layer.custom_mask:
            return "the layer has attention sinks or a mask pattern of its own"
        if not self.is_installed:
            return "it is not installed"
        if layer.gpu[0] not in self.gpus:
            return f"it cannot train on an SM{layer.gpu[0]}{layer.gpu[1]} GPU"
        if layer.dropout and layer.softcap:
            return "the layer needs attention dropout with a softcap"
        if layer.dropout and not self.takes_dropout:
            return "the layer needs attention dropout"
        if layer.softcap and not self.takes_softcap:
            return "the layer needs a softcap"
        if not self.fits_head(layer):
            return f"it cannot train with heads of {layer.head_size} on this GPU"
        return None

    def fits_head(self, layer: LayerFacts) -> bool:
        """FlashAttention 2's rule: over 192, a head's backward pass needs a data-centre GPU's shared memory."""
        if layer.head_size <= 192 or layer.gpu in _LARGE_SHARED_MEMORY:
            return True
        return layer.head_size > 224 and not layer.dropout

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        key, value = spans.keys_of_each_span(key, value)
        return self.varlen(query, key, value, spans.offsets(query.device), options)

    @property
    @abstractmethod
    def is_installed(self) -> bool: ...

    @abstractmethod
    def varlen(self, query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, options: AttentionOptions) -> Tensor:
        """Attention between the runs of queries and of keys that `offsets` marks."""


class TorchVarlen(FusedKernel):
    """The copy of FlashAttention 2 inside PyTorch.

    It is called directly, because `torch.nn.attention.varlen` is missing before torch 2.10, takes no dropout, adds
    two Python operators to each layer, and may hand the work to cuDNN, which plans anew for each length.
    """

    name = "torch_varlen"
    takes_dropout = True
    can_be_compiled = True

    @property
    def is_installed(self) -> bool:
        return torch.backends.cuda.is_flash_attention_available() and internals.has(Capability.VARLEN_KERNEL)

    def varlen(self, query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, options: AttentionOptions) -> Tensor:
        left, right = _window(options.pattern)
        tensors = (query.contiguous(), key.contiguous(), value.contiguous())
        keywords = {"scale": options.scale, "window_size_left": left, "window_size_right": right}
        return internals.varlen_flash_attention(*tensors, *offsets, options.dropout, options.pattern.causal, **keywords)


class FlashAttention(FusedKernel):
    """A generation of FlashAttention, from its own package or from the Hub.

    Args:
        hub_name: the repository on the Hub that a model was loaded with, such as "kernels-community/flash-attn2".
    """

    package: str
    takes_softcap = True

    def __init__(self, hub_name: str | None = None) -> None:
        self.hub_name = hub_name
        self.name = hub_name or self.name

    @cached_property
    def function(self) -> Any:
        if self.hub_name:
            return internals.hub_varlen_function(self.hub_name)
        try:
            function = import_module(self.package).flash_attn_varlen_func
        except Exception:  # it is missing, or was built for another torch, CUDA or CUTLASS
            return None
        # flash-attn 2.8 holds an early draft of version 4, which lacks this parameter.
        return function if "max_seqlen_q" in inspect.signature(function).parameters else None

    @property
    def is_installed(self) -> bool:
        return self.function is not None

    def varlen(self, query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, options: AttentionOptions) -> Tensor:
        dropout = {"dropout_p": options.dropout} if options.dropout else {}
        output = self.function(  # by keyword, as each generation orders these differently
            query,
            key,
            value,
            cu_seqlens_q=offsets.queries,
            cu_seqlens_k=offsets.keys,
            max_seqlen_q=offsets.most_queries,
            max_seqlen_k=offsets.most_keys,
            softmax_scale=options.scale,
            causal=options.pattern.causal,
            window_size=self.window(options.pattern),
            softcap=options.softcap or 0.0,
            **dropout,
        )
        return output[0] if isinstance(output, tuple) else output  # some versions add the softmax's denominators

    def window(self, pattern: AttentionPattern) -> tuple[int | None, int | None]:
        return _window(pattern)


class FlashAttention2(FlashAttention):
    name = "flash_attention_2"
    package = "flash_attn"
    takes_dropout = True
    can_be_compiled = True


class FlashAttention3(FlashAttention):
    name = "flash_attention_3"
    package = "flash_attn_interface"
    gpus = (8, 9)

    def fits_head(self, layer: LayerFacts) -> bool:
        return True


class FlashAttention4(FlashAttention):
    name = "flash_attention_4"
    package = "flash_attn.cute"
    gpus = (9, 10, 11, 12)  # on Ampere it has no backward pass

    def fits_head(self, layer: LayerFacts) -> bool:
        """Hopper takes any head. Only the sizes up to 128 work on every Blackwell GPU."""
        return layer.head_size <= 128 or layer.gpu == (9, 0)

    def window(self, pattern: AttentionPattern) -> tuple[int | None, int | None]:
        """Here None means no limit."""
        return (None, None) if pattern.window is None else _window(pattern)


def _window(pattern: AttentionPattern) -> tuple[int, int]:
    """How many tokens a query sees on its left, and on its right."""
    if pattern.window is None:
        return -1, -1
    reach = pattern.window - 1
    return reach, 0 if pattern.causal else reach
