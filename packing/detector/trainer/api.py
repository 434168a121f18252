"""`check_trainer`: the probes go the way of the trainer's own data, and into its own `compute_loss`."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint

from ...batch import Batch, collate
from ...errors import PackingError, brief
from ...models.state import set_training, undisturbed, without_dropout
from ...segments import IGNORE
from ...training import EqualExampleWeight
from ..api import Progress, require_language_model
from ..causes.catalogue import finding
from ..fixes import MODEL_FAULTS, Fix, add_fix
from ..probes import Probe, Probes
from ..report import Finding, Report, worst
from ..subject import Subject
from ..verdict import Examiner
from .rows import Rows

_ISOLATE = "packing.isolate(trainer.model)"
_COLLATE = "trainer.data_collator = packing.collate"
_OWN_LOSS = "trainer.compute_loss = functools.partial(transformers.Trainer.compute_loss, trainer)\n"
_OWN_LOSS += "trainer.model_accepts_loss_kwargs = True"
_NO_ACCUMULATION = "trainer.args.gradient_accumulation_steps = 1  # and raise the batch size to match"


def check_trainer(trainer: Any, *, max_length: int | None = None, on_progress: Progress | None = None) -> Report:
    """Check a transformers `Trainer` or TRL `SFTTrainer` as it would train. With several processes, call it in all.

    Beyond what `check` does, it reads the first rows of the dataset, and checks the loss's weighting under
    gradient accumulation. The trainer and its model are left as they were found.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise PackingError(f"Expected a transformers Trainer; got {type(trainer).__name__}. For a loop, use check.")
    require_language_model(trainer.model)
    examiner = Examiner(max_length, on_progress or (lambda _: None))

    def examine(changed: Callable[[Any], None] = lambda _: None, hasty: bool = False) -> Report:
        stand_in = _stand_in(trainer)
        changed(stand_in)
        return _examine(stand_in, examiner, hasty)

    report = examine()
    fixes = _fixes(trainer, {found.code for found in report.findings}, partial(examine, hasty=True))
    add_fix(report, trainer.model, fixes, examiner.on_progress)
    return report


def _stand_in(trainer: Any) -> Any:
    """A copy that may count tokens and log metrics, and whose training step stops short of the backward pass."""
    stand_in = copy.copy(trainer)
    stand_in.args, stand_in.accelerator = copy.copy(trainer.args), copy.copy(trainer.accelerator)
    stand_in.accelerator.backward = lambda *_, **__: None
    stand_in.accelerator._dataloaders, stand_in.optimizer = [], None
    if hasattr(trainer, "_metrics"):
        stand_in._metrics = copy.deepcopy(trainer._metrics)
    return stand_in


def _examine(trainer: Any, examiner: Examiner, hasty: bool) -> Report:
    model = trainer.model
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    eos = Probes(model, getattr(tokenizer, "eos_token_id", None)).eos

    def forward(_: Any, batch: Batch) -> Any:
        with trainer.accelerator.autocast(), trainer.compute_loss_context_manager():
            return trainer.compute_loss(model, batch)

    with undisturbed(model), _as_in_training(trainer):
        rows = Rows(trainer.train_dataset, eos)
        collator = trainer._get_collator_with_removed_columns(trainer.data_collator)
        by_trl = getattr(trainer.args, "packing", False) and not getattr(trainer, "_skip_prepare_dataset", False)
        several = trainer.args.per_device_train_batch_size > 1
        to_rows = partial(_packed_by_trl, trainer) if by_trl else partial(rows.like, several=several)
        longest = getattr(trainer.args, "max_length", None) if hasattr(trainer, "_prepare_dataset") else None
        subject = Subject(model, lambda probes: collator(to_rows(probes)), forward, eos, longest)
        subject = replace(
            subject, equal_examples=isinstance(trainer, EqualExampleWeight), prompts=rows.can_mask_prompts
        )
        report = examiner.examine(subject, hasty=hasty)
        report.environment["trainer"] = type(trainer).__name__
        try:
            more = [*rows.audit(longest, report.notes), *_audit_ranks(trainer), *_audit_accumulation(trainer, subject)]
        except Exception as error:  # the trainer's own code
            more = [finding("cannot_run", brief(error) + ".")]
    report.findings += [found for found in more if found.code not in {known.code for known in report.findings}]
    report.verdict = worst({found.verdict for found in report.findings})
    return report


@contextmanager
def _as_in_training(trainer: Any) -> Iterator[None]:
    """Train mode, and the checkpointing that `train()` would switch on, which also switches the cache off."""
    set_training(trainer.model, True)
    wanted = trainer.args.gradient_checkpointing
    layers = [m for m in trainer.model.modules() if wanted and getattr(m, "gradient_checkpointing", None) is False]
    before = [dict(vars(layer)) for layer in layers]
    added = {"gradient_checkpointing": True, "_gradient_checkpointing_func": partial(checkpoint, use_reentrant=False)}
    for layer in layers:
        vars(layer).update(added)
    try:
        yield
    finally:
        for layer, attributes in zip(layers, before, strict=True):
            for name in added:
                vars(layer).pop(name)
            vars(layer).update({name: attributes[name] for name in added if name in attributes})


def _packed_by_trl(trainer: Any, probes: list[Probe]) -> list[Any]:
    import datasets

    shown = not datasets.utils.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        dataset = datasets.Dataset.from_list(probes)
        return list(trainer._prepare_dataset(dataset, trainer.processing_class, trainer.args, True, None, "probe"))
    finally:
        if shown:
            datasets.enable_progress_bars()


def _audit_ranks(trainer: Any) -> Iterator[Finding]:
    if trainer.accelerator.num_processes > 1 and hasattr(trainer.train_dataset, "__len__"):
        own = torch.tensor([len(trainer.get_train_dataloader())], device=trainer.args.device)
        if len(set(batches := trainer.accelerator.gather(own).tolist())) > 1:
            yield finding("uneven_ranks", f"Batches per process: {batches}.")


def _audit_accumulation(trainer: Any, subject: Subject) -> Iterator[Finding]:
    """Each micro-batch's weight is its loss within a step of two, over its loss as a step of its own."""
    if trainer.args.gradient_accumulation_steps == 1:
        return
    probes = Probes(subject.model, subject.eos, subject.prompts).make([4, 15, 16])
    groups = [probes[:1], probes[1:]]

    def losses(groups: list[list[Probe]]) -> list[float]:
        batches = (subject.batch(group) for group in groups)
        samples, items = trainer.get_batch_samples(batches, len(groups), trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(samples)
        with trainer.accelerator.autocast():
            return [float(trainer.training_step(subject.model, batch, items)) for batch in samples]

    with without_dropout(subject.model), torch.enable_grad():
        weights = [together / losses([group])[0] for together, group in zip(losses(groups), groups, strict=True)]
    sizes = [sum(label != IGNORE for probe in group for label in probe["labels"][1:]) for group in groups]
    sizes = [len(group) for group in groups] if subject.equal_examples else sizes
    if any(abs(weight - size / sum(sizes)) > 0.05 for weight, size in zip(weights, sizes, strict=True)):
        yield finding(
            "accumulation",
            f"Micro-batches of {sizes[0]} and {sizes[1]} targets got the weights "
            f"{weights[0]:.2f} and {weights[1]:.2f}, not {sizes[0] / sum(sizes):.2f} and {sizes[1] / sum(sizes):.2f}.",
        )


def _fixes(trainer: Any, codes: set[str], examine: Callable[[Callable[[Any], None]], Report]) -> Iterable[Fix]:
    steps: dict[str, Callable[[Any], None]] = {
        _ISOLATE: lambda _: None,
        _COLLATE: lambda t: setattr(t, "data_collator", collate),
        _OWN_LOSS: lambda t: vars(t).update(
            compute_loss=partial(transformers.Trainer.compute_loss, t), model_accepts_loss_kwargs=True
        ),
        _NO_ACCUMULATION: lambda t: setattr(t.args, "gradient_accumulation_steps", 1),
    }
    first: list[list[str]] = [[]] if codes == {"accumulation"} else [[_ISOLATE, _COLLATE]]
    if codes - {"accumulation"} and codes - {"accumulation"} <= MODEL_FAULTS:
        first.insert(0, [_ISOLATE])
    if getattr(trainer.args, "packing", False) and trainer.args.packing_strategy == "wrapped":
        strategy = 'args.packing_strategy = "bfd"  # before the trainer is built'
        steps[strategy] = _unwrap
        first = [[strategy], [strategy, _ISOLATE]]
    loss_faults = codes & {"accumulation", "double_shift", "no_shift", "loss_weighting"}
    last = [[_OWN_LOSS], [_NO_ACCUMULATION]] if "accumulation" in codes else [[], [_OWN_LOSS]] if loss_faults else [[]]
    for lines in (start + end for start in first for end in last):
        modules = [
            name for name in ("functools", "packing", "transformers") if any(f"{name}." in line for line in lines)
        ]
        code = "".join(f"import {name}\n" for name in modules) + "\n" * bool(modules) + "\n".join(lines)
        yield Fix(code, partial(examine, partial(_apply, [steps[line] for line in lines])), _ISOLATE in lines)


def _apply(steps: list[Callable[[Any], None]], trainer: Any) -> None:
    for step in steps:
        step(trainer)


def _unwrap(trainer: Any) -> None:
    trainer.args.packing_strategy, trainer.train_dataset = "bfd", None  # its rows would be made anew
