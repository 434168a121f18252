"""What is decided before a step runs: its micro-batches, its capacity, and a plan of its passes.

What is read ahead is only a hint. A call counts as one of the micro-batches only if its tokens match.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..core.batch import BatchContents, HostCopies, is_media, read_contents
from ..core.errors import PackingError
from ..isolation.forward import is_random, numbered_by_repeat, why_not_one_example_per_row
from ..isolation.state import Isolation, Scan
from ..models import sharding
from ..models.devices import (
    accelerators_of,
    allocated_memory,
    free_memory,
    highest_memory,
    input_device,
    is_accelerator,
)
from ..models.sharding import ExtraBackward
from ..planning.steps import IDLE, StepPlan, StepTree, TrunkMemory, Widths

_IDS = "input_ids"
_READ_AHEAD_INPUTS = (_IDS, "attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx", "seq_lengths")


class MicroBatches:
    """A step's micro-batches, by one of their inputs: `input_ids`, or another such as KTO's `KL_input_ids`."""

    def __init__(self, calls: list[tuple[BatchContents, NDArray]]) -> None:
        """Each call's examples, and its token ids."""
        self.largest = max(contents.size for contents, _ in calls)  # in slots
        self._batch_indices: dict[bytes, list[int]] = defaultdict(list)
        self._micro_batches = []
        for batch_index, (contents, ids) in enumerate(calls):
            tokens = ids.ravel()[contents.slots]
            self._micro_batches.append([tokens[own] for own in contents.segments.slices])
            self._batch_indices[_signature(contents, ids)].append(batch_index)
        self.examples = [example for batch in self._micro_batches for example in batch]
        self._trees: dict[bool, tuple[StepTree, list[NDArray]]] = {}

    def indices_of(self, contents: BatchContents, ids: NDArray) -> list[int]:
        """The numbers of the micro-batches that hold just these examples."""
        return self._batch_indices.get(_signature(contents, ids), [])

    def tree(self, separate_repeats: bool) -> tuple[StepTree, list[NDArray]]:
        """Their prefix tree, and the examples as it compares them. With `separate_repeats`, repeats share nothing."""
        if separate_repeats not in self._trees:
            examples = numbered_by_repeat(self.examples) if separate_repeats else self.examples
            rest = iter(examples)
            self._trees[separate_repeats] = (
                StepTree([[next(rest) for _ in each] for each in self._micro_batches]),
                examples,
            )
        return self._trees[separate_repeats]

    @property
    def has_repeats(self) -> bool:
        return len({example.tobytes() for example in self.examples}) < len(self.examples)


def _signature(contents: BatchContents, ids: NDArray) -> bytes:
    return np.concatenate([contents.segments.lengths, [-1], ids.ravel()[contents.slots]]).tobytes()


def read_ahead(batches: Iterable[Any]) -> list[MicroBatches]:
    """One `MicroBatches` for each input that holds token ids. A batch is a mapping, or the ids alone."""
    by_input = defaultdict(list)
    for batch in batches:
        batch = {_IDS: batch} if isinstance(batch, Tensor) else batch
        if not isinstance(batch, Mapping) or any(is_media(name, value) for name, value in batch.items()):
            continue
        for prefix in (name.removesuffix(_IDS) for name in batch if str(name).endswith(_IDS)):
            by_input[prefix].append({name: batch.get(prefix + name) for name in _READ_AHEAD_INPUTS})

    host = HostCopies()
    everything = [value for calls in by_input.values() for inputs in calls for value in inputs.values()]
    host.fetch(*(value for value in everything if torch.is_tensor(value) and value.ndim <= 3))  # one wait for all
    batch_sets = [[found for inputs in calls if (found := _read_call(inputs, host))] for calls in by_input.values()]
    return [MicroBatches(calls) for calls in batch_sets if calls]


def _read_call(inputs: dict[str, Any], host: HostCopies) -> tuple[BatchContents, NDArray] | None:
    try:
        contents = read_contents(inputs, host)
    except PackingError:  # the call itself will raise it
        return None
    if contents is None or contents.own_positions or contents.own_masks:
        return None
    return (contents, host[inputs[_IDS]]) if contents.packed or not why_not_one_example_per_row(contents) else None


# The plans.


@dataclass(frozen=True)
class Planned:
    plan: StepPlan
    tree: StepTree
    examples: list[NDArray]  # as the tree compares them
    is_worth_it: bool

    @property
    def has_trunk(self) -> bool:
        return bool(self.plan.trunk.live or self.plan.trunk.recomputed)


def can_have_trunk(isolation: Isolation) -> bool:
    """Only attention can read a KV cache, so a model with cut modules cannot. One that is not probed yet may."""
    policy = isolation.policy
    return policy is None or (not policy.cuts and policy.gives_positions)


def memory_costs(model: Any, cache_counts_toward_capacity: bool) -> TrunkMemory:
    config, checkpointing = model.config.get_text_config(), bool(Scan(model).checkpointed)
    return TrunkMemory.estimated(config, model.dtype.itemsize, checkpointing, cache_counts_toward_capacity)


def _room_of_a_copy(isolation: Isolation) -> float:
    """The memory of a shared token's copy, as a share of a token's. On a GPU, each example copies its prefix's keys."""
    model = isolation.model
    if not is_accelerator(input_device(model)):
        return 0.0
    if not can_have_trunk(isolation):
        return 1.0
    return Widths.of(model.config.get_text_config()).share_of_a_copy(bool(Scan(model).checkpointed))


class Plans:
    """The plans of one step. Models of the same kind, such as DPO's two, share theirs."""

    def __init__(self, capacity: int, cache_counts_toward_capacity: bool) -> None:
        """With `cache_counts_toward_capacity`, cached and copied keys and values count as tokens of a pass too."""
        self.capacity, self._cache_counts_toward_capacity = capacity, cache_counts_toward_capacity
        self._made: dict[tuple, Planned] = {}
        self._facts: dict[tuple, tuple[bool, TrunkMemory, float]] = {}

    def of(
        self, batches: MicroBatches, isolation: Isolation, with_trunk: bool, breaks: frozenset[int] = frozenset()
    ) -> Planned:
        separate_repeats, trunk_memory, copy_cost = self._about(batches, isolation)
        key = (batches, separate_repeats, trunk_memory if with_trunk else None, breaks, copy_cost)
        if key not in self._made:
            tree, examples = batches.tree(separate_repeats)
            plan = tree.plan(self.capacity, trunk_memory if with_trunk else None, breaks, copy_cost)
            self._made[key] = Planned(plan, tree, examples, tree.is_worth_it(plan, self.capacity))
        return self._made[key]

    def in_lockstep(self, batches: MicroBatches, isolation: Isolation, with_trunk: bool) -> Planned:
        """A plan with the same windows, and as many passes in each, on every rank."""
        model, own = isolation.model, self.of(batches, isolation, with_trunk)
        starts = sharding.from_all_ranks([window.micro_batches.start for window in own.plan.windows], model)
        breaks = frozenset(start for each in starts for start in each)
        # More breaks may favour another trunk, and so need still more. Each round adds one, so this ends.
        while True:
            own = self.of(batches, isolation, with_trunk, breaks)
            shape = [(stage.micro_batches.start, len(stage.live), len(stage.recomputed)) for stage in own.plan.stages]
            shapes = sharding.from_all_ranks(shape, model)
            needed = frozenset(start for each in shapes for start, _, _ in each)
            if needed == breaks:
                break
            breaks = needed
        for stage, on_each_rank in zip(own.plan.stages, zip(*shapes, strict=True), strict=True):
            stage.live += [IDLE] * (max(live for _, live, _ in on_each_rank) - len(stage.live))
            stage.recomputed += [IDLE] * (max(recomputed for _, _, recomputed in on_each_rank) - len(stage.recomputed))
        return own

    def _about(self, batches: MicroBatches, isolation: Isolation) -> tuple[bool, TrunkMemory, float]:
        """Whether repeats need their own dropout, the trunk's memory, and the memory of a shared token's copy."""
        model = isolation.model
        key = (batches, isolation, model.training, isolation.has_unknown_randomness)
        if key not in self._facts:
            separate_repeats = batches.has_repeats and is_random(isolation)
            copy_cost = _room_of_a_copy(isolation) if self._cache_counts_toward_capacity else 0.0
            self._facts[key] = separate_repeats, memory_costs(model, self._cache_counts_toward_capacity), copy_cost
        return self._facts[key]


# The capacity: the most distinct tokens in one pass. By default it is the size of the largest micro-batch, which needs
# no more memory than the plain job. Such passes leave an accelerator idle, so there the first optimiser step is
# measured, and the capacity is raised once. Trial and error would not do: Windows and macOS swap where Linux raises an
# error.


_MOST_TOKENS = 16_384  # a pass of this size keeps an accelerator busy
_MULTIPLE = 256
_NOT_YET = -1
_DEFAULT = "that of the largest micro-batch"


class Capacity:
    """A job's capacity, which lasts from step to step. `tokens` and `reason` are those of the latest step."""

    def __init__(self, asked: int | None, never_shrinks: bool = False) -> None:
        """With `never_shrinks`, the default is the largest micro-batch so far, and not that of each step."""
        self.asked, self._never_shrinks = asked, never_shrinks
        self.tokens = asked or 0
        self.meter: MemoryMeter | None = None  # while the first step on an accelerator is measured
        self._measured_for: Any = None  # the state of the models when their memory was measured
        self._raised = self._spare_bytes = self._largest = 0

    @property
    def reason(self) -> str:
        if self.asked:
            return "as was asked for"
        if self.meter is not None:
            return f"{_DEFAULT}, until an optimiser step has shown how much memory is spare"
        if self._measured_for is None or self.tokens > _MOST_TOKENS:
            return _DEFAULT
        spare = f"the {self._spare_bytes / 2**20:,.0f} MB that the first optimiser step left spare on the device"
        if self.tokens == self._raised:
            return f"raised to take at most a third of {spare}"
        return f"{_DEFAULT}, as a larger one would take over a third of {spare}"

    def begin_step(self, isolations: list[Isolation], backward: ExtraBackward, batch_sets: list[MicroBatches]) -> int:
        """The capacity of a training step. Every rank must call this."""
        for isolation in isolations:
            if isolation.step_capacity not in (None, self):
                isolation.step_capacity.stop_measuring()
            isolation.step_capacity = self
        devices = [] if self.asked else accelerators_of(backward.wrapper)
        models = _describe(isolations) if devices else None
        if models != self._measured_for:
            self.stop_measuring()
            self._measured_for, self._raised, self._largest = models, 0, 0
            self.meter = MemoryMeter(devices, len(batch_sets)) if devices else None
        elif self.meter is not None:
            self._raise_if_due(self.meter, backward)
        for isolation in isolations if self.meter else []:
            isolation.savings_reported = True  # its gain is still to come
        if self._never_shrinks:
            self._largest = max([self._largest, *(batches.largest for batches in batch_sets)])
        self.tokens = self.of(batch_sets)
        return self.tokens

    def of(self, batch_sets: list[MicroBatches]) -> int:
        return self.asked or max([1, self._largest, self._raised, *(batches.largest for batches in batch_sets)])

    def stop_measuring(self) -> None:
        if self.meter is not None:
            self.meter.close()
        self.meter = None

    def _raise_if_due(self, meter: MemoryMeter, backward: ExtraBackward) -> None:
        fitting = meter.tokens_that_fit() if meter.is_ready else _NOT_YET
        if backward.is_on_several_ranks:  # the rank with the least room decides
            fitting = -sharding.largest_on_any_rank(-fitting, backward.wrapper)
        if fitting != _NOT_YET:
            self._raised = min(fitting, _MOST_TOKENS) // _MULTIPLE * _MULTIPLE
            self._spare_bytes = min(map(meter.spare_bytes, meter.devices))
            self.stop_measuring()


def _describe(isolations: list[Isolation]) -> Any:
    """A job that changes in one of these ways takes other amounts of memory, and is measured again."""
    models = [isolation.model for isolation in isolations]
    weights = [(weight.device, weight.dtype, weight.requires_grad) for model in models for weight in model.parameters()]
    return weights, [bool(Scan(model).checkpointed) for model in models]


_SHARE_OF_SPARE = 1 / 3  # the rest is a margin for longer examples, fragmentation and errors of the estimate
_FP32 = 4  # bytes


class _CallMemory(NamedTuple):
    tokens: int  # that it computed
    held: dict[torch.device, int]  # the bytes that it left for its backward pass


class MemoryMeter:
    """Measures what a token takes in a job's first optimiser step. It only reads the allocator's counters."""

    def __init__(self, devices: list[torch.device], batch_sets: int) -> None:
        self.devices, self._batch_sets = devices, max(batch_sets, 1)
        self._at_start = self._allocated()
        self._highest = dict(self._at_start)
        self._largest_calls: dict[Isolation, _CallMemory] = {}
        self._with_gradients: dict[torch.device, int] = {}  # the memory in use as the optimiser has stepped
        self._hook = register_optimizer_step_post_hook(lambda *_: self._with_gradients.update(self._allocated()))

    def close(self) -> None:
        self._hook.remove()

    @property
    def is_ready(self) -> bool:
        """Not before an optimiser has made its state, which loss scaling may put off for a few steps."""
        return bool(self._with_gradients and self._largest_calls)

    @contextmanager
    def measuring(self, isolation: Isolation) -> Iterator[None]:
        """Around a call that trains."""
        tokens_before = isolation.totals.computed_tokens
        before = self._allocated()
        yield
        tokens = isolation.totals.computed_tokens - tokens_before
        after = self._allocated()
        self._highest = {device: max(self._highest[device], after[device]) for device in self.devices}
        if tokens > self._largest_calls.get(isolation, _CallMemory(0, {})).tokens:
            held = {device: max(after[device] - before[device], 0) for device in self.devices}
            self._largest_calls[isolation] = _CallMemory(tokens, held)

    def tokens_that_fit(self) -> int:
        """How many tokens a pass has memory for, on top of what the job needs anyway."""
        return min(int(_SHARE_OF_SPARE * self.spare_bytes(each) / self._bytes_a_token(each)) for each in self.devices)

    def spare_bytes(self, device: torch.device) -> int:
        """Between two steps: what is free now, less what a step adds for its gradients and activations."""
        in_calls = self._highest[device] - self._at_start[device]
        at_its_peak = max(self._with_gradients[device], highest_memory(device)) - allocated_memory(device)
        return max(free_memory(device) - max(in_calls, at_its_peak), 0)

    def _allocated(self) -> dict[torch.device, int]:
        return {device: allocated_memory(device) for device in self.devices}

    def _bytes_a_token(self, device: torch.device) -> float:
        """Each model may hold one pass for each `MicroBatches` at the same time."""
        calls = self._largest_calls.items()
        each_model = [call.held[device] / call.tokens + self._unseen_bytes(isolation) for isolation, call in calls]
        return sum(each_model) * self._batch_sets

    def _unseen_bytes(self, isolation: Isolation) -> float:
        """What a token takes that the end of a call does not show, estimated from the config."""
        config = isolation.model.config.get_text_config()
        backward_pass = 2 * Widths.of(config).saved_in_a_layer  # one recomputed layer, and its gradients
        logits = 3 * getattr(config, "vocab_size", 0)  # with their softmax and their gradient
        return _FP32 * (backward_pass + logits)
