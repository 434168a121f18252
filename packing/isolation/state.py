"""What an isolated model keeps between calls: its options, its policy, its statistics and its patches."""

from __future__ import annotations

import inspect
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig

from ..core.batch import BatchContents
from ..core.errors import PackingError, count, warn
from ..models import internals, sharding
from ..models.experiments import Hook, code_of, is_experiment, is_users
from ..models.tensors import Path
from .attention.kernel import AttentionPattern

ISOLATION = "_packing_isolation"  # the model's attribute that holds its `Isolation`
CUT = "_packing_decision"  # each probed module's attribute that holds its `Cut` or False; a new module lacks it
EACH_EXAMPLE = -1  # in place of a token axis: the output has one entry for a whole example, as a pooler's does
_PICKLE_VERSION = 5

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

    The axes are learned on a probe row, whose length is no other dimension of the model. Sizes would not tell them
    later, when a row of 2,048 tokens may well meet a hidden size of 2,048.
    """

    reason: str = ""
    can_stack: bool = False  # segments of equal length may share a call, as a batch
    remembers_length: bool = False  # it keeps state from the longest example so far, as dynamic RoPE does
    takes_boundaries: bool = False  # it has a kernel for boundaries, so it is cut only where they are not passed
    input_axes: Mapping[Path, int | None] = field(default_factory=dict)
    counters: frozenset[Path] = frozenset()  # inputs that count 0, 1, 2, ... along the row; each segment restarts them
    output_axes: Mapping[Path, int | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Policy:
    """How this model runs a packed row, as `probe` found. A `why_` field is the reason for a limit, or None."""

    device: str  # the type of device on which it was decided
    cuts: Mapping[str, Cut] = field(default_factory=dict)  # by the module's name
    body_cut: Cut = field(default_factory=Cut)  # for running the whole body once per example
    why_per_example: str | None = None
    why_no_sharing: str | None = None
    why_needs_padded_batch: str | None = None  # its head cannot take a row that the caller packed
    gives_positions: bool = True  # we pass position ids; false if the model does not number tokens from 0
    gives_token_types: bool = False  # we pass zeros, as the model's default is a buffer that a long row outgrows
    gives_boundaries: bool = False  # we pass the examples' offsets to the layers, as some module can use them
    # The attention pattern of each mask type, cached. None if it must be measured in each call.
    patterns: Mapping[MaskType, AttentionPattern | None] = field(default_factory=dict)
    too_noisy: bool = False  # rounding errors were too large to confirm that the examples get what they get alone

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Up to version 4 of the pickle, the fields `gives_*` were called `passes_*`."""
        vars(self).update({name.replace("passes_", "gives_"): value for name, value in state.items()})


@dataclass(frozen=True)
class Candidate:
    """While the model is being probed, its calls run under this policy and these options."""

    policy: Policy
    options: Options
    patterns_found: dict[MaskType, AttentionPattern | None]


class Isolation:
    """All the state of one isolated model. It is stored on the model, and pickled with it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.options = Options()
        self.policy: Policy | None = None  # None until the model has been probed
        self.wrapper_problem: str | None = None  # why the wrapper around the model cannot take a packed row
        self.last_call: LastCall | None = None
        self.totals = Totals()
        self.removed = False  # all patches only pass calls on: after `restore`, and in the detector's alone runs

        # These are not pickled.
        self.lock = threading.RLock()  # calls wait for it while another thread probes the model
        self.candidate: Candidate | None = None
        self.kernels: dict[Any, tuple[str, str]] = {}  # a kind of attention layer -> its kernel, and why
        self.threads: set[int] = set()  # those that have called the model
        self.ranks_agree = False
        self.histories: dict[Any, Any] = {}  # what the self-check has found, for each kind of call and mode
        self.has_unknown_randomness = False  # it draws random numbers even with all its dropout rates at 0
        self.savings_reported = False  # if true, there is no warning that packing has saved nothing
        self.trains_on_padding = False  # the labels of this optimiser step need the outputs of padding
        self.steps_interrupted = 0  # consecutive steps in which the loop used the gradients early
        self.steps_to_wait = 0  # before a whole step is tried again
        self.step: Any = None  # the `Step` that is open, if any
        self.step_capacity: Any = None  # the `Capacity` of its steps, once it has been in one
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
        """The policies of versions 1 and 2 are dropped, so those models are probed again."""
        Isolation.__init__(self, state["model"])
        version = state.pop("version", 1)
        if version > _PICKLE_VERSION:
            raise PackingError("This model was saved by a newer release of packing. Upgrade packing-lab to load it.")
        if version == 1:
            state = {"options": Options(state["kernel"])}
        if version == 2:
            options, last_call = state.pop("wishes"), state["last_call"]
            state["options"], state["policy"] = Options(options.kernel, options.unpads, options.shares), None
            state["last_call"] = last_call and LastCall(*vars(last_call).values())
        vars(self).update(state)


def isolations_in(model: nn.Module) -> list[Isolation]:
    """One for each isolated model in `model`, which may be a wrapper."""
    if ISOLATION in vars(model):
        return [vars(model)[ISOLATION]]
    return list(dict.fromkeys(found for child in model.children() for found in isolations_in(child)))


def is_isolated(model: nn.Module) -> bool:
    return bool(isolations_in(model))


def cut_of(module: nn.Module) -> Cut | None:
    return vars(module).get(CUT) or None


def slow_but_exact(model: Any, reason: str) -> str:
    return (
        f"{type(model).__name__} cannot be made exact in one pass over a packed row, because {reason}. "
        "Its layers run once per example instead, which is exact but slower."
    )


# What calls have cost, for `explain`.


@dataclass(frozen=True)
class LastCall:
    slots: int
    real_tokens: int
    computed_tokens: int
    fallback_reason: str | None = None  # why it computed more tokens, or made more passes, than it might have
    kernels: dict[str, str] = field(default_factory=dict)


@dataclass
class Totals:
    """Running totals of a model's calls. The tokens leave out generation and the self-check."""

    packed_calls: int = 0
    left_as_they_came: Counter[str] = field(default_factory=Counter)  # the number of calls for each reason
    slots: int = 0  # real tokens and padding, which is what the untouched model computes
    real_tokens: int = 0
    computed_tokens: int = 0

    @property
    def calls(self) -> int:
        return self.packed_calls + self.left_as_they_came.total()

    def __add__(self, other: Totals) -> Totals:
        return Totals(*(vars(self)[name] + value for name, value in vars(other).items()))

    def __sub__(self, other: Totals) -> Totals:
        return Totals(*(vars(self)[name] - value for name, value in vars(other).items()))

    def __str__(self) -> str:
        lines = [
            f"In all: {self.packed_calls:,} of {count(self.calls, 'call')} packed; {count(self.slots, 'slot')}, "
            f"{count(self.real_tokens, 'real token')}, {self.computed_tokens:,} computed."
        ]
        for why, calls in self.left_as_they_came.most_common():
            lines.append(f"Ran unpacked, {count(calls, 'time')}, because {why}.")
        return "\n".join(lines)


NOTHING_TO_SAVE = "it has no padding and no shared prefix"
_CALLS_TO_JUDGE_BY = 8
_WARN_BELOW_SAVING = 0.02  # of the slots


def record_unpacked(isolation: Isolation, why: str, contents: BatchContents | None = None, warns: bool = True) -> None:
    """Count a call that ran unpacked. Without `contents`, its tokens are not counted."""
    if warns:
        isolation.warn_once(f"A batch ran unpacked, because {why}.")
    slots, real = (0, 0) if contents is None else (contents.size, contents.segments.total)
    totals = Totals(slots=slots, real_tokens=real, computed_tokens=slots)
    totals.left_as_they_came[why] = 1
    _record(isolation, LastCall(slots, real, slots, None if why == NOTHING_TO_SAVE else why), totals)


def record_packed(isolation: Isolation, outcome: LastCall) -> None:
    tokens = {name: getattr(outcome, name) for name in ("slots", "real_tokens", "computed_tokens")}
    _record(isolation, outcome, Totals(packed_calls=1, **tokens))


def _record(isolation: Isolation, last_call: LastCall, totals: Totals) -> None:
    isolation.last_call = last_call
    if is_experiment() or internals.backward_pass_id() != -1:  # checkpointing repeats a call that was counted
        return
    with isolation.lock:
        isolation.totals += totals
    if isolation.totals.calls == _CALLS_TO_JUDGE_BY:
        _warn_if_nothing_was_gained(isolation)


def _warn_if_nothing_was_gained(isolation: Isolation) -> None:
    totals = isolation.totals
    has_gained = isolation.savings_reported or totals.computed_tokens < (1 - _WARN_BELOW_SAVING) * totals.slots
    if has_gained or isolation.has_warned:
        return
    [(why, _)] = totals.left_as_they_came.most_common(1) or [("it has hardly any padding or shared prefix", 0)]
    advice = " packing.autopack(trainer) and packing.step also share across micro-batches." * (why == NOTHING_TO_SAVE)
    isolation.warn_once(
        f"Packing has saved nothing in this model's first {totals.calls} calls. A typical one gained nothing "
        f"because {why}. packing.explain(model) has the totals.{advice}"
    )


# When the self-check is due.


_SECOND_CHECK = 200  # calls after the first
_LATER_CHECKS = 1000  # calls between them
_MOST_INCONCLUSIVE = 3
_FREE_FAILURES = 3  # after this many consecutive exceptions, a mode is tried ever more rarely


@dataclass
class CheckHistory:
    """How one packing mode has fared on one kind of call, and when it is next verified."""

    calls: int = 0
    checks: int = 0
    next_check: int = 0  # these two count calls
    next_try: float = 0
    failures: int = 0  # consecutive ones
    problem: str | None = None
    has_checked_gradients: bool = False
    has_active_hooks: bool = False  # a hook of the user's computes with the tensors that it is given

    @property
    def is_barred(self) -> bool:
        return self.calls < self.next_try

    @property
    def is_due(self) -> bool:
        return self.calls >= self.next_check

    def passed_a_check(self, is_conclusive: bool) -> None:
        """If it was not conclusive, the next few calls are checked too."""
        if is_conclusive or self.calls >= _MOST_INCONCLUSIVE:
            self.next_check = self.calls + (_LATER_CHECKS if self.checks else _SECOND_CHECK)
            self.checks += 1

    def gave_a_wrong_result(self) -> None:
        """Another batch might hide the fault, so the mode is never tried again."""
        self.next_try = math.inf

    def raised(self) -> None:
        """An exception harms nobody, and the batch may have been an odd one. So the mode gets more chances."""
        self.failures += 1
        if self.failures > _FREE_FAILURES:
            self.next_try = self.calls + min(2 ** (self.failures - _FREE_FAILURES), _LATER_CHECKS)

    def worked(self) -> None:
        self.failures, self.problem = 0, None


# Patches replace `forward`, because hooks are not enough: PEFT calls `forward` directly. They are objects and not
# closures, so `copy.deepcopy` and `torch.save` of an isolated model give an isolated copy.


PatchType = TypeVar("PatchType", bound="Patch")
_PLACES = ("forward", internals.FORWARD_BENEATH_HOOKS)


class Patch:
    """Stands in for `module.forward`, and looks like that bound method to `inspect` and to Accelerate."""

    __name__ = "forward"
    __call__: Callable[..., Any]  # each kind of patch has its own

    def __init__(self, module: nn.Module, *, outermost: bool = False) -> None:
        """Unless `outermost`, it goes beneath Accelerate's device hooks, and so outlives their removal."""
        self.module = module
        hooked = internals.FORWARD_BENEATH_HOOKS in vars(module)
        place = internals.FORWARD_BENEATH_HOOKS if hooked and not outermost else "forward"
        self._earlier = vars(module).get(place)  # another library's patch
        vars(module)[place] = self

    @classmethod
    def on(cls: type[PatchType], module: nn.Module) -> PatchType | None:
        """The patch of this kind that the module's `forward` leads to, if any."""
        attributes = vars(module)
        above, beneath = (attributes.get(place) for place in _PLACES)
        return cls.behind(above, module) or cls.behind(beneath, module)

    @classmethod
    def behind(cls: type[PatchType], forward: Any, module: nn.Module) -> PatchType | None:
        """The module's patch of this class that `forward` is, or that it wraps."""
        while forward is not None:
            found = getattr(forward, "patch", forward)
            if isinstance(found, cls) and found.module is module:
                return found
            forward = getattr(found, "__wrapped__", None)
        return None

    def remove(self) -> None:
        """If another library has wrapped this patch, it cannot be taken out. It must then only pass calls on."""
        attributes = vars(self.module)
        for place, value in list(attributes.items()):  # Accelerate keeps copies of `forward` under other names
            if value is not self and not self._is_bound_as(value):
                continue
            if self._earlier is None and place == "forward":
                del attributes[place]
            else:
                attributes[place] = self.__wrapped__

    def _is_bound_as(self, value: Any) -> bool:
        """Whether `value` is this patch's `__func__`, bound to the module, with no wrapper around it."""
        is_bare = inspect.ismethod(value) and not hasattr(value, "__wrapped__")
        return is_bare and getattr(value, "patch", None) is self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._earlier or type(self.module).forward.__get__(self.module)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate's mixed precision wraps this, and later binds it to the module again."""

        def forward(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        signature = inspect.signature(self)
        module = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        with_module = signature.replace(parameters=[module, *signature.parameters.values()])
        vars(forward).update(patch=self, __signature__=with_module)
        return forward


class Scan:
    """What a call needs to know about the model's modules as they are now: cuts, hooks, checkpointing and shards."""

    def __init__(self, model: Any) -> None:
        self.cut_modules: list[nn.Module] = []
        self.checkpointed: list[tuple[nn.Module, str]] = []  # a layer, and the attribute with its checkpoint function
        self.hooks: list[Hook] = []  # the user's own forward hooks inside the model
        self.forwards: list[Any] = []  # what others have put in place of the `forward` of single modules
        self.in_training = 0  # how many modules are
        self.has_new_module = False
        self.has_adapter_by_row = False
        self.has_backward_hook = False
        modules, configs = internals.all_modules(model), {}
        for module in modules:
            attributes = vars(module)
            self.in_training += attributes["training"]
            if CUT not in attributes:
                self.has_new_module |= not _only_wraps(module)
            elif attributes[CUT]:
                self.cut_modules.append(module)
            for name in internals.HOOK_TABLES:
                if attributes[name] and module is not model:
                    self._add_hooks(attributes[name], name in internals.FORWARD_HOOK_TABLES)
            for name in internals.CHECKPOINT_FUNCTIONS:
                if name in attributes:
                    self.checkpointed.append((module, name))
            if "forward" in attributes and not isinstance(attributes["forward"], Patch):
                self.forwards.append(attributes["forward"])
            if "config" in attributes:
                configs[id(attributes["config"])] = attributes["config"]
        for table in internals.global_forward_hooks():
            self._add_hooks(table, is_forward=True)
        self.configs = tuple(config for config in configs.values() if isinstance(config, PreTrainedConfig))
        self.is_sharded = sharding.is_sharded(modules)

    @property
    def foreign_code(self) -> Hashable:
        """The user's hooks, and what other libraries have put in place of a `forward`."""
        hooks = frozenset((id(hook.table), code_of(hook.function)) for hook in self.hooks)
        return hooks, frozenset(map(code_of, self.forwards))

    def _add_hooks(self, table: dict[int, Any], is_forward: bool) -> None:
        for key, function in table.items():
            self.has_adapter_by_row |= _is_from_peft(function)
            if not is_users(function):
                continue
            if is_forward:
                self.hooks.append(Hook(table, key, function))
            else:
                self.has_backward_hook = True


def _only_wraps(module: nn.Module) -> bool:
    """True for torch's containers, and for its wrappers for checkpointing, compiling and sharding."""
    return type(module).__module__.startswith("torch.") and next(module.children(), None) is not None


def _is_from_peft(hook: Any) -> bool:
    """Activated LoRA and `adapter_names` reach the layers through hooks that PEFT adds for the one call."""
    return getattr(getattr(hook, "func", None), "__module__", "").startswith("peft.")
