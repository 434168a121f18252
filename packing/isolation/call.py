"""The state of one call of an isolated model, and how the model's layers find it.

A `Request` holds the arguments of a `forward`. A `Call` adds where the examples are, and how they are to be packed. A
`PackedRow` is what the layers need to know. None is stored on the model, so several threads can use it at once.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..core.batch import BOUNDARY_NAMES, PER_EXAMPLE, BatchContents, HostCopies
from ..core.segments import Segments
from ..models import internals, sharding
from ..models.internals import Capability
from ..models.tensors import Index
from .attention.kernel import AttentionPattern, Spans
from .state import Isolation, LastCall, MaskType, Options, Policy, Scan

_REBUILT = ("attention_mask", "position_ids", "cache_position", "logits_to_keep", PER_EXAMPLE, *BOUNDARY_NAMES)
_TEXT = ("input_ids", "inputs_embeds", "labels", "shift_labels")
_FROM_TOKENIZERS = ("special_tokens_mask", "offset_mapping", "word_ids", "token_type_ids", "mm_token_type_ids")

_CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")


@dataclass(frozen=True)
class Request:
    """The arguments of one call of a model or of its body, and the `forward` that they are meant for."""

    module: nn.Module
    forward: Callable[..., Any]
    parameters: Mapping[str, Any]  # those of `forward`: name -> kind
    args: tuple
    kwargs: dict[str, Any]
    inputs: dict[str, Any]  # both of those, by name
    is_body: bool
    compiler: Any  # what `torch.compile` had in force when the call arrived, or None

    def run_unchanged(self) -> Any:
        return internals.call_under(self.compiler, self.forward, self.args, self.kwargs)

    def with_inputs(self, inputs: dict[str, Any]) -> Request:
        return replace(self, args=(), kwargs=inputs, inputs=inputs)

    def run_with(self, inputs: dict[str, Any]) -> Any:
        return internals.call_under(self.compiler, self.forward, (), inputs)

    @property
    def caches(self) -> list[Any]:
        return [self.inputs[name] for name in _CACHE_NAMES if self.inputs.get(name) is not None]

    @property
    def is_stock(self) -> bool:
        """Whether the module is transformers' own. Those read only the inputs that they name; others may read any."""
        return type(self.module).__module__.startswith(("transformers.", "torch."))

    def may_read(self, name: str) -> bool:
        return name in self.parameters or not (self.is_stock or name in _FROM_TOKENIZERS)

    def accepted(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs, without those that packing added and `forward` has no parameter for."""
        takes_any_keyword = inspect.Parameter.VAR_KEYWORD in self.parameters.values()
        optional = [PER_EXAMPLE] if takes_any_keyword else [PER_EXAMPLE, "use_cache", *BOUNDARY_NAMES]
        if self.is_stock or not takes_any_keyword:
            optional.append("position_ids")
        return {name: value for name, value in inputs.items() if name in self.parameters or name not in optional}


class BodyInputs:
    """The inputs of the model's body, sorted by what becomes of them when the batch turns into a row."""

    def __init__(self, request: Request, shape: tuple[int, int]) -> None:
        self.per_token: dict[str, Tensor] = {}  # these go into the row
        self.constant: dict[str, Any] = {}  # these are passed on as they are
        self.token_flags: list[str] = []  # (B, T) side inputs, such as token_type_ids, which may shape the mask
        self.by_row: list[str] = []  # constant inputs with a part for each row of the batch, which cannot be packed
        for name, value in request.inputs.items():
            if name in _REBUILT:
                continue
            is_tensor = isinstance(value, Tensor)
            is_for_cross_attention = name.startswith(("encoder_", "cross_attention")) and value is not None
            if is_for_cross_attention or not (is_tensor and value.shape[:2] == shape):
                self.constant[name] = value
                if name in request.parameters and (is_for_cross_attention or (is_tensor and value.ndim > 1)):
                    self.by_row.append(name)
            elif request.may_read(name):
                self.per_token[name] = value
                if value.ndim == 2 and name not in _TEXT:
                    self.token_flags.append(name)


class PackingMode(Enum):
    """How far a call is packed, from the fastest mode down."""

    STEP_WITH_TRUNK = auto()  # from a whole step's passes, which read shared prefixes from a KV cache
    STEP = auto()  # from a whole step's passes, each of which computes its own prefixes
    SHARED = auto()  # one pass, in which a prefix that examples have in common is computed once
    ONE_PASS = auto()
    PER_EXAMPLE = auto()

    @property
    def is_served(self) -> bool:
        """Whether the body's output comes from a step's passes, and not from a pass of the call's own."""
        return self in (PackingMode.STEP_WITH_TRUNK, PackingMode.STEP)

    @property
    def shares(self) -> bool:
        return self.is_served or self is PackingMode.SHARED


class WholeStep(Protocol):
    """What a call needs of a `Step` (see `steps/step`)."""

    capacity: int
    in_lockstep: bool

    def modes(self, call: Call) -> list[PackingMode]: ...

    def serve(self, call: Call, request: Request, inputs: BodyInputs, segments: Segments) -> Any: ...


@dataclass
class Call:
    """One attempt at one call of the model. It ends when the outermost `Entry` returns."""

    isolation: Isolation
    options: Options
    policy: Policy
    scan: Scan  # the model's modules, as they are now
    inputs: Mapping[str, Any]  # as the caller passed them
    host: HostCopies  # their values, on the CPU
    contents: BatchContents  # where the examples are in the batch
    caller_packed: bool  # the caller marked boundaries, so running the batch unpacked would leak
    in_lockstep: bool  # all ranks must choose the same mode, as those of a sharded model must
    step: WholeStep | None = None  # the optimiser step that the call may be a part of
    mode: PackingMode = PackingMode.SHARED
    why_no_faster: str | None = None  # what ruled out the faster modes
    trees: dict[Any, Segments] = field(default_factory=dict)  # the cache of `forward.shared_prefixes`

    # The body leaves these for the head.
    outcome: LastCall | None = None  # None until the body has run
    was_first_in_pass: bool = False  # where a step put the call's tokens; only the self-check reads these two
    was_alone_in_pass: bool = False
    layout: Layout | None = None
    hidden: Tensor | None = None  # the body's output, kept so that no other tensor can get its address
    hidden_fingerprint: tuple | None = None

    # The head leaves these for the loss.
    logits: Tensor | None = None  # in the batch's shape
    distinct_logits: Tensor | None = None

    def largest_on_any_rank(self, number: int) -> int:
        return sharding.largest_on_any_rank(number, self.isolation.model) if self.in_lockstep else number

    def on_any_rank(self, fact: Any) -> bool:
        """Whether `fact` holds on any rank. In lockstep every rank must ask, or the others hang."""
        return bool(self.largest_on_any_rank(int(bool(fact))))

    def problem_on_any_rank(self, problem: str | None) -> str | None:
        """This rank's problem. If only another rank has one, a problem that says so."""
        return (problem or "another rank's batch could not be packed this way") if self.on_any_rank(problem) else None


@dataclass(frozen=True)
class PackedRow:
    """What the layers need to know about the packed row. A checkpointed layer keeps it until the backward pass."""

    isolation: Isolation
    segments: Segments
    input_ids: Tensor | None
    kv_cache: Any  # in a pass of a whole step, its `PrefixKVCache`
    shares: bool  # some examples have a prefix in common
    configs: tuple[Any, ...]  # those whose attention goes through us
    kernel: str  # the user's choice
    loaded_with: str | None  # the model's own `attn_implementation`
    patterns: Mapping[MaskType, AttentionPattern | None]
    input_names: tuple[str, ...]  # the caller's extra keywords, which transformers hands on to attention
    has_flagged_tokens: bool  # an input such as `token_type_ids` singles out tokens, and may shape the mask
    gives_boundaries: bool  # the layers get the examples' offsets, so a module that takes those is not cut
    lockstep: Mapping[nn.Module, int]  # a cut module with sharded weights -> how often every rank must call it

    # For compiled code, which treats a Python integer as a constant and compiles again when it changes.
    encoded: Tensor  # `segments`, as the attention operator takes them
    offsets: Tensor
    sizes: tuple[Tensor, Tensor]  # empty tensors, whose lengths are `tokens` and `longest`

    # The layers fill these.
    kernels: dict[str, str] = field(default_factory=dict)  # each kernel that ran, and why it was chosen
    per_segment_nodes: list[range] = field(default_factory=list)  # autograd's numbers for what ran once per segment
    _spans: dict[AttentionPattern, Spans] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The number of distinct tokens, which is the width that the layers see."""
        return self.sizes[0].shape[0]

    @property
    def longest(self) -> int:
        return self.sizes[1].shape[0]

    def spans(self, pattern: AttentionPattern) -> Spans:
        if pattern not in self._spans:
            self._spans[pattern] = Spans(self.segments, pattern, self.kv_cache.prefixes if self.kv_cache else 0)
        return self._spans[pattern]


@dataclass(frozen=True)
class Passthrough:
    """The scope of code that runs as if the model were not isolated."""

    isolation: Isolation


class UnsupportedOnPackedRow(AttributeError):
    """The model asked for something that cannot be done on a packed row. The message says what.

    It is an AttributeError so that `hasattr` on a deferred mask gives False, and does not raise.
    """


class UnsupportedOnAllRanks(UnsupportedOnPackedRow):
    """An `UnsupportedOnPackedRow` that all ranks raise at the same point, so that they can go on together."""


class Layout:
    """Moves tensors between the batch's shape, (B, T), and the row of the tokens that are computed, (1, N).

    In the batch's shape, padding repeats the nearest real token of its row. So a head that reads a row's first or last
    slot gets the example's first or last token, on whichever side the padding is.
    """

    def __init__(self, contents: BatchContents, segments: Segments) -> None:
        self.shape = contents.shape
        self.computes_every_slot = segments.distinct == contents.size
        self._computed_slots = Index(contents.slots[segments.distinct_tokens])

        slots, width = np.arange(contents.size), contents.shape[1]
        real_before = np.maximum(np.searchsorted(contents.slots, slots, "right") - 1, 0)
        real_after = np.minimum(np.searchsorted(contents.slots, slots, "left"), len(contents.slots) - 1)
        is_in_same_row = contents.slots[real_before] // width == slots // width
        nearest_real = np.where(is_in_same_row, real_before, real_after)
        self.sources = Index(segments.sources[nearest_real])  # for each slot, the computed token that fills it

    def to_row(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """(B, T) at `axis` -> (1, N)."""
        flat = tensor.flatten(axis, axis + 1)
        return (flat if self.computes_every_slot else self._computed_slots.pick(flat, axis)).unsqueeze(axis)

    def to_slots(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """N at `axis` -> B * T."""
        return tensor if self.computes_every_slot else self.sources.repeat(tensor, axis)

    def to_batch(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """(1, N) at `axis` -> (B, T)."""
        return self.to_slots(tensor.squeeze(axis), axis).unflatten(axis, self.shape)


# Scopes. A layer cannot be given the row as an argument, so it asks for its thread's *scope*, which is one of:
#
#     a `Call`         in the model's outer part, before or after its body
#     a `PackedRow`    in the body
#     `Passthrough`    in a part that runs as if the model were not isolated
#     None             outside the model


Scope = Call | PackedRow | Passthrough | None
_thread = threading.local()


def entered_scope() -> Scope:
    """The scope that this thread has entered itself."""
    return getattr(_thread, "scope", None)


def current_scope() -> Scope:
    """The scope that this thread has entered. In a backward pass, that of the layer which is being recomputed."""
    scope = getattr(_thread, "scope", None)
    if scope is None and not torch.compiler.is_compiling() and _backward_passes:
        return _recomputed_scope()
    return scope


def current_row() -> PackedRow | None:
    scope = current_scope()
    return scope if isinstance(scope, PackedRow) else None


@torch.compiler.disable
def switch(scope: Scope) -> Scope:
    """Put this thread in `scope`, and return the one that it was in."""
    previous = entered_scope()
    _thread.scope = scope
    return previous


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    previous = switch(scope)
    try:
        yield
    finally:
        switch(previous)


# Gradient checkpointing runs layers again in the backward pass, when the call is over. Autograd numbers its nodes as it
# makes them, so the number of the current node tells which row a layer had. That works for anyone's checkpointing.


class _BackwardPass:
    """The packed rows that one backward pass has reached."""

    def __init__(self) -> None:
        self.scopes: list[tuple[range, Scope]] = []  # by the numbers of their nodes; an inner one comes first
        self.latest: dict[int, Scope] = {}  # for each thread, the scope that it last recomputed in

    def __call__(self) -> None:
        """Autograd holds this object as a callback, and so lets go of it when the pass ends or fails."""


_backward_passes: WeakValueDictionary[int, _BackwardPass] = WeakValueDictionary()


def follow_into_backward(outputs: Iterable[Tensor], row: PackedRow, nodes: range) -> None:
    """Let layers that are recomputed in the backward pass of `outputs` find `row` again.

    `nodes` are the numbers that autograd gave out while the body ran on that row.
    """
    scopes: list[tuple[range, Scope]] = [(part, Passthrough(row.isolation)) for part in row.per_segment_nodes]
    scopes.append((nodes, row))

    def note(_: Tensor) -> None:
        number = internals.backward_pass_id()
        if (backward := _backward_passes.get(number)) is None:
            backward = _backward_passes[number] = _BackwardPass()
            internals.after_this_backward(backward)
        backward.scopes += scopes

    for output in outputs:
        if output.grad_fn is not None and internals.has(Capability.ANY_CHECKPOINTING):
            output.register_hook(note)


def _recomputed_scope() -> Scope:
    thread, node = threading.get_ident(), internals.current_node_number()
    if node is None:
        return None
    backward = _backward_passes.get(internals.backward_pass_id())
    if backward is None:  # a reentrant checkpoint starts a backward pass of its own, inside the outer one
        return next((outer.latest[thread] for outer in _backward_passes.values() if thread in outer.latest), None)
    backward.latest[thread] = next((scope for nodes, scope in backward.scopes if node in nodes), None)
    return backward.latest[thread]


# A compiled layer cannot ask autograd, so the checkpoint functions of transformers and torch are also wrapped.


UNFOLLOWED_CHECKPOINT = (
    "A compiled layer is being recomputed outside its packed pass, by a checkpointing wrapper that isolate cannot "
    "follow. Use model.gradient_checkpointing_enable() or torch's checkpoint_wrapper."
)


class FollowedCheckpoint:
    """A layer's checkpoint function, made to recompute the layer in the scope in which it first ran."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # a compiled graph does its own recomputing
            function = _InScope.around(function, current_scope())
        return self.checkpoint(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Other libraries expect a `functools.partial` here, and read options such as `keywords["use_reentrant"]`."""
        if name not in ("func", "args", "keywords"):
            raise AttributeError(name)
        return getattr(self.checkpoint, name)


class _InScope(partial):
    """A function that runs in a saved scope. It keeps the attributes by which other libraries find the layer."""

    scope: Scope

    @classmethod
    def around(cls, function: Any, scope: Scope) -> _InScope:
        made = cls(function.func, *function.args, **function.keywords) if type(function) is partial else cls(function)
        made.scope = scope
        return made

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        previous = switch(self.scope)
        try:
            return self.func(*self.args, *args, **self.keywords, **kwargs)
        finally:
            switch(previous)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)
