"""Does a step that is split into micro-batches have the loss that it would have in one?"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...batch import Batch
from ...reference import Answer, judge_number
from ...training.stand_in import training_step_of
from ..catalogue import finding
from ..data.collated import with_additions
from ..data.locate import locate
from ..data.rows import Case, Row
from ..data.targets import BatchTargets
from ..examination import comparable
from ..results import Result
from ..running.observe import observe
from ..running.subject import Subject


def check_accumulation(trainer: Any, subject: Subject, rows: list[Row], scale: str | None) -> Result:
    """`scale` says whether the loss of one batch is a "mean" or a "sum"."""

    def size(row: Row) -> int:
        return sum(bool(each.targets) if subject.equal_examples else each.targets for each in row.examples)

    accumulation = trainer.args.gradient_accumulation_steps
    rows = sorted(filter(size, with_additions(subject, rows)[0]), key=size)
    if accumulation == 1 or not rows or scale is None:
        return Result("")
    # Two micro-batches that are as unlike as the job's can be.
    groups = [rows[:1], rows[-1:] * min(trainer.args.per_device_train_batch_size, 2)]
    batches = [subject.batch(group) for group in groups]

    def losses(group: list[Row], batch: Batch) -> tuple[float, float, float]:
        """Its loss within the step of two, its loss as a step of its own, and its mean cross-entropy."""
        examples = Case("", group).examples
        found = locate(batch, examples)
        targets = {"wanted": BatchTargets(batch, found, examples).wanted}
        steps = (training_step_of(trainer, lambda _: None, others) for others in (batches, [batch]))
        within, alone = (observe(replace(subject, step=step), batch, found.ids.size, targets=targets) for step in steps)
        return float(within.loss or 0), float(alone.loss or 0), float(np.mean(alone.token_losses.get("wanted", np.nan)))

    with comparable(subject.model):
        within, alone, cross_entropy = np.array(list(map(losses, groups, batches))).T
    if _are_same(alone * accumulation, cross_entropy):  # it has the number from elsewhere than the trainer
        evidence = f"The loss is 1/{accumulation} of the mean cross-entropy before the trainer weighs it."
        return Result("accumulation", [finding("accumulation_factor", evidence)])

    weights, sizes = within / alone, np.array([sum(map(size, group)) for group in groups])
    right = sizes / sizes.sum() if scale == "mean" else np.ones(2)
    if _are_same(weights, right):
        return Result("accumulation")
    if _are_same(weights, right * weights[0] / right[0]):
        evidence = f"In a step of two micro-batches, the loss is {weights[0] / right[0]:.3g} times what it is in one."
        return Result("accumulation", [finding("accumulation_factor", evidence)])
    unit = "examples" if subject.equal_examples else "targets"
    evidence = (
        f"Micro-batches of {sizes[0]} and {sizes[1]} {unit} got the weights "
        f"{weights[0]:.3g} and {weights[1]:.3g}, not {right[0]:.3g} and {right[1]:.3g}."
    )
    return Result("accumulation", [finding("accumulation", evidence)])


def _are_same(found: NDArray, wanted: NDArray) -> bool:
    return all(judge_number(*pair, torch.float32) is Answer.SAME for pair in zip(found, wanted, strict=True))
