"""What every attention kernel takes, and how it says what it supports."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .spans import AttentionPattern, Spans


class Layer(NamedTuple):
    """The facts about an attention layer that decide which kernels can run it."""

    gpu: tuple[int, int] | None  # the CUDA capability of its device, such as (9, 0) for Hopper
    dtype: torch.dtype
    head_size: int
    value_size: int
    dropout: bool = False
    softcap: bool = False
    sinks: bool = False
    custom_mask: bool = False
    causal: bool = True
    window: int | None = None
    group_size: int = 1  # query heads for each key head


class AttentionOptions(NamedTuple):
    """What a layer asks of attention, beyond staying inside each example."""

    scale: float
    pattern: AttentionPattern
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # (H,): a logit for each head that takes attention and gives nothing
    mask: Callable[[int], Tensor] | None = None  # for a custom pattern: an example's length -> its boolean mask


class Kernel(ABC):
    name: str

    @abstractmethod
    def obstacle(self, layer: Layer) -> str | None:
        """Why this kernel cannot run the layer, or None if it can."""

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        """Query (T, H, D), key (T, H_kv, D) and value (T, H_kv, D_v) -> (T, H, D_v). T counts distinct tokens."""
