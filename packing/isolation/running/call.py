"""The state of one call, and how the model's modules find it whatever arguments they are passed.

Each thread has a *scope*, which says where in an isolated model it is:

- a `Call`: in the model's outer part, before or after its body;
- a `Row`: in the body, on a packed row;
- `Passthrough`: in a part that runs as if the model were not isolated;
- None: outside the model.

A call keeps nothing of its own on the model, so several threads can be in the model at once.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...batch.contents import Contents, HostCopies
from ...segments import Segments
from ..attention.spans import AttentionPattern, Spans
from ..indexing import Splitter
from ..policy import Isolation, MaskType, Options, Policy
from .layout import Layout
from .scan import Scan

_thread = threading.local()


@dataclass
class Call:
    """One call of the model. The outermost `Entry` makes it, and it ends when that entry returns."""

    isolation: Isolation
    options: Options
    policy: Policy
    scan: Scan  # the model's modules, as they are now
    inputs: Mapping[str, Any]  # as the caller passed them
    host: HostCopies  # their values, on the CPU
    contents: Contents  # where the examples are in the batch
    caller_packed: bool  # the caller marked boundaries, so running the batch as it came would leak

    # The body leaves these for the head.
    body_ran: bool = False
    layout: Layout | None = None
    hidden: Tensor | None = None  # the body's output, kept so that no other tensor can get its address
    hidden_fingerprint: tuple | None = None

    # The head leaves these for the loss.
    logits: Tensor | None = None  # in the batch's shape
    distinct_logits: Tensor | None = None


@dataclass(frozen=True)
class Row:
    """What the layers need to know about the packed row. A checkpointed layer keeps it until the backward pass."""

    isolation: Isolation
    segments: Segments
    shares: bool  # some examples have a prefix in common
    configs: tuple[Any, ...]  # those whose attention goes through us
    kernel: str  # the user's choice
    loaded_with: str | None  # the model's own `attn_implementation`
    patterns: Mapping[MaskType, AttentionPattern | None]
    input_names: tuple[str, ...]  # the caller's extra keywords, which transformers hands on to attention
    has_marked_tokens: bool  # an input such as `token_type_ids` singles out tokens, and may shape the mask
    passes_boundaries: bool  # the layers get the examples' offsets, so a module that takes those is not cut
    lockstep: Mapping[nn.Module, int]  # a cut module with sharded weights -> how often every rank must call it

    # For compiled code, which treats a Python integer as a constant and compiles again when it changes.
    encoded: Tensor  # `segments`, as the attention operator takes them
    offsets: Tensor
    sizes: tuple[Tensor, Tensor]  # empty tensors, whose lengths are `tokens` and `longest`

    # Caches, which the first layer fills for the others.
    kernels: dict[Any, tuple[str, str]] = field(default_factory=dict)  # a kind of layer -> its kernel, and why
    _spans: dict[AttentionPattern, Spans] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The number of distinct tokens, which is the width that the layers see."""
        return self.sizes[0].shape[0]

    @property
    def longest(self) -> int:
        return self.sizes[1].shape[0]

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.segments)

    def spans(self, pattern: AttentionPattern) -> Spans:
        if pattern not in self._spans:
            self._spans[pattern] = Spans(self.segments, pattern)
        return self._spans[pattern]


@dataclass(frozen=True)
class Passthrough:
    isolation: Isolation


Scope = Call | Row | Passthrough | None


class UnsupportedOnPackedRow(AttributeError):
    """A layer asked for something that cannot be done on a packed row. The message says what.

    It is an AttributeError so that `hasattr` on a deferred mask gives False, and does not raise.
    """


def current_scope() -> Scope:
    return getattr(_thread, "scope", None)


def current_row() -> Row | None:
    scope = getattr(_thread, "scope", None)
    return scope if isinstance(scope, Row) else None


@torch.compiler.disable
def switch(scope: Scope) -> Scope:
    """Put this thread in `scope`, and return the one that it was in."""
    previous = current_scope()
    _thread.scope = scope
    return previous


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    previous = switch(scope)
    try:
        yield
    finally:
        switch(previous)
