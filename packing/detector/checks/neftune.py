"""NEFTune adds noise to the embeddings, scaled by one over the root of the row's length. Packing weakens it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.anatomy import embeddings_of, layers_of
from ...models.state import overridden
from ...reference import Answer, judge_number
from ..catalogue import finding
from ..results import Result
from ..running.trial import Trial


def check_neftune(trial: Trial, alpha: float) -> Result:
    """Padding weakens the noise as well, to what the longest example gets. That is how NEFTune is defined."""
    packed = _noise(trial.subject.model, trial.observe, alpha)
    lengths = [len(example) for example in trial.examples]
    if len(packed) == trial.found.ids.size:
        packed = packed[torch.from_numpy(trial.found.owners >= 0)]
    found = _strength(packed)

    # The noise's variance goes with 1 / length, so one alone run tells the strength at any length.
    longest = max(trial.examples, key=len)
    runs = (partial(trial.alone.call, longest.as_inputs(), seed=seed) for seed in range(4))
    alone = [_strength(_noise(trial.subject.model, run, alpha)) for run in runs]
    when_alone = alone[0] * (len(longest) / np.mean(lengths)) ** 0.5
    when_padded = alone[0] * (len(longest) / trial.found.width) ** 0.5
    nearest = when_alone if trial.found.shares_rows else float(np.clip(found, when_padded, when_alone))
    others = [nearest * rerun / alone[0] for rerun in alone[1:]]
    if judge_number(found, nearest, torch.bfloat16, others) is not Answer.DIFFERENT:
        return Result("neftune")
    evidence = f"The noise has {found / when_alone:.0%} of the strength that the examples get alone."
    return Result("neftune", [finding("neftune", evidence)])


def _strength(noise: Tensor) -> float:
    return float(noise.square().mean().sqrt())


def _noise(model: Any, run: Callable[[], Any], alpha: float) -> Tensor:
    """What NEFTune adds to the input of the first layer: (tokens, width)."""

    def first_input(strength: float) -> Tensor:
        seen = []

        def on_layer(_: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            hidden = args[0] if args else kwargs["hidden_states"]
            seen.append(hidden.detach().flatten(0, 1).flatten(1)[:, :256].float().cpu())

        layer = layers_of(model)[0]
        at_strength = overridden([embeddings_of(model)], neftune_noise_alpha=strength)
        with at_strength, layer.register_forward_pre_hook(on_layer, with_kwargs=True):
            run()
        return torch.cat(seen)

    return first_input(alpha) - first_input(alpha * 1e-9)
