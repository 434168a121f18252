"""A model's real attention weights on a packed row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..batch import Feature, to_device
from ..errors import PackingError
from ..models.properties import input_device
from ..models.state import preserved
from ..recipes import Recipe
from ..segments import Segments


@dataclass(frozen=True)
class Attention:
    """A share is the mean over the tokens that have another example before them."""

    layer: int
    head: int
    weights: np.ndarray  # (T, T), of that head
    shares: np.ndarray  # (L, H): of each head's attention, what crosses a boundary
    first_token_shares: np.ndarray  # (L, H): what goes to the row's first token, a favourite place to park it


@torch.no_grad()
def attention(
    model: Any, features: Sequence[Feature], recipe: Recipe, layer: int | None, head: int | None
) -> Attention:
    """Real attention weights. Where `layer` or `head` is None, the one that reads other examples most."""
    segments = Segments([len(feature["input_ids"]) for feature in features])
    batch = to_device(recipe.collate(features, model.dtype), input_device(model))
    del batch["labels"]
    with _eager(model), preserved(model):
        layers = [w for w in getattr(model(**batch, output_attentions=True), "attentions", None) or () if w is not None]
    if not layers or layers[0].shape[-2:] != (segments.total,) * 2:
        raise PackingError("This model does not report a weight for each pair of tokens, so there is no map to show.")
    heads = min(weights.shape[1] for weights in layers)
    for what, index, size in (("layer", layer, len(layers)), ("head", head, heads)):
        if index is not None and not 0 <= index < size:
            raise PackingError(f"There is no {what} {index}. Choose one from 0 to {size - 1}.")
    owner = torch.from_numpy(segments.segment_ids).to(layers[0].device)
    crossing, later = owner[:, None] != owner, max(int((owner > 0).sum()), 1)
    sums, squares = [], []
    for weights in layers:
        crossed = weights[0, :heads].float() * crossing
        sums.append(crossed.sum(1) / later)
        squares.append(crossed[..., 1:].square().sum((1, 2)))  # favours a head that picks out tokens
    by_key, reading = (torch.stack(each).cpu().numpy() for each in (sums, squares))
    layer = int((reading.max(1) if head is None else reading[:, head]).argmax()) if layer is None else layer
    head = int(reading[layer].argmax()) if head is None else head
    return Attention(layer, head, layers[layer][0, head].float().cpu().numpy(), by_key.sum(-1), by_key[..., 0])


@contextmanager
def _eager(model: Any) -> Iterator[None]:
    """Fused kernels never form the weights."""
    before = model.config._attn_implementation
    model.config._attn_implementation = "eager"
    try:
        yield
    finally:
        model.config._attn_implementation = before
