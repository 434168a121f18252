"""The exercises, the right answer to each, and hints on a wrong one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packing.lab import IGNORE, HandMadeRow, Segments

from .language import Rule

NO_WINDOW = 1_000_000
INDICES = {"may_read": ("q", "k"), "position": ("i",), "label": ("i",)}  # each rule, and what it is a rule of


@dataclass(frozen=True)
class Exercise:
    title: str
    task: str
    text: str  # its examples
    solution: tuple[str, str, str]
    window: int = NO_WINDOW
    shares_prefix: bool = False


_THREE = "The password is banana.\nThe password is long.\nCats sleep."
_OWN_EXAMPLE = "example[q] == example[k]"
_POSITION = "i - cu_seqlens[example[i]]"
_LABEL = "-100 if i == cu_seqlens[example[i]] else token[i]"
EXERCISES = {
    "causal": Exercise(
        "1. Causal",
        "One example. Let each token read itself and the tokens before it.",
        "The secret password is banana.",
        ("k <= q", "i", "token[i]"),
    ),
    "block": Exercise(
        "2. Block-diagonal",
        "Three examples in one row. Give each the mask, the positions and the labels that it has alone.",
        _THREE,
        (f"k <= q and {_OWN_EXAMPLE}", _POSITION, _LABEL),
    ),
    "window": Exercise(
        "3. Sliding window",
        "The same, but a token reads at most `window` tokens, itself included.",
        _THREE,
        (f"k <= q and {_OWN_EXAMPLE} and q - k < window", _POSITION, _LABEL),
        window=3,
    ),
    "prefix": Exercise(
        "4. Shared prefix",
        "The first `prefix` tokens are stored once, in example 0. They are also the start of every later example.",
        "The secret password is banana.\nThe secret password is long.\nThe secret password is lost.",
        (f"k <= q and ({_OWN_EXAMPLE} or k < prefix)", f"{_POSITION} + (prefix if example[i] > 0 else 0)", _LABEL),
        shares_prefix=True,
    ),
}


class Case:
    """One row to solve: what the rules are given, and what they must make of it."""

    def __init__(self, examples: Sequence[Any], window: int, shares_prefix: bool) -> None:
        self.examples = [np.asarray(ids) for ids in examples]
        # Each example keeps the last token that they have in common, so that it can predict its own next one.
        prefix = max(int(Segments.sharing(self.examples).shared[1:].min()) - 1, 0) if shares_prefix else 0
        self.tree = Segments([len(ids) for ids in examples], [0] + [prefix] * (len(examples) - 1))
        self.stored = Segments(self.tree.lengths - self.tree.shared)
        tokens = np.concatenate(self.examples)[self.tree.distinct_tokens]
        positions = self.tree.position_ids[self.tree.distinct_tokens]
        mask = self.tree.tree_mask() & (positions[:, None] - positions < window)
        self.right = HandMadeRow(tokens, mask, positions, np.where(self.stored.position_ids == 0, IGNORE, tokens))
        i = np.arange(len(tokens))
        self.given: dict[str, Any] = {"i": i, "q": i[:, None], "k": i[None, :], "window": window, "prefix": prefix}
        self.given |= {
            "example": self.stored.segment_ids,
            "cu_seqlens": self.stored.offsets.astype(int),
            "token": tokens,
        }

    def result_of(self, name: str, rule: Rule) -> np.ndarray:
        """A value for each cell of the mask, or for each token."""
        shape = self.right.mask.shape if name == "may_read" else self.right.tokens.shape
        return np.broadcast_to(rule.evaluate(self.given), shape)

    def row(self, rules: Mapping[str, Rule]) -> HandMadeRow:
        return HandMadeRow(self.right.tokens, *(self.result_of(name, rules[name]) for name in INDICES))

    def is_wrong(self, name: str, result: np.ndarray) -> np.ndarray:
        if name == "label":  # nothing comes before the first, so the loss never reads it
            return (result != self.right.labels) & (self.given["i"] > 0)
        return result != (self.right.mask if name == "may_read" else self.right.positions)

    def hint(self, name: str, result: np.ndarray) -> str | None:
        """On the first wrong cell or token."""
        wrong = np.argwhere(self.is_wrong(name, result))
        if not len(wrong):
            return None
        if name == "may_read":
            return self._on_a_cell(*wrong[0])
        [i] = wrong[0]
        if name == "position":
            return f"At i = {i} the position is {result[i]}. In its example alone, it is {self.right.positions[i]}."
        if self.right.labels[i] == IGNORE:
            return f"At i = {i} the label is {result[i]}, so the example before would be trained to predict this token."
        return f"At i = {i} the label is {result[i]}. It should be the token's own id: the model shifts labels."

    def _on_a_cell(self, q: int, k: int) -> str:
        example = self.given["example"]
        if self.right.mask[q, k]:
            what = "itself" if q == k else "in its own example" if example[q] == example[k] else "in the shared prefix"
            return f"q = {q} cannot read k = {k}, which is {what}."
        if k > q:
            return f"q = {q} reads k = {k}, which comes later. A token would see what it has to predict."
        if self.tree.tree_mask()[q, k]:
            return (
                f"q = {q} reads k = {k}, which is {q - k} back. A window of {self.given['window']} does not reach it."
            )
        return f"q = {q} reads k = {k}, but they are in examples {example[q]} and {example[k]}."


def another_case(exercise: Exercise) -> Case:
    """With other lengths, to catch a rule that has the numbers of the row on show written into it."""
    lengths = [2, 9, 1, 4] if "\n" in exercise.text else [11]
    prefix = [*range(10, 16)] if exercise.shares_prefix else []
    examples = [[*prefix, *range(100 * number, 100 * number + length)] for number, length in enumerate(lengths, 1)]
    return Case(examples, NO_WINDOW if exercise.window == NO_WINDOW else exercise.window + 1, exercise.shares_prefix)
