"""The experiments. *Swap*: replace some tokens and see what else moves. *Diff*: compare with the alone run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch, pad
from ...errors import PackingError
from ...models.properties import input_device, uses_tf32
from ...recipes import RECIPES
from ..locate import Located, locate
from ..probes import Probe, Probes
from ..subject import Run, Subject, call_model, observe, thinned


def errors(found: Tensor, wanted: Tensor) -> np.ndarray:
    """Each token's distance from `wanted`, relative to the spread of a typical token's values. NaN is far."""
    finite = wanted.abs() < 1e30  # a model may set reserved logits to -inf
    found, wanted = found.where(finite, 0), wanted.where(finite, 0)
    spread = (wanted - wanted.mean(1, keepdim=True)).norm(dim=1).median().clamp(min=1e-30)
    return ((found - wanted).norm(dim=1) / spread).nan_to_num(1e9, 1e9).numpy()


@dataclass
class Effect:
    """What an experiment did to some tokens."""

    tokens: list[tuple[int, int]] = field(default_factory=list)  # those that moved beyond noise
    gap: float = 0.0  # the largest change of a logit
    by_example: dict[int, float] = field(default_factory=dict)  # the same, for each example
    layers: dict[str, float] = field(default_factory=dict)  # the largest relative change in each
    by_gradient: bool = False  # the change is as small as noise, but the gradient shows the path

    def __bool__(self) -> bool:
        return bool(self.tokens)

    def first_layer(self, noise: float = 0.0) -> str | None:
        least = max(0.02 * max(self.layers.values(), default=0), noise)
        return next((name for name, change in self.layers.items() if change > least), None)


class Reference:
    """The examples run alone, and how far two correct runs lie apart in this dtype and kernel."""

    def __init__(self, model: Any, probes: Probes, like: Run, short: list[Probe]) -> None:
        self.model, self.probes, self._like = model, probes, like
        self._alone: dict[tuple, Run] = {}
        dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()} | {like.autocast or torch.float32}
        tf32 = uses_tf32(input_device(model))
        epsilon = max(*(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1), 1e-3 * tf32)
        # In half precision a near tie sends the odd token to another expert, which is no fault.
        self._flips = epsilon > 1e-4 and any("expert" in name for name, _ in model.named_parameters())
        batch = pad(short)
        del batch["labels"], batch["attention_mask"]  # right padding cannot reach a causal model's real tokens
        self.noise = 0.0
        for mask in (None, pad(short)["attention_mask"]):  # with and without, as they take different kernels
            run = observe(model, self.plain, {**batch, "attention_mask": mask}, from_hidden=like.from_hidden)
            rows = run.logits.unflatten(0, batch["input_ids"].shape)
            for row, probe in zip(rows, short, strict=True):
                found = errors(row[: len(probe["input_ids"])], self.alone(probe).logits)
                self.noise = max(self.noise, float(self._steady(found).max()))
        self.tolerance = max(4 * self.noise, 4 * epsilon, 2e-5)
        # A swap keeps every shape, so it stays sharp even where padding upsets a model that is not causal.
        self._swap_tolerance = min(self.tolerance, max(0.05, 100 * epsilon))

    def alone(self, probe: Probe) -> Run:
        key = tuple(probe["input_ids"])
        if key not in self._alone:
            batch = {"input_ids": torch.tensor([key]), "use_cache": False}
            self._alone[key] = observe(self.model, self.plain, batch, from_hidden=self._like.from_hidden)
        return self._alone[key]

    def beyond_noise(self, found: np.ndarray, swapped: bool = False) -> np.ndarray:
        return self._steady(found) > (self._swap_tolerance if swapped else self.tolerance)

    def control(self, short: list[Probe]) -> Effect:
        """A known leak, which the swap must see."""
        naive = Subject(self.model, RECIPES["naive"].collate, self.plain)
        return Trial(naive, short[:2], self).swap([0])

    def _steady(self, found: np.ndarray) -> np.ndarray:
        """With experts in half precision, only what holds for four tokens running counts."""
        if not self._flips or len(found) < 2:
            return found
        window = min(4, len(found))
        lows = np.lib.stride_tricks.sliding_window_view(found, window).min(1)
        return np.append(lows, np.repeat(lows[-1], window - 1))

    def plain(self, model: Any, batch: Batch) -> Any:
        with torch.autocast(input_device(model).type, self._like.autocast, enabled=bool(self._like.autocast)):
            return call_model(model, {name: value for name, value in batch.items() if name != "labels"})


class Trial:
    """One set of probes, collated and run."""

    def __init__(self, subject: Subject, probes: list[Probe], reference: Reference, batch: Any = None) -> None:
        self.subject, self.probes, self.reference = subject, probes, reference
        self.batch = subject.batch(probes) if batch is None else batch
        self.found: Located = locate(self.batch, probes)
        self.base = subject.run(self.batch, whole=sum(len(probe["input_ids"]) for probe in probes) <= 128)
        if len(self.base.logits) != self.found.ids.size:
            raise PackingError(
                f"The call gave logits for {len(self.base.logits):,} of the batch's {self.found.ids.size:,} tokens. "
                "Return the logits of every token."
            )

    def swap(self, sources: list[int]) -> Effect:
        """Replace the tokens of these examples, and watch all the others."""
        places = self.found.places
        changed = np.concatenate([places[example] for example in sources])
        return self._swapped(changed, {e: places[e] for e in range(len(places)) if e not in sources})

    def swap_endings(self, example: int) -> Effect:
        """Replace the second half of one example, and watch its first."""
        places = self.found.places[example]
        return self._swapped(places[len(places) // 2 :], {example: places[: len(places) // 2]})

    def diff(self, run: Run | None = None) -> Effect:
        effect, run = Effect(), run or self.base
        for example, probe in enumerate(self.probes):
            if len(places := self.found.intact(example)):
                self._record(effect, example, run, places, self.reference.alone(probe), np.arange(len(places)))
        return effect

    def _swapped(self, changed: np.ndarray, watched: dict[int, np.ndarray]) -> Effect:
        changed, key = changed[changed >= 0], self.found.key
        ids = self.found.ids.flatten()
        ids[changed] = self.reference.probes.others(ids[changed])
        run = self.subject.run({**self.batch, key: torch.from_numpy(ids).view(self.batch[key].shape)})
        effect = Effect()
        watched = {example: places for example, places in watched.items() if (places >= 0).any()}
        for example, places in watched.items():
            self._record(effect, example, run, places[places >= 0], self.base, places[places >= 0])
        if effect.gap > 0 and not effect:
            # Too small to tell from rounding. But no path at all gives a gradient of exactly zero.
            for example, places in watched.items():
                if effect.by_example[example] > 0 and self._has_path(changed, places[places >= 0]):
                    moved = errors(*_same_columns(run.logits[places], self.base.logits[places])) * (places >= 0)
                    effect.tokens += [(example, position) for position in np.flatnonzero(moved).tolist()]
                    effect.by_gradient = True
        return effect

    def _record(self, effect: Effect, example: int, run: Run, places: Any, wanted: Run, theirs: Any) -> None:
        found, expected = _same_columns(run.logits[places], wanted.logits[theirs])
        moved = self.reference.beyond_noise(errors(found, expected), swapped=wanted is self.base)
        effect.tokens += [(example, position) for position in np.flatnonzero(moved).tolist()]
        effect.by_example[example] = float(
            torch.where(found == expected, 0, found - expected).abs().nan_to_num(1e9).max()
        )
        effect.gap = max(effect.gap, effect.by_example[example])
        for name, values in run.layers.items():
            if len(values) == len(run.logits) and len(other := wanted.layers.get(name, values[:0])) == len(
                wanted.logits
            ):
                change = float(errors(values[places], other[theirs]).max())
                effect.layers[name] = max(effect.layers.get(name, 0.0), change)

    def _has_path(self, sources: np.ndarray, targets: np.ndarray) -> bool:
        if self.found.ids.size > 512:
            return False  # the graph would outgrow the model
        try:
            with torch.enable_grad():
                run = self.subject.run(self.batch, graph=True)
                logits = run.logits[targets]
                weights = torch.randn(logits.shape).to(logits.device) * logits.isfinite()
                gradient = torch.autograd.grad(logits, run.embeddings[0], weights)[0].flatten(0, -2)
        except (RuntimeError, IndexError):  # the call detaches its output, or its kernels have no backward pass
            return False
        return len(gradient) == self.found.ids.size and bool(gradient[sources].nan_to_num().any())


def _same_columns(found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """A long run keeps every n-th logit, and a short one all of them."""
    return (found, wanted) if found.shape[1] == wanted.shape[1] else (thinned(found), thinned(wanted))
