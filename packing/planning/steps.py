"""Planning one optimiser step: which tokens go through the layers together, so that each distinct one goes once.

A *pass* is one run of the model's body. A *window* is a run of consecutive micro-batches whose tokens are computed
together. The *trunk* holds the most used of the prefixes that examples share. It is computed first, the windows read
its keys and values from a KV cache, and its backward pass runs last, once. A *stage* is the trunk or one window.

    examples of three micro-batches      trunk    windows
    [a b c d]  [a b c e]  [a b f]        [a b]    [c d e]  [f]

A *live* pass keeps its activations for its backward pass, or until another window starts. Together, live passes hold no
more than one pass of `capacity` tokens would. If its activations do not fit, a pass runs under `no_grad`, and is
*recomputed* for the backward pass. All memory is counted in tokens.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.segments import Segments

_PASS_COST = 64  # what a pass costs however short it is, in tokens, as measured on a CPU; on a GPU it is more
_RECOMPUTE_COST = 4 / 3  # a second forward pass adds a third to a forward and a backward one
_LEAST_PLAN_SAVING = 0.05  # a plan that saves less of the cost is not worth its bookkeeping
LEAST_SHARE = 0.03  # of a batch's real tokens; below it, sharing costs more than it saves
_ABOUT_ONCE = 1.04  # times the distinct tokens
_MOST_TRUNKS = 5  # that are tried


class Part(NamedTuple):
    """The tokens `start:end` of one example. Those before `start` are in earlier passes."""

    example: int
    start: int
    end: int


@dataclass(frozen=True)
class Pass:
    parts: tuple[Part, ...]  # none in a pass that only keeps ranks in lockstep
    tokens: int  # distinct ones


IDLE = Pass((), 1)


@dataclass
class Stage:
    """The passes of the trunk, or of one window."""

    micro_batches: range
    live: list[Pass] = field(default_factory=list)
    recomputed: list[Pass] = field(default_factory=list)


@dataclass
class StepPlan:
    trunk: Stage
    windows: list[Stage]

    @property
    def stages(self) -> list[Stage]:
        return [self.trunk, *self.windows]

    @property
    def passes(self) -> int:
        return sum(len(stage.live) + 2 * len(stage.recomputed) for stage in self.stages)

    @property
    def computed_tokens(self) -> int:
        """In training, where a recomputed pass counts twice."""
        live = sum(each.tokens for stage in self.stages for each in stage.live)
        return live + 2 * sum(each.tokens for stage in self.stages for each in stage.recomputed)

    def cost(self, of_a_pass: float) -> float:
        """Its time, in tokens."""
        live = sum(each.tokens + of_a_pass for stage in self.stages for each in stage.live)
        return live + _RECOMPUTE_COST * sum(
            each.tokens + of_a_pass for stage in self.stages for each in stage.recomputed
        )


class Widths(NamedTuple):
    """The sizes of a model that decide its memory. All but `layers` count values for one token in one layer."""

    layers: int
    hidden: int
    keys: float
    saved_in_a_layer: int  # by autograd, roughly

    @classmethod
    def of(cls, config: object) -> "Widths":
        """From a transformers config."""
        hidden, layers = getattr(config, "hidden_size", 1), getattr(config, "num_hidden_layers", 1)
        heads, inner = getattr(config, "num_attention_heads", None) or 1, getattr(config, "intermediate_size", None)
        keys = (getattr(config, "num_key_value_heads", None) or heads) * hidden / heads
        return cls(layers, hidden, keys, 10 * hidden + 4 * (inner if isinstance(inner, int) else 4 * hidden))

    def saved(self, checkpointing: bool) -> int:
        """The values that a token leaves for the backward pass, in all layers."""
        return self.layers * (self.hidden if checkpointing else self.saved_in_a_layer)

    def needed(self, checkpointing: bool) -> int:
        """With checkpointing, also a recomputed layer and its gradients."""
        return self.saved(checkpointing) + 2 * self.saved_in_a_layer * checkpointing

    def share_of_a_copy(self, checkpointing: bool) -> float:
        """The memory of one copy of a shared token's keys and values, as a fraction of what a computed token needs.

        Each layer that keeps its activations holds a copy for each query head. Three more allow for the backward pass.
        """
        layers = 1 if checkpointing else self.layers
        return (layers + 3) * 2 * self.hidden / self.needed(checkpointing)


class TrunkMemory(NamedTuple):
    """The memory of a trunk token while the windows run, as a fraction of that of a token in a window."""

    live: float = 1.0  # if its activations are kept
    recomputed: float = 0.0  # if only its keys, values and output are

    @classmethod
    def estimated(cls, config: object, value_bytes: int, checkpointing: bool, counts_cache: bool) -> "TrunkMemory":
        """From a transformers config. What is kept are a token's keys, values and output, with gradients in fp32."""
        widths = Widths.of(config)
        saved, needed = widths.saved(checkpointing), widths.needed(checkpointing)
        kept = (2 * widths.layers * widths.keys + widths.hidden) * (1 + 4 / value_bytes) * counts_cache
        return cls(min((saved + kept) / needed, 1.0), min(kept / needed, 1.0))


class StepTree:
    """A step's examples as a prefix tree. A *node* is a run of tokens that the same examples go through.

    >>> tree = StepTree([[[1, 2, 3, 4]], [[1, 2, 3, 5]], [[1, 2, 6]]])
    >>> tree.distinct, tree.distinct_in_each
    (6, [4, 4, 3])
    """

    def __init__(self, micro_batches: Sequence[Sequence[NDArray | Sequence[int]]]) -> None:
        edges = np.cumsum([0, *map(len, micro_batches)]).tolist()
        self.examples_of = [range(*pair) for pair in pairwise(edges)]
        segments = Segments.sharing([example for batch in micro_batches for example in batch])
        self.lengths, self.distinct = segments.lengths.tolist(), segments.distinct

        # A node starts where an example's own tokens do, and after the last token that an example shares.
        own, starts = segments.lengths - segments.shared, np.zeros(segments.distinct + 1, bool)
        starts[np.cumsum(own) - own] = True
        starts[segments.sources[(segments.offsets[:-1] + segments.shared - 1)[segments.shared > 0]] + 1] = True
        nodes = np.cumsum(starts[:-1]) - 1
        self.sizes: list[int] = np.bincount(nodes).tolist()
        tokens = (segments.sources[span] for span in segments.slices)
        self.paths: list[list[int]] = [nodes[path[starts[path]]].tolist() for path in tokens]
        self.nodes_of = [{node for each in examples for node in self.paths[each]} for examples in self.examples_of]
        self.real_in_each = [sum(self.lengths[each] for each in examples) for examples in self.examples_of]
        self.distinct_in_each = [self.size(nodes) for nodes in self.nodes_of]
        # A pass's overhead is capped at a quarter of the mean micro-batch, or tiny batches would never share.
        self._pass_cost = min(_PASS_COST, float(np.mean(self.distinct_in_each)) / 4)

    def size(self, nodes: Collection[int]) -> int:
        return sum(self.sizes[node] for node in nodes)

    @property
    def computed_by_themselves(self) -> int:
        """The tokens that are computed if each micro-batch shares only within itself."""
        both = zip(self.real_in_each, self.distinct_in_each, strict=True)
        return sum(distinct if distinct <= (1 - LEAST_SHARE) * total else total for total, distinct in both)

    def computed(self, capacity: int, memory: TrunkMemory | None) -> int:
        """The tokens that are computed in training, whether or not the step is regrouped."""
        plan = self.plan(capacity, memory)
        return plan.computed_tokens if self.is_worth_it(plan, capacity) else self.computed_by_themselves

    def is_worth_it(self, plan: StepPlan, capacity: int) -> bool:
        """Against packing each micro-batch by itself, if that fits the capacity."""
        by_themselves = sum(tokens + self._pass_cost for tokens in self.distinct_in_each)
        return (
            max(self.distinct_in_each) > capacity
            or plan.cost(self._pass_cost) < (1 - _LEAST_PLAN_SAVING) * by_themselves
        )

    def plan(
        self, capacity: int, memory: TrunkMemory | None, breaks: Collection[int] = (), copy_cost: float = 0.0
    ) -> StepPlan:
        """The cheapest of a few plans with different trunks.

        The cost is only an estimate, so plans that compute each distinct token about once are preferred to the rest.

        Args:
            memory: None if the model cannot read a KV cache, and so can have no trunk.
            breaks: micro-batches that must start a window.
            copy_cost: the room that a shared token takes again in each example that reads it, as a share of a token's.
        """
        in_one_pass = _room_for(self.distinct, sum(self.lengths), copy_cost)
        needs_no_trunk = memory is None or (in_one_pass <= capacity and not breaks)
        trunks = [[]] if needs_no_trunk else self._trunks()
        plans = [
            plan
            for trunk in trunks
            for plan in self._plans(trunk, capacity, memory or TrunkMemory(), breaks, copy_cost)
        ]
        each_token_once = [plan for plan in plans if plan.computed_tokens <= _ABOUT_ONCE * self.distinct]
        return min(each_token_once or plans, key=lambda plan: plan.cost(self._pass_cost))

    def _trunks(self) -> list[list[int]]:
        """Lists of the most used nodes. A node is used at least as much as any after it, so none lacks its prefix."""
        count = len(self.sizes)
        batches = np.bincount([node for nodes in self.nodes_of for node in nodes], minlength=count)
        examples = np.bincount([node for path in self.paths for node in path], minlength=count)
        order = np.lexsort((np.arange(count), -examples, -batches))
        order = order[examples[order] > 1]
        uses = np.stack([batches[order], examples[order]])
        ends = np.append(np.flatnonzero(np.diff(uses).any(0)) + 1, len(order))
        spread = ends[np.linspace(0, len(ends) - 1, _MOST_TRUNKS).astype(int)]
        return [order[:end].tolist() for end in sorted({0, int((batches > 1).sum()), *spread.tolist()})]

    def _plans(
        self, trunk: list[int], capacity: int, memory: TrunkMemory, breaks: Collection[int], copy_cost: float
    ) -> Iterator[StepPlan]:
        """A few plans with this trunk. The more of it is live, the less is recomputed, and the smaller the windows."""
        size, in_trunk = self.size(trunk), set(trunk)
        own_nodes = [nodes - in_trunk for nodes in self.nodes_of]
        largest_batch = max(
            1, *map(partial(_room_for, copy_cost=copy_cost), map(self.size, own_nodes), self.real_in_each)
        )

        # How many of the trunk's tokens can be live, while the largest micro-batch still has room?
        spare = capacity - largest_batch - memory.recomputed * size
        cost_of_being_live = max(memory.live - memory.recomputed, 1e-9)
        most_live = int(min(max(spare / cost_of_being_live, 0), size))
        nearly_all = max(size - int((_ABOUT_ONCE - 1) * self.distinct), 0)  # each token is still computed about once

        for live_tokens in {most_live, min(nearly_all, most_live), 0}:
            room = capacity - int(memory.live * live_tokens + memory.recomputed * (size - live_tokens))  # for a window
            if room >= min(largest_batch, capacity):
                ranges = self._windows(own_nodes, room, breaks, copy_cost)
                windows = [self._window(each, in_trunk, room) for each in ranges]
                yield StepPlan(self._trunk(trunk, live_tokens, capacity, room), windows)

    def _trunk(self, trunk: list[int], live_tokens: int, capacity: int, room: int) -> Stage:
        stage, size = Stage(range(len(self.examples_of))), self.size(trunk)
        first_token = dict(zip(trunk, np.cumsum([0, *(self.sizes[node] for node in trunk)]).tolist(), strict=False))

        def depth(example: int, tokens: int) -> int:
            """How many of the example's tokens are among the trunk's first `tokens`."""
            nodes = (node for node in self.paths[example] if node in first_token)
            return sum(min(max(tokens - first_token[node], 0), self.sizes[node]) for node in nodes)

        for start, end in pairwise(sorted({*range(0, live_tokens, capacity), *range(live_tokens, size, room), size})):
            parts = (Part(each, depth(each, start), depth(each, end)) for each in range(len(self.paths)))
            made = Pass(tuple(part for part in parts if part.start < part.end), end - start)
            (stage.live if end <= live_tokens else stage.recomputed).append(made)
        return stage

    def _windows(
        self, own_nodes: list[set[int]], room: int, breaks: Collection[int], copy_cost: float
    ) -> Iterator[range]:
        first, tokens, nodes = 0, 0, set[int]()
        for index, own in enumerate(own_nodes):
            real = self.real_in_each[index]
            if index > first and (
                index in breaks or tokens + _room_for(self.size(own - nodes), real, copy_cost) > room
            ):
                yield range(first, index)
                first, tokens, nodes = index, 0, set()
            tokens += _room_for(self.size(own - nodes), real, copy_cost)
            nodes |= own
        yield range(first, len(own_nodes))

    def _window(self, micro_batches: range, in_trunk: set[int], room: int) -> Stage:
        """One pass, unless it is a single micro-batch that does not fit the room."""
        examples = [example for index in micro_batches for example in self.examples_of[index]]
        passes, parts, tokens, nodes = [], list[Part](), 0, set[int]()
        for example in sorted(examples, key=self.paths.__getitem__):
            own = set(self.paths[example]) - in_trunk
            if not own:
                continue
            if parts and own - nodes and tokens + self.size(own - nodes) > room:
                passes.append(Pass(tuple(parts), tokens))
                parts, tokens, nodes = [], 0, set()
            parts.append(Part(example, self.lengths[example] - self.size(own), self.lengths[example]))
            tokens += self.size(own - nodes)
            nodes |= own
        passes += [Pass(tuple(parts), tokens)] if parts else []
        passes.sort(key=lambda each: each.tokens)
        return Stage(micro_batches, live=passes[-1:], recomputed=passes[:-1])


def _room_for(computed: int, real: int, copy_cost: float) -> int:
    """The memory of a pass, in tokens."""
    return computed + int(copy_cost * (real - computed))
