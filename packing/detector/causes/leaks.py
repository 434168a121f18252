"""Why one example's tokens reach another: read the inputs for suspects, repair them, and see whether it stops."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ...batch import BOUNDARY_NAMES, Batch
from ...models import internals
from ...models.anatomy import config_of, uses_flash_attention
from ..catalogue import finding
from ..report import Finding
from ..running.trial import Effect, Trial
from .repair import (
    Repair,
    attempt,
    gives_same_logits,
    has_wrong_positions,
    repaired,
    right_offsets,
    right_positions,
    without,
)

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
    module = trial.subject.model.get_submodule(layer) if layer else None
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
    starts = {int(places[0]) for places in trial.found.places}
    if has_wrong_positions(trial) or (has_offsets and starts - set(inputs["cu_seq_lens_q"].tolist())):
        right = {"position_ids": right_positions(trial), **(right_offsets(trial) if has_offsets else {})}
        suspects["boundary_missing"] = lambda given: {**given, **right}
    return suspects


def _mask_suspects(trial: Trial, mask: Tensor) -> dict[str, Repair]:
    model, suspects = trial.subject.model, dict[str, Repair]()
    lowest = torch.finfo(torch.float32).min
    is_binary = _is_binary(mask)
    owners = torch.from_numpy(trial.found.owners).view(trial.found.ids.shape)
    across = ((owners[:, :, None] != owners[:, None, :]) & (owners[:, :, None] >= 0))[:, None]

    def close(given: Batch) -> Batch:
        now = given["attention_mask"].cpu()
        blocked = 0 if _is_binary(now) else torch.finfo(now.dtype).min
        return {**given, "attention_mask": now.masked_fill(across, blocked)}

    def make_additive(given: Batch) -> Batch:
        allowed = given["attention_mask"].cpu() > 0
        return {**given, "attention_mask": torch.zeros(allowed.shape).masked_fill(~allowed, lowest)}

    if is_binary and (mask.dtype != torch.bool or internals.attention_implementation(config_of(model)) == "eager"):
        suspects["mask_not_additive"] = make_additive
    allowed = mask.bool() if is_binary else mask > -1e3
    if (allowed & across).any():
        suspects["mask_open"] = close
    return suspects


def _is_binary(mask: Tensor) -> bool:
    return mask.dtype == torch.bool or bool(((mask == 0) | (mask == 1)).all() and mask.any())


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
    if len(trial.found.ids) > 1 and uses_flash_attention(trial.subject.model):
        return "flash_rows"
    return None


def _runs_as_one_text(trial: Trial, positions: Any) -> bool:
    """Whether the logits are those of each row as one example, under these position ids."""
    ids = torch.from_numpy(trial.found.ids)
    mask = trial.base.inputs.get("attention_mask")
    mask = (mask != 0).long() if torch.is_tensor(mask) and mask.shape == ids.shape else torch.ones_like(ids)
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    return gives_same_logits(trial, inputs if positions is None else {**inputs, "position_ids": positions})


def _is_recurrent(module: nn.Module) -> bool:
    """This only chooses the words. That the leak starts in this module has been measured."""
    return any(_RECURRENT.search(type(part).__name__) for part in module.modules())
