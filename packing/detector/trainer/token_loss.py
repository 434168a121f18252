"""A trainer whose loss is a mean over target tokens, as in SFT: probes and real batches go through its own step."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...segments import IGNORE
from ...training import EqualExampleWeight
from ..cases import Case, Example, batch_rows, examples_in_row, extra_inputs
from ..causes.catalogue import finding
from ..causes.repair import attempt
from ..experiments.labels import Targets
from ..locate import locate
from ..probes import Probes
from ..report import Finding, Report
from ..subject import Subject
from ..verdict import Detector, comparable, could_not_run
from .loader import LoadedBatch
from .rows import DatasetSample, is_tokenised
from .stand_in import training_step_of

_MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "pixel_values", "input_features"}
_MEDIA_INPUTS = ("pixel", "image", "video", "audio", "input_features", "input_values")


def has_token_loss(trainer: Any, first: LoadedBatch) -> bool:
    if trainer.model.get_output_embeddings() is None or not isinstance(first.batch, Mapping):
        return False
    if first.rows and is_tokenised(first.rows[0]):
        return True
    ids, labels = first.batch.get("input_ids"), first.batch.get("labels")
    return torch.is_tensor(ids) and torch.is_tensor(labels) and ids.shape == labels.shape


def check_token_loss(
    trainer: Any, collate: Callable, loaded: list[LoadedBatch], detector: Detector, hasty: bool
) -> Report:
    model = trainer.model
    rows, notes = DatasetSample(trainer), list[str]()
    subject = Subject(
        model,
        lambda examples: collate(copy.deepcopy(rows.holding(examples))),
        training_step_of(trainer, notes.append),
        eos=rows.eos,
        capacity=rows.capacity,
        equal_examples=isinstance(trainer, EqualExampleWeight),
        prompts=rows.has_labels,
        scales_loss=True,
    )
    if not _takes_probes(subject, rows):
        subject = replace(subject, takes_probes=False)
        notes.append("The collator needs more than token ids and labels, so only real batches were run, and no probes.")
    real = [
        Case(f"batch {number} of the trainer's loader", _examples(subject, collate, rows, each), each.batch, real=True)
        for number, each in enumerate(loaded, 1)
    ]
    report = detector.check(subject, real, hasty=hasty)
    try:
        report.add([*rows.faults(), *_lost_media(model, loaded), *_accumulation_faults(trainer, subject, real[0])])
    except Exception as error:  # the trainer's own code
        report.add([could_not_run(error)])
    for note in [*notes, *rows.notes()]:
        report.note(note)
    return report


def _takes_probes(subject: Subject, rows: DatasetSample) -> bool:
    if not rows.rows:
        return False
    probes = Probes(subject.model, subject.eos, subject.prompts, subject.capacity).short.examples
    batch = attempt(lambda: subject.batch(probes))
    if batch is None or rows.has_labels:
        return batch is not None
    # Without labels in the dataset, the collator may find the answers by a template that probes do not have.
    given = attempt(lambda: Targets(batch, locate(batch, probes), probes).given)
    return given is None or bool((given != IGNORE).any())


def _examples(subject: Subject, collate: Callable, rows: DatasetSample, loaded: LoadedBatch) -> list[Example]:
    """The examples of a real batch. What a row does not say, the collator says when it is given that row alone."""
    inputs = extra_inputs(subject.model)

    def examples_in(batch: Any) -> list[Example]:
        return [example for row in batch_rows(batch, inputs) for example in examples_in_row(row, inputs)]

    if not loaded.rows:
        return examples_in(loaded.batch)
    examples = []
    for row in loaded.rows:
        if is_tokenised(row):
            own = rows.examples(row)
            if not rows.has_labels and len(own) == 1:
                own = [_labelled_by_collator(subject, own[0])]
        else:
            own = examples_in(collate([copy.deepcopy(row)]))
            own = [replace(own[0], row=row)] if len(own) == 1 else own
        examples += own
    return examples


def _labelled_by_collator(subject: Subject, example: Example) -> Example:
    """It may mask a prompt. But the EOS that ends an answer stays a target, and padding is no part of an answer."""
    batch = subject.batch([example])
    found = locate(batch, [example])
    given, places = Targets(batch, found, [example]).given, found.places[0]
    if given is None or (places < 0).any():
        return example
    is_target = np.append(False, given[places[:-1]] != IGNORE)
    is_target[1:] |= (np.array(example.ids[1:]) == subject.eos) & is_target[:-1]
    return replace(example, labels=tuple(np.where(is_target, example.ids, IGNORE).tolist()))


def _lost_media(model: Any, loaded: list[LoadedBatch]) -> Iterator[Finding]:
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


def _accumulation_faults(trainer: Any, subject: Subject, real: Case) -> Iterator[Finding]:
    """Each micro-batch's weight is its loss within a step of two, over its loss as a step of its own."""
    if trainer.args.gradient_accumulation_steps == 1:
        return
    if subject.takes_probes:
        examples = Probes(subject.model, subject.eos, subject.prompts).make([4, 15, 16])
    else:
        examples = sorted((example for example in real.examples if example.targets), key=lambda each: each.targets)
    groups = [examples[:1], examples[1:] or examples * 2]

    def losses(groups: list[list[Example]]) -> np.ndarray:
        batches = (subject.batch(group) for group in groups)
        samples, items = trainer.get_batch_samples(batches, len(groups), trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(samples)
        with trainer.accelerator.autocast():
            return np.array([float(trainer.training_step(subject.model, batch, items)) for batch in samples])

    with comparable(subject.model), torch.enable_grad():
        weights = losses(groups) / np.concatenate([losses([group]) for group in groups])
    examples_each = np.array([len(group) for group in groups])
    targets_each = np.array([sum(example.targets for example in group) for group in groups])
    sizes, other_sizes = (examples_each, targets_each) if subject.equal_examples else (targets_each, examples_each)
    right = sizes / sizes.sum()
    # The nearest way explains the weights: right, equal, not divided, halved, doubled, or by the other count.
    ways = [right, np.full(2, 0.5), np.ones(2), right / 2, right * 2, other_sizes / other_sizes.sum()]
    if np.argmin([np.abs(weights - way).sum() for way in ways]) != 0:
        unit = "examples" if subject.equal_examples else "targets"
        yield finding(
            "accumulation",
            f"Micro-batches of {sizes[0]} and {sizes[1]} {unit} got the weights "
            f"{weights[0]:.2f} and {weights[1]:.2f}, not {right[0]:.2f} and {right[1]:.2f}.",
        )
