"""One optimiser step: serving calls from shared passes, and running the backward pass of those."""

from __future__ import annotations

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.batch import LABEL_NAMES, PER_EXAMPLE
from ..core.errors import PackingError
from ..core.segments import Segments
from ..isolation.call import BodyInputs, Call, PackingMode, Request, entered_scope
from ..isolation.forward import why_no_sharing
from ..isolation.state import Isolation, LastCall, Scan, Totals
from ..isolation.watch import HOOK_COMPUTES, HookWatch
from ..models import internals, sharding
from ..models.anatomy import embeddings_of
from ..models.devices import autocast_dtype, input_device
from ..models.experiments import (
    Hook,
    experiment,
    has_gradient_hooks,
    hooks_muted,
    hooks_replaced,
    is_experiment,
    overridden,
)
from ..models.internals import Capability
from ..models.sharding import ExtraBackward, TensorGradients
from ..models.tensors import tensors
from .passes import ModuleSettings, PassRun, SavedBody, StepRun
from .plans import MicroBatches, Plans, can_have_trunk

_MOST_RUNS = 4  # for one model; beyond that its settings change so often that passes would be wasted
_FOR_THE_LOSS = ("num_items_in_batch", "ignore_index", PER_EXAMPLE, *LABEL_NAMES)
_AUTOGRAD_SIGNATURES = {name: inspect.signature(vars(torch.autograd)[name]) for name in ("backward", "grad")}
_BY_MICRO_BATCH = "pack each micro-batch by itself, with packing.autopack(model) alone"
_TOO_LATE = (
    "backward() was called on a loss from a step that has ended, whose activations are gone. "
    "Call backward() once for each loss, before the step ends."
)
_PARTIAL_BACKWARD = (
    "Within a packed step, gradients reach the layers only through a plain backward(), and not through autograd.grad "
    "or backward(inputs=...). Leave `inputs` out, or use packing.autopack(model) by itself."
)
_WEIGHTS_CHANGED = (
    "The weights changed in the middle of a step, before the gradients of earlier micro-batches had gone through the "
    f"layers. Change weights only between steps, or {_BY_MICRO_BATCH}."
)
_USES_GRADIENTS = "the loop reads or changes gradients in the middle of a step"
_USES_GRADIENTS_ON_SEVERAL_RANKS = (
    f"On several ranks, gradients are complete only when the step ends, but {_USES_GRADIENTS}. Clip, zero or log them "
    f"after its last backward pass, or {_BY_MICRO_BATCH}."
)


class Step:
    """While open, it serves the model's calls on its micro-batches. `run_pending_backwards` completes the gradients.

    Args:
        batch_sets: from `read_ahead`.
        capacity: the most distinct tokens in a pass.
        cache_counts_toward_capacity: the KV cache counts as tokens of a pass.
        on_gradient: is called in each backward pass that leaves gradients here.
        finish: ends the step. It is called if the loop wants the gradients after its last micro-batch.
    """

    def __init__(
        self,
        isolations: list[Isolation],
        batch_sets: list[MicroBatches],
        backward: ExtraBackward,
        capacity: int,
        cache_counts_toward_capacity: bool,
        on_gradient: Callable[[], None] = lambda: None,
        finish: Callable[[], None] | None = None,
    ) -> None:
        self.isolations = [each for each in isolations if each.options.share_prefixes]
        self.backward, self._on_gradient, self._finish = backward, on_gradient, finish
        self.batch_sets, self.capacity = batch_sets, capacity
        self.plans = Plans(capacity, cache_counts_toward_capacity)
        self.in_lockstep = backward.is_deepspeed  # ZeRO-2 reduces gradients in each backward pass
        self._runs: dict[tuple, StepRun] = {}
        self._weights: dict[Isolation, WeightsSnapshot] = {}
        self._changed: set[Isolation] = set()
        self._outer = [each.step for each in self.isolations]
        self.is_over = self.has_served = False
        self.why_not_served = "no call of the model matched a micro-batch and could share a pass"
        self._guards = ExitStack()
        self._is_stopped = self._is_in_own_backward = self._has_gradients = self._mutes_hooks = False

        plans = (self.plans.of(each, own, can_have_trunk(own)) for own in self.isolations for each in self.batch_sets)
        self.joins_batches = any(planned.is_worth_it for planned in plans)
        if backward.is_on_several_ranks:
            self.joins_batches = bool(sharding.largest_on_any_rank(self.joins_batches, backward.wrapper))
        if self.joins_batches and (why := self._why_not_joined()):
            self.joins_batches = False
            self._stop(why)
        for isolation in self.isolations:
            isolation.step = self if self.joins_batches else None
        if self.joins_batches:
            guarded = {
                name: partial(self._refuse_partial_backward, vars(torch.autograd)[name], signature)
                for name, signature in _AUTOGRAD_SIGNATURES.items()
            }
            self._guards.enter_context(overridden([torch.autograd], **guarded))
        if self.joins_batches and not backward.is_deepspeed:  # which keeps the gradients to itself
            self._guards.enter_context(before_each_use_of_grad(backward.wrapper.parameters(), self._complete_gradients))

    def _why_not_joined(self) -> str | None:
        if why := internals.why_missing(Capability.STEPS):
            return why
        if any(has_gradient_hooks(each.model) for each in self.isolations):
            return "a hook on a weight would see the gradient of a pass, and not that of each micro-batch"
        waiting = [each for each in self.isolations if each.steps_to_wait]
        for isolation in waiting:
            isolation.steps_to_wait -= 1
        return _USES_GRADIENTS if waiting else None

    def _stop(self, why: str) -> None:
        """The calls that are still to come compute their own tokens."""
        self._is_stopped, self.why_not_served = True, why
        for isolation in self.isolations[:1]:
            isolation.warn_once(f"A step packed each micro-batch by itself, because {why}.")

    # Forward.

    def modes(self, call: Call) -> list[PackingMode]:
        """The packing modes in which this step can serve the call."""
        if self._is_stopped:
            return []
        batches, _ = self._find(call)
        why = why_no_sharing(call)
        self.why_not_served = why or self.why_not_served
        can_serve = batches is not None and not why and not self._has_changed(call.isolation)
        if call.on_any_rank(not can_serve) or batches is None:
            return []
        modes = []
        if can_have_trunk(call.isolation):
            planned = self.plans.of(batches, call.isolation, with_trunk=True)
            if call.on_any_rank(planned.has_trunk and planned.is_worth_it):
                modes.append(PackingMode.STEP_WITH_TRUNK)
        if call.on_any_rank(self.plans.of(batches, call.isolation, with_trunk=False).is_worth_it):
            modes.append(PackingMode.STEP)
        return modes

    def serve(self, call: Call, request: Request, inputs: BodyInputs, segments: Segments) -> Any:
        """The body's output for the call, from the step's passes. None if the call must compute it itself."""
        batches, batch_indices = self._find(call)
        options = _options_of(call, request, inputs)
        settings = ModuleSettings(request.module, call.scan.is_sharded)
        key = (call.isolation, batches, _conditions_of(call, request, options or {}), settings.key)
        step_run = self._runs.get(key)
        batch_indices = [
            batch_index for batch_index in batch_indices if step_run is None or batch_index not in step_run.served
        ]
        others = sum(own[:2] == key[:2] for own in self._runs)
        can_serve = batch_indices and options is not None and (step_run.is_open if step_run else others < _MOST_RUNS)
        batch_index = batch_indices[0] if can_serve else -1
        is_agreed = call.largest_on_any_rank(batch_index) == -call.largest_on_any_rank(-batch_index)
        if batch_index < 0 or not is_agreed or batches is None or options is None:
            return None

        zeros = {name: inputs.per_token[name].dtype for name in inputs.token_flags}
        body = SavedBody(call, request, options, zeros, settings)
        is_self_check = is_experiment()
        if not is_self_check and a_hook_computes(body):
            self._mutes_hooks = True
            self._stop(HOOK_COMPUTES)
            return None
        if step_run is None:
            plan_of = self.plans.in_lockstep if call.in_lockstep else self.plans.of
            planned = plan_of(batches, call.isolation, call.mode is PackingMode.STEP_WITH_TRUNK)
            step_run = StepRun(body, planned.plan, planned.tree, planned.examples)
            if not is_self_check:
                self._runs[key] = step_run
                self.has_served = True
        on_gradient = _finish_after_this_backward if is_self_check else self._note_gradient
        if (served := step_run.serve(batch_index, segments, partial(on_gradient, step_run))) is None:
            return None
        output, computed, kernels, call.was_first_in_pass, call.was_alone_in_pass = served
        call.outcome = LastCall(call.contents.size, segments.total, computed, None, kernels)
        return output if is_self_check else self.backward.with_a_weight(output)

    def _find(self, call: Call) -> tuple[MicroBatches | None, list[int]]:
        ids = call.inputs.get("input_ids")
        if ids is not None and not call.contents.own_positions and tuple(ids.shape) == call.contents.shape:
            for batches in self.batch_sets:
                if batch_indices := batches.indices_of(call.contents, call.host[ids]):
                    return batches, batch_indices
        return None, []

    def _has_changed(self, isolation: Isolation) -> bool:
        """Whether the weights changed during the step. Under FSDP or DeepSpeed that cannot be told."""
        if isolation in self._changed:
            return True
        if self.backward.is_on_several_ranks and self.backward.ddp is None:
            return False
        if isolation not in self._weights:
            self._weights[isolation] = WeightsSnapshot(isolation.model)
        elif self._weights[isolation].have_changed():
            self._changed.add(isolation)
        return isolation in self._changed

    # Backward.

    def _note_gradient(self, step_run: StepRun) -> None:
        if self.is_over and step_run not in self._runs.values():
            raise PackingError(_TOO_LATE)
        self._has_gradients = True
        self._on_gradient()

    def _complete_gradients(self) -> None:
        """The loop is about to use `.grad`, which must hold what it would without packing."""
        is_in_the_loop = internals.backward_pass_id() == -1 and entered_scope() is None and not is_experiment()
        if self._is_in_own_backward or not is_in_the_loop or not self._has_gradients:
            return
        if not any(step_run.has_micro_batches_to_come for step_run in self._runs.values()):
            self._finish() if self._finish else self.run_pending_backwards(even_incomplete=True)
            return
        if self.backward.is_on_several_ranks:
            raise PackingError(_USES_GRADIENTS_ON_SEVERAL_RANKS)
        if not self._is_stopped:
            self._stop(_USES_GRADIENTS)
            for isolation in self.isolations:  # a loop that always does so would waste a pass in each step
                isolation.steps_to_wait = 2**isolation.steps_interrupted - 1
                isolation.steps_interrupted += 1
        self.run_pending_backwards(even_incomplete=True)

    def _refuse_partial_backward(
        self, function: Callable[..., Any], signature: inspect.Signature, /, *args: Any, **kwargs: Any
    ) -> Any:
        """If autograd is asked for the gradients of only some weights, it silently skips the step's passes."""
        call = signature.bind(*args, **kwargs)
        asked = call.arguments.get("inputs")
        if isinstance(asked, Iterable) and not isinstance(asked, Tensor | tuple | Mapping):
            asked = call.arguments["inputs"] = tuple(asked)  # such as `model.parameters()`, which can be read only once
        if wanted := {id(tensor) for tensor in tensors(asked).values()}:
            for body in (step_run.body.request.module for step_run in self._runs.values() if step_run.body.trains):
                # The embeddings may be the head's weights too, whose gradient a fused loss takes in this way.
                if wanted & ({*map(id, body.parameters())} - {*map(id, embeddings_of(body).parameters())}):
                    raise PackingError(_PARTIAL_BACKWARD)
        return function(*call.args, **call.kwargs)

    @property
    def has_loss_without_backward(self) -> bool:
        return any(step_run.has_loss_without_backward for step_run in self._runs.values())

    @property
    def has_pending_backwards(self) -> bool:
        return any(step_run.has_pending_backwards for step_run in self._runs.values())

    def run_pending_backwards(self, even_incomplete: bool, ends_the_step: bool = False) -> None:
        """Run the backward of each pass whose gradients are complete. With `even_incomplete`, of all that have any."""
        due = [(step_run, run) for step_run in self._runs.values() for run in step_run.take_due(even_incomplete)]
        if due or (ends_the_step and self.joins_batches):
            with overridden([self], _is_in_own_backward=True), hooks_muted(self._newly_active_hooks()):
                self._send_back(due, ends_the_step)

    def _newly_active_hooks(self) -> list[Hook]:
        """Hooks that began to compute during the step. They did nothing in the passes, so must not when those rerun."""
        return [hook for each in self.isolations for hook in Scan(each.model).hooks] if self._mutes_hooks else []

    def _send_back(self, due: list[tuple[StepRun, PassRun]], ends_the_step: bool) -> None:
        if any(map(self._has_changed, dict.fromkeys(step_run.body.call.isolation for step_run, _ in due))):
            raise PackingError(_WEIGHTS_CHANGED)
        ends_the_step &= self.joins_batches and self.backward.must_end_the_step
        for number, (step_run, run) in enumerate(due, 1):
            is_last = ends_the_step and number == len(due)
            with step_run.body.settings.in_force():
                self.backward.run(partial(_gradients_of, run, step_run.body), step_run.body.request.module, is_last)
        if ends_the_step and not due:
            self.backward.run(list, None, ends_the_step=True)

    def end(self, has_failed: bool = False) -> None:
        """Serve no more calls. Unless the step has failed, a loss that has had no backward pass can still have one."""
        if not self.is_over:
            for isolation, outer in zip(self.isolations, self._outer, strict=True):
                isolation.step = outer
                if self._has_gradients and not self._is_stopped:
                    isolation.steps_interrupted = 0
        self.is_over = True
        self._guards.close()
        for key, step_run in list(self._runs.items()):
            if has_failed or not step_run.has_loss_without_backward:
                self._runs.pop(key).drop_everything()


def _gradients_of(run: PassRun, body: SavedBody) -> TensorGradients:
    if not run.has_graph:
        body.call.isolation.totals += Totals(computed_tokens=run.tokens)
    return run.with_gradients(body)


def _options_of(call: Call, request: Request, inputs: BodyInputs) -> dict[str, Any] | None:
    """The body's inputs other than its tokens. None if it needs something that belongs to this one micro-batch."""
    per_token = {*inputs.per_token} - {*inputs.token_flags, *_FOR_THE_LOSS}
    if per_token != {"input_ids"} or request.inputs["input_ids"] is not call.inputs["input_ids"]:
        return None
    if request.module is not call.isolation.model and sharding.is_fsdp_unit(request.module):
        return None  # its weights are gathered only when the model's own code calls it
    options: dict[str, Any] = {}
    for name, value in inputs.constant.items():
        if value is None or isinstance(value, bool | int | float | str):
            options |= {} if name in _FOR_THE_LOSS else {name: value}
        elif request.may_read(name) and name not in _FOR_THE_LOSS:
            return None
    return options


def _conditions_of(call: Call, request: Request, options: dict[str, Any]) -> Hashable:
    """Calls can be served from the same passes only if all this is the same."""
    autograd = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = autocast_dtype(input_device(call.isolation.model))
    model = (request.module, id(call.policy), call.scan.foreign_code)
    return call.mode, is_experiment(), autograd, autocast, model, frozenset(options.items())


def _finish_after_this_backward(step_run: StepRun) -> None:
    """The self-check takes the gradient of one micro-batch, so its passes wait for no other."""

    @torch.enable_grad()
    def finish() -> None:
        for run in step_run.take_due(even_incomplete=True):
            if pairs := run.with_gradients(step_run.body):
                outputs, gradients = zip(*pairs, strict=True)
                torch.autograd.backward(outputs, gradients)

    internals.after_this_backward(finish)


# Noticing what the loop does in the middle of a step.


_TWO_TOKENS = np.zeros(2, np.int64)


def a_hook_computes(body: SavedBody) -> bool:
    """A pass calls a hook once for several micro-batches, which is right only if the hook just looks.

    One that has only looked so far may be switched on at any time. So each is watched as it runs on two tokens.
    """
    hooks = body.call.scan.hooks
    if not body.call.on_any_rank(hooks):
        return False
    watch = HookWatch()
    with experiment(body.request.module, hooks=hooks), hooks_replaced(hooks, watch.call):
        body.run(_TWO_TOKENS, Segments([len(_TWO_TOKENS)]), kv_cache=None, with_graph=False)
    return body.call.on_any_rank(watch.is_active)


_SAMPLE = 8  # values of each weight


class WeightsSnapshot:
    """Tells whether weights have changed. torch misses a write through `.data`, so a few values are kept too."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = [weight for weight in model.parameters() if not (weight.is_inference() or weight.is_meta)]
        self._samples = defaultdict(list)  # views, which follow the weights
        for weight in self._weights:
            if type(weight) is nn.Parameter and weight.is_contiguous():
                middle = weight.numel() // 2
                self._samples[weight.device, weight.dtype].append(weight.detach().view(-1)[middle : middle + _SAMPLE])
        self._versions, self._values = self._read_versions(), self._read_values()

    def have_changed(self) -> bool:
        return self._read_versions() != self._versions or not all(map(torch.equal, self._read_values(), self._values))

    def _read_versions(self) -> list[int]:
        return [*internals.write_counts(self._weights), *map(Tensor.data_ptr, self._weights)]

    def _read_values(self) -> list[Tensor]:
        """As bytes, so that NaN equals itself."""
        return [torch.cat(views).view(torch.uint8) for views in self._samples.values()]


_watches: list[tuple[set[int], Callable[[], None]]] = []
_watched_classes: set[type] = set()
_lock = threading.Lock()
_TORCHS_OWN: Any = Tensor.grad


@contextmanager
def before_each_use_of_grad(weights: Iterable[Tensor], callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` before anyone reads or writes the `.grad` of these weights, as clipping and `zero_grad` do.

    torch has no hook for that, so within the block `grad` is a property of the weights' class.
    """
    weights = list(weights)
    watch = ({id(weight) for weight in weights}, callback)
    with _lock:
        _watches.append(watch)
        classes = {nn.Parameter if issubclass(type(each), nn.Parameter) else type(each) for each in weights}
        for kind in classes - _watched_classes - {Tensor}:
            setattr(kind, "grad", property(_get, _set, _TORCHS_OWN.__delete__))  # noqa: B010
            _watched_classes.add(kind)
    try:
        yield
    finally:
        with _lock:
            _watches.remove(watch)
            while _watched_classes and not _watches:
                delattr(_watched_classes.pop(), "grad")


def _notify(weight: Tensor) -> None:
    for ids, callback in tuple(_watches):
        if id(weight) in ids:
            callback()


def _get(weight: Tensor) -> Tensor | None:
    _notify(weight)
    return _TORCHS_OWN.__get__(weight)


def _set(weight: Tensor, gradient: Tensor | None) -> None:
    _notify(weight)
    _TORCHS_OWN.__set__(weight, gradient)
