"""The plans of one step: one for each column, and for each sort of model that reads it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ...devices import is_accelerator
from ...models import sharding
from ...models.properties import input_device
from ...planning.steps import IDLE, Held, StepPlan, StepTree, Widths
from ..policy import Isolation
from ..running.choices import draws_noise
from ..running.scan import Scan
from .foresight import Column


@dataclass(frozen=True)
class Planned:
    plan: StepPlan
    tree: StepTree
    examples: list[NDArray]  # as the tree compares them
    is_worth_it: bool

    @property
    def has_trunk(self) -> bool:
        return bool(self.plan.trunk.live or self.plan.trunk.rerun)


def can_have_trunk(isolation: Isolation) -> bool:
    """Only attention can read what an earlier pass has kept. A model that is not examined yet may be able to."""
    policy = isolation.policy
    return policy is None or (not policy.cuts and policy.passes_positions)


def held_by(model: Any, is_all_the_memory: bool) -> Held:
    config, checkpointing = model.config.get_text_config(), bool(Scan(model).checkpointed)
    return Held.estimated(config, model.dtype.itemsize, checkpointing, is_all_the_memory)


def _room_of_a_copy(isolation: Isolation) -> float:
    """On an accelerator, attention gives each example a copy of its prefix. A cut module even computes it again."""
    model = isolation.model
    if not is_accelerator(input_device(model)):
        return 0.0
    if not can_have_trunk(isolation):
        return 1.0
    return Widths.of(model.config.get_text_config()).share_of_a_copy(bool(Scan(model).checkpointed))


class Plans:
    def __init__(self, capacity: int, is_all_the_memory: bool) -> None:
        """With `is_all_the_memory`, what is kept for later passes, or copied, counts against the capacity too."""
        self.capacity, self._is_all_the_memory = capacity, is_all_the_memory
        self._made: dict[tuple, Planned] = {}
        self._facts: dict[tuple, tuple[bool, Held, float]] = {}

    def of(
        self, column: Column, isolation: Isolation, with_trunk: bool, breaks: frozenset[int] = frozenset()
    ) -> Planned:
        own_draws, held, copy = self._about(column, isolation)
        key = (column, own_draws, held if with_trunk else None, breaks, copy)
        if key not in self._made:
            tree, examples = column.tree(own_draws)
            plan = tree.plan(self.capacity, held if with_trunk else None, breaks, copy)
            self._made[key] = Planned(plan, tree, examples, tree.is_worth_it(plan, self.capacity))
        return self._made[key]

    def in_lockstep(self, column: Column, isolation: Isolation, with_trunk: bool) -> Planned:
        """A plan with the same windows, and as many passes in each, on every rank."""
        model, own = isolation.model, self.of(column, isolation, with_trunk)
        starts = sharding.from_all_ranks([window.micro_batches.start for window in own.plan.windows], model)
        breaks = frozenset(start for each in starts for start in each)
        # More breaks may favour another trunk, and so need still more. Each round adds one, so this ends.
        while True:
            own = self.of(column, isolation, with_trunk, breaks)
            shape = [(stage.micro_batches.start, len(stage.live), len(stage.rerun)) for stage in own.plan.stages]
            shapes = sharding.from_all_ranks(shape, model)
            needed = frozenset(start for each in shapes for start, _, _ in each)
            if needed == breaks:
                break
            breaks = needed
        for stage, on_each_rank in zip(own.plan.stages, zip(*shapes, strict=True), strict=True):
            stage.live += [IDLE] * (max(live for _, live, _ in on_each_rank) - len(stage.live))
            stage.rerun += [IDLE] * (max(rerun for _, _, rerun in on_each_rank) - len(stage.rerun))
        return own

    def _about(self, column: Column, isolation: Isolation) -> tuple[bool, Held, float]:
        """Whether repeats need their own draws, what the trunk holds, and the room of a shared token's copy."""
        model = isolation.model
        key = (column, isolation, model.training, isolation.has_hidden_noise)
        if key not in self._facts:
            is_noisy = column.has_repeats and draws_noise(isolation)
            copy = _room_of_a_copy(isolation) if self._is_all_the_memory else 0.0
            self._facts[key] = is_noisy, held_by(model, self._is_all_the_memory), copy
        return self._facts[key]
