"""What is known about an isolated model: what the user asked for, and what the experiments decided."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..errors import PackingError, warn
from ..models.state import is_experiment
from ..models.trees import Path
from .attention.spans import AttentionPattern
from .totals import LastCall, Totals

ISOLATION = "_packing_isolation"  # the model's attribute that holds its `Isolation`
CUT = "_packing_decision"  # each examined module's attribute that holds its `Cut` or False; a new module lacks it
EACH_EXAMPLE = -1  # in place of a token axis: the output has one entry for a whole example, as a pooler's does
_PICKLE_VERSION = 4

MaskType = tuple[int, bool]  # what tells transformers' masks apart: the window or chunk size, and `use_vmap`


@dataclass(frozen=True)
class Options:
    """What the user asked for."""

    kernel: str = "auto"
    remove_padding: bool = False  # padded batches are packed too
    share_prefixes: bool = False  # a prefix that examples have in common is computed once
    check: bool = True  # real calls are compared with the untouched model now and then


@dataclass(frozen=True)
class Cut:
    """How to call one module once for each segment: which axis of each input and output counts the tokens.

    The axes are learned on a trial row whose length is no other dimension of the model. They cannot be told from
    sizes later, when a row of 2,048 tokens may well meet a hidden size of 2,048.
    """

    reason: str = ""
    can_stack: bool = False  # segments of equal length may share a call, as a batch
    remembers_length: bool = False  # it keeps state from the longest example that it has seen, as dynamic RoPE does
    takes_boundaries: bool = False  # it has a kernel for boundaries, so it is cut only where they are not passed
    input_axes: Mapping[Path, int | None] = field(default_factory=dict)
    counters: frozenset[Path] = frozenset()  # inputs that count 0, 1, 2, ... along the row; each segment restarts them
    output_axes: Mapping[Path, int | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Policy:
    """How this model runs a packed row. Each `why_` field is the reason for a limit, or None if there is no limit."""

    device: str  # the type of device on which it was decided
    cuts: Mapping[str, Cut] = field(default_factory=dict)  # by the module's name
    body_cut: Cut = field(default_factory=Cut)  # for running the whole body once per example
    why_per_example: str | None = None
    why_no_sharing: str | None = None
    why_needs_padded_batch: str | None = None  # its head cannot take a row that the caller packed
    passes_positions: bool = True  # false if the model does not number an example's tokens from 0
    passes_token_types: bool = False  # the model's default for them is a buffer, which a long row would outgrow
    passes_boundaries: bool = False  # the layers get the examples' offsets, as some module can use them
    # The attention pattern of each mask type, cached. None if it must be measured in each call.
    patterns: Mapping[MaskType, AttentionPattern | None] = field(default_factory=dict)
    too_noisy: bool = False  # rounding errors were too large to confirm that the examples get what they get alone


@dataclass(frozen=True)
class Trial:
    """While the model is being examined, calls run under this policy and these options, and not the model's own."""

    policy: Policy
    options: Options
    patterns_found: dict[MaskType, AttentionPattern | None]


class Isolation:
    """The state of one isolated model that outlasts a call."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.options = Options()
        self.policy: Policy | None = None  # None until the model has been examined
        self.wrapper_problem: str | None = None  # why the wrapper around the model cannot take a packed row
        self.last_call: LastCall | None = None
        self.totals = Totals()
        self.removed = False

        # These are not pickled.
        self.lock = threading.RLock()  # calls wait for it while another thread examines the model
        self.trial: Trial | None = None
        self.ranks_agree = False
        self.standings: dict[Any, Any] = {}  # what the self-check has found, for each kind of call and way to pack it
        self.has_hidden_noise = False  # it draws random numbers even with all its dropout rates at 0
        self.is_accounted_for = False  # its gain is known to the user, so its first calls need not show one
        self.trains_on_padding = False  # the labels of this optimiser step need the outputs of padding
        self.steps_interrupted = 0  # the whole steps in a row in whose middle the loop has used the gradients
        self.steps_to_wait = 0  # before a whole step is tried again
        self.step: Any = None  # the whole optimiser step that it is in
        self.capacity: Any = None  # that of its steps, once it has been in one
        self._warned: set[str] = set()

    @property
    def why_needs_padded_batch(self) -> str | None:
        return self.wrapper_problem or (self.policy.why_needs_padded_batch if self.policy else None)

    @property
    def has_warned(self) -> bool:
        return bool(self._warned)

    def warn_once(self, message: str) -> None:
        if not is_experiment() and message not in self._warned:
            self._warned.add(message)
            warn(message)

    def __getstate__(self) -> dict[str, Any]:
        names = ("model", "options", "policy", "wrapper_problem", "last_call", "totals", "removed")
        return {"version": _PICKLE_VERSION, **{name: vars(self)[name] for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Isolation.__init__(self, state["model"])
        version = state.pop("version", 1)
        if version > _PICKLE_VERSION:
            raise PackingError("This model was saved by a newer release of packing. Upgrade packing to load it.")
        if version == 1:
            state = {"options": Options(state["kernel"])}
        if version == 2:
            options, last_call = state.pop("wishes"), state["last_call"]  # some of their fields have new names
            state["options"], state["policy"] = Options(options.kernel, options.unpads, options.shares), None
            state["last_call"] = last_call and LastCall(*vars(last_call).values())
        vars(self).update(state)


def isolations_in(model: nn.Module) -> list[Isolation]:
    """One for each isolated model in `model`, which may be a wrapper."""
    if ISOLATION in vars(model):
        return [vars(model)[ISOLATION]]
    return list(dict.fromkeys(found for child in model.children() for found in isolations_in(child)))


def cut_of(module: nn.Module) -> Cut | None:
    return vars(module).get(CUT) or None


def slow_but_exact(model: Any, reason: str) -> str:
    return (
        f"{type(model).__name__} cannot be made exact in one pass over a packed row, because {reason}. "
        "Its layers run once per example instead, which is exact but slower."
    )
