"""Judging a plain PyTorch loop by its first step.

Its call of the model can be made again, on other batches too. Its loss is code that we cannot call, so unless the model
computes it, it is judged by the one value that reached the backward pass.
"""

import copy
import gc
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from ..batch import Batch
from ..detector.catalogue import finding
from ..detector.conclusion import Evidence
from ..detector.data.collated import with_additions
from ..detector.data.locate import locate
from ..detector.data.rows import Case, Reader, extra_inputs, is_tokenised, rows_of_batch
from ..detector.data.sample import SAMPLE, Sample
from ..detector.data.targets import BatchTargets
from ..detector.examination import Detector, Progress
from ..detector.jobs.calls import Call, check_padding, examine_calls, recording
from ..detector.jobs.dataset import probes_of
from ..detector.report import Report
from ..detector.results import Result
from ..detector.running.observe import logits_of, observe
from ..detector.running.subject import Subject
from ..devices import autocast, autocast_dtype
from ..errors import PackingError
from ..models import sharding
from ..models.anatomy import model_inside
from ..models.properties import input_device
from ..models.trees import tensors
from ..models.vocabulary import Vocabulary
from ..reference import Answer, judge_number
from ..training.loader import IN_THIS_PROCESS, LoadedBatch, on_all_shards

_WRONG_TARGETS = ("double_shift", "no_shift", "prompt_mask_lost", "given")
_STEP_TARGETS = "num_items_in_batch"
_MOST_MICRO_BATCHES = 1024


@dataclass(frozen=True)
class Seen:
    model: Any
    call: Call
    autocast: Callable[[], Any]


@dataclass(frozen=True)
class Drawn:
    loader: DataLoader
    collate: Callable[[Any], Any]
    loaded: LoadedBatch


@contextmanager
def watching(module: nn.Module, steps: MutableSequence[Seen]) -> Iterator[None]:
    model, calls = model_inside(sharding.beneath_wrappers(module)), list[Call]()
    device = input_device(model)
    same_autocast = partial(autocast, device, autocast_dtype(device))
    with recording(model, calls):
        yield
    steps.extend(Seen(model, call, same_autocast) for call in calls)


def watch_loader(loader: DataLoader, drawn: MutableSequence[Drawn]) -> None:
    collate = getattr(loader.collate_fn, "unwatched", loader.collate_fn)

    def record(rows: Any) -> Any:
        loaded = LoadedBatch.of(collate, rows)
        drawn.append(Drawn(loader, collate, replace(loaded, batch=copy.copy(loaded.batch))))
        return loaded.batch

    vars(record)["unwatched"] = collate
    vars(loader).update(collate_fn=record, **IN_THIS_PROCESS)


def check_loop(
    steps: list[Seen],
    loss: Tensor,
    drawn: list[Drawn],
    max_length: int | None,
    eos_ends_example: bool | None,
    on_progress: Progress,
) -> Report:
    trained = [each for each in steps if any(t.requires_grad for t in tensors(each.call.output).values())] or steps
    model, autocast = trained[-1].model, trained[-1].autocast
    calls = [each.call for each in trained if each.model is model]
    source = next((each for each in reversed(drawn) if _fed(each, calls[-1])), None)
    vocabulary = Vocabulary(model, getattr(source and source.collate, "tokenizer", None) or _the_only_tokenizer())
    examine, logits = Detector(max_length, on_progress).examine, logits_of(calls[-1].output)
    # The graph of the real step is judged first, and then freed.
    if len(calls) == 1 and logits is not None and logits.ndim == 3 and logits.shape[-1] >= vocabulary.size:
        evidence = _examine_next_tokens(
            Seen(model, calls[0], autocast), loss, source, vocabulary, eos_ends_example, examine
        )
    else:
        padding = check_padding(calls, loss)
        inputs = on_all_shards(model, [replace(call, output=None, hidden=None) for call in calls])
        evidence = examine_calls(model, inputs, vocabulary, examine, autocast)
        evidence.results.append(padding)
    return evidence.report(trainer="a plain loop")


def _the_only_tokenizer() -> Any:
    """A loop hands its tokenizer to nothing that is watched. If the process has just one, it is the job's."""
    found = [each for each in gc.get_objects() if issubclass(type(each), transformers.PreTrainedTokenizerBase)]
    return found[0] if len(found) == 1 else None


def _examine_next_tokens(
    seen: Seen,
    loss: Tensor,
    source: Drawn | None,
    vocabulary: Vocabulary,
    eos_ends_example: bool | None,
    examine: Callable[..., Evidence],
) -> Evidence:
    model, call = seen.model, seen.call
    names = _origins(call, source.loaded.batch) if source else {}
    can_collate = all(name in names for name, value in call.inputs.items() if torch.is_tensor(value))

    def collate(rows: list[Any]) -> Batch:
        if source is None or not can_collate:
            raise PackingError("the loop changes its batch on the way to the model")
        batch = _by_name(source.collate(rows))
        return {**call.inputs, **{name: batch[origin] for name, origin in names.items()}}

    def step(batch: Batch, backward: Callable[[Any], None]) -> None:
        if batch.get(_STEP_TARGETS) is not None and _STEP_TARGETS not in names:
            batch = {**batch, _STEP_TARGETS: 1}  # the loop counted other batches too, so the sum is what to judge
        with seen.autocast():
            output = call.replay(model, batch)
        backward(output)

    subject, reader = Subject(model, collate, step, vocabulary), Reader(extra_inputs(model))
    has_rows = source is not None and bool(source.loaded.rows) and all(map(is_tokenised, source.loaded.rows))
    if source and has_rows:
        rows, first_rows = source.loaded.rows, _first_rows(source)
    else:
        rows = first_rows = rows_of_batch({**call.inputs, "labels": _labels(call, source)}, reader.inputs)
    sample = Sample(on_all_shards(model, first_rows), vocabulary, reader, eos_ends_example)
    own_rows, _ = with_additions(subject, list(map(sample.reader.read, rows)))
    real_loss = _check_real_loss(subject, call, loss, Case("", own_rows))
    call.output = call.hidden = None

    sample.has_labels |= not (has_rows and can_collate)  # then the collator cannot be asked for them
    loaded = on_all_shards(model, [LoadedBatch(rows, {name: _on_host(value) for name, value in call.inputs.items()})])
    evidence = examine(subject, probes_of(subject, sample, loaded, "the loop", has_rows and can_collate))
    evidence.results += [real_loss, sample.result(None) if has_rows else Result("", notes=sample.notes())]
    evidence.results = sample.asked(evidence.results)
    return evidence


def _check_real_loss(subject: Subject, call: Call, loss: Tensor, case: Case) -> Result:
    """It may be a mean or a sum, over this batch or over a whole step of several."""
    found, logits = float(loss.detach().sum()), logits_of(call.output)
    own = next((each for each in tensors(call.output).values() if each.ndim == 0), None)
    if own is not None and _is_a_share(found, float(own.detach()), own.dtype):
        return Result("")  # the model's own, which is judged with its calls
    placed = locate(call.inputs, case.examples)
    targets = BatchTargets(call.inputs, placed, case.examples)
    replay = replace(subject, step=lambda _, backward: backward(logits), is_wide=False)
    losses = observe(replay, call.inputs, placed.ids.size, targets=targets.readings).token_losses
    totals = {name: (own.mean(), own.sum()) for name, own in losses.items() if len(own)}
    if "wanted" not in totals:
        return Result("loss", [finding("no_targets", "The loop's first batch has none.")])

    mean, total = totals["wanted"]
    evidence = f"The loss is {found:.5g}; the mean cross-entropy of the same logits is {mean:.5g}."
    if _is_a_share(found, mean, loss.dtype) or judge_number(found, total, loss.dtype) is Answer.SAME:
        return Result("loss")
    for name in _WRONG_TARGETS:
        if name in totals and _is_a_share(found, totals[name][0], loss.dtype):
            return Result("loss", [finding("loss_differs" if name == "given" else name, evidence)])
    if any(_is_a_share(found, total / wrong, loss.dtype) for wrong in (placed.ids.size, case.tokens)):
        return Result("loss", [finding("loss_weighting", f"{evidence} It is divided by more than its targets.")])
    if not (padding := check_padding([call], loss)).passed:
        return padding
    how = "To have a loss of your own judged, pass the code that computes it to packing.check as forward."
    return Result("loss", [finding("unexplained", f"{evidence} {how}")])


def _is_a_share(found: float, whole: float, dtype: torch.dtype) -> bool:
    """Whether it is `whole`, or that divided by a number of micro-batches."""
    parts = round(whole / found) if found else 0
    return 0 < parts <= _MOST_MICRO_BATCHES and judge_number(found * parts, whole, dtype) is Answer.SAME


def _by_name(batch: Any) -> Mapping[Any, Any]:
    return (
        batch if isinstance(batch, Mapping) else dict(enumerate(batch if isinstance(batch, list | tuple) else [batch]))
    )


def _origins(call: Call, batch: Any) -> dict[str, Any]:
    """For each input of the call, the entry of the loader's batch that it is. One of the same name goes first."""
    origins, entries = dict[str, Any](), _by_name(batch)
    for name, value in call.inputs.items():
        if not torch.is_tensor(value):
            origins |= {name: name} if name in entries else {}
            continue
        equal = [key for key, own in entries.items() if torch.is_tensor(own) and torch.equal(own.cpu(), value.cpu())]
        origins |= {name: name if name in equal else equal[0]} if equal else {}
    return origins


def _fed(drawn: Drawn, call: Call) -> bool:
    """Whether the call's tokens are this batch's, perhaps without the last of each row."""
    ids = call.inputs["input_ids"].cpu()
    tables = (own.cpu() for own in tensors(drawn.loaded.batch).values() if own.ndim == 2)
    return any(torch.equal(own[:, : ids.shape[1]], ids) for own in tables)


def _labels(call: Call, source: Drawn | None) -> Tensor | None:
    """Where no row says what to train on: the call's labels, or the second of a pair of inputs and targets."""
    named = [value for name, value in call.inputs.items() if name in ("labels", "shift_labels", "targets", "y")]
    entries = _by_name(source.loaded.batch) if source else {}
    candidates = [*named, *(entries.get(key) for key in ("labels", 1))]
    return next((each for each in candidates if getattr(each, "shape", None) == call.inputs["input_ids"].shape), None)


def _first_rows(source: Drawn) -> list[Any]:
    dataset: Any = source.loader.dataset
    if isinstance(dataset, IterableDataset):
        return source.loaded.rows
    return [dataset[index] for index in islice(range(len(dataset)), SAMPLE)]


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if torch.is_tensor(value) else value
