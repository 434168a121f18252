"""The passes of a step through the model's body, and how micro-batches read their results.

`planning/steps` defines the *trunk*, a *window* and a *stage*, and has a picture. This file runs such a plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..core.batch import HostCopies
from ..core.segments import Segments
from ..isolation.call import Call, PackedRow, Request, UnsupportedOnPackedRow
from ..isolation.forward import run_row
from ..models import internals, sharding
from ..models.devices import (
    RandomState,
    accelerators_of,
    autocast,
    autocast_dtype,
    input_device,
    random_state_kept,
    send,
)
from ..models.tensors import Index, Path, map_leaves, tensors
from ..planning.steps import Pass, Stage, StepPlan, StepTree


class Served(NamedTuple):
    output: Any  # of the body, for one micro-batch
    computed_tokens: int  # by the passes that had to run for it
    kernels: dict[str, str]
    was_first_in_pass: bool  # in each pass that it reads
    was_alone_in_pass: bool  # which held only its tokens


class StepRun:
    """One model's progress through a step's plan.

    A pass runs when a call first needs it. Each micro-batch is served once, as a second call needs its own dropout.
    """

    def __init__(self, body: SavedBody, plan: StepPlan, tree: StepTree, examples: Sequence[NDArray]) -> None:
        self.body, self.plan = body, plan
        self.served: set[int] = set()
        self.is_open = True  # it serves calls
        self._tree, self._examples = tree, examples
        self._locations = [np.zeros((len(example), 2), np.int64) for example in examples]
        self._runs: list[PassRun] = []
        self._stages: dict[int, list[PassRun]] = {}  # by their number in `plan.stages`; the trunk's is 0
        self._with_gradient: set[int] = set()  # the micro-batches whose gradients have come
        self._not_finite: set[int] = set()  # windows
        self._pending_stages: set[int] = set()  # the stages that hold gradients

    # Forward.

    def serve(self, batch_index: int, segments: Segments, on_gradient: Callable[[], None]) -> Served | None:
        """The body's output for micro-batch number `batch_index`, running any passes that it needs.

        None if those are not finite: NaN would spoil the gradient of the other micro-batches in them.
        """
        number = self._window_of(batch_index)
        is_new = number not in self._stages
        self.is_open = False  # until it is known that the passes did not fail halfway
        computed = self._run_stage(0) + self._run_stage(number)
        self.is_open = True
        needed = [*self._stages[0], *self._stages[number]]
        if is_new and self.body.trains and self.body.call.on_any_rank(not all(run.is_finite for run in needed)):
            self._not_finite.add(number)
        if number in self._not_finite:
            for run in self._stages[number]:
                run.drop_everything()
            return None
        self.body.gather_shared_weights()

        locations = np.concatenate([self._locations[example] for example in self._tree.examples_of[batch_index]])
        reading = CacheReader(*locations[segments.distinct_tokens].T)
        runs = [self._runs[each] for each in reading.passes]

        def note_gradient() -> None:
            on_gradient()
            self._with_gradient.add(batch_index)
            self._pending_stages |= {0, number}

        def served(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            found = reading.read([run.outputs[path] for run in runs], self.body.trains, note_gradient)
            return found[None] if leaf.ndim == 3 else found

        output = map_leaves(served, runs[0].template)
        self.served.add(batch_index)
        self._drop_what_is_served(number)
        was_alone_in_pass = [run.tokens for run in runs] == [segments.distinct]
        return Served(output, computed, dict(runs[-1].kernels), reading.was_first_in_pass, was_alone_in_pass)

    def _window_of(self, batch_index: int) -> int:
        return next(number for number, each in enumerate(self.plan.windows, 1) if batch_index in each.micro_batches)

    def _run_stage(self, number: int) -> int:
        if number in self._stages:
            return 0
        for other, runs in self._stages.items():  # only the trunk and one window may be live together
            for run in runs if other else []:
                run.drop_graph()
        stage, runs = self.plan.stages[number], []
        for index, planned in enumerate([*stage.live, *stage.recomputed]):
            run = PassRun(planned, self._examples, self._locations, self._runs, is_trunk=number == 0)
            run.forward(self.body, is_live=index < len(stage.live))
            self._runs.append(run)
            runs.append(run)
        self._stages[number] = runs
        return sum(run.tokens for run in runs)

    def _drop_what_is_served(self, window: int) -> None:
        for number in (window, 0):
            if self.served.issuperset(self.plan.stages[number].micro_batches):
                for run in self._stages[number]:
                    run.drop_outputs() if self.body.trains else run.drop_everything()

    # Backward.

    @property
    def has_pending_backwards(self) -> bool:
        """Whether it holds gradients that have not gone through the body yet."""
        return bool(self._pending_stages)

    @property
    def has_loss_without_backward(self) -> bool:
        """Whether a micro-batch that was served has not had its backward pass yet."""
        return self.body.trains and self._with_gradient != self.served

    @property
    def has_micro_batches_to_come(self) -> bool:
        """Whether some micro-batch has still to bring its gradient."""
        return self.body.trains and len(self._with_gradient) < len(self.plan.trunk.micro_batches)

    def take_due(self, even_incomplete: bool) -> list[PassRun]:
        """The passes whose gradients are complete, in the order in which they must go back."""

        def is_complete(stage: Stage) -> bool:
            return even_incomplete or self._with_gradient.issuperset(stage.micro_batches)

        due = sorted(number for number in self._pending_stages if is_complete(self.plan.stages[number]))
        self._pending_stages -= set(due)
        windows = [run for number in due if number for run in self._stages[number]]
        trunk = self._stages[0][::-1] if 0 in due else []  # a later pass of it reads the earlier ones
        return [*sorted(windows, key=lambda run: not run.has_graph), *trunk]

    def drop_everything(self) -> None:
        self.is_open, self._pending_stages = False, set()
        for run in self._runs:
            run.drop_everything()


class SavedBody:
    """The model's body and the arguments of its first call, saved so that later passes can repeat them."""

    def __init__(
        self,
        call: Call,
        request: Request,
        options: dict[str, Any],
        zeros: dict[str, torch.dtype],
        settings: ModuleSettings,
    ) -> None:
        """`options` are the body's inputs other than tokens. `zeros` are those that are 0 for each token."""
        self.call = replace(call, inputs={}, host=HostCopies(), step=None)  # without what the head leaves there
        self.request, self._options, self._zeros = request.with_inputs({}), options, zeros
        self.settings = settings
        self.device, self.accelerators = input_device(call.isolation.model), accelerators_of(request.module)
        self._autocast_dtype = autocast_dtype(self.device)
        self.trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in request.module.parameters())
        self._shared_units = sharding.units_shared_with_the_head(request.module) if call.scan.is_sharded else []

    def gather_shared_weights(self) -> None:
        for unit in self._shared_units:
            unit.unshard()

    def run(
        self, ids: NDArray, segments: Segments, kv_cache: PrefixKVCache | None, with_graph: bool
    ) -> tuple[PackedRow, Any]:
        input_ids = send(torch.from_numpy(ids)[None], self.device)
        zeros = {name: torch.zeros_like(input_ids, dtype=dtype) for name, dtype in self._zeros.items()}
        inputs = {**self._options, **zeros, "input_ids": input_ids, "use_cache": False}
        try:
            with torch.set_grad_enabled(with_graph), autocast(self.device, self._autocast_dtype):
                return run_row(self.call, self.request, inputs, segments, kv_cache=kv_cache)
        except AttendsTwice:
            raise UnsupportedOnPackedRow("an attention module runs twice, so its keys cannot be cached") from None
        finally:
            torch.clear_autocast_cache()  # a weight that was cast for one pass must not link it to another


class PassRun:
    """One pass through the body: its tokens, its outputs and, if there is room for them, its activations."""

    def __init__(
        self,
        planned: Pass,
        examples: Sequence[NDArray],
        locations: list[NDArray],
        earlier: Sequence[PassRun],
        is_trunk: bool,
    ) -> None:
        """`locations[example]` holds each token's pass, and its index there. This fills in the tokens of this pass."""
        # The cached prefixes go first, as dummy examples, so that `sharing` sees their tokens as already computed.
        continued = [part for part in planned.parts if part.start]
        prefixes = [examples[part.example][: part.start] for part in continued]
        pieces = prefixes + [examples[part.example][: part.end] for part in planned.parts] or [examples[0][:1]]
        self.segments = segments = Segments.sharing(pieces)
        cached = int((segments.lengths - segments.shared)[: len(prefixes)].sum())  # distinct tokens
        self.tokens = segments.distinct - cached
        self.ids = np.concatenate(pieces).reshape(segments.total, -1)[segments.distinct_tokens[cached:], 0]

        for part, span in zip(planned.parts, segments.slices[len(prefixes) :], strict=False):
            own = locations[part.example][part.start : part.end]
            own[:, 0], own[:, 1] = len(earlier), segments.sources[span][part.start :] - cached
        reader = None
        if prefixes:
            of_prefixes = np.concatenate([locations[part.example][: part.start] for part in continued])
            reader = CacheReader(*of_prefixes[segments.distinct_tokens[:cached]].T)
        sources = [earlier[number].kv_cache for number in (reader.passes if reader else [])]
        kept = [kv_cache.own for kv_cache in sources if kv_cache]
        self.kv_cache: PrefixKVCache | None = (
            PrefixKVCache(len(prefixes), reader, kept, is_trunk) if prefixes or is_trunk else None
        )

        self.outputs: dict[Path, CachedTensor] = {}
        self.template: Any = None  # the body's output, with only its tensors' numbers of axes
        self.kernels: dict[str, str] = {}
        self._graph: dict[Path, Tensor] | None = None
        self._random_state = RandomState([])

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    @property
    def is_finite(self) -> bool:
        values = [kept.value for kept in self.outputs.values() if kept.value is not None]
        return all(bool(value.isfinite().all()) for value in values)

    def forward(self, body: SavedBody, is_live: bool) -> None:
        """If `is_live` the activations are kept. Otherwise it runs under `no_grad`, and again for the backward pass."""
        if body.trains:
            self._random_state = RandomState(body.accelerators)
        output, by_token = self._run(body, with_graph=is_live and body.trains)
        self.template = map_leaves(
            lambda _, leaf: leaf.new_empty([0] * leaf.ndim) if torch.is_tensor(leaf) else leaf, output
        )
        self.outputs = {path: CachedTensor(tensor) for path, tensor in by_token.items()}
        self._graph = by_token if is_live and body.trains else None

    def with_gradients(self, body: SavedBody) -> list[tuple[Tensor, Tensor]]:
        """Its outputs, in an autograd graph, each with the gradient that its readers have left."""
        graph, self._graph = self._graph, None
        if graph is None:
            with random_state_kept(body.accelerators):
                self._random_state.restore()  # so that dropout draws again what it drew the first time
                _, graph = self._run(body, with_graph=True)
        body.gather_shared_weights()
        pairs: list[tuple[Tensor, Tensor]] = []
        for path, tensor in graph.items():
            gradient = self.outputs[path].take_gradient()
            if gradient is None and not pairs:  # the gradients of its keys and values must still go back
                gradient = torch.zeros_like(tensor)
            if gradient is not None and tensor.requires_grad:
                pairs.append((tensor, gradient))
        return pairs

    def drop_graph(self) -> None:
        self._graph = None

    def drop_outputs(self) -> None:
        for kept in self.outputs.values():
            kept.value = None

    def drop_everything(self) -> None:
        """Free its tensors. A loss that the user still holds refers to this object, and must not keep them alive."""
        self.drop_graph()
        self.drop_outputs()
        for kept in self.outputs.values():
            kept.take_gradient()
        if self.kv_cache is not None:
            self.kv_cache.own.clear()

    def _run(self, body: SavedBody, with_graph: bool) -> tuple[Any, dict[Path, Tensor]]:
        if self.kv_cache is not None:
            self.kv_cache.seen = set()
        row, output = body.run(self.ids, self.segments, self.kv_cache, with_graph)
        if self.kv_cache is not None:
            self.kv_cache.seen = None
        self.kernels = row.kernels
        return output, {path: self._by_token(tensor) for path, tensor in tensors(output).items()}

    def _by_token(self, tensor: Tensor) -> Tensor:
        if tensor.ndim == 3 and tensor.shape[:2] == (1, self.tokens):
            return tensor.squeeze(0)
        if tensor.ndim == 2 and len(tensor) == self.tokens:  # router logits
            return tensor
        raise UnsupportedOnPackedRow("the model's body has an output that belongs to no single token")


_PLAIN = (bool, int, float, str)


class ModuleSettings:
    """What a loop may change between a pass and its backward: modes, adapters and plain attributes."""

    def __init__(self, model: nn.Module, is_sharded: bool) -> None:
        self._model, self._is_sharded = model, is_sharded
        modules = internals.all_modules(model)
        self._attributes = [(vars(module), self._of(vars(module))) for module in modules]
        self._weights = [] if is_sharded else internals.all_in(modules, "_parameters")
        self._trains = [weight.requires_grad for weight in self._weights]
        buffers = [each for each in internals.all_in(modules, "_buffers") if not each.is_inference()]
        self._writes = internals.write_counts(buffers)

    def _of(self, attributes: dict[str, Any]) -> dict[str, Any]:
        own = {name: copy(attributes[name]) for name in ("training", *internals.ADAPTER_STATE) if name in attributes}
        if self._is_sharded:  # DeepSpeed keeps counters of its own on each module
            return own
        return own | {name: value for name, value in attributes.items() if type(value) in _PLAIN and name[0] != "_"}

    @property
    def key(self) -> str:
        return repr(([own for _, own in self._attributes], self._trains, self._writes))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Put these settings back for a while, so that a pass is recomputed as it first ran."""
        now = ModuleSettings(self._model, self._is_sharded)
        self._apply()
        try:
            yield
        finally:
            now._apply()

    def _apply(self) -> None:
        for attributes, own in self._attributes:
            attributes.update({name: value for name, value in own.items() if attributes.get(name) != value})
        for weight, trains in zip(self._weights, self._trains, strict=True):
            if weight.requires_grad != trains:
                weight.requires_grad_(trains)


# Tensors that outlive their pass. A reader is not linked to that pass's graph. Its gradient is added up here, and goes
# back through the pass once, for all readers together.


class CachedTensor:
    """One tensor of a pass, with the tokens on axis 0, and the sum of the gradients that its readers have sent."""

    def __init__(self, value: Tensor) -> None:
        self.value: Tensor | None = value.detach()
        self.shape, self.dtype = value.shape, value.dtype
        self._gradient: Tensor | None = None

    def add_gradient(self, index: Tensor, gradient: Tensor) -> None:
        """In fp32, as a prefix may get one from hundreds of examples."""
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        if self._gradient is None:
            self._gradient = wide.new_zeros(self.shape)
        self._gradient.index_add_(0, index, wide)

    def take_gradient(self) -> Tensor | None:
        gradient, self._gradient = self._gradient, None
        return None if gradient is None else gradient.to(self.dtype)

    def pass_on(self, gradient: Tensor) -> Tensor:
        """A gradient hook for the original tensor, which adds what the readers have sent."""
        own = self.take_gradient()
        return gradient if own is None else gradient + own


class CacheReader:
    """Picks tokens from the results of several passes. `passes` and `tokens` say where each one is."""

    def __init__(self, passes: NDArray[np.integer], tokens: NDArray[np.integer]) -> None:
        self.passes: list[int] = np.unique(passes).tolist()
        self.indices = [Index(tokens[passes == number]) for number in self.passes]
        self.was_first_in_pass = all(tokens[passes == each].max() < (passes == each).sum() for each in self.passes)
        by_pass = np.argsort(passes, kind="stable")
        self.order = None if (np.diff(passes) >= 0).all() else Index(np.argsort(by_pass))

    def read(
        self, kept: Sequence[CachedTensor], with_gradient: bool, on_gradient: Callable[[], None] | None = None
    ) -> Tensor:
        """`kept` holds the same tensor, such as one layer's keys, of each of `self.passes`."""
        anchor = torch.empty(0, requires_grad=with_gradient)  # gives the result a place in the reader's graph
        parts = [
            _ReadFromPass.apply(anchor, own, index, on_gradient) for own, index in zip(kept, self.indices, strict=True)
        ]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined if self.order is None else self.order.pick(joined)


class _ReadFromPass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, kept: CachedTensor, index: Index, on_gradient: Callable[[], None] | None
    ) -> Tensor:
        assert kept.value is not None
        ctx.kept, ctx.index, ctx.on_gradient = kept, index, on_gradient
        return index.pick(kept.value)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if ctx.on_gradient is not None:
            ctx.on_gradient()
        ctx.kept.add_gradient(ctx.index.on(gradient.device), gradient)
        return None, None, None, None


KeysAndValues = dict[nn.Module, tuple[CachedTensor, CachedTensor]]  # for each attention module


class AttendsTwice(Exception):
    pass


class PrefixKVCache:
    """One pass's use of the KV cache: attention stores its keys and values there, and reads those of earlier passes."""

    def __init__(
        self, prefixes: int, reading: CacheReader | None, earlier: Sequence[KeysAndValues], keeps: bool
    ) -> None:
        self.prefixes = prefixes  # the first segments of the row, which stand for what is read
        self.own: KeysAndValues = {}
        self.seen: set[nn.Module] | None = None  # None outside the forward pass, when checkpointing repeats layers
        self._reading, self._earlier, self._keeps = reading, earlier, keeps

    def __call__(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the row's own keys and values, (T, H, D), followed by the cached ones."""
        if self.seen is not None:
            if module in self.seen:
                raise AttendsTwice
            self.seen.add(module)
        if self._keeps:
            if module not in self.own:
                self.own[module] = CachedTensor(key), CachedTensor(value)
            for tensor, kept in zip((key, value), self.own[module], strict=True):
                if tensor.requires_grad:
                    tensor.register_hook(kept.pass_on)
        if self._reading is None:
            return key, value
        keys, values = zip(*(earlier[module] for earlier in self._earlier), strict=True)
        earlier_key = self._reading.read(keys, key.requires_grad)
        earlier_value = self._reading.read(values, value.requires_grad)
        return torch.cat([key, earlier_key]), torch.cat([value, earlier_value])
