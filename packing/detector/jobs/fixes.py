"""Remedies for a trainer, smallest first. Each is tried on a stand-in."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import transformers

from ...batch import collate
from ..fixes import MODEL_FAULTS, Fix
from ..report import Report
from .dataset import sample_of, with_boundaries

Change = Callable[[Any], None]

_ISOLATE = "packing.isolate(trainer.model)"
_COLLATE = "trainer.data_collator = packing.collate"
_OWN_LOSS = (
    "trainer.compute_loss = functools.partial(transformers.Trainer.compute_loss, trainer)\n"
    "trainer.model_accepts_loss_kwargs = True"
)
_NO_ACCUMULATION = "trainer.args.gradient_accumulation_steps = 1  # and raise the batch size to match"
_UNWRAP = 'args.packing_strategy = "bfd"  # before the trainer is built, and on examples that are not packed yet'
_ACCUMULATION_FAULTS = {"accumulation", "accumulation_factor"}
_LOSS_FAULTS = {"double_shift", "no_shift", "loss_weighting"}


def trainer_fixes(trainer: Any, report: Report, check: Callable[[Change], Report]) -> Iterator[Fix]:
    """`check` checks a stand-in after changing it."""
    codes = {found.code for found in report.findings}
    others = codes - _ACCUMULATION_FAULTS
    starts: list[list[str]] = [[_ISOLATE, _COLLATE]] if others else [[]]
    if others and others <= MODEL_FAULTS:
        starts.insert(0, [_ISOLATE])
    if getattr(trainer.args, "packing", False) and "no_boundaries" in codes:
        starts = [[_UNWRAP], [_UNWRAP, _ISOLATE]]

    endings: list[list[str]] = [[]]
    if codes & _ACCUMULATION_FAULTS:
        endings = [[_OWN_LOSS], [_NO_ACCUMULATION]]
    elif codes & _LOSS_FAULTS:
        endings = [[], [_OWN_LOSS]]

    for lines in (start + ending for start in starts for ending in endings):
        yield Fix(_with_imports(lines), partial(check, partial(_apply, lines)), isolates=_ISOLATE in lines)


def _with_imports(lines: list[str]) -> str:
    code = "\n".join(lines)
    imports = [f"import {name}\n" for name in ("functools", "packing", "transformers") if f"{name}." in code]
    return "".join([*imports, "\n", code]) if imports else code


def _apply(lines: list[str], trainer: Any) -> None:
    if _COLLATE in lines:
        trainer.data_collator = collate
    if _OWN_LOSS in lines:
        trainer.compute_loss = partial(transformers.Trainer.compute_loss, trainer)
        trainer.model_accepts_loss_kwargs = True
    if _NO_ACCUMULATION in lines:
        trainer.args.gradient_accumulation_steps = 1
    if _UNWRAP in lines:
        trainer.train_dataset = with_boundaries(sample_of(trainer, eos_ends_example=True))
