"""One optimiser step of some models, whose micro-batches are known ahead."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ...batch import PER_EXAMPLE
from ...batch.labels import LABEL_NAMES
from ...devices import autocast_dtype
from ...errors import PackingError
from ...models import sharding
from ...models.anatomy import embeddings_of
from ...models.hooks import code_of
from ...models.properties import input_device
from ...models.state import overridden
from ...models.trees import tensors
from ...segments import Segments
from ..policy import Isolation
from ..running import choices
from ..running.call import Call, Way
from ..running.inputs import BodyInputs, Request
from ..totals import LastCall, Totals
from .backward import Backward, Gradients
from .foresight import Column
from .passes import Body, PassRun
from .plans import Plans, can_have_trunk
from .settings import Settings
from .stream import Stream
from .weights import Weights

_MOST_STREAMS = 4  # of one model and column; beyond that its mode changes so often that passes would be wasted
_FOR_THE_LOSS = ("num_items_in_batch", "ignore_index", PER_EXAMPLE, *LABEL_NAMES)
_TOO_LATE = (
    "This loss was computed in a step that has ended, and the step's own passes have had their backward pass. "
    "Call backward() once for each loss, before the step ends."
)
_PRUNED = (
    "Within a packed step, gradients reach the layers only through a plain backward(), and not through autograd.grad "
    "or backward(inputs=...). Leave `inputs` out, or use packing.autopack(model) by itself."
)
_WEIGHTS_CHANGED = (
    "The weights changed in the middle of a step, while gradients of earlier micro-batches were still to go through "
    "the layers. Those gradients were taken at the new weights. Change weights only between steps."
)


class Step:
    """While it is attached to its models, it serves the calls that it has foreseen. `settle` completes their gradients.

    Args:
        columns: from `read_ahead`.
        capacity: the most distinct tokens in a pass.
        is_all_the_memory: what is kept for later passes counts against the capacity too.
        on_gradient: is called in each backward pass that leaves gradients here.
    """

    def __init__(
        self,
        isolations: list[Isolation],
        columns: list[Column],
        backward: Backward,
        capacity: int,
        is_all_the_memory: bool,
        on_gradient: Callable[[], None] = lambda: None,
    ) -> None:
        self.isolations = [each for each in isolations if each.options.share_prefixes]
        self.backward, self._on_gradient = backward, on_gradient
        self.columns, self.capacity = columns, capacity
        self.plans = Plans(capacity, is_all_the_memory)
        self.in_lockstep = backward.is_deepspeed  # ZeRO-2 reduces gradients in each backward pass
        self._streams: dict[tuple, Stream] = {}
        self._weights: dict[Isolation, Weights] = {}
        self._changed: set[Isolation] = set()
        self._outer = [each.step for each in self.isolations]
        self.is_over = self.has_served = False
        self.why_not_served = "none of its calls could be served from passes of its own"
        self._guards = ExitStack()

        plans = (self.plans.of(each, own, can_have_trunk(own)) for own in self.isolations for each in self.columns)
        self.regroups = any(planned.is_worth_it for planned in plans)
        if backward.is_spread:
            self.regroups = bool(sharding.largest_on_any_rank(self.regroups, backward.wrapper))
        for isolation in self.isolations:
            isolation.step = self if self.regroups else None
        if self.regroups:
            guarded = {
                name: partial(self._refuse_pruning, name, vars(torch.autograd)[name]) for name in ("backward", "grad")
            }
            self._guards.enter_context(overridden([torch.autograd], **guarded))

    # Forward.

    def ways(self, call: Call) -> list[Way]:
        """The ways in which this step can serve the call."""
        column, _ = self._find(call)
        why = choices.why_no_sharing(call)
        self.why_not_served = why or self.why_not_served
        can_serve = column is not None and not why and not self._has_changed(call.isolation)
        if call.on_any_rank(not can_serve) or column is None:
            return []
        ways = []
        if can_have_trunk(call.isolation):
            planned = self.plans.of(column, call.isolation, with_trunk=True)
            if call.on_any_rank(planned.has_trunk and planned.is_worth_it):
                ways.append(Way.STEP_WITH_TRUNK)
        if call.on_any_rank(self.plans.of(column, call.isolation, with_trunk=False).is_worth_it):
            ways.append(Way.STEP)
        return ways

    def serve(self, call: Call, request: Request, inputs: BodyInputs, segments: Segments) -> Any:
        """The body's output for the distinct tokens of `segments`, or None if the call must compute them itself."""
        column, places = self._find(call)
        options = _options_of(call, request, inputs)
        settings = Settings(request.module, call.scan.is_sharded)
        key = (call.isolation, column, _mode_of(call, request, options or {}), settings.key)
        stream = self._streams.get(key)
        places = [place for place in places if stream is None or place not in stream.served]
        others = sum(own[:2] == key[:2] for own in self._streams)
        can_serve = places and options is not None and (stream.is_open if stream else others < _MOST_STREAMS)
        place = places[0] if can_serve else -1
        is_agreed = call.largest_on_any_rank(place) == -call.largest_on_any_rank(-place)
        if place < 0 or not is_agreed or column is None or options is None:
            return None

        if stream is None:
            plan_of = self.plans.in_lockstep if call.in_lockstep else self.plans.of
            planned = plan_of(column, call.isolation, call.way is Way.STEP_WITH_TRUNK)
            zeros = {name: inputs.per_token[name].dtype for name in inputs.token_marks}
            stream = Stream(Body(call, request, options, zeros, settings), planned.plan, planned.tree, planned.examples)
            if not call.is_check:
                self._streams[key] = stream
                self.has_served = True
        output, computed, last_pass = stream.serve(place, segments, partial(self._note_gradient, stream))
        call.outcome = LastCall(call.contents.size, segments.total, computed, None, dict(last_pass.kernels.values()))
        return self.backward.with_a_weight(output)

    def _find(self, call: Call) -> tuple[Column | None, list[int]]:
        ids = call.inputs.get("input_ids")
        if ids is not None and not call.contents.own_positions and tuple(ids.shape) == call.contents.shape:
            for column in self.columns:
                if places := column.places_of(call.contents, call.host[ids]):
                    return column, places
        return None, []

    def _has_changed(self, isolation: Isolation) -> bool:
        """The weights of a model that FSDP or DeepSpeed holds move all the time, and change only in their own step."""
        if isolation in self._changed:
            return True
        if self.backward.is_spread and self.backward.ddp is None:
            return False
        if isolation not in self._weights:
            self._weights[isolation] = Weights(isolation.model)
        elif self._weights[isolation].have_changed():
            self._changed.add(isolation)
        return isolation in self._changed

    # Backward.

    def _note_gradient(self, stream: Stream) -> None:
        if self.is_over and stream not in self._streams.values():
            raise PackingError(_TOO_LATE)
        self._on_gradient()

    def _refuse_pruning(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Asked for the gradients of some weights, autograd would silently skip the step's passes."""
        asked = kwargs.get("inputs", args[1] if name == "grad" and len(args) > 1 else None)
        if wanted := {id(tensor) for tensor in tensors(asked).values()}:
            for body in (stream.body.request.module for stream in self._streams.values() if stream.body.trains):
                # The embeddings may be the head's weights too, whose gradient a fused loss takes in this way.
                if wanted & ({*map(id, body.parameters())} - {*map(id, embeddings_of(body).parameters())}):
                    raise PackingError(_PRUNED)
        return function(*args, **kwargs)

    @property
    def awaits_gradients(self) -> bool:
        return any(stream.awaits_gradients for stream in self._streams.values())

    @property
    def owes_gradients(self) -> bool:
        return any(stream.owes_gradients for stream in self._streams.values())

    def settle(self, is_final: bool, ends_the_step: bool = False) -> None:
        """Send the gradients that are complete through the body. With `is_final`, all that have come."""
        due = [(stream, run) for stream in self._streams.values() for run in stream.take_due(is_final)]
        for stream in dict.fromkeys(stream for stream, _ in due):
            isolation = stream.body.call.isolation
            if self._has_changed(isolation):
                stream.drop_graphs()  # they refer to the old weights
                isolation.warn_once(_WEIGHTS_CHANGED)
        ends_the_step &= self.regroups and self.backward.must_end_the_step
        for number, (stream, run) in enumerate(due, 1):
            is_last = ends_the_step and number == len(due)
            with stream.body.settings.in_force():
                self.backward.run(partial(_gradients_of, run, stream.body), stream.body.request.module, is_last)
        if ends_the_step and not due:
            self.backward.run(list, None, ends_the_step=True)

    def end(self, has_failed: bool = False) -> None:
        """Serve no more calls. Unless the step has failed, a loss that has had no backward pass can still have one."""
        if not self.is_over:
            for isolation, outer in zip(self.isolations, self._outer, strict=True):
                isolation.step = outer
        self.is_over = True
        self._guards.close()
        for key, stream in list(self._streams.items()):
            if has_failed or not stream.awaits_gradients:
                self._streams.pop(key).drop_everything()


def _gradients_of(run: PassRun, body: Body) -> Gradients:
    if not run.has_graph:
        body.call.isolation.totals += Totals(computed_tokens=run.tokens)
    return run.with_gradients(body)


def _options_of(call: Call, request: Request, inputs: BodyInputs) -> dict[str, Any] | None:
    """The body's inputs other than its tokens. None if it needs something that belongs to this one micro-batch."""
    per_token = {*inputs.per_token} - {*inputs.token_marks, *_FOR_THE_LOSS}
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


def _mode_of(call: Call, request: Request, options: dict[str, Any]) -> Hashable:
    """Calls can be served from the same passes only if all this is the same."""
    scan = call.scan
    autograd = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = autocast_dtype(input_device(call.isolation.model))
    hooks = frozenset((id(hook.table), code_of(hook.function)) for hook in scan.hooks)
    model = (request.module, id(call.policy), hooks, tuple(map(code_of, scan.forwards)))
    return call.way, call.is_check, autograd, autocast, model, frozenset(options.items())
