"""NEFTune adds noise to the embeddings, scaled by one over the root of the row's length. Packing weakens it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...reference import Answer, judge_number
from ..causes.catalogue import finding
from ..observe import decoder_layers, observe
from ..overrides import overridden
from ..report import Finding
from ..subject import Subject
from .trial import Trial


def neftune_strength(model: Any) -> float | None:
    """Of a model that has NEFTune switched on."""
    return getattr(model.get_input_embeddings(), "neftune_noise_alpha", None)


@contextmanager
def neftune_at(model: Any, alpha: float) -> Iterator[None]:
    """Change the strength of a NEFTune that is switched on."""
    embeddings = model.get_input_embeddings()
    with overridden([] if neftune_strength(model) is None else [embeddings], neftune_noise_alpha=alpha):
        yield


def neftune_faults(trial: Trial, alpha: float) -> list[Finding]:
    """Padding weakens the noise as well, to what the longest example gets. That is how NEFTune is defined."""
    packed = _noise(trial.subject, trial.batch, alpha)
    lengths = [len(example) for example in trial.examples]
    if len(packed) == trial.found.ids.size:
        packed = packed[torch.from_numpy(trial.found.owners >= 0)]
    found = _strength(packed)

    # The noise's variance goes with 1 / length, so one alone run tells the strength at any length.
    longest = max(trial.examples, key=len)
    alone = [_strength(_noise(trial.alone.plain, trial.alone.inputs(longest), alpha, seed)) for seed in range(4)]
    when_alone = alone[0] * (len(longest) / np.mean(lengths)) ** 0.5
    when_padded = alone[0] * (len(longest) / trial.found.width) ** 0.5
    nearest = when_alone if trial.found.shares_rows else float(np.clip(found, when_padded, when_alone))
    others = [nearest * rerun / alone[0] for rerun in alone[1:]]
    if judge_number(found, nearest, torch.bfloat16, others) is not Answer.DIFFERENT:
        return []
    return [finding("neftune", f"The noise has {found / when_alone:.0%} of the strength that the examples get alone.")]


def _strength(noise: Tensor) -> float:
    return float(noise.square().mean().sqrt())


def _noise(subject: Subject, batch: Any, alpha: float, seed: int = 0) -> Tensor:
    """What NEFTune adds to the input of the first layer: (tokens, width)."""

    def first_input(strength: float) -> Tensor:
        seen = []

        def on_layer(_: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            hidden = args[0] if args else kwargs["hidden_states"]
            seen.append(hidden.detach().flatten(0, 1).flatten(1)[:, :256].float().cpu())

        layer = decoder_layers(subject.model)[0]
        with neftune_at(subject.model, strength), layer.register_forward_pre_hook(on_layer, with_kwargs=True):
            observe(subject, batch, seed=seed)
        return torch.cat(seen)

    return first_input(alpha) - first_input(alpha * 1e-9)
