"""What packing has saved a trainer so far, for its logs and for the line that ends its training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..isolation.policy import Isolation
from ..isolation.stepping.capacity import Capacity
from ..isolation.stepping.plans import can_have_trunk
from ..isolation.stepping.step import Step
from ..isolation.totals import Totals

_LEAST_GAIN = 1.02


class Savings:
    def __init__(self, isolations: list[Isolation], capacity: Capacity, why_not_whole_steps: str | None = None) -> None:
        self.isolations, self.why_not_whole_steps = isolations, why_not_whole_steps
        self._capacity = capacity
        self._in_training, self._why_not_served = Totals(), ""  # without the calls of evaluation and of callbacks
        self._tokens = torch.zeros(3, dtype=torch.long)  # slots, real and computed, of all models on all ranks
        # Of the policy's steps on this rank: what was planned, and what a capacity that held each step would give.
        self._planned_tokens = self._planned_passes = self._least_tokens = self._steps = self._ample = 0
        for isolation in isolations:
            isolation.is_accounted_for = True

    def add_plans(self, step: Step) -> None:
        """Of a step that is over."""
        if not (step.columns and step.isolations):
            return
        policy = step.isolations[0]
        if (policy.policy and policy.policy.why_no_sharing) or (step.regroups and not step.has_served):
            self._why_not_served = (policy.policy and policy.policy.why_no_sharing) or step.why_not_served
            return
        planned = step.plans.of(step.columns[0], policy, can_have_trunk(policy))
        by_themselves = planned.tree.distinct_in_each
        self._planned_tokens += planned.plan.computed_tokens if planned.is_worth_it else sum(by_themselves)
        self._planned_passes += planned.plan.passes if planned.is_worth_it else len(by_themselves)
        self._least_tokens += planned.tree.distinct
        self._steps += 1
        self._ample = max(self._ample, planned.tree.distinct)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around the calls that train. It may be nested."""
        outside_training = self._totals() - self._in_training
        yield
        self._in_training = self._totals() - outside_training

    def count(self, accelerator: Any) -> None:
        """At the end of a step, on every rank."""
        own = self._in_training
        self._tokens = torch.tensor([own.slots, own.real_tokens, own.computed_tokens])
        if accelerator.num_processes > 1:
            self._tokens = accelerator.reduce(self._tokens.to(accelerator.device), "sum")

    def for_the_log(self) -> dict[str, int]:
        _, real, computed = self._tokens.tolist()
        return {"real_tokens": real, "computed_tokens": computed}

    def __str__(self) -> str:
        slots, real, computed = self._tokens.tolist()
        gain = slots / computed if computed else 1.0
        sentences = [
            f"packing: computed {computed:,} tokens for {real:,} real ones in {slots:,} slots ({gain:.2f}x fewer)."
        ]
        if gain < _LEAST_GAIN:
            reasons = self._in_training.left_as_they_came.most_common(1)
            sentences += [f"A typical micro-batch gained nothing, because {why}." for why, _ in reasons]
        if self._steps:
            sentences.append(f"The capacity was {self._capacity.tokens:,} tokens, {self._capacity.reason}.")
        return " ".join([*sentences, self.advice()]).strip()

    def advice(self) -> str:
        if why := self.why_not_whole_steps or (not self._steps and self._why_not_served):
            return f"Nothing was shared across micro-batches, because {why}."
        if not self._steps:
            return ""
        passes = round(self._planned_passes / self._steps, 1)
        if passes == 1 or self._ample <= self._capacity.tokens:
            return "A larger capacity would gain nothing."
        saved = f"{1 - self._least_tokens / self._planned_tokens:.0%}"
        tokens = "but compute as many tokens" if saved == "0%" else f"and {saved} fewer tokens"
        return f"With capacity={self._ample:,}, a step would take 1 pass instead of {passes:g}, {tokens}."

    def _totals(self) -> Totals:
        return sum((isolation.totals for isolation in self.isolations), Totals())
