"""Fixes, smallest first. One is offered only after it has been applied and the whole check has passed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import transformers

from ..core.batch import Batch
from ..core.collate import collate
from ..core.errors import PackingError, brief
from ..isolation.install import temporarily_isolated
from ..models.experiments import experiment
from .examination import Progress
from .job import call_model
from .report import Report
from .stand_in import sample_of


@dataclass(frozen=True)
class Edit:
    """One change to a job: the code that the user is shown, and the same change made to a copy of the job."""

    code: str
    apply: Callable[[Any], None] = lambda _: None


Fix = list[Edit]

# Faults that `isolate` alone may mend, since the batch does mark its boundaries.
_MODEL_FAULTS = {
    "recurrent_state",
    "positions_ignored",
    "boundaries_dropped",
    "flash_rows",
    "leak",
    "mask_2d",
    "cache",
    "segment_ids_as_mask",
    "length_dependent_rope",
    "row_index",
    "neftune",
}
_ACCUMULATION_FAULTS = {"accumulation", "accumulation_factor"}
_LOSS_FAULTS = {"double_shift", "no_shift", "loss_weighting"}


def with_fix(report: Report, model: Any, fixes: Iterable[Fix], check: Callable[[Fix], Report], say: Progress) -> Report:
    """The report of a faulty job, with the first fix under which `check` finds it exact."""
    why = "none of the usual remedies passed the check"
    for fix in fixes:
        say("Trying a fix")
        isolates = ISOLATE in fix or _ISOLATE_TRAINER in fix
        try:
            with experiment(model, keep_dropout=True), temporarily_isolated(model) if isolates else nullcontext():
                if check(fix).verdict == "exact":
                    return replace(report, fix=as_code(fix))
        except PackingError as error:
            why = brief(error).rstrip(".")
    return replace(report, notes=[*report.notes, f"No fix is offered: {why}."])


def as_code(fix: Fix) -> str:
    code = "\n".join(edit.code for edit in fix)
    imports = [f"import {name}\n" for name in ("functools", "packing", "transformers") if f"{name}." in code]
    return "".join([*imports, "\n", code]) if imports else code


# For `check`. These edit an object that has the user's `collate` and `forward`.


def _drop_mask_and_cache(job: Any) -> None:
    own_collate = job.collate

    def without_them(features: Any) -> Batch:
        batch = {name: value for name, value in own_collate(features).items() if name != "attention_mask"}
        return {**batch, "use_cache": False}

    job.collate = without_them


ISOLATE = Edit("model = packing.isolate(model)")
COLLATE = Edit("collate = packing.collate", lambda job: setattr(job, "collate", collate))
_NO_MASK_OR_CACHE = Edit('batch.pop("attention_mask", None)\nbatch["use_cache"] = False', _drop_mask_and_cache)
_PLAIN_CALL = Edit(
    "\n\ndef forward(model, batch):\n    return model(**batch)", lambda job: setattr(job, "forward", call_model)
)


def fixes_for_call(report: Report, has_own_forward: bool) -> Iterator[Fix]:
    codes = {found.code for found in report.findings}
    if codes <= {"mask_2d", "cache"}:
        yield [_NO_MASK_OR_CACHE]
    if codes <= _MODEL_FAULTS:
        yield [ISOLATE]
    yield [ISOLATE, COLLATE]
    if has_own_forward:
        yield [ISOLATE, COLLATE, _PLAIN_CALL]


# For `check_trainer`. These edit a stand-in for the trainer.


def _use_transformers_loss(trainer: Any) -> None:
    trainer.compute_loss = partial(transformers.Trainer.compute_loss, trainer)
    trainer.model_accepts_loss_kwargs = True


def _keep_boundaries(trainer: Any) -> None:
    """The first rows as they would be had they been packed with their `seq_lengths`, and no example cut."""
    sample, rows = sample_of(trainer, eos_ends_example=True), []
    for row in map(sample.reader.read, sample.columns):
        if whole := [each for each in row.examples if each.ids[-1] == sample.reader.separator and each.targets]:
            ids = [token for each in whole for token in each.ids]
            labels = [label for each in whole for label in each.labels]
            rows.append({"input_ids": ids, "labels": labels, "seq_lengths": [len(each) for each in whole]})
    trainer.train_dataset = rows


_ISOLATE_TRAINER = Edit("packing.isolate(trainer.model)")
_OUR_COLLATOR = Edit(
    "trainer.data_collator = packing.collate", lambda trainer: setattr(trainer, "data_collator", collate)
)
_TRANSFORMERS_LOSS = Edit(
    "trainer.compute_loss = functools.partial(transformers.Trainer.compute_loss, trainer)\n"
    "trainer.model_accepts_loss_kwargs = True",
    _use_transformers_loss,
)
_NO_ACCUMULATION = Edit(
    "trainer.args.gradient_accumulation_steps = 1  # and raise the batch size to match",
    lambda trainer: setattr(trainer.args, "gradient_accumulation_steps", 1),
)
_KEEP_BOUNDARIES = Edit(
    'args.packing_strategy = "bfd"  # before the trainer is built, and on examples that are not packed yet',
    _keep_boundaries,
)


def fixes_for_trainer(report: Report, trainer: Any) -> Iterator[Fix]:
    codes = {found.code for found in report.findings}
    of_one_batch = codes - _ACCUMULATION_FAULTS
    for_the_batch: list[Fix] = [[_ISOLATE_TRAINER, _OUR_COLLATOR]] if of_one_batch else [[]]
    if of_one_batch and of_one_batch <= _MODEL_FAULTS:
        for_the_batch.insert(0, [_ISOLATE_TRAINER])
    if getattr(trainer.args, "packing", False) and "no_boundaries" in codes:
        for_the_batch = [[_KEEP_BOUNDARIES], [_KEEP_BOUNDARIES, _ISOLATE_TRAINER]]

    for_the_loss: list[Fix] = [[]]
    if codes & _ACCUMULATION_FAULTS:
        for_the_loss = [[_TRANSFORMERS_LOSS], [_NO_ACCUMULATION]]
    elif codes & _LOSS_FAULTS:
        for_the_loss = [[], [_TRANSFORMERS_LOSS]]
    return (first + second for first in for_the_batch for second in for_the_loss)
