"""A trainer whose loss is no sum over examples, as in DPO, KTO, GRPO and reward modelling.

Such a loss has no value on one example. So the check has two parts. Every call that the trainer makes of its models
is recorded and checked like any batch. Then the trainer's own loss, and its gradient, are computed twice: as they
are, and with the model's body running each example alone.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...batch import BOUNDARY_NAMES, Batch, collate, pad
from ...errors import PackingError
from ...models import internals
from ...reference import Answer, judge_number
from ..cases import Case, Example, batch_rows, example_spans, examples_in_row, extra_inputs
from ..causes.catalogue import finding
from ..causes.training import explain_gradients
from ..experiments.alone import rounded
from ..experiments.gradients import GradientComparison, compare_gradients, gradient_of
from ..observe import Graph, body_of, observe
from ..overrides import isolation_off
from ..report import Finding, Report
from ..subject import Subject
from ..verdict import Detector, comparable, could_not_run
from .loader import LoadedBatch
from .stand_in import compute_loss_of


def check_whole_step(trainer: Any, loaded: list[LoadedBatch], detector: Detector, hasty: bool) -> Report:
    models = _models(trainer)
    calls: dict[str, list[Batch]] = {name: [] for name in models}
    subject = Subject(trainer.model, list, compute_loss_of(trainer))
    with ExitStack() as stack:
        for name, model in models.items():
            stack.enter_context(model.register_forward_pre_hook(partial(_record, calls[name]), with_kwargs=True))
        detector.on_progress("Running the trainer's own step")
        batches = _prepared(trainer, loaded)
        for batch in batches:
            observe(subject, batch, backward=lambda _: None)
    if not calls["model"]:
        raise PackingError("The trainer's compute_loss never calls its model on input_ids, so nothing can be compared.")

    report = _check_calls(trainer, trainer.model, calls["model"], detector, hasty)
    report.add(_hidden_boundaries(loaded, calls["model"], trainer.model))
    for name, model in models.items():
        if name != "model" and calls[name]:
            other = _check_calls(trainer, model, calls[name][:1], detector, hasty, takes_probes=False)
            report.add(
                replace(found, evidence=f"This is the trainer's {name}. {found.evidence}") for found in other.findings
            )
    if not report.findings:
        detector.on_progress("Computing the loss and its gradient with each example alone")
        try:
            with comparable(trainer.model):
                report.add(_step_faults(subject, list(models.values()), batches[0], report))
        except Exception as error:  # the trainer's own code
            report.add([could_not_run(error)])
    report.note("The loss is no mean over tokens, so it was compared with itself, computed from each example alone.")
    return report


def _models(trainer: Any) -> dict[str, Any]:
    """The trained model, and any reference or teacher."""
    found = {trainer.model: "model"}
    for name, value in vars(trainer).items():
        if isinstance(value, nn.Module) and hasattr(value, "get_input_embeddings") and name != "model_wrapped":
            found.setdefault(value, name)
    return {name: model for model, name in found.items()}


def _record(calls: list[Batch], _: nn.Module, args: tuple, kwargs: Batch) -> None:
    inputs = {"input_ids": args[0], **kwargs} if args else dict(kwargs)
    is_generating = inputs.get("past_key_values") is not None or inputs.get("use_cache") is True
    ids = inputs.get("input_ids")
    if torch.is_tensor(ids) and not is_generating and not any(torch.equal(ids, call["input_ids"]) for call in calls):
        calls.append(inputs)


def _prepared(trainer: Any, loaded: list[LoadedBatch]) -> list[Batch]:
    batches = []
    for each in loaded:
        batch = dict(internals.trainer_inputs(trainer, each.batch))
        advantages = batch.get("advantages")
        if torch.is_tensor(advantages) and not advantages.any():  # equal rewards give no gradient to compare
            batch["advantages"] = torch.linspace(-0.5, 1, advantages.numel()).view_as(advantages).to(advantages)
        batches.append(batch)
        if advantages is not None:
            break  # each further batch would be generated, or would be this one again
    return batches


def _check_calls(
    trainer: Any, model: Any, calls: list[Batch], detector: Detector, hasty: bool, takes_probes: bool = True
) -> Report:
    def step(batch: Batch, backward: Callable[[Any], None]) -> None:
        with trainer.accelerator.autocast():
            output = model(**batch)
        backward(output)

    real = [
        Case(f"call {number} of the trainer's step", _examples(model, call), call, real=True)
        for number, call in enumerate(calls, 1)
    ]
    has_extras = any(example.extras for example in real[0].examples)
    subject = Subject(
        model,
        partial(_like_call, calls[0]),
        step,
        capacity=getattr(trainer.args, "max_length", None),
        takes_probes=takes_probes and not has_extras,
        token_loss=False,
    )
    return detector.check(subject, real, hasty=hasty)


def _examples(model: Any, call: Batch) -> list[Example]:
    inputs = extra_inputs(model)
    rows = batch_rows({name: value for name, value in call.items() if name != "labels"}, inputs)
    return [example for row in rows for example in examples_in_row(row, inputs)]


def _like_call(call: Batch, examples: list[Example]) -> Batch:
    """These examples as the trainer would hand them to its model: padded on the same side, or in one row."""
    features = [example.feature() for example in examples]
    mask = call.get("attention_mask")
    if len(_spans(call)) > len(call["input_ids"]):
        tensors = collate(features)
    else:
        tensors = pad(features)
        tensors["position_ids"] = (tensors["attention_mask"].cumsum(1) - 1).clamp(min=0)
        if torch.is_tensor(mask) and not mask[:, 0].all():
            shifts = (tensors["attention_mask"] == 0).sum(1).tolist()
            for name in ("input_ids", "attention_mask", "labels", "position_ids"):
                tensors[name] = torch.stack([row.roll(shift) for row, shift in zip(tensors[name], shifts, strict=True)])
        tensors["input_ids"] = tensors["input_ids"].masked_fill(tensors["attention_mask"] == 0, _padding_token(call))
    options = {name: value for name, value in call.items() if not torch.is_tensor(value) and name != "logits_to_keep"}
    return {**options, **{name: value for name, value in tensors.items() if name in call and name != "use_cache"}}


def _padding_token(call: Batch) -> int:
    mask = call.get("attention_mask")
    padding = call["input_ids"][mask == 0] if torch.is_tensor(mask) else []
    return int(padding[0]) if len(padding) else 0


def _spans(inputs: Mapping[str, Any]) -> list[tuple[int, np.ndarray]]:
    """The row and the indices of each example in a call's inputs."""
    tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"][..., 0]
    marks = {name: inputs.get(name) for name in ("attention_mask", "position_ids", "cu_seq_lens_q")}
    rows = batch_rows({**marks, "input_ids": torch.zeros(tokens.shape[:2])}, set())
    columns = [{name: np.asarray(torch.as_tensor(value).cpu()) for name, value in row.items()} for row in rows]
    return [(index, span) for index, row in enumerate(columns) for span in example_spans(row)]


def _hidden_boundaries(loaded: list[LoadedBatch], calls: list[Batch], model: Any) -> Iterator[Finding]:
    """The calls are trusted to mark their examples, unless one is longer than any that the dataset's rows make."""
    longest = 0
    for row in (row for each in loaded for row in each.rows if isinstance(row, Mapping)):
        sizes = {name: len(value) for name, value in row.items() if name.endswith("_ids") and np.ndim(value) == 1}
        prompt = sum(size for name, size in sizes.items() if name.startswith("prompt"))
        answers = [size for name, size in sizes.items() if not name.startswith("prompt")]
        longest = max(longest, prompt + max(answers)) if answers else longest
    found = max(len(example) for call in calls for example in _examples(model, call))
    if longest and found > longest + 2:  # a collator may add a BOS and an EOS
        evidence = (
            f"The model is given {found:,} tokens with no boundary, and no example of these rows has more than "
            f"{longest:,}. Mark boundaries and padding with attention_mask or position_ids."
        )
        yield finding("blind", evidence)


def _step_faults(subject: Subject, models: list[Any], batch: Batch, report: Report) -> list[Finding]:
    def step_alone(batch: Batch, backward: Callable[[Any], None]) -> None:
        with ExitStack() as stack:
            for model in models:
                stack.enter_context(_examples_alone(model))
            subject.step(batch, backward)

    alone = replace(subject, step=step_alone)

    def loss_of(subject: Subject, rounding: int | None = None) -> Tensor:
        losses = []
        with rounded(rounding):
            observe(subject, batch, backward=lambda graph: losses.append(_loss(graph).detach()))
        return losses[0]

    found, wanted = loss_of(subject), loss_of(alone)
    compare = partial(judge_number, float(found), float(wanted), found.dtype)
    if compare() is Answer.DIFFERENT and compare([float(loss_of(alone, s)) for s in range(3)]) is Answer.DIFFERENT:
        return [finding("loss_differs", f"It is {float(found):.5g}, and {float(wanted):.5g} from the examples alone.")]

    def gradients() -> GradientComparison:
        tokens = sum(ids.numel() for name, ids in batch.items() if name.endswith("_ids") and torch.is_tensor(ids))
        packed = partial(gradient_of, subject, batch, _loss)
        return compare_gradients(subject.model, packed, partial(gradient_of, alone, batch, _loss), tokens)

    compared = gradients()
    if compared.differs:
        return [explain_gradients(subject.model, compared, gradients)]
    if compared.comparison.answer is Answer.CANNOT_TELL or not compared.wanted.any():
        return [finding("blind", "The gradients of the first batch are zero, or lost in rounding. Check in fp32.")]
    report.measurements["gradient_error"] = compared.error
    report.reach["real_gradient_batches"] = 1
    return []


def _loss(graph: Graph) -> Tensor:
    if graph.loss is None:
        raise PackingError("The trainer's compute_loss returns no loss.")
    return graph.loss


@contextmanager
def _examples_alone(model: Any) -> Iterator[None]:
    """The model's body gives each example what it gets alone, in the shape of the batch."""
    body = body_of(model)
    names = list(inspect.signature(body.forward).parameters)
    grad_modes = []

    def before(*_: Any) -> None:  # of the batch's own pass, only the shape of the output is used
        grad_modes.append(torch.is_grad_enabled())
        torch.set_grad_enabled(False)

    def after(_: nn.Module, args: tuple, kwargs: Batch, output: Any) -> Any:
        torch.set_grad_enabled(grad_modes.pop())
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        hidden = output[0].clone()
        for row, span in _spans(inputs):
            places = torch.from_numpy(span).to(hidden.device)
            own = body.forward(**_one_example(inputs, hidden.shape[:2], row, places))[0]
            hidden[row, places] = own[0].to(hidden.dtype)
        if isinstance(output, tuple):
            return (hidden, *output[1:])
        output[next(iter(output.keys()))] = hidden
        return output

    with ExitStack() as stack:
        stack.enter_context(isolation_off(model))
        stack.enter_context(body.register_forward_pre_hook(before))
        stack.enter_context(body.register_forward_hook(after, with_kwargs=True))
        yield


def _one_example(inputs: Batch, shape: torch.Size, row: int, places: Tensor) -> Batch:
    own: Batch = {"use_cache": False}
    for name, value in inputs.items():
        if name in ("attention_mask", "use_cache", *BOUNDARY_NAMES):
            continue
        if name == "position_ids":
            if torch.is_tensor(value) and value.ndim == 3:  # an image's rows and columns, which the model worked out
                own[name] = value[:, row : row + 1, places]
        elif torch.is_tensor(value) and value.shape[:2] == shape:
            own[name] = value[row : row + 1, places]
        elif torch.is_tensor(value) and value.ndim:
            raise PackingError(f"The model's {name} cannot be divided among the examples, so none can be run alone.")
        else:
            own[name] = value
    return own
