"""The examples run alone. `packing.reference` runs and judges them; this adds the set-up's autocast and images."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...batch import Batch
from ...models.properties import has_experts, input_device, uses_tf32
from ...reference import Comparison, OtherRounding, Reference, judge, judge_lazily, token_errors
from ...segments import IGNORE
from ..cases import Example
from ..observe import Graph, Run, observe
from ..subject import Subject
from .backward import sketch_backward, trained_parameters

_LAYERS_KEPT = 64  # a longer example is run again if its layers are needed


@dataclass(frozen=True)
class Controls:
    known_leak: float  # how far a naive row moves the logits. If a swap cannot see that leak, it can see none
    is_causal: bool


class Alone:
    """Remembers its runs, so that the recipes of a survey and the fixes of a check share them."""

    def __init__(self, model: Any, like: Run) -> None:
        self.model, self.experts = model, has_experts(model)
        self._autocast, self._from_hidden = like.autocast, like.from_hidden
        self.plain = Subject(model, lambda examples: self.inputs(*examples), self._plain_step)
        self.is_coarse = like.dtype.itemsize < 4 or uses_tf32(input_device(model))
        self._known_noise = 0.0
        self.controls: Controls | None = None  # once they are measured
        self._references: dict[tuple, Reference] = {}
        self._layers: dict[tuple, dict[str, Tensor]] = {}
        self._gradients: dict[tuple, Tensor] = {}
        self._whole: dict[tuple, Tensor] = {}

    def inputs(self, example: Example) -> Batch:
        return {"input_ids": torch.tensor([example.ids]), **example.model_extras(), "use_cache": False}

    def run(self, inputs: Batch, **options: Any) -> Run:
        """A plain call of the model, in the set-up's precision."""
        return observe(self.plain, inputs, from_hidden=self._from_hidden, **options)

    def logits(self, example: Example) -> Tensor:
        return self._reference(example).alone(example.ids)

    def layers(self, example: Example) -> dict[str, Tensor]:
        return self._layers.get(example.key) or self.run(self.inputs(example)).layers

    def whole_logits(self, example: Example, positions: np.ndarray) -> Tensor:
        key = (example.key, positions.tobytes())
        if key not in self._whole:
            self._whole[key] = self.run(self.inputs(example), whole=positions).whole_logits
        return self._whole[key]

    def compare(self, found: Tensor, wanted: Tensor, example: Example, *, lazily: bool = True) -> Comparison:
        """Judge two results for the example's first tokens by the noise of its alone run."""

        def noise() -> np.ndarray:
            return self._reference(example).noise(example.ids)

        errors = np.zeros(len(example), np.float32)
        errors[: len(found)] = token_errors(found, wanted)
        if not lazily:
            self._known_noise = max(self._known_noise, float(noise().max()))
            return judge(errors, noise(), experts=self.experts)
        if self.is_coarse:
            return judge_lazily(errors, noise, experts=self.experts)
        # In fp32 the noise of the first probes is so far below any fault that it can stand for this example's.
        return judge_lazily(errors, lambda: np.full_like(errors, self._known_noise), noise, experts=self.experts)

    def gradient(self, example: Example, rounding: int | None, from_hidden: bool) -> Tensor:
        """The sketches of the gradient of the example's summed cross-entropy. `rounding` seeds `OtherRounding`."""
        key = (example.key, example.labels, rounding, from_hidden)

        def backward(graph: Graph) -> None:
            loss = summed_cross_entropy(self.model, graph, np.array([*example.labels[1:], IGNORE]))
            self._gradients[key] = sketch_backward(loss, list(trained_parameters(self.model).values()))

        if key not in self._gradients:
            with rounded(rounding):
                observe(self.plain, self.inputs(example), from_hidden=from_hidden, backward=backward)
        return self._gradients[key]

    def _reference(self, example: Example) -> Reference:
        if example.key not in self._references:
            self._references[example.key] = Reference(self.model, partial(self._run_alone, example))
        return self._references[example.key]

    def _run_alone(self, example: Example, _: Tensor) -> Tensor:
        run = self.run(self.inputs(example))
        if len(example) <= _LAYERS_KEPT:
            self._layers.setdefault(example.key, run.layers)
        return run.logits

    def _plain_step(self, batch: Batch, backward: Callable[[Any], None]) -> None:
        with torch.autocast(input_device(self.model).type, self._autocast, enabled=bool(self._autocast)):
            output = self.model(**{name: value for name, value in batch.items() if name != "labels"})
        backward(output)


def rounded(seed: int | None) -> Any:
    """A context with other rounding, or with the usual one for None."""
    return nullcontext() if seed is None else OtherRounding(seed)


def summed_cross_entropy(model: Any, graph: Graph, targets: np.ndarray) -> Tensor:
    logits = graph.outputs
    if graph.from_hidden:
        head = model.get_output_embeddings()
        logits = head(logits.to(head.weight.dtype))
    return functional.cross_entropy(logits.float(), torch.from_numpy(targets).to(logits.device), reduction="sum")
