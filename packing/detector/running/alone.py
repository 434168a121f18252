"""The examples run alone. `packing.reference` measures their noise; this adds the set-up's precision and images."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ...batch import Batch, to_device
from ...devices import autocast, raise_if_out_of_memory
from ...errors import PackingError, brief
from ...isolation.policy import isolations_in
from ...models.anatomy import is_plain
from ...models.properties import input_device
from ...models.state import overridden
from ...reference import Comparison, OtherOrder, OtherRounding, Reference, judge_lazily, token_errors
from ...segments import IGNORE
from ..data.locate import locate
from ..data.rows import Example, Row
from .observe import Graph, Run, Targets, logits_of, observe
from .subject import Subject

_LAYERS_KEPT = 64  # a longer example is run again if its layers are needed
_CONTROL = 16  # tokens


class NoBackwardPass(PackingError):
    """The backward pass raised, so nothing is known of the gradients."""


class Alone:
    """Remembers its runs, so that the recipes of a survey and the fixes of a check share them.

    Args:
        like: a run of the set-up, whose autocast and kind of output these runs get.
    """

    def __init__(self, subject: Subject, like: Run) -> None:
        self.model, self._subject = subject.model, subject
        self.plain = replace(subject, step=self._plain_step)
        self._autocast, self._from_hidden = like.autocast, like.from_hidden
        self._known_noise = 0.0
        self._references: dict[tuple, Reference] = {}
        self._runs: dict[tuple, Run] = {}
        self._gradients: dict[tuple, Tensor] = {}
        self._whole: dict[tuple, Tensor] = {}

    def call(self, inputs: Batch, **options: Any) -> Run:
        """A plain call of the untouched model, in the set-up's precision."""
        return observe(self.plain, inputs, inputs["input_ids"].numel(), **{"from_hidden": self._from_hidden, **options})

    def run(self, example: Example, with_layers: bool = False, whole: NDArray | None = None) -> Run:
        """`whole` are the positions whose logits are kept whole."""
        known = self._runs.get(example.key)
        if known is None or (with_layers and not known.layers) or whole is not None:
            run = self.call(example.as_inputs(), whole=whole)
            self._runs[example.key] = run if with_layers or len(example) <= _LAYERS_KEPT else replace(run, layers={})
        return self._runs[example.key]

    def whole_logits(self, example: Example, positions: NDArray) -> Tensor:
        key = (example.key, positions.tobytes())
        if key not in self._whole:
            self._whole[key] = self.run(example, whole=positions).whole_logits
        return self._whole[key]

    def compare(self, found: Tensor, wanted: Tensor, example: Example, *, measure: bool = False) -> Comparison:
        """Judge two results for the example's first tokens by the noise of its alone run.

        The noise that was measured on other examples is tried first, unless `measure`.
        """
        errors = token_errors(found, wanted)
        noises = [partial(lambda noise: noise()[:, : len(errors)], noise) for noise in self._noises(example)]
        if measure:
            self._known_noise = max(self._known_noise, float(np.median(noises[0]())))
            comparison = judge_lazily(errors, *noises)
            return replace(comparison, noise=np.maximum(comparison.noise, noises[0]().max(0)))
        return judge_lazily(errors, lambda: np.full_like(errors, self._known_noise), *noises)

    def gradient(self, example: Example, from_hidden: bool, rounding: int | None) -> Tensor:
        """The sketches of the gradient of the example's `cross_entropy`. `rounding` seeds `OtherRounding`."""
        key = (example.key, example.labels, from_hidden, rounding)
        if key not in self._gradients:
            slots = np.flatnonzero(np.array(example.labels[1:]) != IGNORE)
            loss = partial(cross_entropy, targets=np.stack([slots, np.array(example.labels)[slots + 1]]))
            inputs = example.as_inputs()
            self._gradients[key] = gradient_of(self.plain, inputs, len(example), loss, rounding, from_hidden)
        return self._gradients[key]

    @cached_property
    def controls(self) -> tuple[float, bool]:
        """How far a text's first half moves the logits of its second, a known leak; and whether the model is causal."""
        vocabulary, half = self._subject.vocabulary, _CONTROL // 2
        ids = np.resize(vocabulary.pool, _CONTROL)
        other = vocabulary.replace(ids)
        texts = ids, np.append(other[:half], ids[half:]), np.append(ids[:half], other[half:])
        whole, new_start, new_end = (Example(tuple(text.tolist()), ()) for text in texts)
        base, after, before = (self.run(example).logits for example in (whole, new_start, new_end))
        leaks = self.compare(torch.cat([base[:half], after[half:]]), base, whole).differs.any()
        sees_ahead = self.compare(before[:half], base[:half], whole).differs.any()
        return float((after - base)[half:].abs().nan_to_num().max()) if leaks else 0.0, not sees_ahead

    def _noises(self, example: Example) -> list[Callable[[], NDArray]]:
        if example.key not in self._references:
            first = iter([self.run(example).logits])  # the run that it takes for the truth is the one we have

            def run(_: Tensor) -> Tensor:
                logits = next(first, None)
                return self.call(example.as_inputs()).logits if logits is None else logits

            self._references[example.key] = Reference(self.model, run)
        return self._references[example.key].noises(example.ids)

    def _plain_step(self, inputs: Batch, backward: Callable[[Any], None]) -> None:
        if is_plain(self.model):
            return self._by_itself(inputs["input_ids"], backward)
        with overridden(isolations_in(self.model), removed=True):
            with autocast(input_device(self.model), self._autocast):
                output = self.model(**{"use_cache": False, **inputs})
            return backward(output)

    def _by_itself(self, ids: Tensor, backward: Callable[[Any], None]) -> None:
        """Only the set-up knows how to call a plain module. A last token is added, in case its collator drops one."""
        tokens = [*ids[0].tolist(), int(ids[0, -1])]
        row = Row.of(tokens, tokens)
        batch = self._subject.batch([row])
        found = locate(batch, row.examples)

        def finish(output: Any) -> None:
            if (logits := logits_of(output)) is None:
                raise PackingError("The call gave no logits. For a plain module, return them with the loss.")
            backward(logits.flatten(0, -2)[found.places[0][:-1]])

        self._subject.step(to_device(batch, ids.device), finish)


def rounded(seed: int | None) -> Any:
    """A context with other rounding, or with the usual one for None."""
    return nullcontext() if seed is None else OtherRounding(seed)


def cross_entropy(graph: Graph, targets: Targets) -> Tensor:
    """Summed. Hidden states are taken for logits too, as any function of them serves to test a backward pass."""
    slots, tokens = torch.from_numpy(targets).to(graph.outputs.device)
    return functional.cross_entropy(graph.outputs[slots].float(), tokens % graph.outputs.shape[1], reduction="sum")


def gradient_of(
    subject: Subject,
    batch: Any,
    slots: int,
    loss: Callable[[Graph], Tensor],
    rounding: int | None = None,
    from_hidden: bool = False,
) -> Tensor:
    """The sketches of the gradient that the set-up's backward pass gives for `loss`."""
    sketches = []

    def backward(graph: Graph) -> None:
        try:
            with nullcontext() if rounding is None else OtherOrder():
                sketches.append(graph.weights.sketch_backward(loss(graph)))
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise NoBackwardPass(f"The backward pass raises an error ({brief(error)}).") from error

    with rounded(rounding):
        observe(subject, batch, slots, from_hidden=from_hidden, backward=backward)
    return sum(sketches[1:], sketches[0])
