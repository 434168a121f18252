"""From an effect to its cause: read the inputs for suspects, then repair them and see whether it goes."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ...batch import BOUNDARY_NAMES, Batch
from ...errors import count
from ..experiments.logits import Effect, Trial
from ..probes import Threshold
from ..report import Finding
from .catalogue import finding


def explain_leak(trial: Trial, sources: list[int], effect: Effect) -> list[Finding]:
    names = " and ".join(str(source + 1) for source in sources)
    evidence = f"Replacing the tokens of probe example {names} moved other examples' logits by up to {effect.gap:.3g}."
    if effect.by_gradient:
        evidence += " That is as small as rounding, but the gradient between them is not zero."

    def found(code: str, seen: Effect = effect, more: str = "") -> Finding:
        return finding(code, evidence + more, seen.first_layer(), seen.tokens)

    inputs, suspects = _repair_inputs(trial)
    repaired = _rerun(trial, inputs, lambda again: again.swap(sources)) if suspects else None
    findings = []
    if repaired is not None and (not repaired or repaired.first_layer() != effect.first_layer()):
        findings = [found(code, more=more) for code, more in suspects.items()]
        if not repaired:
            return findings
        effect = repaired
    elif "no_boundaries" in suspects or "segment_ids_as_mask" in suspects:  # wrong on any model
        findings = [found(code, more=more) for code, more in suspects.items() if code not in ("cache", "mask_2d")]

    model, layer = trial.subject.model, effect.first_layer()
    if layer and _is_recurrent(model.get_submodule(layer)):
        return [
            *findings,
            found("recurrent_state", effect, f" It starts in a {type(model.get_submodule(layer)).__name__}."),
        ]
    if _ignores_positions(model):
        return [*findings, found("positions_ignored", effect)]
    if findings:
        return findings
    if trial.base.inputs.get("cu_seq_lens_q") is not None:
        without = {name: value for name, value in trial.base.inputs.items() if name not in BOUNDARY_NAMES}
        if _rerun(trial, without, lambda again: torch.equal(again.base.logits, trial.base.logits)):
            return [found("boundaries_dropped")]
    elif len(trial.found.ids) > 1 and "flash" in str(model.config._attn_implementation):
        return [found("flash_rows")]
    return [found("leak")]


def explain_difference(trial: Trial, effect: Effect, limits: list[Threshold]) -> Finding:
    reference, places = trial.reference, trial.found.places
    evidence = f"Logits differ from the alone run by up to {effect.gap:.3g}, at {count(len(effect.tokens), 'token')}."

    def found(code: str, more: str = "") -> Finding:
        return finding(code, evidence + more, effect.first_layer(reference.tolerance / 2), effect.tokens)

    inputs, positions = trial.base.inputs, _reset_positions(trial)
    given = inputs.get("position_ids")
    real = torch.from_numpy(trial.found.owners >= 0)
    if (
        not torch.is_tensor(given)
        or given.numel() != positions.numel()
        or (given.cpu().flatten() != positions.flatten())[real].any()
    ):
        again = _rerun(trial, {**inputs, "position_ids": positions}, Trial.diff)
        if again is not None and len(again.tokens) < len(effect.tokens) and again.gap < effect.gap / 2:
            return found("positions_not_reset")

    earliest = min(position for _, position in effect.tokens)
    earliest_in_row = min(int(places[example][position]) % trial.found.width for example, position in effect.tokens)
    longest = max(len(probe["input_ids"]) for probe in trial.probes)
    for limit in limits[::-1]:
        if limit.kind == "rope" and longest > limit.length:
            return found("length_dependent_rope", f" The longest probe crosses {limit}.")
        if limit.kind == "window" and earliest >= limit.length // (2 if limit.name == "local_attention" else 1):
            return found("window_lost", f" Only tokens beyond {limit} differ.")
    for limit in limits:
        if limit.kind == "row" and earliest_in_row >= limit.length - 1:
            return found("row_index", f" Only tokens past {limit} in the row differ.")
    first_in_row = {example for example, at in enumerate(places) if at[0] % trial.found.width == 0}
    return found("logits_differ" if first_in_row & {example for example, _ in effect.tokens} else "row_index")


def _repair_inputs(trial: Trial) -> tuple[Batch, dict[str, str]]:
    """The model's inputs as they should be, and each thing that was wrong, with any further evidence."""
    inputs, suspects = dict(trial.base.inputs), dict[str, str]()
    model, shape = trial.subject.model, trial.found.ids.shape
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if torch.is_tensor(mask) and mask.ndim == 4:
        owners = torch.from_numpy(trial.found.owners).view(shape)
        same = (owners[:, :, None] == owners[:, None, :])[:, None]
        binary = mask.dtype == torch.bool or bool(((mask == 0) | (mask == 1)).all() and mask.any())
        allowed = (mask.bool() if binary else mask > -1e3).cpu()
        if binary and (mask.dtype != torch.bool or model.config._attn_implementation == "eager"):
            suspects["mask_not_additive"] = ""
        real = (owners >= 0)[:, None]
        if cells := int((allowed & ~same & real[..., None] & real[:, :, None]).any(1).sum()):
            suspects["mask_open"] = f" The mask has {count(cells, 'open cell')} between examples."
        blocked = ~(allowed & same | torch.eye(shape[1], dtype=torch.bool))
        inputs["attention_mask"] = torch.zeros(blocked.shape, dtype=model.dtype).masked_fill(
            blocked, torch.finfo(model.dtype).min
        )
        return inputs, suspects

    restarts = torch.is_tensor(positions) and bool((positions[..., 1:] == 0).any())
    if torch.is_tensor(mask) and mask.max() > 1:
        suspects["segment_ids_as_mask"] = ""
    elif not restarts and inputs.get("cu_seq_lens_q") is None:
        suspects["no_boundaries"] = ""
    elif not restarts:
        return inputs, {}
    else:
        use_cache = inputs.get("use_cache")
        use_cache = getattr(model.config.get_text_config(), "use_cache", True) if use_cache is None else use_cache
        checkpointing = model.training and any(vars(m).get("gradient_checkpointing") for m in model.modules())
        suspects = {
            code: ""
            for code, wrong in (("mask_2d", mask is not None), ("cache", use_cache and not checkpointing))
            if wrong
        }
    inputs.pop("attention_mask", None)
    return {**inputs, "position_ids": _reset_positions(trial), "use_cache": False}, suspects


def _reset_positions(trial: Trial) -> torch.Tensor:
    positions = np.zeros(trial.found.ids.size, np.int64)
    for places in trial.found.places:
        positions[places[places >= 0]] = np.arange((places >= 0).sum())
    return torch.from_numpy(positions).view(trial.found.ids.shape)


def _rerun(trial: Trial, inputs: Batch, experiment: Callable[[Trial], Any]) -> Any:
    """Repeat an experiment with other inputs straight to the model. None if the model will not take them."""
    subject = replace(trial.subject, forward=trial.reference.plain)
    try:
        return experiment(Trial(subject, trial.probes, trial.reference, inputs))
    except Exception:  # a failed repair only means that it explains nothing
        return None


def _is_recurrent(module: nn.Module) -> bool:
    """This only chooses the words. That the module leaks has been measured."""
    names = " ".join(type(part).__name__ for part in module.modules())
    return bool(re.search("Conv1d|Convolution|Mamba|Mixer|Delta|Recurrent|Rwkv|LSTM|GRU|Lightning|LinearAtt", names))


def _ignores_positions(model: Any) -> bool:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return (
        bool(getattr(model.config, "alibi", False)) or "position_ids" not in inspect.signature(inner.forward).parameters
    )
