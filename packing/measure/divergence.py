"""How far a way of packing moves a model's predictions and its gradient from those of the examples alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ..core.batch import Batch, additive_mask, to_device
from ..core.collate import collate, pad
from ..core.errors import PackingError, brief, count
from ..core.labels import Feature
from ..core.segments import IGNORE, Segments
from ..models.anatomy import layers_of
from ..models.devices import free_memory, input_device, raise_if_out_of_memory
from ..models.experiments import preserved
from ..models.gradients import gradients_set_aside
from ..reference import Answer
from ..steps.losses import example_losses

TOP = 5


@dataclass(frozen=True)
class Divergence:
    """Plain arrays, one entry per token of the row unless noted."""

    gap: np.ndarray  # largest difference from an alone logit
    kl: np.ndarray  # KL(alone || this), in nats
    top_ids: np.ndarray  # (T, TOP) likeliest next tokens
    top_probabilities: np.ndarray
    losses: np.ndarray  # per example; NaN for one without targets
    targets: np.ndarray  # per example, how many


@torch.no_grad()
def packed_logits(model: Any, features: Sequence[Feature], collator: Callable[[Sequence[Feature]], Batch]) -> Tensor:
    batch = to_device(collator(features), input_device(model))
    del batch["labels"]
    with preserved(model):
        return model(**batch).logits[0]


def diverge(logits: Tensor, alone: Tensor, features: Sequence[Feature]) -> Divergence:
    columns: list[tuple[Tensor, ...]] = []
    for found, wanted in zip(logits.split(128), alone.split(128), strict=True):  # bounds the temporaries
        found, wanted = found.float(), wanted.float()
        log_q, log_p = found.log_softmax(-1), wanted.log_softmax(-1)
        kl = (log_p.exp() * (log_p - log_q)).nansum(-1).clamp(min=0)
        top = log_q.topk(min(TOP, log_q.shape[-1]))
        columns.append(((found - wanted).nan_to_num().abs().amax(-1), kl, top.indices, top.values.exp()))
    losses, targets = example_losses(logits[None], collate(features))
    gap, kl, ids, probabilities = (torch.cat(column).cpu().numpy() for column in zip(*columns, strict=True))
    losses = losses.masked_fill(targets == 0, torch.nan)
    return Divergence(gap, kl, ids, probabilities, losses.cpu().numpy(), targets.cpu().numpy())


# Gradients. Only the right one is kept. Any other is compared weight by weight as it arrives, and dropped.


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


# A row whose mask, boundaries, positions or labels were changed by hand.


@dataclass(frozen=True)
class MaskEdit:
    """With no argument it is correct packing. The mask, positions and labels all follow a moved boundary.

    >>> print(MaskEdit(flips=frozenset({(2, 0)})).mask(Segments([2, 2])).astype(int))
    [[1 0 0 0]
     [1 1 0 0]
     [1 0 1 0]
     [0 0 1 1]]
    >>> MaskEdit(shifts=(1,)).moved(Segments([2, 2])).offsets
    array([0, 3, 4], dtype=int32)
    """

    shifts: tuple[int, ...] = ()  # by how many tokens each boundary is moved to the right
    flips: frozenset[tuple[int, int]] = frozenset()  # (query, key) cells that are switched after that
    reset_positions: bool = True
    boundary_labels: bool = True  # the first token after a boundary is no target

    def moved(self, segments: Segments) -> Segments:
        if len(self.shifts) >= len(segments):
            raise PackingError(f"The edit moves {len(self.shifts)} boundaries, and the row has {len(segments) - 1}.")
        offsets = segments.offsets.tolist()
        for boundary, shift in enumerate(self.shifts, 1):
            offsets[boundary] += shift
        if offsets != sorted(set(offsets)):
            raise PackingError("The edit moves a boundary onto or past the next one.")
        return Segments(np.diff(offsets))

    def mask(self, segments: Segments) -> NDArray[np.bool_]:
        mask = self.moved(segments).mask()
        for query, key in self.flips:
            if query == key or not 0 <= min(query, key) <= max(query, key) < segments.total:
                raise PackingError(f"The edit switches cell ({query}, {key}), which is the diagonal or off the mask.")
            mask[query, key] = not mask[query, key]
        return mask

    def row(self, features: Sequence[Feature]) -> "HandMadeRow":
        segments = Segments([len(feature["input_ids"]) for feature in features])
        moved = self.moved(segments)
        positions = moved.position_ids if self.reset_positions else np.arange(segments.total)
        labels = np.concatenate([feature.get("labels", feature["input_ids"]) for feature in features])
        labels[moved.offsets[:-1] if self.boundary_labels else 0] = IGNORE
        tokens = np.concatenate([feature["input_ids"] for feature in features])
        return HandMadeRow(tokens, self.mask(segments), positions, labels)


@dataclass(frozen=True)
class HandMadeRow:
    tokens: NDArray  # (T,)
    mask: NDArray[np.bool_]  # (T, T)
    positions: NDArray  # (T,)
    labels: NDArray  # (T,)

    @torch.no_grad()
    def logits(self, model: Any) -> Tensor:
        """(T, vocabulary)."""
        ids, positions = (
            torch.tensor(each, device=input_device(model))[None] for each in (self.tokens, self.positions)
        )
        mask = additive_mask(torch.tensor(self.mask, device=ids.device), model.dtype)[None, None]
        try:
            with preserved(model):
                return model(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False).logits[0]
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise PackingError(
                f"This model does not take a mask made by hand ({brief(error)}). Choose another."
            ) from None

    def faults(self, right: "HandMadeRow", own: NDArray[np.bool_] | None = None) -> "Faults":
        """`own` is the right mask without its window. The first label is never a target, so it cannot be wrong."""
        own = right.mask if own is None else own
        opened, closed, too_far = self.mask & ~own, right.mask & ~self.mask, self.mask & own & ~right.mask
        labels = (self.labels != right.labels)[1:]
        return Faults(int(opened.sum()), int(closed.sum()), int(labels.sum()), int(too_far.sum()))


@dataclass(frozen=True)
class Faults:
    """How a row departs from correct packing, in counts."""

    opened: int  # cells that show a token what it does not see alone
    closed: int  # cells that the example has when alone
    labels: int
    too_far: int = 0  # cells of a token's own example that lie past its window

    def verdict(self, logits: Answer) -> tuple[str, str]:
        """One of the detector's verdicts, and its reason. `logits` says whether they are those of the run alone."""
        opened = f"Tokens can read what they never see alone, through {count(self.opened, 'cell')}"
        if logits == Answer.DIFFERENT and self.opened:
            return "leaks", f"{opened}."
        if logits == Answer.DIFFERENT and self.too_far:
            return "differs", f"No example reads another, but {count(self.too_far, 'cell')} reach past the window."
        if logits == Answer.DIFFERENT and self.closed:
            return "differs", f"The examples lack {count(self.closed, 'cell')} that they have alone."
        if logits == Answer.DIFFERENT:
            return "differs", "The mask is right, but this model's logits depend on more, such as the position ids."
        if self.opened:
            return "inconclusive", f"{opened}, but here the effect is lost in rounding."
        if self.labels:
            return "differs", f"No logit stands out, but the loss has {count(self.labels, 'wrong label')}."
        if logits == Answer.CANNOT_TELL:
            return "inconclusive", "In this precision, the model's own rounding could hide a fault."
        return "exact", "Every example gets the logits and labels that it gets alone."
