"""Comparing the gradients of every trained parameter with those of the examples alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.properties import has_experts
from ...reference import Answer, Comparison, judge_gradients, token_errors
from ..observe import Graph, observe
from ..subject import Subject
from .alone import rounded
from .backward import sketch_backward, trained_parameters

# Gives a stack of sketches. With a number, it gives them under other rounding, drawn from that seed.
Sketches = Callable[[int | None], Tensor]


class NoBackwardPass(RuntimeError):
    """The backward pass raised, so nothing is known of the gradients."""


@dataclass(frozen=True)
class GradientComparison:
    names: list[str]
    found: Tensor
    wanted: Tensor
    comparison: Comparison

    @property
    def differs(self) -> bool:
        return self.comparison.answer is Answer.DIFFERENT

    @property
    def error(self) -> float:
        """Of all the gradients together, relative to their size."""
        return float((self.found - self.wanted).norm() / self.wanted.norm().clamp(min=1e-30))

    @property
    def last_affected(self) -> str:
        """The differing parameter nearest the output, which is where the backward pass first goes wrong."""
        return self.names[int(np.flatnonzero(self.comparison.differs)[-1])]

    def __str__(self) -> str:
        size = float(self.found.norm() / self.wanted.norm().clamp(min=1e-30))
        angle = cosine(self.found, self.wanted)
        return (
            f"The gradients of {int(self.comparison.differs.sum()):,} of {len(self.names):,} parameters differ. "
            f"Together they are {size:.3g} times as large as alone, at a cosine of {angle:.3f}."
        )


def gradient_of(subject: Subject, batch: Any, loss: Callable[[Graph], Tensor], rounding: int | None = None) -> Tensor:
    """The sketches of the gradient that the set-up's backward pass gives for `loss`."""
    sketches = []

    def backward(graph: Graph) -> None:
        try:
            sketches.append(sketch_backward(loss(graph), list(trained_parameters(subject.model).values())))
        except RuntimeError as error:
            if "out of memory" in str(error):
                raise
            raise NoBackwardPass(str(error)) from error

    with rounded(rounding):
        observe(subject, batch, backward=backward)
    return sum(sketches[1:], sketches[0])


def compare_gradients(model: Any, packed: Sketches, alone: Sketches, tokens: int) -> GradientComparison:
    found, wanted = packed(None), alone(None)
    comparison = judge_gradients(
        (token_errors(found, wanted) - _drift(model, tokens)).clip(min=0),
        lambda: token_errors(packed(0), found),  # one backward pass, where the alone run takes one for each example
        lambda: token_errors(alone(0), wanted),
        experts=has_experts(model),
    )
    return GradientComparison(list(trained_parameters(model)), found, wanted, comparison)


def _drift(model: Any, tokens: int) -> np.ndarray:
    """For each trained parameter, the error that it may have only because the batch has that many tokens.

    On a CPU, PyTorch adds up the gradients of a LayerNorm and of an embedding token by token, in their own precision.
    In bf16 that loses a seventh of the sum over 750 tokens, padded or packed, and other rounding loses just the same.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Embedding) or _is_layer_norm(layer)]
    summed = {weight for layer in layers for weight in layer.parameters() if weight.is_cpu and weight.itemsize < 4}
    steps = [torch.finfo(each.dtype).eps if each in summed else 0 for each in trained_parameters(model).values()]
    return np.array(steps) * tokens / 16


def _is_layer_norm(module: nn.Module) -> bool:
    return any(kind.__name__.endswith("LayerNorm") for kind in type(module).__mro__)


def cosine(first: Tensor, second: Tensor) -> float:
    return float((first * second).sum() / (first.norm() * second.norm()).clamp(min=1e-30))
