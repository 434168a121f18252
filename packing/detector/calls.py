"""Jobs whose loss is not about next tokens: DPO, GRPO, embeddings.

Such a loss has no value on one example. But if each call of the model gives every example its own outputs and
gradients, and the loss reads no padding, then the loss and its gradient are those of the examples alone. So the calls
are recorded, and judged.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.batch import Batch
from ..core.errors import count
from ..models.anatomy import Vocabulary, body_of, is_plain
from ..models.experiments import overridden
from .examination import Evidence
from .findings import Result, finding
from .job import Job, LoadedBatch
from .probes import Probes
from .rows import Case, RowReader, extra_inputs, rows_of_batch, spans_in


@dataclass
class RecordedCall:
    inputs: Batch  # by name; the token ids are `input_ids`, whatever the model calls them
    tokens_name: str
    output: Any = None
    hidden: Tensor | None = None  # the output of the model's body

    def replay(self, model: Any, inputs: Batch) -> Any:
        return model(**{self.tokens_name if name == "input_ids" else name: value for name, value in inputs.items()})


@contextmanager
def recording(model: Any, calls: list[RecordedCall]) -> Iterator[None]:
    """Record the calls that read token ids and do not generate. A hook would miss direct calls of `forward`."""
    forward, names = model.forward, list(inspect.signature(model.forward).parameters)

    def record(*args: Any, **kwargs: Any) -> Any:
        inputs = {**dict(zip(names if is_plain(model) else ["input_ids", *names[1:]], args, strict=False)), **kwargs}
        name = next((name for name in ("input_ids", *inputs) if _are_tokens(inputs.get(name))), None)
        if name is None or inputs.get("past_key_values") is not None or (name != "input_ids" and not is_plain(model)):
            return forward(*args, **kwargs)
        calls.append(call := RecordedCall({"input_ids": inputs.pop(name), **inputs}, name))
        with body_of(model).register_forward_hook(lambda _, __, output: setattr(call, "hidden", output[0])):
            call.output = forward(*args, **kwargs)
        return call.output

    with overridden([model], forward=record):
        yield


def _are_tokens(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim == 2 and value.dtype in (torch.int32, torch.int64)


def examine_calls(
    model: Any,
    calls: list[RecordedCall],
    vocabulary: Vocabulary,
    examine: Callable[[Job, Probes], Evidence],
    autocast: Callable[[], AbstractContextManager] = nullcontext,
) -> Evidence:
    def step(batch: Batch, backward: Callable[[Any], None]) -> None:
        with autocast():
            output = calls[0].replay(model, batch)
        backward(output)

    def cannot_collate(_: list[Any]) -> Any:
        raise NotImplementedError("the job makes this call's batch itself")

    reader, cases = RowReader(extra_inputs(model)), list[Case]()
    for call in calls:
        batch = {name: value.detach() if torch.is_tensor(value) else value for name, value in call.inputs.items()}
        if not any(torch.equal(batch["input_ids"], case.batch["input_ids"]) for case in cases):
            rows = list(map(reader.read, rows_of_batch({**batch, "labels": None}, reader.inputs)))
            cases.append(Case(f"call {len(cases) + 1} of the job's step", rows, batch, is_real=True))
    job = Job(model, cannot_collate, step, vocabulary, has_labels=False)
    evidence = examine(job, Probes(cases))
    return replace(evidence, wanted_row=0)


def check_padding(calls: list[RecordedCall], loss: Tensor) -> Result:
    """The loss must send no gradient to a slot that holds padding."""
    watched = [call for call in calls if call.hidden is not None and call.hidden.requires_grad and loss.requires_grad]
    hidden: list[Any] = [call.hidden for call in watched]
    gradients = torch.autograd.grad(loss.sum(), hidden, retain_graph=True, allow_unused=True) if hidden else ()
    for call, gradient in zip(watched, gradients, strict=True):
        if gradient is not None and gradient.shape[:2] == call.inputs["input_ids"].shape:
            pulled = np.flatnonzero(gradient.flatten(0, 1).nan_to_num(1).any(1).cpu())
            if padding := len(np.setdiff1d(pulled, np.concatenate(spans_in(call.inputs)))):
                return Result("loss", [finding("extra_targets", f"It reads {count(padding, 'slot')} of padding.")])
    return Result("loss", notes=["The loss is not one of next tokens. Its inputs and their gradients were checked."])


def check_boundaries(loaded: list[LoadedBatch], calls: list[RecordedCall]) -> Result:
    """The calls are trusted to mark their examples, unless one is longer than any that the dataset's rows make."""
    longest = 0
    for row in (row for each in loaded for row in each.rows if isinstance(row, Mapping)):
        sizes = {name: len(value) for name, value in row.items() if name.endswith("_ids") and np.ndim(value) == 1}
        prompt = sum(size for name, size in sizes.items() if name.startswith("prompt"))
        answers = [size for name, size in sizes.items() if not name.startswith("prompt")]
        longest = max(longest, prompt + max(answers)) if answers else longest
    found = max(len(span) for call in calls for span in spans_in(call.inputs))
    if not longest or found <= longest + 2:  # a collator may add a BOS and an EOS
        return Result("layout")
    evidence = (
        f"The model is given {found:,} tokens with no boundary, and no example of these rows has more than "
        f"{longest:,}. Mark boundaries and padding with attention_mask or position_ids."
    )
    return Result("layout", [finding("blind", evidence)])
