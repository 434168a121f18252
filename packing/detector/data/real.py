"""Probes that are made from a job's own rows, so that they have the columns, width and prompts that it expects."""

from collections import Counter
from itertools import cycle, islice

from ...models.vocabulary import Vocabulary
from ...segments import IGNORE
from .made_up import MANY, filled
from .rows import Case, Row


class RealProbes:
    """
    Args:
        own: the job's own batches.
        sample: further rows that it could batch; none if its rows cannot be collated again.
        batch_size: the most rows in a batch, if the job fixes that.
    """

    def __init__(self, own: list[Case], sample: list[Row], vocabulary: Vocabulary, batch_size: int | None) -> None:
        self.own, self._vocabulary, self._batch_size = own, vocabulary, batch_size
        self._by_length = sorted((row for row in sample if row.examples), key=lambda row: row.tokens)
        with_targets = [row for row in self._by_length if any(example.targets for example in row.examples)]
        self._short = (with_targets or self._by_length)[: min(3, batch_size or 3)]

    def variations(self) -> list[Case]:
        if not self._short:
            return []
        rows = self._short
        cases = [Case("your shortest rows", rows)]
        if len(rows) > 1:
            cases += [Case("your shortest rows in another order", rows[::-1]), Case("a single row", rows[:1])]
            cases += [Case("a row that repeats", [rows[0], *rows[:-1]])]
        return cases

    def oddities(self) -> list[Case]:
        """Only tokens of the answers change, as a collator may look for a template in the prompt."""
        vocabulary, examples = self._vocabulary, [example for row in self._short for example in row.examples]
        pairs = [pair for example in examples for pair in zip(example.ids[1:], example.labels[1:], strict=True)]
        in_prompts = {token for token, label in pairs if label == IGNORE}
        uses = Counter(token for token, _ in pairs if token not in in_prompts and not vocabulary.is_special(token))
        tokens = [token for token, _ in uses.most_common()]
        if not tokens or any(row.spans is None for row in self._short):
            return []
        others = dict(zip(tokens, cycle([*vocabulary.edges, *vocabulary.pool[: len(tokens)].tolist()])))
        cases = [self._renamed("your rows with other tokens, the lowest and highest ids among them", others)]
        if vocabulary.pad is not None:
            has_pad = any(vocabulary.pad in example.ids for row in self._by_length for example in row.examples)
            cases += [self._renamed("your rows with the id of padding inside", {tokens[0]: vocabulary.pad}, has_pad)]
        return cases

    def full(self, tokens: int) -> Case | None:
        rows = list(islice(cycle(self._short), MANY))
        return None if self._batch_size else filled("repeated row", rows, tokens, least=len(self._short) + 1)

    def long(self, tokens: int, neighbours: int = 1, exactly: bool = False) -> Case | None:
        """The longest row, between short ones, made to fill `tokens`; with `exactly`, by itself."""
        if not self._by_length or not self._by_length[-1].can_be_resized:
            return None
        others = list(islice(cycle(self._short), min(2 * neighbours, (self._batch_size or MANY) - 1)))
        others = [row.resized(min(row.tokens, max(tokens // 8, 2))) if row.can_be_resized else row for row in others]
        while others and sum(row.tokens for row in others) > 3 * tokens // 4:
            others.pop()
        long = self._by_length[-1].resized(tokens if exactly else tokens - sum(row.tokens for row in others))
        rows = [*others[: len(others) // 2], long, *others[len(others) // 2 :]]
        return Case(f"your longest row, made {long.tokens:,} tokens long", rows)

    def _renamed(self, name: str, tokens: dict[int, int], counts: bool = True) -> Case:
        return Case(name, [row.renamed(tokens) for row in self._short], counts=counts)
