"""The examples that the detector sends, and the lengths at which a model changes its behaviour."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..models.properties import context_length, ordinary_tokens
from ..segments import IGNORE

Probe = dict[str, list[int]]

SHORT = (13, 19, 7, 11, 5)
FAR = 200  # every model is also probed this far, for leaks that only show at a distance
_FIELDS = {
    "window": "sliding_window sliding_window_size window_size attention_window_size local_attention "
    "attention_chunk_size keep_window_size index_topk indexer_budget",
    "row": "floor_scale log_scaling_n_floor",
}


@dataclass(frozen=True, order=True)
class Threshold:
    length: int
    kind: str  # "window", "rope", "row" or "far"
    name: str

    @property
    def probe_length(self) -> int:
        """Far enough past it for the effect to stand out of half-precision noise."""
        return self.length + min(max(self.length // 4, 16), 256)

    def __str__(self) -> str:
        return f"{self.name} = {self.length:,}"


def thresholds(config: Any) -> list[Threshold]:
    text = config.get_text_config()
    settings = text.to_dict()
    found = {
        Threshold(value, kind, name)
        for kind, names in _FIELDS.items()
        for name in names.split()
        if isinstance(value := settings.get(name), int) and 1 < value < (context_length(config) or np.inf)
    }
    rope = settings.get("rope_parameters") or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind, name = str(parameters.get("rope_type")), "original_max_position_embeddings"
        if "dynamic" in kind:
            found.add(Threshold(text.max_position_embeddings, "rope", "dynamic RoPE's max_position_embeddings"))
        elif kind == "longrope":
            length = parameters.get(name) or settings.get(name) or text.max_position_embeddings
            found.add(Threshold(length, "rope", f"LongRoPE's {name}"))
    return sorted(found)


def affordable_length(model: Any) -> int:
    """The longest probe whose logits stay small beside the weights, and that a CPU runs in seconds."""
    weights = sum(p.numel() * p.element_size() for p in model.parameters())
    by_memory = max(weights // 4, 1 << 29) // (4 * model.config.get_text_config().vocab_size)
    by_time = np.inf if model.device.type == "cuda" else 3e11 // sum(p.numel() for p in model.parameters())
    return int(max(min(by_memory, by_time, 8_500), 2 * FAR))


class Probes:
    """Random examples with a masked prompt, an answer and a final EOS."""

    def __init__(self, model: Any, eos: int | None, prompts: bool = True) -> None:
        self._prompts = prompts
        configured = getattr(model.config.get_text_config(), "eos_token_id", None)
        configured = configured[0] if isinstance(configured, list) and configured else configured
        usable = isinstance(configured, int) and configured < model.config.get_text_config().vocab_size
        self.eos: Any = configured if eos is None and usable else eos
        self._pool = np.random.default_rng(0).permutation(np.setdiff1d(ordinary_tokens(model), [self.eos or 0]))

    def make(self, lengths: Sequence[int]) -> list[Probe]:
        """Short probes share no token, if the vocabulary allows, so that any piece of one can be recognised."""
        total, random = sum(lengths), np.random.default_rng(list(lengths))
        tokens = self._pool[:total] if total <= len(self._pool) else random.choice(self._pool, total)
        probes = []
        for index, part in enumerate(np.split(tokens, np.cumsum(lengths)[:-1])):
            ids = part.tolist()
            ids[-1] = ids[-1] if self.eos is None else self.eos
            # Only without a prompt can a first token become a target.
            prompt = len(ids) // 3 if self._prompts and index % 2 == 0 else 0
            probes.append({"input_ids": ids, "labels": [IGNORE] * prompt + ids[prompt:]})
        return probes

    def others(self, tokens: np.ndarray) -> np.ndarray:
        """A different token for each one. EOS stays, as a forward call may find its boundaries by it."""
        first, second = np.random.default_rng(1).choice(self._pool[: len(self._pool) // 2], len(tokens)), self._pool[-1]
        return np.where(tokens == self.eos, tokens, np.where(first == tokens, second, first))
