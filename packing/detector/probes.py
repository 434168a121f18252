"""Probes: examples of random tokens, in cases that vary all that a bug can depend on.

Running an example alone costs a call of the model, so the cases reuse their examples wherever they can.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import count
from ..models.properties import ordinary_tokens
from ..segments import IGNORE
from .cases import Case, Example

_SHORT = (13, 19, 7, 11, 5)
_TINY = (3, 2, 2, 4)
_MANY = 270  # more than a byte can count
_ALIGNED = (32, 32, 64, 17)  # boundaries on the edges of a kernel's blocks


class Probes:
    """Each has a final EOS, and every other one a masked prompt."""

    def __init__(self, model: Any, eos: int | None, prompts: bool = True, longest: int | None = None) -> None:
        self._prompts = prompts
        ends, pads = _named_tokens(model, "eos"), _named_tokens(model, "pad")
        self.eos = ends[0] if eos is None and ends else eos
        # No real example holds padding, unless it is also the EOS.
        self._bos = [token for token in _named_tokens(model, "bos") if token not in pads][:1]
        self._other_ends = [token for token in ends if token != self.eos and token not in pads]
        self._special = [*_special_tokens(model), *ends, *([] if self.eos is None else [self.eos])]
        shuffled = np.random.default_rng(0).permutation(np.setdiff1d(ordinary_tokens(model), self._special))
        self._replacements, self._pool = np.split(shuffled, [len(shuffled) // 5])

        examples = self.make([min(length, longest or length) for length in (*_SHORT, *_TINY)])
        self.short = Case("five short probes", examples[: len(_SHORT)])
        *tiniest, last = examples[len(_SHORT) :]
        self._tiny = [*tiniest, self._labelled(last.ids, prompt=2)]  # a prompt of one token would mask no target

    def make(self, lengths: Sequence[int]) -> list[Example]:
        """They share no token, if the vocabulary allows, so that any piece of one can be recognised."""
        total, random = sum(lengths), np.random.default_rng(list(lengths))
        tokens = random.choice(self._pool, total, replace=total > len(self._pool))
        examples = []
        for index, part in enumerate(np.split(tokens, np.cumsum(lengths)[:-1])):
            ids = part.tolist()
            if self.eos is not None:
                ids[-1] = self.eos
            # Only without a prompt can a first token become a target.
            examples.append(self._labelled(ids, prompt=len(ids) // 3 if index % 2 == 0 else 0))
        return examples

    def small_cases(self) -> list[Case]:
        first, second, third, fourth, fifth = self.short.examples
        fork = self._labelled([*second.ids[: len(second) // 2], *fifth.ids], prompt=len(second) // 2)
        relabelled = self._labelled(third.ids, prompt=0)
        twin = self._labelled([*first.ids[: len(third) - 1], third.ids[-1]], prompt=0)
        return [
            Case("the short probes in another order", [fourth, fifth, first, third, second]),
            Case("a single probe", [first]),
            Case("two probes of equal length", [third, twin]),
            Case("probes that repeat, or begin alike", [third, third, relabelled, second, fork, fifth]),
        ]

    def conversation_case(self) -> Case:
        """With special tokens inside, and with several answers."""
        first, _, third, _, fifth = (list(example.ids) for example in self.short.examples)
        opened = self._labelled([*self._bos, *first[2:]], prompt=3)
        two_answers = Example((*third, *fifth), (*self._labelled(third, 2).labels, *self._labelled(fifth, 2).labels))
        return Case("probes with special tokens inside", [opened, self._turns(), two_answers, two_answers])

    def unfinished_case(self) -> Case:
        first, second, third, fourth, _ = self.short.examples
        unfinished = self._labelled(fourth.ids[:-1], prompt=0)
        # They differ, because a token that reads a copy of itself may come out just as it does alone.
        one_token = [self._labelled([token], prompt=0) for token in first.ids[:4]]
        no_target = self._labelled(second.ids[:-1], prompt=len(second))
        unfinished_turns = self._labelled(self._turns().ids[:-1], prompt=0)
        # Several of each, so that they are also neighbours when a collator deals them out to several rows.
        examples = [unfinished_turns, no_target, *[unfinished] * 3, *one_token, *[third] * 3]
        return Case("probes with no final EOS, with one token or with no target", examples)

    def _turns(self) -> Example:
        third, fifth = self.short.examples[2].ids, self.short.examples[4].ids
        turns = [*self._bos, *fifth, *self._bos, *third, third[-1], *self._other_ends, *fifth[:2], fifth[-1]]
        return self._labelled(turns, prompt=0)

    def aligned_case(self) -> Case:
        first, second, double, odd = self.make(_ALIGNED)
        return Case("probes of 32, 64 and 17 tokens", [first, second, double, second, first, odd])

    def many_case(self, tokens: int, turns: bool = False) -> Case:
        """Many examples, for bugs that count them. With `turns`, some have an EOS inside."""
        kinds = [*self._tiny[:-1], self._with_turns(self._tiny[-1]) if turns else self._tiny[-1]]
        examples = [kinds[index] for index in np.random.default_rng(0).integers(len(kinds), size=_MANY)]
        fitting = int(np.searchsorted(np.cumsum([len(example) for example in examples]), tokens, side="right"))
        return Case(count(fitting, "tiny probe"), examples[:fitting])

    def long_case(self, tokens: int, turns: bool = False, neighbours: int = 1) -> Case:
        """One long example between short ones, which then lie as far apart as the row allows.

        With three `neighbours` on each side, it still has one on each if the examples are dealt out to three rows.
        """
        before, after = [self.short.examples[2]] * neighbours, [self.short.examples[3]] * neighbours
        length = max(tokens - sum(map(len, before + after)), 2)
        [long] = self.make([length])
        examples = [*before, self._with_turns(long) if turns else long, *after]
        return Case(f"a probe of {length:,} tokens between short ones", examples)

    def _with_turns(self, example: Example) -> Example:
        """With its last token, the EOS, also shortly before its end, and so as far along the row as can be."""
        ids = list(example.ids)
        ids[-min(3, len(ids))] = ids[-1]
        return self._labelled(ids, prompt=example.labels.count(IGNORE))

    def uniform_case(self, like: Case) -> Case:
        """As many examples and tokens as `like`, with one length and one prompt, so that all weigh the same."""
        length = max(like.tokens // len(like.examples), 4)
        kinds = [self._labelled(example.ids, prompt=0) for example in self.make([length] * 3)]
        return Case("probes of one length", [kinds[index % 3] for index in range(len(like.examples))])

    def replace(self, tokens: np.ndarray) -> np.ndarray:
        """Another token for each ordinary one. Special tokens stay, since a call may find boundaries by them."""
        drawn = np.random.default_rng(1).choice(self._replacements[1:], len(tokens))
        drawn = np.where(drawn == tokens, self._replacements[0], drawn)
        return np.where(self.is_special(tokens), tokens, drawn)

    def is_special(self, tokens: np.ndarray) -> np.ndarray:
        return np.isin(tokens, self._special)

    def _labelled(self, ids: Sequence[int], prompt: int) -> Example:
        prompt = min(prompt, len(ids)) if self._prompts else 0
        return Example(tuple(ids), (*[IGNORE] * prompt, *ids[prompt:]))


def _named_tokens(model: Any, name: str) -> list[int]:
    """The ids that the config, or else the generation config, gives for "eos", "bos" or "pad"."""
    text = model.config.get_text_config()
    tokens: list[Any] = []
    for config in (text, getattr(model, "generation_config", None)):
        value = getattr(config, f"{name}_token_id", None)
        tokens += value if isinstance(value, list) else [value]
    return [token for token in dict.fromkeys(tokens) if isinstance(token, int) and 0 <= token < text.vocab_size]


def _special_tokens(model: Any) -> list[int]:
    """Every token that the config names: EOS, padding, an image's slot and the like."""
    settings = vars(model.config) | vars(model.config.get_text_config())
    named = [value for name, value in settings.items() if name.endswith(("token_id", "token_index"))]
    return [token for value in named for token in (value if isinstance(value, list) else [value]) if token is not None]
