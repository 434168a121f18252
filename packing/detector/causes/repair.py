"""Repeating an experiment with something changed. If the fault then goes, the change has shown its cause."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...batch import Batch, boundary_inputs, to_device
from ...models.properties import input_device
from ...segments import Segments
from ..data.rows import Case, Row
from ..running.trial import Trial

Repair = Callable[[Batch], Batch]  # of the inputs that reach the model


def repaired(trial: Trial, repairs: list[Repair], experiment: Callable[[Trial], Any]) -> Any:
    """Repair the model's inputs inside the user's own call. None if the model will not take them."""
    model = trial.subject.model

    def on_call(_: Any, args: tuple, inputs: Batch) -> tuple[tuple, Batch]:
        for repair in repairs:
            inputs = repair(inputs)
        return args, to_device(inputs, input_device(model))

    def step(batch: Batch, backward: Callable[[Any], None]) -> None:
        with model.register_forward_pre_hook(on_call, with_kwargs=True):
            trial.subject.step(batch, backward)

    subject = replace(trial.subject, step=step)
    return attempt(lambda: experiment(Trial(subject, replace(trial.case, is_real=False), trial.alone, trial.batch)))


def with_rows(trial: Trial, rows: list[Row]) -> Trial:
    return Trial(trial.subject, Case("", rows), trial.alone)


def attempt(experiment: Callable[[], Any]) -> Any:
    try:
        return experiment()
    except Exception:  # an experiment that fails to run only explains nothing
        return None


def gives_same_logits(trial: Trial, inputs: Batch) -> bool:
    """Whether a plain call of the model with these inputs gives what the set-up gave."""
    return attempt(lambda: not trial.moved(trial.alone.call(inputs))) is True


def right_positions(trial: Trial) -> torch.Tensor:
    return torch.from_numpy(trial.found.positions).view(trial.found.ids.shape)


def has_wrong_positions(trial: Trial) -> bool:
    given = trial.base.inputs.get("position_ids")
    if not torch.is_tensor(given) or given.numel() != trial.found.ids.size:
        return True
    return bool((given.cpu().numpy().ravel() != trial.found.positions)[trial.found.owners >= 0].any())


def right_offsets(trial: Trial) -> Batch:
    owners = trial.found.owners.reshape(trial.found.ids.shape)
    starts = np.diff(owners, axis=1, prepend=-2) != 0
    offsets = boundary_inputs(Segments.from_starts(starts))
    return {**offsets, "seq_idx": offsets["seq_idx"].view(owners.shape)}


def without(inputs: Batch, *names: str) -> Batch:
    return {name: value for name, value in inputs.items() if name not in names}
