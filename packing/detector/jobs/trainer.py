"""`check_trainer`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from ...errors import PackingError
from ...models import internals
from ...models.anatomy import head_of, is_plain, model_inside
from ...models.parts import outermost_text_models
from ...models.vocabulary import Vocabulary
from ...training import EqualExampleWeight
from ...training.loader import LoadedBatch, load_batches
from ...training.stand_in import as_in_training, compute_loss_of, stand_in_for, training_step_of
from ...training.trainers import savings_of
from ..catalogue import finding
from ..causes.repair import attempt
from ..conclusion import Evidence
from ..data.rows import is_tokenised
from ..data.sample import Sample
from ..examination import Detector, Progress, comparable
from ..fixes import with_fix
from ..report import Report
from ..results import Result, could_not_run
from ..running.subject import Subject
from .accumulation import check_accumulation
from .calls import Call, check_boundaries, check_padding, examine_calls, recording
from .dataset import lost_media, probes_of, sample_of
from .fixes import Change, trainer_fixes


def check_trainer(
    trainer: Any,
    *,
    max_length: int | None = None,
    eos_ends_example: bool | None = None,
    on_progress: Progress | None = None,
) -> Report:
    """Check a transformers or TRL trainer as it would train. With several processes, call it in all.

    It runs the first batches of the trainer's own loader, and probes made from its rows, through the trainer's own
    step. It also reads the first rows of the dataset, and checks the loss's weighting under gradient accumulation.
    The trainer and its model are left as they were found.

    Args:
        max_length, on_progress: as for `check`.
        eos_ends_example: for rows that run on past an EOS and mark no boundary. True if they are joined examples, and
            False if they are conversations. Where the rows do not show which, the verdict is `inconclusive` without it.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise PackingError(f"Expected a transformers Trainer; got {type(trainer).__name__}. For a loop, use check.")
    model, detector = model_inside(trainer.model), Detector(max_length, on_progress or (lambda _: None))
    ranks = _check_ranks(trainer)

    def check(change: Change, stop_early: bool = True) -> Report:
        stand_in = stand_in_for(trainer)
        change(stand_in)
        with as_in_training(stand_in, model):
            evidence = _examine(stand_in, model, partial(detector.examine, stop_early=stop_early), eos_ends_example)
            evidence.results.append(ranks)
            if savings_of(trainer) and trainer.args.gradient_accumulation_steps > 1:
                evidence.unreached.append("passes that join micro-batches, which autopack checks by itself in training")
            return evidence.report(trainer=type(trainer).__name__)

    report = check(lambda _: None, stop_early=False)
    fixes = trainer_fixes(trainer, report, check)
    return with_fix(report, trainer.model, fixes, detector.on_progress) if ranks.passed else report


def _examine(trainer: Any, model: Any, examine: Callable[..., Evidence], eos_ends_example: bool | None) -> Evidence:
    stage = "its loader"
    try:
        collate, loaded = load_batches(trainer)
        stage = "its first batch"
        if _predicts_next_tokens(model, loaded[0]):
            return _examine_batches(trainer, model, collate, loaded, sample_of(trainer, eos_ends_example), examine)
        return _examine_calls(trainer, model, loaded, examine)
    except Exception as error:  # the trainer's own code
        failure = could_not_run(
            "run", error, f"This {type(trainer).__name__} cannot be checked, because {stage} fails."
        )
        dataset = attempt(lambda: sample_of(trainer, eos_ends_example).result(None))  # which may be why
        return Evidence(model, results=[failure, dataset or Result("")])


def _predicts_next_tokens(model: Any, first: LoadedBatch) -> bool:
    if not isinstance(first.batch, Mapping) or not (is_plain(model) or (head_of(model) and model.can_generate())):
        return False
    ids, labels = first.batch.get("input_ids"), first.batch.get("labels")
    if torch.is_tensor(ids) and torch.is_tensor(labels):
        return ids.shape == labels.shape
    return bool(first.rows) and is_tokenised(first.rows[0])


def _examine_batches(
    trainer: Any,
    model: Any,
    collate: Callable,
    loaded: list[LoadedBatch],
    sample: Sample,
    examine: Callable[..., Evidence],
) -> Evidence:
    notes: list[str] = []
    capacity = getattr(trainer.args, "max_length", None) if internals.trl_prepared_its_dataset(trainer) else None
    step, vocabulary = training_step_of(trainer, notes.append), Vocabulary(model, trainer.processing_class)
    subject = Subject(model, collate, step, vocabulary, capacity, isinstance(trainer, EqualExampleWeight))
    probes = probes_of(subject, sample, loaded, "the trainer's loader")
    evidence = examine(subject, probes)
    evidence.results += [sample.result(capacity), Result("dataset", list(lost_media(model, loaded)), notes)]
    try:
        rows = [row for case in probes.own for row in case.rows] if loaded[0].rows else []
        evidence.results.append(check_accumulation(trainer, subject, rows, evidence.loss_scale))
    except Exception as error:  # the trainer's own code
        evidence.results.append(could_not_run("accumulation", error))
    evidence.results = sample.asked(evidence.results)
    return evidence


def _examine_calls(trainer: Any, model: Any, loaded: list[LoadedBatch], examine: Callable[..., Evidence]) -> Evidence:
    calls: dict[Any, list[Call]] = {model: []}
    names = {}
    for name, value in vars(trainer).items():  # a reference or a teacher
        if isinstance(value, nn.Module) and outermost_text_models(value) and model_inside(value) not in calls:
            calls[model_inside(value)], names[model_inside(value)] = [], name

    results = []
    for each in loaded:
        batch = internals.trainer_inputs(trainer, each.batch)
        before = len(calls[model])
        with comparable(model), torch.enable_grad(), ExitStack() as stack:
            for owner, own in calls.items():
                stack.enter_context(recording(owner, own))
            compute_loss_of(trainer)(batch, lambda loss: results.append(check_padding(calls[model][before:], loss)))  # noqa: B023
        for call in (call for own in calls.values() for call in own):
            call.output = call.hidden = None
        if "advantages" in batch:
            break  # each further batch would be generated, or would be this one again
    if not calls[model]:
        raise PackingError("The trainer's compute_loss never calls its model on input_ids, so nothing can be compared.")

    def of(owner: Any, own: list[Call]) -> Evidence:
        vocabulary = Vocabulary(owner, trainer.processing_class)
        return examine_calls(owner, own, vocabulary, examine, trainer.accelerator.autocast)

    evidence = of(model, calls[model])
    evidence.results += [*results, check_boundaries(loaded, calls[model])]
    for owner, name in names.items():
        for result in of(owner, calls[owner][:1]).results if calls[owner] else []:
            whose = [
                replace(each, evidence=f"This is the trainer's {name}. {each.evidence}") for each in result.findings
            ]
            evidence.results += [replace(result, findings=whose)] if whose else []
    return evidence


def _check_ranks(trainer: Any) -> Result:
    accelerator, own = trainer.accelerator, -1
    if accelerator.num_processes == 1:
        return Result("")
    with suppress(Exception):  # a stream has no length, and the check itself reports a loader that fails
        own = len(stand_in_for(trainer).get_train_dataloader())
    batches = accelerator.gather(torch.tensor([own], device=trainer.args.device)).tolist()
    return Result(
        "ranks", [finding("uneven_ranks", f"Batches per process: {batches}.")] if len(set(batches)) > 1 else []
    )
