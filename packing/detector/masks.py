"""The attention mask as it was measured: which tokens moved when an example's tokens were replaced."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import display


class Block(NamedTuple):
    """Tokens that read other tokens. All are numbered through the shown examples, end to end."""

    readers: range
    read: range
    is_leak: bool  # otherwise it is an example reading itself


@dataclass(frozen=True)
class MeasuredMask:
    """Stored in a report as `measurements["mask"]`."""

    batch: str  # completes "Measured in ..."
    examples: list[int]  # those shown, in the order of the row
    examples_in_batch: int
    tokens: list[list[str]]  # of each shown example; ids if the job has no tokenizer
    reads: list[list[list[list[int]]]]  # [replaced][watched] -> the runs, [start, end), of positions that moved
    is_causal: bool

    def blocks(self, as_measured: bool) -> Iterator[Block]:
        """Without `as_measured`, the mask that it should be. In a causal one, an example's own block is a triangle."""
        edges = [0, *accumulate(map(len, self.tokens))]
        for source, (start, end) in enumerate(pairwise(edges)):
            yield Block(range(start, end), range(start, end), False)
            for offset, runs in zip(edges, self.reads[source] if as_measured else [], strict=False):
                yield from (Block(range(offset + a, offset + b), range(start, end), True) for a, b in runs)

    def svg(self, as_measured: bool) -> display.Html:
        shapes = []
        for readers, read, is_leak in self.blocks(as_measured):
            corners = [(read.start, readers.start), (read.start, readers.stop), (read.stop, readers.stop)]
            corners += [(read.stop, readers.start)] if is_leak or not self.is_causal else []
            points = " ".join(f"{x},{y}" for x, y in corners)
            kind, tone = ("leak", display.LEAK) if is_leak else ("own", display.colour(0))
            shapes.append(f'<polygon class="{kind}" points="{points}" fill="{tone}"/>')
        label = "The mask as measured" if as_measured else "The mask as it should be"
        return display.square_svg(sum(map(len, self.tokens)), shapes, label)

    @property
    def caption(self) -> str:
        numbers = ", ".join(str(example + 1) for example in self.examples)
        shown = (
            ""
            if len(self.examples) == self.examples_in_batch
            else f" (examples {numbers} of {self.examples_in_batch:,})"
        )
        return (
            f"Measured in {self.batch}{shown}. Each line is a token, and is filled under the examples that it depends "
            "on: its outputs moved when their tokens were replaced."
        )


def runs_of(positions: NDArray) -> list[list[int]]:
    """
    >>> runs_of(np.array([0, 1, 2, 5]))
    [[0, 3], [5, 6]]
    """
    parts = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [[int(part[0]), int(part[-1]) + 1] for part in parts if len(part)]
