"""Are the gradients of every trained parameter those of the examples alone?"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...devices import is_out_of_memory
from ...models.properties import has_experts
from ...models.state import overridden
from ...reference import Answer, Comparison, judge_gradients, reruns, token_errors
from ..catalogue import finding
from ..report import Finding
from ..results import Result
from ..running.alone import cross_entropy
from ..running.observe import Graph
from ..running.trial import Trial
from ..running.weights import Weights
from .accounts import Sketches


@dataclass(frozen=True)
class _Compared:
    found: Tensor
    wanted: Tensor
    comparison: Comparison

    def __str__(self) -> str:
        size = float(self.found.norm() / self.wanted.norm().clamp(min=1e-30))
        cosine = float(torch.cosine_similarity(self.found.flatten(), self.wanted.flatten(), 0))
        return (
            f"The gradients of {int(self.comparison.differs.sum()):,} of {len(self.found):,} parameters differ. "
            f"Together they are {size:.3g} times as large as alone, at a cosine of {cosine:.3f}."
        )


def ours(trial: Trial) -> tuple[Callable[[Graph], Tensor], Sketches]:
    """A loss of ours to send through the set-up's backward pass, and the gradient that it should have."""
    examples = [example for example in trial.examples if example.targets]

    def wanted(seed: int | None) -> Tensor:
        return torch.stack([trial.alone.gradient(each, trial.base.from_hidden, seed) for each in examples]).sum(0)

    return partial(cross_entropy, targets=trial.targets.wanted), wanted


def check_gradients(trial: Trial, loss: Callable[[Graph], Tensor], wanted: list[Sketches]) -> Result:
    """It must have one of the `wanted` gradients."""
    compare = partial(_compare, trial, loss, wanted)
    compared = compare()
    answer = compared.comparison.answer
    if answer is Answer.DIFFERENT:
        return Result("gradients", [_explain(trial, compared, compare)])
    if answer is Answer.CANNOT_TELL or not compared.wanted.any():
        return Result("gradients", [finding("blind", "The gradients are zero, or lost in rounding.")])
    error = float((compared.found - compared.wanted).norm() / compared.wanted.norm())
    return Result("gradients", measured={"gradient_error": error})


def _compare(trial: Trial, loss: Callable[[Graph], Tensor], options: list[Sketches]) -> _Compared:
    found = trial.gradient(loss)
    alone = min(options, key=lambda option: float((option(None) - found).norm()))
    wanted = alone(None)
    own = reruns(lambda seed: token_errors(trial.gradient(loss, seed), found), has_experts(trial.subject.model))
    noises = [own[0], lambda: token_errors(alone(0), wanted)]
    # The alone rerun takes a backward pass for each example, so it is the cheaper one only where a survey shares it.
    cheapest_first = noises[::-1] if trial.subject.only_small_gradients else noises
    comparison = judge_gradients(token_errors(found, wanted), *cheapest_first, *own[1:3])
    return _Compared(found, wanted, comparison)


def _explain(trial: Trial, compared: _Compared, again: Callable[[], _Compared]) -> Finding:
    subject, model = trial.subject, trial.subject.model
    names = list(Weights(model, subject.only_small_gradients).watched)
    # The differing parameter nearest the output is where the backward pass first goes wrong.
    layer = names[int(np.flatnonzero(compared.comparison.differs)[-1])].rpartition(".")[0]
    checkpointed = [module for module in model.modules() if getattr(module, "gradient_checkpointing", None) is True]
    if checkpointed and model.training:
        try:
            with overridden(checkpointed, gradient_checkpointing=False):
                if again().comparison.answer is not Answer.DIFFERENT:
                    return finding("recomputation", f"{compared} Without checkpointing they are right.", layer)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    return finding("gradients_differ", str(compared), layer)
