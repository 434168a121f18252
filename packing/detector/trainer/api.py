"""`check_trainer`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers

from ...errors import PackingError
from ..api import require_language_model
from ..causes.catalogue import finding
from ..causes.repair import attempt
from ..fixes import add_fix
from ..report import Finding, Report
from ..verdict import Detector, Progress, environment, in_words
from .fixes import Change, trainer_fixes
from .loader import load_batches
from .rows import DatasetSample
from .stand_in import as_in_training, stand_in_for
from .token_loss import check_token_loss, has_token_loss
from .whole_step import check_whole_step


def check_trainer(trainer: Any, *, max_length: int | None = None, on_progress: Progress | None = None) -> Report:
    """Check a transformers or TRL trainer as it would train. With several processes, call it in all.

    It runs the first batches of the trainer's own loader, and probes, through the trainer's own step. It also reads
    the first rows of the dataset, and checks the loss's weighting under gradient accumulation. The trainer and its
    model are left as they were found.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise PackingError(f"Expected a transformers Trainer; got {type(trainer).__name__}. For a loop, use check.")
    require_language_model(trainer.model)
    detector = Detector(max_length, on_progress or (lambda _: None))

    def check(change: Change, hasty: bool = True) -> Report:
        stand_in = stand_in_for(trainer)
        change(stand_in)
        return _check(stand_in, detector, hasty)

    uneven = list(_uneven_ranks(trainer))
    report = check(lambda _: None, hasty=False)
    if not uneven:
        add_fix(report, trainer.model, trainer_fixes(trainer, report, check), detector.on_progress)
    report.add(uneven)
    return report.concluded()


def _check(trainer: Any, detector: Detector, hasty: bool) -> Report:
    with as_in_training(trainer):
        stage = "its loader"
        try:
            collate, loaded = load_batches(trainer)
            stage = "its first batch"
            if has_token_loss(trainer, loaded[0]):
                report = check_token_loss(trainer, collate, loaded, detector, hasty)
            else:
                report = check_whole_step(trainer, loaded, detector, hasty)
        except Exception as error:  # the trainer's own code
            evidence = f"This {type(trainer).__name__} cannot be checked, because {stage} fails. {in_words(error)}"
            report = Report(findings=[finding("cannot_run", evidence)], environment=environment(trainer.model))
            report.add(attempt(lambda: list(DatasetSample(trainer).faults())) or [])  # which may be why it fails
    report.environment["trainer"] = type(trainer).__name__
    return report.concluded()


def _uneven_ranks(trainer: Any) -> Iterator[Finding]:
    accelerator = trainer.accelerator
    if accelerator.num_processes == 1:
        return
    own = -1
    with suppress(Exception):  # a stream has no length, and the check itself reports a loader that fails
        own = len(stand_in_for(trainer).get_train_dataloader())
    batches = accelerator.gather(torch.tensor([own], device=trainer.args.device)).tolist()
    if len(set(batches)) > 1:
        yield finding("uneven_ranks", f"Batches per process: {batches}.")
