"""The interface of every attention kernel, and the row as the kernels take it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.segments import Segments, ramps
from ...models.tensors import Index, gather


class AttentionPattern(NamedTuple):
    """What a token may see inside its own example. By default, itself and all that came before it."""

    causal: bool = True
    window: int | None = None  # it sees only tokens fewer than this many places away
    chunk: int | None = None  # it sees only its own chunk of this many tokens
    custom: bool = False  # none of these; only the mask itself can tell


class LayerFacts(NamedTuple):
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
    def obstacle(self, layer: LayerFacts) -> str | None:
        """Why this kernel cannot run the layer, or None if it can."""

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
        """Query (T, H, D), key (T, H_kv, D) and value (T, H_kv, D_v) -> (T, H, D_v). T counts distinct tokens."""


class Offsets(NamedTuple):
    """Spans as the fused kernels take them."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


class Spans:
    """The row as runs of queries, each with the run of keys that it attends to.

    A span is an example, or one chunk of it. Its queries are its distinct tokens, which lie together in the row.
    Its keys are those same tokens, after any that it shares with an earlier example, so the last query lines up
    with the last key. FlashAttention aligns its causal mask in the same way.
    """

    def __init__(self, segments: Segments, pattern: AttentionPattern, prefixes: int = 0) -> None:
        """An earlier pass has computed the first `prefixes` segments. Their keys come after the row's own."""
        self.segments, self.pattern = segments, pattern
        self._kept_tokens = int((segments.lengths - segments.shared)[:prefixes].sum())
        self.shares = segments.shares
        starts = segments.offsets[:-1].astype(np.int64)
        if pattern.chunk:
            starts = np.flatnonzero(segments.position_ids % pattern.chunk == 0)
        ends = np.append(starts[1:], segments.total)
        example = segments.segment_ids[starts]
        first_queries = np.maximum(starts, segments.offsets[example] + segments.shared[example])
        first_keys = np.maximum(starts, first_queries - pattern.window + 1) if pattern.window else starts
        has_queries = (first_queries < ends) & (example >= prefixes)  # a repeated example has none
        self.queries = (ends - first_queries)[has_queries]
        self.keys = (ends - first_keys)[has_queries]
        self._first_keys = first_keys[has_queries]
        self._offsets: dict[torch.device, Offsets] = {}
        self.stacks: dict[bool, Any] = {}  # what `sdpa` makes of them, on an accelerator and off one

    @cached_property
    def key_index(self) -> Index:
        """The distinct token behind each key of each span."""
        tokens = self.segments.sources[np.repeat(self._first_keys, self.keys) + ramps(self.keys)]
        # Cached tokens come first in the tree, but last in the tensor of keys.
        return Index((tokens - self._kept_tokens) % self.segments.distinct)

    def keys_of_each_span(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct tokens' keys and values -> those of each span, end to end, with a copy of each shared one."""
        if not self.shares:
            return key, value
        index = self.key_index.on(key.device)
        return gather(key, index), gather(value, index)

    def offsets(self, device: torch.device) -> Offsets:
        if device not in self._offsets:
            queries = Index(Segments(self.queries).offsets).on(device)
            keys = Index(Segments(self.keys).offsets).on(device) if self.shares else queries
            self._offsets[device] = Offsets(queries, keys, int(self.queries.max()), int(self.keys.max()))
        return self._offsets[device]
