"""Where a call enters an isolated model.

The model has an `Entry`, and so does its body. The first one that a call reaches reads the batch and makes the `Call`.
The body's entry then packs the batch, and the rest of the model runs around it as ever.
"""

import inspect
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..batch.contents import Contents, HostCopies, read_contents, stated_offsets, tokens_of
from ..batch.dense_masks import MaskCrossesBoundaries, additive, holds_flags
from ..batch.labels import LABEL_NAMES
from ..errors import PackingError
from ..models import internals
from ..models.parts import bodies
from ..models.state import is_experiment
from . import upkeep
from .patch import Patch
from .policy import ISOLATION, Isolation
from .routing import route
from .running import padding, refusals
from .running.body import run_body
from .running.call import Call, Passthrough
from .running.inputs import Request
from .running.layers import register_attention
from .running.recording import record_as_it_came
from .running.scan import Scan
from .running.scopes import entered, entered_scope


class Entry(Patch):
    """On the model, and on each transformers model in it that holds the token embeddings."""

    def __init__(self, module: nn.Module, isolation: Isolation, is_body: bool, outermost: bool = False) -> None:
        super().__init__(module, outermost=outermost)
        self.isolation, self.is_body = isolation, is_body
        _prepare_transformers()

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Our own steps are never compiled. The `Request` switches the compiler back on for the model's `forward`."""
        return self._receive(args, kwargs, internals.active_compiler())

    @torch.compiler.disable
    def _receive(self, args: tuple, kwargs: dict[str, Any], compiler: Any) -> Any:
        inputs = dict(zip(self._parameters, args, strict=False)) | kwargs
        request = Request(self.module, self.__wrapped__, self._parameters, args, kwargs, inputs, self.is_body, compiler)
        scope = entered_scope()
        if self.isolation.removed:
            return request.run_as_it_came()
        if scope is None or scope.isolation is not self.isolation:  # the first entry that this call reaches
            request = self._with_additive_mask(request)
            if call := self._read_call(request):
                with self._measuring():
                    return route(call, request)
            with entered(Passthrough(self.isolation)):
                return request.run_as_it_came()
        if isinstance(scope, Call) and self.is_body:  # the second: the model's own code is calling its body
            return run_body(scope, request)
        return request.run_as_it_came()

    def _with_additive_mask(self, request: Request) -> Request:
        """Attention adds a 4D mask to its scores, so one of 0 and 1 would block nothing. Only SDPA takes booleans."""
        mask, model = request.inputs.get("attention_mask"), self.isolation.model
        if not torch.is_tensor(mask) or mask.ndim != 4 or internals.is_being_transformed():
            return request
        is_understood = mask.dtype == torch.bool and internals.attention_implementation(model.config) == "sdpa"
        if is_understood or not holds_flags(mask):
            return request
        return request.with_inputs({**request.inputs, "attention_mask": additive(mask, model.dtype)})

    def _measuring(self) -> AbstractContextManager:
        """On an accelerator, a job's first step measures the memory that its calls take."""
        meter = self.isolation.capacity and self.isolation.capacity.meter
        return meter.measuring(self.isolation) if meter and torch.is_grad_enabled() else nullcontext()

    def _read_call(self, request: Request) -> Call | None:
        """None if the call is to run as it came."""
        isolation, inputs = self.isolation, request.inputs
        with isolation.lock:  # wait while another thread examines the model
            options = isolation.trial.options if isolation.trial else isolation.options
        if internals.is_being_transformed():
            refusals.refuse_to_transform(inputs)
            self._leave("torch.func or a trace is following it", warns=options.remove_padding)
            return None
        host = HostCopies(*map(inputs.get, ("input_ids", *LABEL_NAMES)))
        if not isolation.trial:
            refusals.refuse_dropped_boundaries(inputs, host)
        caches = refusals.caches_of(inputs)
        if not all(map(refusals.is_empty, caches)):
            refusals.refuse_to_continue(inputs, caches, host)
            if torch.is_grad_enabled():  # this is no step of generation
                upkeep.scan_and_patch(isolation)
                tokens = tokens_of(inputs)
                is_a_batch = tokens is not None and tokens.shape[1] > 1
                self._leave("it follows a cache or a tuned prefix", warns=options.remove_padding and is_a_batch)
            return None

        scan = upkeep.scan_and_patch(isolation)
        contents = self._read_contents(inputs, host, scan)  # this waits for the device
        fills_a_cache = bool(caches) or inputs.get("use_cache") is True
        if contents is None:
            self._leave("its attention_mask is not a 2D padding mask", options.remove_padding and not fills_a_cache)
            return None
        caller_packed = contents.packed or (scan.is_sharded and not caches and self._other_ranks_may_pack(inputs))
        if not caller_packed and not options.remove_padding:
            self._leave("it is no packed row, and isolate packs no padded batch as autopack does", warns=False)
            return None
        if not caller_packed and fills_a_cache:
            self._leave("it fills a cache", warns=False, contents=contents if torch.is_grad_enabled() else None)
            return None
        if scan.has_adapter_by_row:
            if caller_packed:
                raise PackingError(refusals.ADAPTER_BY_ROW)
            self._leave("its adapter is chosen row by row", warns=True, contents=contents)
            return None

        policy, scan = upkeep.refresh(isolation, scan, self)
        step = None if is_experiment() or policy.why_per_example else isolation.step
        in_lockstep = scan.is_sharded or (step is not None and step.in_lockstep and torch.is_grad_enabled())
        call = Call(isolation, options, policy, scan, inputs, host, contents, caller_packed, in_lockstep, step)
        if caller_packed:
            refusals.check_packed_call(call, request)
        return call

    def _leave(self, why: str, warns: bool, contents: Contents | None = None) -> None:
        """After `isolate`, only training is expected to bring packed rows."""
        if self.isolation.options.remove_padding or self.module.training:
            record_as_it_came(self.isolation, why, contents, warns)

    def _read_contents(self, inputs: dict[str, Any], host: HostCopies, scan: Scan) -> Contents | None:
        try:
            return read_contents(inputs, host)
        except MaskCrossesBoundaries:
            # Speculative decoding passes such a mask, with no offsets. It is right if only attention mixes tokens.
            if stated_offsets(inputs, host) is not None or scan.has_adapter_by_row:
                raise
            policy, scan = upkeep.refresh(self.isolation, scan, self)
            if scan.cut_modules or policy.why_per_example:
                raise
            return None

    def _other_ranks_may_pack(self, inputs: dict[str, Any]) -> bool:
        """If only positions mark the boundaries, a row of one example looks unpacked. All ranks must go one way."""
        by_positions = inputs.get("position_ids") is not None and inputs.get("attention_mask") is None
        if not by_positions or inputs.get("use_cache") or self.isolation.trial:
            return False
        return not self.isolation.why_needs_padded_batch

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
        vars(self).update({"is_body": False} | state)  # format version 1 stored it only where it was true
        _prepare_transformers()


def _prepare_transformers() -> None:
    """For the whole process. Calling it again changes nothing."""
    register_attention()
    internals.after_forward_is_set(_enter_a_new_forward)
    internals.before_trainer_counts(padding.before_trainer_counts)


def _enter_a_new_forward(model: Any) -> None:
    """Liger and TRL give a model a new `forward` method when training starts. Calls must still come to us first."""
    isolation, forward = vars(model).get(ISOLATION), vars(model).get("forward")
    is_method = inspect.ismethod(forward) and forward.__self__ is model
    if isolation is not None and is_method and Entry.behind(forward, model) is None:
        Entry(model, isolation, model in bodies(model), outermost=True)
