"""The state of one call. The model's modules find it through `scopes`, whatever arguments they are passed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor, nn

from ...batch.contents import Contents, HostCopies
from ...models import sharding
from ...segments import Segments
from ..attention.spans import AttentionPattern, Spans
from ..indexing import Splitter
from ..policy import Isolation, MaskType, Options, Policy
from ..totals import LastCall
from .inputs import BodyInputs, Request
from .kept import Exchange
from .layout import Layout
from .scan import Scan


class Way(Enum):
    """How far a call is packed, from the fastest way down."""

    STEP_WITH_TRUNK = auto()  # served from a whole step's passes, which read each other's keys and values
    STEP = auto()  # the same, from passes that each have all that they need
    SHARED = auto()  # one pass, in which a prefix that examples have in common is computed once
    ONE_PASS = auto()
    PER_EXAMPLE = auto()

    @property
    def is_served(self) -> bool:
        return self in (Way.STEP_WITH_TRUNK, Way.STEP)

    @property
    def shares(self) -> bool:
        return self.is_served or self is Way.SHARED


class WholeStep(Protocol):
    """What a call needs of `stepping.step.Step`."""

    capacity: int
    in_lockstep: bool

    def ways(self, call: "Call") -> list[Way]: ...

    def serve(self, call: "Call", request: Request, inputs: BodyInputs, segments: Segments) -> Any: ...


@dataclass
class Call:
    """One attempt at one call of the model. It ends when the outermost `Entry` returns."""

    isolation: Isolation
    options: Options
    policy: Policy
    scan: Scan  # the model's modules, as they are now
    inputs: Mapping[str, Any]  # as the caller passed them
    host: HostCopies  # their values, on the CPU
    contents: Contents  # where the examples are in the batch
    caller_packed: bool  # the caller marked boundaries, so running the batch as it came would leak
    in_lockstep: bool  # all ranks must take the same way through the layers, as those of a sharded model must
    step: WholeStep | None  # the optimiser step that the call may be a part of
    way: Way = Way.SHARED
    why_no_faster: str | None = None  # what ruled out the ways above this one
    is_check: bool = False  # the self-check made this call, and nobody will use its result
    trees: dict[Any, Segments] = field(default_factory=dict)  # a cache of `choices.shared_prefixes`

    # The body leaves these for the head.
    outcome: LastCall | None = None  # None until the body has run
    layout: Layout | None = None
    hidden: Tensor | None = None  # the body's output, kept so that no other tensor can get its address
    hidden_fingerprint: tuple | None = None

    # The head leaves these for the loss.
    logits: Tensor | None = None  # in the batch's shape
    distinct_logits: Tensor | None = None

    def largest_on_any_rank(self, number: int) -> int:
        return sharding.largest_on_any_rank(number, self.isolation.model) if self.in_lockstep else number

    def on_any_rank(self, fact: Any) -> bool:
        """Every rank must ask, or the others hang. So what depends on this rank's batch belongs inside `fact`."""
        return bool(self.largest_on_any_rank(int(bool(fact))))

    def agreed(self, problem: str | None) -> str | None:
        """This rank's problem, or one that stands for another rank's."""
        return (problem or "another rank's batch could not be packed so") if self.on_any_rank(problem) else None


@dataclass(frozen=True)
class Row:
    """What the layers need to know about the packed row. A checkpointed layer keeps it until the backward pass."""

    isolation: Isolation
    segments: Segments
    input_ids: Tensor | None
    exchange: Exchange | None  # in a pass of a whole step, the keys and values that it keeps and reads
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

    # The layers fill these.
    kernels: dict[Any, tuple[str, str]] = field(default_factory=dict)  # a kind of layer -> its kernel, and why
    per_segment_nodes: list[range] = field(default_factory=list)  # autograd's numbers for what ran once per segment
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
            self._spans[pattern] = Spans(self.segments, pattern, self.exchange.prefixes if self.exchange else 0)
        return self._spans[pattern]


@dataclass(frozen=True)
class Passthrough:
    isolation: Isolation


class UnsupportedOnPackedRow(AttributeError):
    """The model asked for something that cannot be done on a packed row. The message says what.

    It is an AttributeError so that `hasattr` on a deferred mask gives False, and does not raise.
    """


class UnsupportedOnAllRanks(UnsupportedOnPackedRow):
    """The same, when every rank of a sharded model raises it at the same point. They can then go on together."""
