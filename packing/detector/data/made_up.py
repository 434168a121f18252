"""Probes for a set-up that comes with no data: random examples, in cases that vary all that a bug can depend on.

Running an example alone costs a call of the model, so the cases reuse their examples wherever they can.
"""

from collections.abc import Sequence

import numpy as np

from ...errors import count
from ...models.vocabulary import Vocabulary
from ...segments import IGNORE
from .rows import Case, Row

_SHORT = (13, 19, 7, 11, 5)
_TINY = (3, 2, 2, 4)
_ALIGNED = (32, 32, 64, 17)  # boundaries on the edges of a kernel's blocks
_MIDDLING = (53, 47)
MANY = 270  # more examples than a byte can count

Tokens = list[int]


class MadeUpProbes:
    """Each has a final EOS, and every other one a masked prompt."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._bos = [] if vocabulary.bos is None else [vocabulary.bos]
        tokens = self._draw([*_SHORT, *_TINY])
        self._short, self._tiny = tokens[: len(_SHORT)], tokens[len(_SHORT) :]
        self._rows = _alternating(self._short)
        self.own = [Case("five short probes", self._rows)]

    def variations(self) -> list[Case]:
        """For faults of the collator."""
        first, second, third, fourth, fifth = self._rows
        fork = _row([*self._short[1][:9], *self._short[4]], prompt=9)
        twin = _row([*self._short[0][:6], self._short[2][-1]])
        return [
            Case("the short probes in another order", [fourth, fifth, first, third, second]),
            Case("a single probe", [first]),
            Case("two probes of equal length", [third, twin]),
            Case("probes that repeat, or begin alike", [third, third, _row(self._short[2]), second, fork, fifth]),
        ]

    def oddities(self) -> list[Case]:
        """For faults that depend on the tokens, and on where boundaries fall."""
        aligned = _alternating(self._draw(_ALIGNED))
        blocks = Case("probes of 32, 64 and 17 tokens", [aligned[index] for index in (0, 1, 2, 1, 0, 3)])
        return [*map(_twice_over, (self._edges(), self._conversations(), self._unfinished())), blocks]

    def full(self, tokens: int) -> Case | None:
        """Nearly every place of the row lies inside a later example, in whatever order a collator puts them."""
        return filled("middling probe", _alternating(self._draw(_MIDDLING)) * MANY, tokens)

    def many(self, tokens: int) -> Case | None:
        """Many examples, for bugs that count them."""
        kinds = [*_alternating(self._tiny[:-1]), _row(_with_turn(self._tiny[-1]), prompt=2)]
        picks = np.random.default_rng(0).integers(len(kinds), size=MANY)
        return filled("tiny probe", [kinds[index] for index in picks], tokens)

    def long(self, tokens: int, neighbours: int = 1, exactly: bool = False) -> Case | None:
        """One long example between short ones. `tokens` are those of all, or with `exactly` those of the long one."""
        before, after = [self._rows[2]] * neighbours, [self._rows[3]] * neighbours
        [ids] = self._draw([tokens if exactly else max(tokens - sum(row.tokens for row in before + after), 2)])
        long = _row(_with_turn(ids), prompt=len(ids) // 3)
        return Case(f"a probe of {len(ids):,} tokens between short ones", [*before, long, *after])

    def _edges(self) -> Case:
        vocabulary, (first, second, *_) = self._vocabulary, self._short
        odd = [*vocabulary.edges, *([] if vocabulary.pad is None else [vocabulary.pad])]
        inside, at_the_start = [*first[:2], *odd, *_with_turn(first[-5:])], [*odd, *second[-4:]]
        rows = [_row(inside), _row(at_the_start, prompt=len(odd)), self._rows[1], self._rows[4]]  # longer, and shorter
        return Case("probes with the lowest and highest token ids, and that of padding", rows)

    def _conversations(self) -> Case:
        first, _, third, _, fifth = self._short
        answers = [label for ids in (third, fifth) for label in _row(ids, prompt=2).examples[0].labels]
        two_answers = Row.of([*third, *fifth], answers)
        rows = [_row([*self._bos, *first[2:]], prompt=3), _row(self._turns()), two_answers]
        return Case("probes with special tokens inside", rows)

    def _unfinished(self) -> Case:
        first, second, _, fourth, _ = self._short
        # They differ, because a token that reads a copy of itself may come out just as it does alone.
        one_token = [_row([token]) for token in first[:4]]
        no_target = _row(second[:-1], prompt=len(second))
        rows = [_row(self._turns()[:-1]), no_target, _row(fourth[:-1]), *one_token, self._rows[2]]
        return Case("probes with no final EOS, with one token or with no target", rows)

    def _turns(self) -> Tokens:
        third, fifth, other_ends = self._short[2], self._short[4], self._vocabulary.ends[1:]
        return [*self._bos, *fifth, *self._bos, *third, third[-1], *other_ends, *fifth[:2], fifth[-1]]

    def _draw(self, lengths: Sequence[int]) -> list[Tokens]:
        """They share no token, if the vocabulary allows, so that any piece of one can be recognised."""
        total, pool, eos = sum(lengths), self._vocabulary.pool, self._vocabulary.eos
        tokens = np.random.default_rng(list(lengths)).choice(pool, total, replace=total > len(pool))
        parts = [part.tolist() for part in np.split(tokens, np.cumsum(lengths)[:-1])]
        return parts if eos is None else [[*ids[:-1], eos] for ids in parts]


def filled(noun: str, rows: list[Row], tokens: int, least: int = 2) -> Case | None:
    """As many of the rows as fit."""
    fitting = int(np.searchsorted(np.cumsum([row.tokens for row in rows]), tokens, side="right"))
    return Case(count(fitting, noun), rows[:fitting]) if fitting >= least else None


def _twice_over(case: Case) -> Case:
    """So that each example has a neighbour on either side, also if a collator sorts them or deals them out to rows."""
    return Case(case.name, [*case.rows, *case.rows[1:], case.rows[0]])


def _row(ids: Tokens, prompt: int = 0) -> Row:
    return Row.of(ids, [IGNORE if index < prompt else token for index, token in enumerate(ids)])


def _alternating(examples: list[Tokens]) -> list[Row]:
    """Only without a prompt can a first token become a target."""
    return [_row(ids, 0 if index % 2 else len(ids) // 3) for index, ids in enumerate(examples)]


def _with_turn(ids: Tokens) -> Tokens:
    """With its last token, the EOS, also shortly before its end, and so as far along the row as can be."""
    return [*ids[:-3], ids[-1], *ids[-2:]] if len(ids) > 3 else ids
