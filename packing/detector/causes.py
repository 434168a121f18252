"""Why a check failed. A cause is named only after an experiment has shown it.

The usual experiment repairs one suspect input, and sees whether the fault goes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.batch import BLOCKED, BOUNDARY_NAMES, Batch, additive_mask, is_binary_mask, to_device
from ..core.collate import boundary_inputs
from ..core.errors import count
from ..core.segments import Segments
from ..models import internals
from ..models.anatomy import config_of, uses_flash_attention
from ..models.devices import input_device
from .findings import Finding, attempt, finding
from .probes import Threshold, thresholds
from .rows import Case, DatasetRow, TokenisedExample
from .trial import Effect, Trial

# Why one example reaches another.


_RECURRENT = re.compile("Conv1d|Convolution|Mamba|Mixer|Delta|Recurrent|Rwkv|LSTM|GRU|Lightning|LinearAtt")


def explain_leak(trial: Trial, sources: Collection[int], effect: Effect) -> list[Finding]:
    replaced = f"example {min(sources) + 1}" if len(sources) == 1 else f"{len(sources):,} examples"
    evidence = f"Replacing the tokens of {replaced} moved other examples' logits by up to {effect.gap:.3g}."
    if effect.by_gradient:
        evidence += " That is as small as rounding, but the gradient between them is not zero."

    codes, remaining = _faults_of_the_inputs(trial, sources, effect)
    findings = [finding(code, evidence, effect.first_layer(), effect.tokens) for code in codes]
    if not remaining:
        return findings
    layer = remaining.first_layer()
    module = trial.job.model.get_submodule(layer) if layer else None
    if module is not None and _is_recurrent(module):
        evidence += f" It starts in a {type(module).__name__}."
        return [*findings, finding("recurrent_state", evidence, layer, remaining.tokens)]
    code = _fault_of_the_model(trial)
    if code or not findings:
        findings.append(finding(code or "leak", evidence, layer, remaining.tokens))
    return findings


def _faults_of_the_inputs(trial: Trial, sources: Collection[int], effect: Effect) -> tuple[list[str], Effect]:
    """The suspects that an experiment confirms, and the leak that remains once they are repaired."""
    suspects = _suspects(trial)

    def leak_with(codes: Collection[str]) -> Effect | None:
        return repaired(
            trial, [suspects[code] for code in suspects if code in codes], lambda again: again.swap(sources)
        )

    def is_better(leak: Effect | None) -> bool:
        """The leak is gone, or begins in another layer, where it has another cause."""
        return leak is not None and (not leak or leak.first_layer() != effect.first_layer())

    remaining = leak_with(suspects) if suspects else None
    if remaining is not None and is_better(remaining):
        needed = [code for code in suspects if len(suspects) == 1 or not is_better(leak_with(set(suspects) - {code}))]
        if needed:
            return needed, remaining
    # No repair helps a model that ignores boundaries, but a batch may still be shown to mark none.
    unmarked: list[str] = [code for code in ("no_boundaries", "segment_ids_as_mask") if code in suspects]
    return (unmarked if unmarked and _runs_as_one_text(trial, None) else []), effect


def _suspects(trial: Trial) -> dict[str, Repair]:
    """Each thing that looks wrong with the model's inputs, and its repair."""
    inputs = trial.base.inputs
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if torch.is_tensor(mask) and mask.ndim == 4:
        return attempt(lambda: _mask_suspects(trial, mask.cpu())) or {}

    def mark_boundaries(given: Batch) -> Batch:
        return {**without(given, "attention_mask"), "position_ids": right_positions(trial), "use_cache": False}

    has_offsets = inputs.get("cu_seq_lens_q") is not None
    restarts = torch.is_tensor(positions) and bool((positions[..., 1:] == 0).any())
    if torch.is_tensor(mask) and mask.max() > 1:
        return {"segment_ids_as_mask": mark_boundaries}
    if not restarts:
        return {} if has_offsets else {"no_boundaries": mark_boundaries}

    suspects: dict[str, Repair] = {}
    if mask is not None:
        suspects["mask_2d"] = lambda given: without(given, "attention_mask")
    if inputs.get("use_cache") is not False:
        suspects["cache"] = lambda given: {**given, "use_cache": False}
    starts = {int(slots[0]) for slots in trial.located.slots}
    if has_wrong_positions(trial) or (has_offsets and starts - set(inputs["cu_seq_lens_q"].tolist())):
        right = {"position_ids": right_positions(trial), **(right_offsets(trial) if has_offsets else {})}
        suspects["boundary_missing"] = lambda given: {**given, **right}
    return suspects


def _mask_suspects(trial: Trial, mask: Tensor) -> dict[str, Repair]:
    model, suspects = trial.job.model, dict[str, Repair]()
    is_binary = is_binary_mask(mask)
    owners = torch.from_numpy(trial.located.owners).view(trial.located.ids.shape)
    across = ((owners[:, :, None] != owners[:, None, :]) & (owners[:, :, None] >= 0))[:, None]

    def close(given: Batch) -> Batch:
        now = given["attention_mask"].cpu()
        blocked = 0 if is_binary_mask(now) else torch.finfo(now.dtype).min
        return {**given, "attention_mask": now.masked_fill(across, blocked)}

    def make_additive(given: Batch) -> Batch:
        return {**given, "attention_mask": additive_mask(given["attention_mask"], torch.float32)}

    if is_binary and (mask.dtype != torch.bool or internals.attention_implementation(config_of(model)) == "eager"):
        suspects["mask_not_additive"] = make_additive
    allowed = mask.bool() if is_binary else mask > BLOCKED
    if (allowed & across).any():
        suspects["mask_open"] = close
    return suspects


def _fault_of_the_model(trial: Trial) -> str | None:
    """For a batch whose boundaries are marked, and a model that behaves as if they were not."""
    inputs = trial.base.inputs
    positions = inputs.get("position_ids")
    if getattr(inputs.get("attention_mask"), "ndim", 0) == 4:
        return None
    if positions is not None and not has_wrong_positions(trial) and _runs_as_one_text(trial, None):
        return "positions_ignored"
    if not _runs_as_one_text(trial, positions):
        return None
    if inputs.get("cu_seq_lens_q") is not None and gives_same_logits(trial, without(inputs, *BOUNDARY_NAMES)):
        return "boundaries_dropped"
    if len(trial.located.ids) > 1 and uses_flash_attention(trial.job.model):
        return "flash_rows"
    return None


def _runs_as_one_text(trial: Trial, positions: Any) -> bool:
    """Whether the logits are those of each row as one example, under these position ids."""
    ids = torch.from_numpy(trial.located.ids)
    mask = trial.base.inputs.get("attention_mask")
    mask = (mask != 0).long() if torch.is_tensor(mask) and mask.shape == ids.shape else torch.ones_like(ids)
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    return gives_same_logits(trial, inputs if positions is None else {**inputs, "position_ids": positions})


def _is_recurrent(module: nn.Module) -> bool:
    """This only chooses the words. That the leak starts in this module has been measured."""
    return any(_RECURRENT.search(type(part).__name__) for part in module.modules())


# Why logits differ although nothing leaks. Each experiment returns its evidence, or None.


@dataclass(frozen=True)
class _Difference:
    trial: Trial
    effect: Effect
    thresholds: list[Threshold]

    @property
    def index(self) -> int:
        """Of the first example that differs."""
        return self.effect.tokens[0][0]

    @property
    def example(self) -> TokenisedExample:
        return self.trial.examples[self.index]

    def is_reproduced_by(self, inputs: Batch) -> bool:
        """Whether the example alone, with these inputs, gets the wrong logits that it got in the batch."""
        alone, slots = self.trial.alone, self.trial.located.intact(self.index)
        logits = alone.call(inputs).logits[: len(slots)]
        return not alone.compare(self.trial.base.logits[slots], logits, self.example).differs.any()


def explain_difference(trial: Trial, effect: Effect) -> Finding:
    evidence = f"Logits differ from the alone run by up to {effect.gap:.3g}, at {count(len(effect.tokens), 'token')}."
    layer = effect.first_layer(float(np.median(effect.comparison.tolerance)) / 2)
    difference = _Difference(trial, effect, thresholds(config_of(trial.job.model)))
    for code, experiment in _EXPERIMENTS.items():
        if shown := attempt(lambda experiment=experiment: experiment(difference)):  # type: ignore[misc]
            return finding(code, f"{evidence} {shown}", layer, effect.tokens)
    return finding("logits_differ", evidence, layer, effect.tokens)


def _inputs_lost(difference: _Difference) -> str | None:
    trial, example = difference.trial, difference.example
    lost = sorted(name for name in example.extras if trial.base.inputs.get(name) is None)
    inputs = {name: value for name, value in example.as_inputs().items() if name not in lost}
    if lost and difference.is_reproduced_by(inputs):
        return f"They are the logits of the example without its {' and '.join(lost)}."
    return None


def _inner_special_token(difference: _Difference) -> str | None:
    trial, vocabulary, rows = difference.trial, difference.trial.job.vocabulary, []
    for row in trial.case.rows:
        ids = np.array(row.columns["input_ids"])
        inside = np.concatenate([span[1:-1] for span in row.spans or []])
        ids[inside[vocabulary.is_special(ids[inside])]] = vocabulary.pool[0]
        rows.append(row.reader.read({**row.columns, "input_ids": ids.tolist()}))
    if [example.ids for row in rows for example in row.examples] == [example.ids for example in trial.examples]:
        return None
    return None if with_rows(trial, rows).diff() else "With ordinary tokens in their place the logits are right."


def _positions(difference: _Difference) -> str | None:
    trial, effect = difference.trial, difference.effect
    if not has_wrong_positions(trial):
        return None
    again = repaired(trial, [lambda inputs: {**inputs, "position_ids": right_positions(trial)}], Trial.diff)
    if again is not None and not again:
        return "With the right position ids they are right."
    if again is not None and len(again.tokens) < len(effect.tokens) and again.gap < effect.gap / 2:
        return "With the right position ids most of that goes."
    return None


def _window(difference: _Difference) -> str | None:
    windows = [threshold for threshold in difference.thresholds if threshold.kind == "window"]
    if not windows:
        return None
    size = len(difference.example)
    causal = torch.full((1, 1, size, size), torch.finfo(torch.float32).min).triu(1)
    if difference.is_reproduced_by({**difference.example.as_inputs(), "attention_mask": causal}):
        return f"They are the logits of the example under a plain causal mask, without {windows[0]}."
    return None


def _rope(difference: _Difference) -> str | None:
    trial = difference.trial
    longest = max(map(len, trial.examples))
    given = trial.base.inputs.get("position_ids")
    last = int(given.max()) if torch.is_tensor(given) else trial.located.width - 1
    crossed = [limit for limit in difference.thresholds if limit.kind == "rope" and limit.length <= last]
    if not crossed:
        return None
    # One more token at a far position cannot reach those before it, except by changing the frequencies.
    ids = torch.tensor([[*difference.example.ids, difference.example.ids[0]]])
    positions = torch.tensor([[*range(len(difference.example)), last]])
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids), "use_cache": False}
    if difference.is_reproduced_by(inputs):
        return f"The longest example has {longest:,} tokens, and the positions cross {crossed[-1]}."
    return None


def _row_index(difference: _Difference) -> str | None:
    trial, index = difference.trial, difference.index
    start = int(trial.located.slots[index][0]) % trial.located.width
    rows = [row.only(example) for row in trial.case.rows for example in range(len(row.examples))]
    again = with_rows(trial, [rows.pop(index), *rows])
    moved_to_the_front = start > 0 and again.located.slots[0][0] % again.located.width == 0
    if moved_to_the_front and all(example != 0 for example, _ in again.diff().tokens):
        return f"Example {index + 1} is wrong at index {start:,} of its row, and right at the start of it."
    return None


_EXPERIMENTS: dict[str, Callable[[_Difference], str | None]] = {
    "inputs_lost": _inputs_lost,
    "inner_special_token": _inner_special_token,
    "positions_not_reset": _positions,
    "window_lost": _window,
    "length_dependent_rope": _rope,
    "row_index": _row_index,
}


# Repeating a trial with something changed.


Repair = Callable[[Batch], Batch]  # of the inputs that reach the model


def repaired(trial: Trial, repairs: list[Repair], experiment: Callable[[Trial], Any]) -> Any:
    """Repair the model's inputs inside the user's own call. None if the model will not take them."""
    model = trial.job.model

    def on_call(_: Any, args: tuple, inputs: Batch) -> tuple[tuple, Batch]:
        for repair in repairs:
            inputs = repair(inputs)
        return args, to_device(inputs, input_device(model))

    def step(batch: Batch, backward: Callable[[Any], None]) -> None:
        with model.register_forward_pre_hook(on_call, with_kwargs=True):
            trial.job.step(batch, backward)

    job = replace(trial.job, step=step)
    return attempt(lambda: experiment(Trial(job, replace(trial.case, is_real=False), trial.alone, trial.batch)))


def with_rows(trial: Trial, rows: list[DatasetRow]) -> Trial:
    return Trial(trial.job, Case("", rows), trial.alone)


def gives_same_logits(trial: Trial, inputs: Batch) -> bool:
    """Whether a plain call of the model with these inputs gives what the job gave."""
    return attempt(lambda: not trial.moved(trial.alone.call(inputs))) is True


def right_positions(trial: Trial) -> torch.Tensor:
    return torch.from_numpy(trial.located.positions).view(trial.located.ids.shape)


def has_wrong_positions(trial: Trial) -> bool:
    given = trial.base.inputs.get("position_ids")
    if not torch.is_tensor(given) or given.numel() != trial.located.ids.size:
        return True
    return bool((given.cpu().numpy().ravel() != trial.located.positions)[trial.located.owners >= 0].any())


def right_offsets(trial: Trial) -> Batch:
    owners = trial.located.owners.reshape(trial.located.ids.shape)
    starts = np.diff(owners, axis=1, prepend=-2) != 0
    offsets = boundary_inputs(Segments.from_starts(starts))
    return {**offsets, "seq_idx": offsets["seq_idx"].view(owners.shape)}


def without(inputs: Batch, *names: str) -> Batch:
    return {name: value for name, value in inputs.items() if name not in names}
