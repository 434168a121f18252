"""Looking for leaks: which tokens to swap, and the controls that show what a swap can see."""

from collections.abc import Collection

from ...recipes import RECIPES
from ..cases import Case
from ..causes.catalogue import finding
from ..probes import Probes
from ..report import Finding
from .alone import Alone, Controls
from .trial import Effect, Trial

Leak = tuple[Collection[int], Effect]  # the examples that were swapped, and what that did to the others


def each_in_turn(trial: Trial) -> tuple[list[list[float]], Leak | None]:
    """Who influences whom, as [source][target] -> the largest change of a logit; and the leak that starts first."""
    size = len(trial.examples)
    effects = [trial.swap([source]) for source in range(size)]
    influence = [[0.0] * size for _ in range(size)]
    for source, effect in enumerate(effects):
        for target, _ in effect.tokens:
            influence[source][target] = effect.by_example[target]
    leaking = [source for source in range(size) if effects[source]]
    earliest = min(leaking, key=lambda source: trial.found.places[source].max(), default=None)
    return influence, None if earliest is None else ([earliest], effects[earliest])


def halves(trial: Trial, difference: Effect | None = None) -> list[Collection[int]]:
    """Examples to swap together, so that neighbours, the batch's two ends and one that differs are each watched."""
    everyone = trial.in_batch_order
    groups = [everyone[::2], everyone[1::2], everyone[:-1]]
    if difference:
        groups.insert(0, tuple(index for index in everyone if index != difference.tokens[0][0]))
    return [group for group in dict.fromkeys(groups) if 0 < len(group) < len(everyone)]


def first_leak(trial: Trial, groups: list[Collection[int]]) -> Leak | None:
    for sources in groups:
        if effect := trial.swap(sources):
            return sources, effect
    return None


def later_tokens(trial: Trial, difference: Effect) -> list[Finding]:
    """Swap the second half of the longest example, and what follows the first token that differs."""
    longest = max(range(len(trial.examples)), key=lambda index: len(trial.found.intact(index)))
    cuts = [(longest, len(trial.found.intact(longest)) // 2)]
    cuts += [(example, position + 1) for example, position in difference.tokens[:1]]
    for example, start in cuts:
        if effect := trial.swap_ending(example, start):
            evidence = f"Replacing the end of example {example + 1} moved its earlier logits by {effect.gap:.3g}."
            return [finding("future_tokens", evidence, effect.first_layer(), effect.tokens)]
    return []


def controls(alone: Alone, probes: Probes) -> Controls:
    """Two swaps on a plain call of the model, whose results hold for every set-up."""
    if alone.controls is None:
        pair = Case("", probes.short.examples[:2])
        naive = RECIPES["naive"].collate([example.feature() for example in pair.examples])
        known_leak = Trial(alone.plain, pair, alone, probes, naive).swap([0])
        single = Case("", pair.examples[1:])
        sees_ahead = Trial(alone.plain, single, alone, probes).swap_ending(0, single.tokens // 2)
        alone.controls = Controls(known_leak.gap if known_leak else 0.0, is_causal=not sees_ahead)
    return alone.controls
