"""The Train view's experiment: one tiny model, trained three ways from one seed on the same examples.

Each of 2,000 keys has one of four labels, and an example is a key, its label and EOS, sometimes after a filler.
There is no rule to find, so the model must memorise, unless it can copy the label from a neighbour.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ..core.batch import Batch
from ..core.collate import collate, pad
from ..core.labels import Feature
from ..core.segments import IGNORE
from ..isolation.install import isolate
from ..models.devices import manual_seed, random_state_kept
from ..recipes import RECIPES
from ..steps.losses import example_losses

KEYS, LABELS, ROWS, PER_ROW = 2000, 4, 4, 64
WAYS = {"padded": "Padded", "naive": "Packed, naive", "correct": "Packed correctly"}
_EOS, _FILLER, _FIRST_KEY = LABELS, LABELS + 1, LABELS + 2
# Every third example starts with a filler token. The pattern is the same in every row, so all rows are equally long.
_FILLERS = [1 if place % 3 == 2 else 0 for place in range(PER_ROW)]


@dataclass
class Memorising:
    """The experiment so far."""

    losses: dict[str, list[float]] = field(default_factory=lambda: {way: [] for way in WAYS})
    accuracy: dict[str, float] = field(default_factory=dict)  # on the examples alone, once training has ended

    keys, labels, rows, per_row, ways = KEYS, LABELS, ROWS, PER_ROW, WAYS
    steps = 120

    @staticmethod
    def run(related: bool, seed: int) -> Iterator["Memorising"]:
        """Yield the curves as they grow. With `related`, the examples of a row all have the same label."""
        return _train(related, seed)


def _train(related: bool, seed: int) -> Iterator[Memorising]:
    random = np.random.default_rng(seed)
    labels = random.integers(LABELS, size=KEYS)
    start = _model(seed)
    models = {way: copy.deepcopy(start) for way in WAYS}
    isolate(models["correct"])
    optimizers = {way: torch.optim.Adam(model.parameters(), 3e-3, fused=True) for way, model in models.items()}
    batching: dict[str, Callable[[list[list[Feature]]], Batch]] = {
        "padded": lambda rows: pad(feature for row in rows for feature in row),
        "naive": partial(_stacked, RECIPES["naive"].collate),
        "correct": lambda rows: collate(feature for row in rows for feature in row),
    }
    pools = [np.flatnonzero(labels == row % LABELS) for row in range(ROWS)]
    curves = Memorising()
    for step in range(1, curves.steps + 1):
        keys = np.stack([random.choice(pool, PER_ROW, replace=False) for pool in pools])
        keys = keys if related else random.permutation(keys.ravel()).reshape(keys.shape)
        rows = [[_example(k, labels[k], n) for k, n in zip(row, _FILLERS, strict=True)] for row in keys]
        for way, model in models.items():
            batch = batching[way](rows)
            logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
            loss = example_losses(logits, batch)[0].mean()
            optimizers[way].zero_grad()
            loss.backward()
            optimizers[way].step()
            curves.losses[way].append(loss.item())
        if step % 10 == 0:
            yield curves
    curves.accuracy = {way: _accuracy(model, labels) for way, model in models.items()}
    yield curves


def _model(seed: int) -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    with random_state_kept([]):
        manual_seed(seed)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=_FIRST_KEY + KEYS, **sizes))
        model.lm_head = torch.nn.Linear(32, LABELS, bias=False)  # only labels are ever targets
    return model


def _example(key: int, label: int, fillers: int) -> Feature:
    prompt = [_FILLER] * fillers + [_FIRST_KEY + key]
    return {"input_ids": [*prompt, label, _EOS], "labels": [IGNORE] * len(prompt) + [label, IGNORE]}


def _stacked(collate_row: Callable[[Sequence[Feature]], Batch], rows: list[list[Feature]]) -> Batch:
    batches = [collate_row(row) for row in rows]
    return {**batches[0], **{name: torch.cat([batch[name] for batch in batches]) for name in ("input_ids", "labels")}}


@torch.no_grad()
def _accuracy(model: Any, labels: np.ndarray) -> float:
    predicted = model(input_ids=_FIRST_KEY + torch.arange(KEYS)[:, None]).logits[:, 0].argmax(-1)
    return float((predicted.numpy() == labels).mean())
