"""Where a call enters an isolated model.

The model has an `Entry`, and so does its body. The first one that a call reaches reads the batch and makes the `Call`.
The body's entry then packs the batch, and the rest of the model runs around it as ever.
"""

import inspect
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..batch import BOUNDARY_NAMES
from ..batch.contents import Contents, HostCopies, read_contents, stated_offsets
from ..batch.dense_masks import MaskCrossesBoundaries
from ..errors import PackingError
from ..models import internals
from ..models.parts import bodies
from ..training.evaluation import without_repeated_rows
from . import upkeep
from .patch import Patch
from .policy import ISOLATION, Isolation
from .running import guard, refusals
from .running.body import run_body
from .running.call import Call, Passthrough, current_scope, entered
from .running.head import mask_padding_labels, zero_loss_without_targets
from .running.inputs import Request
from .running.layers import register_attention
from .running.recording import record_as_it_came
from .running.scan import Scan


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
        request = Request(self.module, self.__wrapped__, self._parameters, args, kwargs, inputs, compiler)
        scope = current_scope()
        if self.isolation.removed:
            return request.run_as_it_came()
        if scope is None or scope.isolation is not self.isolation:  # the first entry that this call reaches
            return self._run_whole_call(request)
        if isinstance(scope, Call) and self.is_body:  # the second: the model's own code is calling its body
            return run_body(scope, request)
        return request.run_as_it_came()

    def _run_whole_call(self, request: Request) -> Any:
        call = self._read_call(request)
        if call is None:
            with entered(Passthrough(self.isolation)):
                return request.run_as_it_came()
        if self.is_body:  # the user called the body directly, so there is no head
            return run_body(call, request)

        inputs = request.inputs
        if call.caller_packed:  # the body finds the boundaries in `call`
            inputs = {name: value for name, value in inputs.items() if name not in BOUNDARY_NAMES}
            inputs = request.accepted(without_repeated_rows(inputs, self.module) | {"use_cache": False})
        elif self.isolation.model.can_generate():
            inputs = mask_padding_labels(call)
        with entered(call):
            output = request.run_with(inputs)
        if call.caller_packed and not call.body_ran:
            raise PackingError(guard.BYPASSED)
        if call.caller_packed:
            zero_loss_without_targets(output, inputs.get("labels"))
        return output

    def _read_call(self, request: Request) -> Call | None:
        """None if the call is to run as it came."""
        isolation, inputs = self.isolation, request.inputs
        with isolation.lock:  # wait while another thread examines the model
            options = isolation.trial.options if isolation.trial else isolation.options
        host = HostCopies(inputs.get("input_ids"), inputs.get("labels")) if options.remove_padding else HostCopies()
        caches = refusals.caches_of(inputs)
        if not all(map(refusals.is_empty, caches)):  # a step of generation, or a tuned prefix
            refusals.refuse_to_continue(inputs, caches, host)
            if torch.is_grad_enabled():
                upkeep.scan_and_patch(isolation)
            return None

        scan = upkeep.scan_and_patch(isolation)
        contents = self._read_contents(inputs, host, scan)  # this waits for the device
        unpads = options.remove_padding and not caches and inputs.get("use_cache") is not True
        if contents is None:
            if unpads:
                isolation.record(None)
                isolation.warn_once("A batch ran as it came, because its attention_mask is not a 2D padding mask.")
            return None
        caller_packed = contents.packed or (scan.is_sharded and not caches and self._other_ranks_may_pack(inputs))
        if not (caller_packed or unpads):
            if options.remove_padding:
                record_as_it_came(isolation, contents, "a call that fills a cache is left as it is", warns=False)
            return None
        if scan.has_adapter_by_row:
            if caller_packed:
                raise PackingError(refusals.ADAPTER_BY_ROW)
            record_as_it_came(isolation, contents, "its adapter is chosen row by row")
            return None

        policy, scan = upkeep.refresh(isolation, scan, self)
        call = Call(isolation, options, policy, scan, inputs, host, contents, caller_packed)
        if caller_packed:
            refusals.check_packed_call(call, request)
        return call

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


def _enter_a_new_forward(model: Any) -> None:
    """Liger and TRL give a model a new `forward` method when training starts. Calls must still come to us first."""
    isolation, forward = vars(model).get(ISOLATION), vars(model).get("forward")
    is_method = inspect.ismethod(forward) and forward.__self__ is model
    if isolation is not None and is_method and Entry.behind(forward, model) is None:
        Entry(model, isolation, model in bodies(model), outermost=True)
