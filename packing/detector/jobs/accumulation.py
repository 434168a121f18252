"""Does a step that is split into micro-batches have the loss that it would have in one?"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...batch import Batch
from ...reference import Answer, judge_number
from ...training.stand_in import training_step_of
from ..catalogue import finding
from ..data.locate import locate
from ..data.rows import Case, Row
from ..examination import comparable
from ..results import Result
from ..running.observe import observe
from ..running.subject import Subject


def check_accumulation(trainer: Any, subject: Subject, rows: list[Row], scale: str | None) -> Result:
    """`scale` says whether the loss of one batch is a "mean" or a "sum"."""

    def size(row: Row) -> int:
        return sum(bool(each.targets) if subject.equal_examples else each.targets for each in row.examples)

    rows = sorted(filter(size, rows), key=size)
    if trainer.args.gradient_accumulation_steps == 1 or not rows or scale is None:
        return Result("")
    # Two micro-batches that are as unlike as the job's can be.
    groups = [rows[:1], rows[-1:] * min(trainer.args.per_device_train_batch_size, 2)]
    batches = [subject.batch(group) for group in groups]

    def weight(group: list[Row], batch: Batch) -> float:
        """Its loss within the step of two, over its loss as a step of its own."""
        slots = locate(batch, Case("", group).examples).ids.size
        steps = (training_step_of(trainer, lambda _: None, others) for others in (batches, [batch]))
        within, alone = (float(observe(replace(subject, step=step), batch, slots).loss or 0) for step in steps)
        return within / alone

    with comparable(subject.model):
        weights = list(map(weight, groups, batches))
    sizes = np.array([sum(map(size, group)) for group in groups])
    right = sizes / sizes.sum() if scale == "mean" else np.full(2, weights[0])
    if all(judge_number(*pair, torch.float32) is Answer.SAME for pair in zip(weights, right, strict=True)):
        return Result("accumulation")
    unit = "examples" if subject.equal_examples else "targets"
    evidence = (
        f"Micro-batches of {sizes[0]} and {sizes[1]} {unit} got the weights "
        f"{weights[0]:.3g} and {weights[1]:.3g}, not {right[0]:.3g} and {right[1]:.3g}."
    )
    return Result("accumulation", [finding("accumulation", evidence)])
