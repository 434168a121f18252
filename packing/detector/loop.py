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

from ..core.batch import Batch
from ..core.errors import PackingError
from ..models import sharding
from ..models.anatomy import Vocabulary, model_inside
from ..models.devices import autocast, autocast_dtype, input_device
from ..models.tensors import tensors
from .calls import RecordedCall, check_padding, examine_calls, recording
from .examination import Detector, Evidence, Progress
from .findings import Result
from .job import IN_THIS_PROCESS, Job, LoadedBatch, on_all_shards, probes_of, with_additions
from .locate import BatchTargets, locate
from .loss import check_loss_value
from .observe import logits_of, observe
from .report import Report
from .rows import SAMPLE_SIZE, Case, DatasetSample, RowReader, extra_inputs, is_tokenised, rows_of_batch

_STEP_TARGETS = "num_items_in_batch"


@dataclass(frozen=True)
class WatchedCall:
    model: Any
    call: RecordedCall
    autocast: Callable[[], Any]


@dataclass(frozen=True)
class DrawnBatch:
    loader: DataLoader
    collate: Callable[[Any], Any]
    loaded: LoadedBatch


@contextmanager
def watching(module: nn.Module, steps: MutableSequence[WatchedCall]) -> Iterator[None]:
    model, calls = model_inside(sharding.beneath_wrappers(module)), list[RecordedCall]()
    device = input_device(model)
    same_autocast = partial(autocast, device, autocast_dtype(device))
    with recording(model, calls):
        yield
    steps.extend(WatchedCall(model, call, same_autocast) for call in calls)


def watch_loader(loader: DataLoader, drawn: MutableSequence[DrawnBatch]) -> None:
    collate = getattr(loader.collate_fn, "unwatched", loader.collate_fn)

    def record(rows: Any) -> Any:
        loaded = LoadedBatch.of(collate, rows)
        drawn.append(DrawnBatch(loader, collate, replace(loaded, batch=copy.copy(loaded.batch))))
        return loaded.batch

    vars(record)["unwatched"] = collate
    vars(loader).update(collate_fn=record, **IN_THIS_PROCESS)


def check_loop(
    steps: list[WatchedCall],
    loss: Tensor,
    drawn: list[DrawnBatch],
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
            WatchedCall(model, calls[0], autocast), loss, source, vocabulary, eos_ends_example, examine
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
    seen: WatchedCall,
    loss: Tensor,
    source: DrawnBatch | None,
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

    job, reader = Job(model, collate, step, vocabulary), RowReader(extra_inputs(model))
    has_rows = source is not None and bool(source.loaded.rows) and all(map(is_tokenised, source.loaded.rows))
    if source and has_rows:
        rows, first_rows = source.loaded.rows, _first_rows(source)
    else:
        rows = first_rows = rows_of_batch({**call.inputs, "labels": _labels(call, source)}, reader.inputs)
    sample = DatasetSample(on_all_shards(model, first_rows), vocabulary, reader, eos_ends_example)
    own_rows, _ = with_additions(job, list(map(sample.reader.read, rows)))
    real_loss = _check_real_loss(job, call, loss, Case("", own_rows))
    call.output = call.hidden = None

    sample.has_labels |= not (has_rows and can_collate)  # then the collator cannot be asked for them
    loaded = on_all_shards(model, [LoadedBatch(rows, {name: _on_host(value) for name, value in call.inputs.items()})])
    evidence = examine(job, probes_of(job, sample, loaded, "the loop", has_rows and can_collate))
    evidence.results += [real_loss, sample.result(None) if has_rows else Result("", notes=sample.notes())]
    evidence.results = sample.with_eos_question(evidence.results)
    return evidence


def _check_real_loss(job: Job, call: RecordedCall, loss: Tensor, case: Case) -> Result:
    """The loss that reached the loop's backward pass, against the logits of the same call."""
    found = locate(call.inputs, case.examples)
    readings = BatchTargets(call.inputs, found, case.examples).readings
    replay = replace(job, step=lambda _, backward: backward(logits_of(call.output)), upcast=False)
    run = replace(observe(replay, call.inputs, found.ids.size, targets=readings), loss=loss.detach().sum())
    own_loss = next((each.detach() for each in tensors(call.output).values() if each.ndim == 0), None)
    result = check_loss_value(run, own_loss, wrong_divisors=(found.ids.size, case.tokens))
    is_unexplained = any(each.code == "unexplained" for each in result.findings)
    return padding if is_unexplained and not (padding := check_padding([call], loss)).passed else result


def _by_name(batch: Any) -> Mapping[Any, Any]:
    return (
        batch if isinstance(batch, Mapping) else dict(enumerate(batch if isinstance(batch, list | tuple) else [batch]))
    )


def _origins(call: RecordedCall, batch: Any) -> dict[str, Any]:
    """For each input of the call, the entry of the loader's batch that it is. One of the same name goes first."""
    origins, entries = dict[str, Any](), _by_name(batch)
    for name, value in call.inputs.items():
        if not torch.is_tensor(value):
            origins |= {name: name} if name in entries else {}
            continue
        equal = [key for key, own in entries.items() if torch.is_tensor(own) and torch.equal(own.cpu(), value.cpu())]
        origins |= {name: name if name in equal else equal[0]} if equal else {}
    return origins


def _fed(drawn: DrawnBatch, call: RecordedCall) -> bool:
    """Whether the call's tokens are this batch's, perhaps without the last of each row."""
    ids = call.inputs["input_ids"].cpu()
    tables = (own.cpu() for own in tensors(drawn.loaded.batch).values() if own.ndim == 2)
    return any(torch.equal(own[:, : ids.shape[1]], ids) for own in tables)


def _labels(call: RecordedCall, source: DrawnBatch | None) -> Tensor | None:
    """Where no row says what to train on: the call's labels, or the second of a pair of inputs and targets."""
    named = [value for name, value in call.inputs.items() if name in ("labels", "shift_labels", "targets", "y")]
    entries = _by_name(source.loaded.batch) if source else {}
    candidates = [*named, *(entries.get(key) for key in ("labels", 1))]
    return next((each for each in candidates if getattr(each, "shape", None) == call.inputs["input_ids"].shape), None)


def _first_rows(source: DrawnBatch) -> list[Any]:
    dataset: Any = source.loader.dataset
    if isinstance(dataset, IterableDataset):
        return source.loaded.rows
    return [dataset[index] for index in islice(range(len(dataset)), SAMPLE_SIZE)]


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if torch.is_tensor(value) else value
