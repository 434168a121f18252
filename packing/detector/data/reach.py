"""How far the probes go: the lengths at which a model changes its behaviour, and what the machine can afford."""

from dataclasses import dataclass
from typing import Any

import torch

from ...devices import free_memory, is_accelerator
from ...models import sharding
from ...models.anatomy import config_of, context_of, vocabulary_size
from ...models.properties import context_length, input_device

NEAR = 236  # every set-up is expected to take a row of this many tokens
# The usual longest row: a little past a power of two, where bugs begin.
_ROW_ON_A_CPU, _ROW_ON_AN_ACCELERATOR = 1_100, 4_200
_FARTHEST_THRESHOLD = 8_500
_CPU_WORK = 1e11  # parameters times tokens that a CPU gets through in a few seconds
_ON_A_CPU = 8 << 30  # bytes that are taken to be free; there it is time that runs out first
_FIELDS = {
    "window": "sliding_window sliding_window_size window_size attention_window_size local_attention "
    "attention_chunk_size keep_window_size index_topk indexer_budget",
    "row": "floor_scale log_scaling_n_floor",
}


@dataclass(frozen=True, order=True)
class Threshold:
    length: int
    kind: str  # "window", "rope" or "row"
    name: str

    @property
    def probe_length(self) -> int:
        """Far enough past it for the effect to stand out of half-precision noise."""
        return self.length + min(max(self.length // 4, 16), 256)

    def __str__(self) -> str:
        return f"{self.name} = {self.length:,}"


@dataclass(frozen=True)
class Limits:
    """In tokens."""

    row: int  # the longest probe row
    threshold: int  # the longest probe that is made to cross a threshold
    backward: int  # the largest batch whose gradients are compared
    passes: float  # how many backward passes there is time for; each costs a CPU as much as 130 tokens
    wanted: float  # the row that the user asked for, or else the model's context; infinite if it has none


def limits(model: Any, max_length: int | None, capacity: int | None, set_ups: int = 1) -> Limits:
    """`capacity` is the longest row that the set-up takes, if that is known. Several `set_ups` share the time."""
    context = context_of(model) or float("inf")
    # A row past the end of a table of positions would trip an assertion on a GPU, and end the process.
    possible = min(capacity or float("inf"), float("inf") if _is_rotary(config_of(model)) else context)
    if max_length:
        row = int(min(max_length, possible))
        return Limits(row, row, 2 * max(row, NEAR), float("inf"), row)
    device = input_device(model)
    by_memory = max(_tokens_in_memory(model, device), NEAR)
    if sharding.is_sharded(model.modules()):  # every rank must run the same cases
        by_memory = -sharding.largest_on_any_rank(-by_memory, model)
    on_cpu = not is_accelerator(device)
    by_time = _CPU_WORK / sum(p.numel() for p in model.parameters()) if on_cpu else float("inf")
    usual = _ROW_ON_A_CPU if on_cpu else _ROW_ON_AN_ACCELERATOR
    row = int(min(usual, max(by_time / set_ups, NEAR), by_memory, possible, context))
    threshold = int(min(_FARTHEST_THRESHOLD, max(2 * by_time, 2 * NEAR), by_memory, possible))
    backward = int(min(by_time / 6, by_memory, 3 * row if on_cpu else 2 * _FARTHEST_THRESHOLD))
    return Limits(row, threshold, backward, by_time / 6 / 130, min(possible, context))


def _tokens_in_memory(model: Any, device: torch.device) -> int:
    """How many tokens a training step in fp32 could take in a third of the free memory."""
    text = config_of(model).get_text_config()
    free = free_memory(device) if is_accelerator(device) else _ON_A_CPU
    activations = 30 * getattr(text, "hidden_size", 1024) * getattr(text, "num_hidden_layers", 32)
    logits = 4 * vocabulary_size(model)  # with their log-probabilities, and the gradients of both
    return int(free // 3 // (4 * (logits + activations)))


def _is_rotary(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "rope_parameters", None))


def thresholds(config: Any) -> list[Threshold]:
    text = config.get_text_config()
    settings = text.to_dict()
    context = context_length(config) or float("inf")
    found = {
        Threshold(value, kind, name)
        for kind, names in _FIELDS.items()
        for name in names.split()
        if isinstance(value := settings.get(name), int) and 1 < value < context
    }
    rope = settings.get("rope_parameters") or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in [rope, *by_layer_type]:
        kind = str(parameters.get("rope_type"))
        if "dynamic" in kind:
            found.add(Threshold(text.max_position_embeddings, "rope", "dynamic RoPE's max_position_embeddings"))
        elif kind == "longrope":
            name = "original_max_position_embeddings"
            length = parameters.get(name) or settings.get(name) or text.max_position_embeddings
            found.add(Threshold(length, "rope", f"LongRoPE's {name}"))
    return sorted(found)
