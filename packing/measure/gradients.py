"""How far a way of packing turns the weights' gradient from that of the examples alone.

The right gradient is the only copy that is kept. Any other is compared weight by weight as it arrives, and dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core.batch import Batch, to_device
from ..core.collate import pad
from ..core.errors import PackingError
from ..core.labels import Feature
from ..core.segments import IGNORE
from ..models.anatomy import layers_of
from ..models.devices import free_memory, input_device
from ..models.experiments import preserved
from ..models.gradients import gradients_set_aside

_FEW_TOKENS = 16  # of padding, which cost less than another backward pass


@dataclass(frozen=True)
class GradientError:
    loss: float
    angle: float  # in degrees, between this gradient and the right one
    error: float  # their distance, as a share of the right one's length
    by_layer: np.ndarray  # that error, for each layer's weights
    by_token: np.ndarray  # the length of the gradient that the traced tokens' loss sends to each token's embedding


class RightGradient:
    """The gradient of the mean loss over the tokens of these examples, when none can read another."""

    def __init__(self, model: Any, features: Sequence[Feature]) -> None:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        size = sum(weight.nbytes for weight in weights)
        if 1.5 * size > free_memory(input_device(model)):
            raise PackingError(
                f"This model's gradient takes {size / 2**30:.1f} GB, which does not fit. Choose a smaller one."
            )
        batches = [to_device(pad(group), input_device(model)) for group in _of_like_length(features)]
        targets = sum(int((batch["labels"] != IGNORE).sum()) for batch in batches)
        if not targets or not weights:
            raise PackingError("No token of this row has a label, or no weight is trained, so there is no gradient.")
        self.loss = 0.0
        with preserved(model), torch.enable_grad(), gradients_set_aside(weights):
            for batch in batches:
                loss = _token_losses(model, batch).sum() / targets
                loss.backward()
                self.loss += loss.item()
            self._gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
        self._lengths = {weight: _length(gradient) for weight, gradient in self._gradients.items()}

    def compare(self, model: Any, batch: Batch, traced: slice) -> GradientError:
        """`model` has the same weights, and `batch` is one packed row. `traced` are the tokens of one example."""
        batch = to_device(batch, input_device(model))
        lengths, distances = dict.fromkeys(self._lengths, 0.0), dict(self._lengths)

        def measure(weight: nn.Parameter) -> None:
            assert weight.grad is not None
            lengths[weight] = _length(weight.grad)
            distances[weight] = _length(weight.grad.sub_(self._gradients[weight]))
            weight.grad = None

        weights = [weight for weight in model.parameters() if weight.requires_grad]
        with preserved(model), torch.enable_grad(), gradients_set_aside(weights):
            embeddings = model.get_input_embeddings()(batch.pop("input_ids")).requires_grad_()
            losses = _token_losses(model, batch | {"inputs_embeds": embeddings})[0]
            own_loss = losses[traced.start : traced.stop - 1].sum()
            [to_tokens] = torch.autograd.grad(own_loss, embeddings, retain_graph=True)
            loss = losses.sum() / (batch["labels"][0, 1:] != IGNORE).sum()
            with _as_gradients_arrive(list(self._gradients), measure):
                loss.backward()

        def total(of: dict[nn.Parameter, float], module: nn.Module = model) -> float:
            return float(np.linalg.norm([of.get(weight, 0.0) for weight in module.parameters()]))

        by_layer = [total(distances, layer) / (total(self._lengths, layer) or 1) for layer in layers_of(model)]
        by_token = to_tokens[0].float().norm(dim=-1).cpu().numpy()
        angle = _angle(total(lengths), total(self._lengths), total(distances))
        return GradientError(loss.item(), angle, total(distances) / total(self._lengths), np.array(by_layer), by_token)


def _of_like_length(features: Sequence[Feature]) -> list[list[Feature]]:
    """Groups to run as padded batches. A backward pass for each example would write the whole gradient each time."""
    groups: list[list[Feature]] = []
    for feature in sorted(features, key=lambda each: len(each["input_ids"])):
        if not groups or len(feature["input_ids"]) > 1.5 * len(groups[-1][0]["input_ids"]) + _FEW_TOKENS:
            groups.append([])
        groups[-1].append(feature)
    return groups


def _token_losses(model: Any, batch: Batch) -> Tensor:
    """(B, T - 1): the loss of each token's prediction of the next label."""
    logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
    targets = batch["labels"][:, 1:]
    losses = functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view_as(targets)


def _length(tensor: Tensor) -> float:
    """Row by row first, as one long sum in fp32 would lose digits."""
    return float(tensor.norm(dim=-1, dtype=torch.float32).norm())


def _angle(first: float, second: float, distance: float) -> float:
    """Between two vectors of these lengths. The law of cosines, in a form that is accurate for small angles.

    >>> round(_angle(3, 4, 5))
    90
    """
    half_sine = np.sqrt(np.clip((distance**2 - (first - second) ** 2) / (4 * first * second), 0, 1))
    return float(np.degrees(2 * np.arcsin(half_sine)))


@contextmanager
def _as_gradients_arrive(weights: list[nn.Parameter], callback: Callable[[Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for weight in weights:
            stack.callback(weight.register_post_accumulate_grad_hook(callback).remove)
        yield
