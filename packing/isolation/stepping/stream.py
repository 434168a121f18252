"""One model, in one mode, going through one column of a step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...models.trees import Path, map_leaves
from ...planning.steps import Stage, StepPlan, StepTree
from ...segments import Segments
from ..running.kept import Reading
from .passes import Body, PassRun

Served = tuple[Any, int, PassRun]  # the output for a micro-batch, how many tokens that took, and the last pass


class Stream:
    """Passes run when a call first needs them. Each micro-batch is served once: a second call needs its own dropout."""

    def __init__(self, body: Body, plan: StepPlan, tree: StepTree, examples: Sequence[NDArray]) -> None:
        self.body, self.plan = body, plan
        self.served: set[int] = set()
        self.is_open = True  # it serves calls
        self._tree, self._examples = tree, examples
        self._places = [np.zeros((len(example), 2), np.int64) for example in examples]
        self._runs: list[PassRun] = []
        self._stages: dict[int, list[PassRun]] = {}  # by their number in `plan.stages`; the trunk's is 0
        self._answered: set[int] = set()  # the micro-batches whose gradients have come
        self._not_finite: set[int] = set()  # windows
        self._owing: set[int] = set()  # the stages that hold gradients

    # Forward.

    def serve(self, place: int, segments: Segments, on_gradient: Callable[[], None]) -> Served | None:
        """None if the micro-batch's passes are not finite. They would spoil the gradient of its neighbours."""
        number = self._window_of(place)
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

        places = np.concatenate([self._places[example] for example in self._tree.examples_of[place]])
        reading = Reading(*places[segments.distinct_tokens].T)
        runs = [self._runs[each] for each in reading.passes]

        def note_gradient() -> None:
            on_gradient()
            self._answered.add(place)
            self._owing |= {0, number}

        def served(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            found = reading.read([run.outputs[path] for run in runs], self.body.trains, note_gradient)
            return found[None] if leaf.ndim == 3 else found

        output = map_leaves(served, runs[0].template)
        self.served.add(place)
        self._drop_what_is_served(number)
        return output, computed, self._runs[-1]

    def _window_of(self, place: int) -> int:
        return next(number for number, each in enumerate(self.plan.windows, 1) if place in each.micro_batches)

    def _run_stage(self, number: int) -> int:
        if number in self._stages:
            return 0
        for other, runs in self._stages.items():  # only the trunk and one window may be live together
            for run in runs if other else []:
                run.drop_graph()
        stage, runs = self.plan.stages[number], []
        for index, planned in enumerate([*stage.live, *stage.rerun]):
            run = PassRun(planned, self._examples, self._places, self._runs, is_trunk=number == 0)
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
    def owes_gradients(self) -> bool:
        return bool(self._owing)

    @property
    def awaits_gradients(self) -> bool:
        return self.body.trains and self._answered != self.served

    @property
    def expects_more(self) -> bool:
        """Whether some micro-batch has still to bring its gradient."""
        return self.body.trains and len(self._answered) < len(self.plan.trunk.micro_batches)

    def take_due(self, is_final: bool) -> list[PassRun]:
        """The passes whose gradients are complete, in the order in which they must go back."""

        def is_complete(stage: Stage) -> bool:
            return is_final or self._answered.issuperset(stage.micro_batches)

        due = sorted(number for number in self._owing if is_complete(self.plan.stages[number]))
        self._owing -= set(due)
        windows = [run for number in due if number for run in self._stages[number]]
        trunk = self._stages[0][::-1] if 0 in due else []  # a later pass of it reads the earlier ones
        return [*sorted(windows, key=lambda run: not run.has_graph), *trunk]

    def drop_everything(self) -> None:
        self.is_open, self._owing = False, set()
        for run in self._runs:
            run.drop_everything()
