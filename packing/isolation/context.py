"""The packed call that this thread is in, visible to every layer whatever arguments the model passes on.

Nothing on the model changes during a call. Each thread has its own `Frame`, so calls do not wait for one another.
"""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..errors import PackingError
from ..models import internals
from ..segments import Segments
from .attention.spans import AttentionPattern, Spans
from .splitting import Splitter

if TYPE_CHECKING:
    from .head import Outer

IMPLEMENTATION = "packing"  # our name in transformers' AttentionInterface
UNFOLLOWED_CHECKPOINT = (
    "A layer is being recomputed outside its packed pass, by a checkpointing wrapper that isolate cannot "
    "follow. Use model.gradient_checkpointing_enable() or torch's checkpoint_wrapper."
)

_thread = threading.local()
_backward_passes: dict[int, tuple[Any, ...]] = {}  # the latest that went through a packed call -> that call's configs


class NeedsWholeSegments(AttributeError):
    """A layer asked for something that only its own code, run on one segment, can do."""


@dataclass
class Call:
    """One pass of a model's body over a packed row."""

    segments: Segments
    row: Tensor  # `segments`, as the attention operator takes them
    offsets: Tensor
    # Two empty tensors, whose lengths are the numbers of distinct tokens and of the longest example's tokens.
    # Compiled code takes an integer for a constant and compiles again when it changes, but lets a length vary.
    sizes: tuple[Tensor, Tensor]
    shares: bool
    configs: tuple[Any, ...]  # those whose attention goes through us
    kernel: str
    loaded_with: str | None  # the model's own `attn_implementation`
    known_patterns: dict[tuple[int, bool], AttentionPattern | None]
    input_names: tuple[str, ...] = ()  # the caller's own keywords, which reach attention unasked
    marked: bool = False  # an input marks single tokens, as token types do, and may shape the mask
    passes_boundaries: bool = False  # modules that have a kernel of their own for boundaries are not cut
    lockstep: dict[nn.Module, int] = field(default_factory=dict)  # module -> how often every rank must call it

    # What the call found out.
    kernels: dict[Any, tuple[str, str]] = field(default_factory=dict)  # a kind of layer -> its kernel, and why
    patterns_measured: list[tuple[tuple[int, bool], AttentionPattern | None]] = field(default_factory=list)
    _spans: dict[AttentionPattern, Spans] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The width of the row that the layers see."""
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


def varying_size(size: int) -> Tensor:
    tensor = torch.empty(size, 0)
    internals.let_size_vary(tensor, 0)
    return tensor


@dataclass(frozen=True)
class Frame:
    """Where in an isolated model a thread is. With neither field set, the model runs as if it were not isolated."""

    owner: Any  # the model's `Isolation`
    outer: "Outer | None" = None  # it is in the model's outer part, before or after the body
    call: Call | None = None  # it is in the body, on a packed row


def current_frame() -> Frame | None:
    return getattr(_thread, "frame", None)


def current_call() -> Call | None:
    frame = current_frame()
    return None if frame is None else frame.call


@torch.compiler.disable
def switch(frame: Frame | None) -> Frame | None:
    """Put this thread in `frame`. Returns the frame that it was in, which the caller must switch back to."""
    previous = current_frame()
    _thread.frame = frame
    return previous


def implementation_now(config: Any) -> str | None:
    """Our attention's name if this thread is running a packed row through a model with this config."""
    frame = current_frame()
    if frame is None:
        refuse_unfollowed_checkpoint(config)
    elif frame.call is not None:
        for own in frame.call.configs:
            if own is config:
                return IMPLEMENTATION
    return None


def watch_backward(output: Tensor, call: Call) -> None:
    """Note which backward pass goes through `output`, for `refuse_unfollowed_checkpoint`."""
    configs = call.configs

    def note(_: Tensor) -> None:
        task = internals.backward_pass_id()
        _backward_passes[task] = _backward_passes.get(task, ()) + configs
        for old in sorted(_backward_passes)[:-8]:
            _backward_passes.pop(old, None)

    output.register_hook(note)


def refuse_unfollowed_checkpoint(config: Any = None) -> None:
    """For code that runs in no frame. If a packed call's backward pass is recomputing it, it would be wrong."""
    if torch.compiler.is_compiling():
        return
    configs = _backward_passes.get(internals.backward_pass_id())
    if configs is not None and (config is None or any(own is config for own in configs)):
        raise PackingError(UNFOLLOWED_CHECKPOINT)
