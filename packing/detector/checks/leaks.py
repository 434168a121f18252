"""Does any output depend on another example's tokens, or on later ones? Swap them, and see what moves."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ..catalogue import finding
from ..causes.leaks import explain_leak
from ..masks import MeasuredMask, runs_of
from ..results import Result
from ..running.trial import Effect, Trial

_SHOWN = 6  # examples in the measured mask; each costs a call


def check_isolation(trial: Trial, difference: Effect, explains: bool, with_mask: bool, once: bool = False) -> Result:
    """A leak always gets its mask if `explains`."""
    everyone = trial.in_batch_order
    shown = _shown(trial, difference)
    groups: list[Collection[int]] = [[index] for index in shown] if with_mask else []
    if len(groups) < len(everyone):
        # So that neighbours, the batch's two ends and an example that differs are each watched.
        groups += [[index for index in everyone if index != example] for example, _ in difference.tokens[:1]]
        groups += [everyone[::2], everyone[1::2], everyone[:-1]][: 1 if once else 3]
    leaking = (group for group in groups if 0 < len(group) < len(everyone) and trial.swap(group))
    if (sources := next(leaking, None)) is None:
        no_influence = {"influence": [[0.0] * len(shown) for _ in shown]}
        return Result("isolation", measured=_measure(trial, shown) if with_mask else no_influence)
    if not explains:
        return Result("isolation", [finding("leak", "")])
    shown = _shown(trial, trial.swap(sources))
    measured = _measure(trial, shown)
    sources = next(([index] for index in shown if trial.swap([index])), sources)
    return Result("isolation", explain_leak(trial, sources, trial.swap(sources)), measured=measured)


def check_causality(trial: Trial, difference: Effect) -> Result:
    """Swap the second half of the longest example, and what follows the first token that differs."""
    longest = max(range(len(trial.examples)), key=lambda index: len(trial.found.intact(index)))
    cuts = [(longest, len(trial.found.intact(longest)) // 2)]
    cuts += [(example, position + 1) for example, position in difference.tokens[:1]]
    for example, start in cuts:
        if effect := trial.swap_ending(example, start):
            evidence = f"Replacing the end of example {example + 1} moved its earlier logits by {effect.gap:.3g}."
            return Result("causality", [finding("future_tokens", evidence, effect.first_layer(), effect.tokens)])
    return Result("causality")


def _shown(trial: Trial, effect: Effect) -> list[int]:
    """The first examples of the batch. If an affected one is further on, the first of its row and its neighbours."""
    order = [index for index in trial.in_batch_order if len(trial.found.intact(index))]
    at = order.index(effect.tokens[0][0]) if effect else 0
    if at < _SHOWN:
        return order[:_SHOWN]
    rows = [trial.found.places[index][0] // trial.found.width for index in order]
    first = min(rows.index(rows[at]), at - _SHOWN + 2)
    return [order[first], *order[at - _SHOWN + 3 : at + 2]]


def _measure(trial: Trial, shown: list[int]) -> dict[str, Any]:
    lengths = [len(trial.found.intact(index)) for index in shown]
    effects = [trial.swap([index]) if len(trial.examples) > 1 else Effect() for index in shown]
    reads, influence = [], []
    for effect in effects:
        moved = [np.array([position for owner, position in effect.tokens if owner == index]) for index in shown]
        reads.append([runs_of(positions) for positions in moved])
        influence.append([effect.by_example[i] if len(own) else 0.0 for i, own in zip(shown, moved, strict=True)])
    ids = [list(trial.examples[index].ids[:length]) for index, length in zip(shown, lengths, strict=True)]
    words = {token: trial.subject.vocabulary.text_of(token) for token in {token for own in ids for token in own}}
    tokens = [[words[token] or str(token) for token in own] for own in ids]
    mask = MeasuredMask(trial.case.name, shown, len(trial.examples), tokens, reads, trial.alone.controls[1])
    return {"mask": vars(mask), "influence": influence}
