"""A model's real attention weights on a packed row, and which heads carry a leak into one prediction.

A large weight alone means little: many heads park their attention on a token that gives them nothing. So a cell is
scored by its weight times the gradient of the prediction with respect to that weight. That estimates how much the
prediction would fall without what the cell carries.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.batch import to_device
from ..core.collate import collate
from ..core.errors import PackingError
from ..core.labels import Feature
from ..core.segments import Segments
from ..models import internals
from ..models.devices import input_device
from ..models.experiments import preserved
from ..recipes import Recipe


@dataclass(frozen=True)
class Attention:
    """L layers, H heads, T tokens. All but `weights` and `shares` are about the chosen token's prediction."""

    token: int
    predicted: int  # the id that the model finds likeliest after it
    layer: int
    head: int
    weights: np.ndarray  # (T, T), of that head
    effects: np.ndarray  # (L, H): what each head's reading of other examples adds to the prediction's log-odds
    sources: np.ndarray  # (L, H): the token of another example that adds most
    source_weights: np.ndarray  # (L, H): the attention that the chosen token gives to that one
    shares: np.ndarray  # (L, H): how much of the later examples' attention crosses a boundary, on average

    def ranking(self, most: int) -> list[tuple[int, int]]:
        """Layer and head of those that raise the prediction, the strongest first."""
        order = np.argsort(-self.effects, axis=None, kind="stable")[:most]
        heads = [divmod(int(index), self.effects.shape[1]) for index in order]
        return [head for head in heads if self.effects[head] > 0]


def attention(
    model: Any, features: Sequence[Feature], recipe: Recipe, token: int, layer: int | None, head: int | None
) -> Attention:
    """Where `layer` or `head` is None, the one with the largest effect on the prediction after `token`."""
    segments = Segments([len(feature["input_ids"]) for feature in features])
    batch = to_device(recipe.collate(features, model.dtype), input_device(model))
    del batch["labels"]
    with _eager(model), preserved(model), torch.enable_grad():
        output = model(**batch, output_attentions=True)
        layers = _weights_in(output, segments)
        predicted, log_odds = _top_prediction(output.logits[0, token])
        gradients = torch.autograd.grad(log_odds, layers, allow_unused=True)
    if any(gradient is None for gradient in gradients):
        raise PackingError("This model reports copies of its attention weights, so their effect cannot be traced.")

    heads = min(weights.shape[1] for weights in layers)
    for what, index, size in (("layer", layer, len(layers)), ("head", head, heads)):
        if index is not None and not 0 <= index < size:
            raise PackingError(f"There is no {what} {index}. Choose one from 0 to {size - 1}.")
    crossing = segments.segment_ids[:, None] != segments.segment_ids
    read = np.stack([_array(weights[0, :heads, token]) for weights in layers])  # (L, H, T)
    slopes = np.stack([_array(gradient[0, :heads, token]) for gradient in gradients])
    carried = read * slopes * crossing[token]
    effects = carried.sum(-1)
    sources = np.where(crossing[token] & (read > 0), carried, -np.inf).argmax(-1)
    source_weights = np.take_along_axis(read * crossing[token], sources[..., None], -1)[..., 0]

    later_tokens = max(segments.total - int(segments.lengths[0]), 1)
    shares = np.stack([(_array(weights[0, :heads]) * crossing).sum((1, 2)) for weights in layers]) / later_tokens
    if layer is None:
        layer = int((effects.max(1) if head is None else effects[:, head]).argmax())
    if head is None:
        head = int(effects[layer].argmax())
    shown = _array(layers[layer][0, head])
    return Attention(token, predicted, layer, head, shown, effects, sources, source_weights, shares)


@dataclass(frozen=True)
class ByLayer:
    """One value for each layer of a naive row: a mean over the tokens of all examples but the first."""

    taken: np.ndarray  # the share of attention that goes to other examples, in the average head
    taken_by_first_token: np.ndarray  # the part of that which rests on the row's first token
    error: np.ndarray  # how far the layer's output is from that alone, as a share of its length


@torch.no_grad()
def by_layer(model: Any, features: Sequence[Feature]) -> ByLayer:
    """For two or more examples."""
    segments = Segments([len(feature["input_ids"]) for feature in features])
    ids = collate(features)["input_ids"].to(input_device(model))
    options = {"output_hidden_states": True, "use_cache": False}
    with _eager(model), preserved(model):
        naive = model(ids, output_attentions=True, **options)
        alone = [torch.cat(model(ids[:, own], **options).hidden_states[1:]) for own in segments.slices[1:]]
    later = slice(segments.lengths[0], None)
    crossing = (segments.segment_ids[:, None] != segments.segment_ids)[later]
    weights = np.stack([_array(layer[0, :, later]).mean(0) for layer in _weights_in(naive, segments)])
    found, wanted = _array(torch.cat(naive.hidden_states[1:])[:, later]), _array(torch.cat(alone, 1))
    errors = np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
    return ByLayer((weights * crossing).sum(-1).mean(-1), weights[:, :, 0].mean(-1), errors.mean(-1))


def _weights_in(output: Any, segments: Segments) -> list[Tensor]:
    """Of each attention layer, (1, H, T, T)."""
    layers = [weights for weights in getattr(output, "attentions", None) or () if weights is not None]
    if not layers or layers[0].shape[-2:] != (segments.total, segments.total):
        raise PackingError("This model does not report a weight for each pair of tokens, so it has no map to show.")
    return layers


def _top_prediction(logits: Tensor) -> tuple[int, Tensor]:
    """The likeliest token, and its log-odds against all others."""
    logits, top = logits.float(), int(logits.argmax())
    others = torch.cat([logits[:top], logits[top + 1 :]])
    return top, logits[top] - others.logsumexp(0)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().nan_to_num().cpu().numpy()


@contextmanager
def _eager(model: Any) -> Iterator[None]:
    """Fused kernels never form the weights."""
    before = internals.attention_implementation(model.config)
    internals.set_attention_implementation(model.config, "eager")
    try:
        yield
    finally:
        internals.set_attention_implementation(model.config, before)


@dataclass(frozen=True)
class Head:
    """One attention head, with every step kept, and the identity that explains a leak.

    A token's weights add up to 1. Let `taken`, which the app calls λ, be the part that goes to other examples. Then

        output = (1 - taken) * alone + taken * others

    because the weights within its own example keep their proportions. That holds for the same Q, K and V. In a real
    model only the first layer has those, since every later one starts from outputs that have already changed.

    >>> ones = np.ones((2, 1))
    >>> head = Head.attend(ones, ones, np.array([[4.0], [2.0]]), Segments([1, 1]), isolated=False)
    >>> head.output.ravel(), head.alone.ravel(), head.taken
    (array([4., 3.]), array([4., 2.]), array([0. , 0.5]))
    """

    scores: np.ndarray  # (T, T), before the mask
    mask: np.ndarray  # (T, T)
    weights: np.ndarray  # (T, T)
    weights_alone: np.ndarray  # (T, T)
    output: np.ndarray  # (T, D)
    alone: np.ndarray  # (T, D): the output of each example by itself
    taken: np.ndarray  # (T,): the weight that goes to other examples
    others: np.ndarray  # (T, D): the weighted mean of the values that are read there, or 0 if none is

    @classmethod
    def attend(
        cls, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, segments: Segments, isolated: bool
    ) -> "Head":
        scores = queries @ keys.T / np.sqrt(queries.shape[1])
        mask, own = segments.mask(isolated=isolated), segments.mask()
        weights, weights_alone = _softmax(scores, mask), _softmax(scores, own)
        taken = (weights * ~own).sum(1)
        others = _softmax(scores, mask & ~own) @ values
        return cls(scores, mask, weights, weights_alone, weights @ values, weights_alone @ values, taken, others)


def _softmax(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Over the open cells of each line. A line with none gets zeros."""
    masked = np.where(mask, scores, -np.inf)
    powers = np.exp(masked - np.nan_to_num(masked.max(1, keepdims=True), neginf=0))
    return powers / np.maximum(powers.sum(1, keepdims=True), 1)  # the largest power is 1
