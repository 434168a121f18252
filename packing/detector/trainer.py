"""`check_trainer`: a Trainer as the job under test."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import nn

from ..core.batch import Batch
from ..core.errors import PackingError
from ..models import internals
from ..models.anatomy import Vocabulary, head_of, is_plain, model_inside, outermost_text_models
from ..models.experiments import experiment
from ..reference import is_same_number
from ..steps.losses import EqualExampleWeight
from ..steps.trainer import savings_of
from .calls import RecordedCall, check_boundaries, check_padding, examine_calls, recording
from .examination import Detector, Evidence, Progress
from .findings import Finding, Result, attempt, could_not_run, finding
from .fixes import Fix, fixes_for_trainer, with_fix
from .job import Job, LoadedBatch, probes_of, with_additions
from .locate import BatchTargets, locate
from .observe import observe
from .report import Report
from .rows import Case, DatasetRow, DatasetSample, extra_inputs, is_tokenised
from .stand_in import as_in_training, compute_loss_of, load_batches, sample_of, stand_in_for, training_step_of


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

    def check_with(fix: Fix) -> Report:
        stand_in = stand_in_for(trainer)
        for edit in fix:
            edit.apply(stand_in)
        with as_in_training(stand_in, model):
            evidence = _examine(stand_in, model, partial(detector.examine, stop_early=bool(fix)), eos_ends_example)
            evidence.results.append(ranks)
            if savings_of(trainer) and trainer.args.gradient_accumulation_steps > 1:
                evidence.unreached.append("passes that join micro-batches, which autopack checks by itself in training")
            return evidence.report(trainer=type(trainer).__name__)

    report = check_with([])
    if not (report.is_faulty and ranks.passed):
        return report
    return with_fix(report, trainer.model, fixes_for_trainer(report, trainer), check_with, detector.on_progress)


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
    sample: DatasetSample,
    examine: Callable[..., Evidence],
) -> Evidence:
    notes: list[str] = []
    longest_row = getattr(trainer.args, "max_length", None) if internals.trl_prepared_its_dataset(trainer) else None
    step, vocabulary = training_step_of(trainer, notes.append), Vocabulary(model, trainer.processing_class)
    job = Job(model, collate, step, vocabulary, longest_row, isinstance(trainer, EqualExampleWeight))
    probes = probes_of(job, sample, loaded, "the trainer's loader")
    evidence = examine(job, probes)
    evidence.results += [sample.result(longest_row), Result("dataset", list(lost_media(model, loaded)), notes)]
    try:
        rows = [row for case in probes.required for row in case.rows] if loaded[0].rows else []
        evidence.results.append(check_accumulation(trainer, job, rows, evidence.loss_scale))
    except Exception as error:  # the trainer's own code
        evidence.results.append(could_not_run("accumulation", error))
    evidence.results = sample.with_eos_question(evidence.results)
    return evidence


def _examine_calls(trainer: Any, model: Any, loaded: list[LoadedBatch], examine: Callable[..., Evidence]) -> Evidence:
    calls: dict[Any, list[RecordedCall]] = {model: []}
    names = {}
    for name, value in vars(trainer).items():  # a reference or a teacher
        if isinstance(value, nn.Module) and outermost_text_models(value) and model_inside(value) not in calls:
            calls[model_inside(value)], names[model_inside(value)] = [], name

    results = []
    for each in loaded:
        batch = internals.trainer_inputs(trainer, each.batch)
        before = len(calls[model])
        with experiment(model), torch.enable_grad(), ExitStack() as stack:
            for owner, own in calls.items():
                stack.enter_context(recording(owner, own))
            compute_loss_of(trainer)(batch, lambda loss: results.append(check_padding(calls[model][before:], loss)))  # noqa: B023
        for call in (call for own in calls.values() for call in own):
            call.output = call.hidden = None
        if "advantages" in batch:
            break  # each further batch would be generated, or would be this one again
    if not calls[model]:
        raise PackingError("The trainer's compute_loss never calls its model on input_ids, so nothing can be compared.")

    def of(owner: Any, own: list[RecordedCall]) -> Evidence:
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


def check_accumulation(trainer: Any, job: Job, rows: list[DatasetRow], scale: str | None) -> Result:
    """`scale` says whether the loss of one batch is a "mean" or a "sum"."""

    def size(row: DatasetRow) -> int:
        return sum(bool(each.targets) if job.equal_examples else each.targets for each in row.examples)

    accumulation = trainer.args.gradient_accumulation_steps
    rows = sorted(filter(size, with_additions(job, rows)[0]), key=size)
    if accumulation == 1 or not rows or scale is None:
        return Result("")
    # Two micro-batches that are as unlike as the job's can be.
    groups = [rows[:1], rows[-1:] * min(trainer.args.per_device_train_batch_size, 2)]
    batches = [job.batch(group) for group in groups]

    def losses(group: list[DatasetRow], batch: Batch) -> tuple[float, float, float]:
        """Its loss within the step of two, its loss as a step of its own, and its mean cross-entropy."""
        examples = Case("", group).examples
        found = locate(batch, examples)
        targets = {"wanted": BatchTargets(batch, found, examples).wanted}
        steps = (training_step_of(trainer, lambda _: None, others) for others in (batches, [batch]))
        within, alone = (observe(replace(job, step=step), batch, found.ids.size, targets=targets) for step in steps)
        return float(within.loss or 0), float(alone.loss or 0), float(np.mean(alone.token_losses.get("wanted", np.nan)))

    with experiment(job.model):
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
    unit = "examples" if job.equal_examples else "targets"
    evidence = (
        f"Micro-batches of {sizes[0]} and {sizes[1]} {unit} got the weights "
        f"{weights[0]:.3g} and {weights[1]:.3g}, not {right[0]:.3g} and {right[1]:.3g}."
    )
    return Result("accumulation", [finding("accumulation", evidence)])


def _are_same(found: NDArray, wanted: NDArray) -> bool:
    return all(is_same_number(*pair, torch.float32) for pair in zip(found, wanted, strict=True))


_MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "pixel_values", "input_features"}
_MEDIA_INPUTS = ("pixel", "image", "video", "audio", "input_features", "input_values")


def lost_media(model: Any, loaded: list[LoadedBatch]) -> Iterator[Finding]:
    """Images that are still files or pictures in the dataset cannot be run alone, but a batch without them shows."""
    if not any(word in name for name in extra_inputs(model) for word in _MEDIA_INPUTS):
        return  # a text model has no use for them
    for each in loaded:
        held = {name for row in each.rows if isinstance(row, Mapping) for name in row if _is_filled(row[name])}
        for name in sorted(held & _MEDIA_COLUMNS):
            if not any(word in key for key in each.batch for word in _MEDIA_INPUTS):
                yield finding("inputs_lost", f"The rows have {name}, and the batch only {', '.join(each.batch)}.")


def _is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, list | str) and len(value) == 0)
