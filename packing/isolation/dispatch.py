"""Where a call enters an isolated model, and is given the fastest packing mode that is right for it.

The model and its body each have an `Entry` in place of `forward`. The first that a call reaches reads the batch, and
`route` tries the modes from the fastest down. One that fails the self-check, or raises, is skipped with a warning. If
none is left, a padded batch runs unpacked, and a packed row is refused.
"""

import inspect
import threading
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..core.batch import (
    BOUNDARY_NAMES,
    LABEL_NAMES,
    BatchContents,
    HostCopies,
    MaskMayLeak,
    additive_mask,
    is_binary_mask,
    read_contents,
    refuse_boundaries_beside_own_mask,
    stated_offsets,
    tokens_of,
)
from ..core.errors import PackingError, brief
from ..models import internals, sharding
from ..models.anatomy import bodies
from ..models.devices import autocast_dtype, input_device, is_out_of_memory
from ..models.experiments import code_of, is_experiment
from .call import (
    Call,
    FollowedCheckpoint,
    PackingMode,
    Request,
    UnsupportedOnAllRanks,
    UnsupportedOnPackedRow,
    entered_scope,
)
from .forward import modes_to_try, run_body, run_packed, run_unpacked, why_keep_padding, why_nothing_is_gained
from .global_patches import patch_transformers
from .head import guard_padding, leave_out_stray_labels, patch_head
from .layers import NoisePerExample
from .per_segment import set_cut
from .probe import agree_on_policy, probe_model, run_candidate
from .refusals import (
    ADAPTER_BY_ROW,
    is_empty,
    refuse_if_unsupported,
    refuse_to_continue,
    refuse_to_transform,
    without_repeated_rows,
)
from .state import (
    ISOLATION,
    CheckHistory,
    Isolation,
    Patch,
    Policy,
    Scan,
    cut_of,
    record_packed,
    record_unpacked,
)
from .verify import PackingDiffers, verify_call


class Entry(Patch):
    """Stands in for the `forward` of the model, and of each model inside it that holds the token embeddings."""

    def __init__(self, module: nn.Module, isolation: Isolation, is_body: bool, outermost: bool = False) -> None:
        super().__init__(module, outermost=outermost)
        self.isolation, self.is_body = isolation, is_body

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Our own steps are never compiled. The `Request` switches the compiler back on for the model's `forward`."""
        return self._receive(args, kwargs, internals.active_compiler())

    @torch.compiler.disable
    def _receive(self, args: tuple, kwargs: dict[str, Any], compiler: Any) -> Any:
        isolation, scope = self.isolation, entered_scope()
        inputs = dict(zip(self._parameters, args, strict=False)) | kwargs
        request = Request(self.module, self.__wrapped__, self._parameters, args, kwargs, inputs, self.is_body, compiler)
        if isolation.removed:
            return request.run_unchanged()
        if scope is not None and scope.isolation is isolation:  # the model's own code is calling a part of itself
            return run_body(scope, request) if isinstance(scope, Call) and self.is_body else request.run_unchanged()

        with isolation.lock:  # wait while another thread probes or checks the model
            candidate = isolation.candidate
        if candidate is not None:
            return run_candidate(isolation, candidate, request)
        request = self._with_additive_mask(request)
        call = self._read_call(request)
        if call is None:
            return run_unpacked(isolation, request)
        with self._measuring_memory():
            return route(call, request)

    def _with_additive_mask(self, request: Request) -> Request:
        """Attention adds a 4D mask to its scores, so one of 0 and 1 would block nothing. Only SDPA takes booleans."""
        mask, model = request.inputs.get("attention_mask"), self.isolation.model
        if not torch.is_tensor(mask) or mask.ndim != 4 or internals.is_being_transformed():
            return request
        is_understood = mask.dtype == torch.bool and internals.attention_implementation(model.config) == "sdpa"
        if is_understood or not is_binary_mask(mask):
            return request
        return request.with_inputs({**request.inputs, "attention_mask": additive_mask(mask, model.dtype)})

    def _measuring_memory(self) -> AbstractContextManager:
        """On an accelerator, a job's first step measures the memory that its calls take."""
        meter = self.isolation.step_capacity and self.isolation.step_capacity.meter
        return meter.measuring(self.isolation) if meter and torch.is_grad_enabled() else nullcontext()

    def _read_call(self, request: Request) -> Call | None:
        """Find the examples in the batch. Returns None if the call is to run unpacked."""
        isolation, inputs, caches = self.isolation, request.inputs, request.caches
        options = isolation.options
        if internals.is_being_transformed():
            refuse_to_transform(inputs)
            self._note_unpacked("it runs under torch.func or a trace", warns=options.remove_padding)
            return None

        host = HostCopies(*map(inputs.get, ("input_ids", *LABEL_NAMES)))
        _refuse_dropped_boundaries(inputs, host)
        if not all(map(is_empty, caches)):
            refuse_to_continue(inputs, caches, host)
            if torch.is_grad_enabled():  # so this is not a step of generation
                scan_and_patch(isolation)
                tokens = tokens_of(inputs)
                is_a_batch = tokens is not None and tokens.shape[1] > 1
                self._note_unpacked("it follows a cache or a tuned prefix", options.remove_padding and is_a_batch)
            return None

        scan = scan_and_patch(isolation)
        contents = self._read_contents(request, host, scan)  # this waits for the device
        fills_a_cache = bool(caches) or inputs.get("use_cache") is True
        if contents is None:
            warns = options.remove_padding and not fills_a_cache
            self._note_unpacked("its attention_mask is not a 2D padding mask", warns)
            return None
        caller_packed = contents.packed or (scan.is_sharded and not caches and self._other_ranks_may_pack(inputs))
        if not caller_packed and not options.remove_padding:
            self._note_unpacked("it is a padded batch, which only autopack packs", warns=False)
            return None
        if not caller_packed and fills_a_cache:
            self._note_unpacked("it fills a cache", warns=False, contents=contents if torch.is_grad_enabled() else None)
            return None
        if scan.has_adapter_by_row:
            if caller_packed:
                raise PackingError(ADAPTER_BY_ROW)
            self._note_unpacked("its adapter is chosen row by row", warns=True, contents=contents)
            return None

        policy, scan = _refresh(isolation, scan, self)
        step = None if is_experiment() or policy.why_per_example else isolation.step
        in_lockstep = scan.is_sharded or (step is not None and step.in_lockstep and torch.is_grad_enabled())
        call = Call(isolation, options, policy, scan, inputs, host, contents, caller_packed, in_lockstep, step)
        if caller_packed:
            refuse_if_unsupported(call, request)
        isolation.threads.add(threading.get_ident())
        return call

    def _note_unpacked(self, why: str, warns: bool, contents: BatchContents | None = None) -> None:
        """After a mere `isolate`, only training is expected to bring packed rows, so other calls are not counted."""
        if self.isolation.options.remove_padding or self.module.training:
            record_unpacked(self.isolation, why, contents, warns)

    def _read_contents(self, request: Request, host: HostCopies, scan: Scan) -> BatchContents | None:
        inputs = request.inputs
        try:
            contents = read_contents(inputs, host)
            if contents is None and not request.caches:  # in generation, such positions belong to left padding
                refuse_boundaries_beside_own_mask(inputs, host)
            return contents
        except MaskMayLeak:
            # Speculative decoding and FlexAttention pass such masks. They are right if only attention mixes tokens.
            if stated_offsets(inputs, host) is not None or scan.has_adapter_by_row:
                raise
            policy, scan = _refresh(self.isolation, scan, self)
            if scan.cut_modules or policy.why_per_example:
                raise
            return None

    def _other_ranks_may_pack(self, inputs: dict[str, Any]) -> bool:
        """If only positions mark the boundaries, a row of one example looks unpacked. All ranks must do the same."""
        by_positions = inputs.get("position_ids") is not None and inputs.get("attention_mask") is None
        return by_positions and not inputs.get("use_cache") and not self.isolation.why_needs_padded_batch

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):  # a patch that names none
            parameters = inspect.signature(type(self.module).forward.__get__(self.module)).parameters.values()
        return {parameter.name: parameter.kind for parameter in parameters}

    @property
    def __signature__(self) -> inspect.Signature:
        """With `seq_lengths` added, so that Trainer's `remove_unused_columns` keeps that column."""
        signature = inspect.signature(self.__wrapped__)
        extra = inspect.Parameter("seq_lengths", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = {**signature.parameters, extra.name: extra}.values()
        return signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"is_body": False} | state)  # version 1 of the format stored it only where it was true
        patch_transformers(self.isolation, enter_a_new_forward)


def enter_a_new_forward(model: Any) -> None:
    """Liger and TRL give a model a new `forward` when training starts. Put an `Entry` in front of that one too."""
    isolation, forward = vars(model).get(ISOLATION), vars(model).get("forward")
    is_method = inspect.ismethod(forward) and forward.__self__ is model
    if isolation is not None and is_method and Entry.behind(forward, model) is None:
        Entry(model, isolation, model in bodies(model), outermost=True)


_BOUNDARY_INPUTS = ("attention_mask", "position_ids", *BOUNDARY_NAMES)


def _refuse_dropped_boundaries(inputs: Mapping[str, Any], host: HostCopies) -> None:
    """A wrapper may get a packed row and pass it on without its boundaries, as PEFT's prompt tuning does."""
    tokens = tokens_of(inputs)
    if tokens is None:
        return
    for wrapper, given in internals.enclosing_calls():
        own = tokens_of(given)
        is_same_row = own is not None and len(own) == len(tokens) and own.shape[1] <= tokens.shape[1]
        if not is_same_row or all(given.get(name) is inputs.get(name) for name in _BOUNDARY_INPUTS):
            continue
        before = read_contents(given, host)
        if before is None or not before.packed:
            continue
        after = read_contents(inputs, host) if before.shape[1] == tokens.shape[1] else None
        if after is None or len(after.segments) < len(before.segments):
            raise PackingError(
                f"{type(wrapper).__name__} got a packed row, and passed it to the model without its boundaries, so the "
                "examples would read each other. Prompt and prefix tuning do that: use LoRA, or padded batches. A "
                "wrapper of your own must pass on position_ids and cu_seq_lens_q. If another library has patched the "
                "model, call packing.isolate(model) again."
            )


# Models change after `isolate`: they get adapters, checkpointing, hooks and shards, and move to a GPU.


def scan_and_patch(isolation: Isolation) -> Scan:
    """Scan the model, and wrap any checkpoint function that it has gained."""
    scan = Scan(isolation.model)
    for module, name in scan.checkpointed:
        if not isinstance(vars(module)[name], FollowedCheckpoint):
            vars(module)[name] = FollowedCheckpoint(vars(module)[name])
    return scan


def _refresh(isolation: Isolation, scan: Scan, entry: Patch) -> tuple[Policy, Scan]:
    """Probe the model again if it has changed, and patch its head, its cut modules and NEFTune's hook."""
    model = isolation.model
    with isolation.lock:
        sharding.refuse_split_rows()
        if _is_out_of_date(isolation, scan):
            isolation.policy, isolation.ranks_agree = None, False
        if scan.is_sharded and not isolation.ranks_agree:
            agree_on_policy(isolation, entry)
            scan = scan_and_patch(isolation)
        elif isolation.policy is None:
            probe_model(isolation, entry.module, entry)
            scan = scan_and_patch(isolation)
        policy = isolation.policy
    assert policy is not None

    for module in scan.cut_modules:
        set_cut(module, cut_of(module))  # patches it again if another library has replaced its `forward`
    if isolation.options.remove_padding:
        patch_head(model)
    hooks = internals.forward_hooks(model.get_input_embeddings())
    for key, hook in hooks.items():
        if "neftune" in getattr(hook, "__name__", ""):
            hooks[key] = NoisePerExample(hook)  # under the same key, so that Trainer can still remove it
    return policy, scan


def _is_out_of_date(isolation: Isolation, scan: Scan) -> bool:
    policy = isolation.policy
    if policy is None or scan.has_new_module:
        return True
    # On another device a module may gain or lose a kernel that takes boundaries. Attention chooses at each call.
    has_cuts = policy.why_per_example or scan.cut_modules
    return bool(has_cuts) and policy.device != next(isolation.model.parameters()).device.type


# Choosing the mode.


_LOST_WITHOUT = {
    PackingMode.STEP_WITH_TRUNK: "A step could not cache a prefix from one pass for the next",
    PackingMode.STEP: "A step shared nothing across its micro-batches",
    PackingMode.SHARED: "A batch shared no prefixes",
    PackingMode.ONE_PASS: "A batch ran once per example, which is exact but slower",
}
_RUN, _VERIFY_FIRST, _SKIP = range(3)  # what to do with a mode; the ranks of a sharded model go by the highest


class _ModeIsBarred(UnsupportedOnAllRanks):
    """This mode has failed before, here or on another rank."""


def route(call: Call, request: Request) -> Any:
    """Run the call in the fastest mode that works."""
    isolation = call.isolation
    if not call.caller_packed and (why := call.problem_on_any_rank(why_keep_padding(call, request))):
        record_unpacked(isolation, why, call.contents)
        return run_unpacked(isolation, request)
    step_modes = [] if call.step is None else call.step.modes(call)
    if not (call.caller_packed or step_modes) and (why := why_nothing_is_gained(call)):
        record_unpacked(isolation, why, call.contents, warns=False)
        return run_unpacked(isolation, request)

    if call.caller_packed and not request.is_body:
        call.inputs = without_repeated_rows(dict(call.inputs), request.module)
    warnings = leave_out_stray_labels(call)
    kind, modes = _kind_of(call, request), [*step_modes, *modes_to_try(call)]
    why, raised = None, []
    for index, mode in enumerate(modes):
        history = isolation.histories.setdefault((kind, mode), CheckHistory())
        try:
            output = _attempt(replace(call, mode=mode, why_no_faster=why), request, history)
        except Exception as error:
            if not _is_about_packing(error):
                raise
            why = history.problem = history.problem or _reason(error, call)
            if isinstance(error, PackingDiffers):
                history.gave_a_wrong_result()
            elif not isinstance(error, _ModeIsBarred):
                raised.append(history)
            _refuse_if_no_mode_is_left(call, error, why, is_last=mode is modes[-1])
        else:
            if index:
                warnings.append(f"{_LOST_WITHOUT[modes[index - 1]]}, because {why}.")
            for message in warnings:
                isolation.warn_once(message)
            break
    else:
        output = run_unpacked(isolation, request)
        record_unpacked(isolation, why or "", call.contents)
    for history in raised:  # only now: a call that the untouched model refuses too says nothing about a mode
        history.raised()
    return output


def _attempt(call: Call, request: Request, history: CheckHistory) -> Any:
    """Run the call in `call.mode`, after verifying that mode if a check is due."""
    isolation, is_real = call.isolation, not is_experiment()
    action = _RUN
    if history.is_barred:
        action = _SKIP
    elif history.is_due and call.options.check and is_real:
        action = _VERIFY_FIRST
    action = call.largest_on_any_rank(action)
    history.calls += is_real
    if action == _SKIP:
        raise _ModeIsBarred("another rank's batch could not be packed in this mode")
    if action == _VERIFY_FIRST:
        verify_call(call, request, history)

    output = run_packed(call, request)
    assert call.outcome is not None
    history.worked()
    guard_padding(call, output, all_outputs=action == _VERIFY_FIRST)
    isolation.savings_reported |= is_real and (call.caller_packed or call.mode.is_served)
    record_packed(isolation, call.outcome)
    return output


def _is_about_packing(error: Exception) -> bool:
    """False for the errors that no other mode would mend, and for the one by which checkpointing ends a layer early."""
    ends_a_checkpoint = type(error).__module__ == "torch.utils.checkpoint"
    return not (isinstance(error, PackingError | Warning) or ends_a_checkpoint or is_out_of_memory(error))


def _reason(error: Exception, call: Call) -> str:
    why = (
        str(error) if isinstance(error, UnsupportedOnPackedRow) else f"the model fails on a packed row ({brief(error)})"
    )
    return f"{why}; a hook on the model may be the cause" if call.scan.hooks and "hook" not in why else why


def _refuse_if_no_mode_is_left(call: Call, error: Exception, why: str, is_last: bool) -> None:
    is_stuck = call.in_lockstep and not isinstance(error, UnsupportedOnAllRanks)
    if not (is_stuck or (is_last and call.caller_packed)):
        return
    if not (isinstance(error, UnsupportedOnPackedRow) or call.scan.hooks):
        raise error  # the model's own complaint, such as a label outside the vocabulary
    if is_stuck:
        raise PackingError(
            f"This batch cannot be packed, because {why}, and one rank of a sharded model cannot change its mode "
            "alone. Train this model with DDP, or without packing."
        ) from error
    raise PackingError(
        f"This packed row cannot be run exactly, because {why}. Send padded batches instead, and call "
        "packing.autopack(model) to skip their padding where that is safe."
    ) from error


def _kind_of(call: Call, request: Request) -> Hashable:
    """All that can send a call down another path through the model's code, other than its sizes and its values."""
    real, model = call.contents.real, call.isolation.model
    arguments = frozenset((name, _describe(value, name in request.parameters)) for name, value in call.inputs.items())
    layout = (call.caller_packed, call.contents.own_positions, bool(real[:, 0].all()), bool(real[:, -1].all()))
    weight = next(model.parameters())
    precision = (autocast_dtype(input_device(model)), weight.dtype, weight.device)
    training = (call.scan.in_training, torch.is_grad_enabled())
    return request.is_body, arguments, layout, precision, training, call.scan.foreign_code, code_of(request.forward)


def _describe(value: Any, is_named: bool) -> Any:
    """What of an argument counts toward the kind of a call."""
    if isinstance(value, Tensor):
        return value.ndim, value.dtype
    is_an_option = isinstance(value, bool) or (isinstance(value, str) and is_named)
    return value if is_an_option else type(value)
