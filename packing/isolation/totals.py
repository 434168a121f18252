"""What calls have cost: the last one, and all of them together."""

from collections import Counter
from dataclasses import dataclass, field

from ..errors import count


@dataclass(frozen=True)
class LastCall:
    slots: int
    real_tokens: int
    computed_tokens: int
    fallback_reason: str | None = None  # why it computed more tokens, or made more passes, than it might have
    kernels: dict[str, str] = field(default_factory=dict)


@dataclass
class Totals:
    """Running totals of a model's calls. The tokens leave out generation and the self-check."""

    packed_calls: int = 0
    left_as_they_came: Counter[str] = field(default_factory=Counter)  # the number of calls for each reason
    slots: int = 0  # real tokens and padding, which is what the untouched model computes
    real_tokens: int = 0
    computed_tokens: int = 0

    @property
    def calls(self) -> int:
        return self.packed_calls + self.left_as_they_came.total()

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(vars(self)[name] + value for name, value in vars(other).items()))

    def __sub__(self, other: "Totals") -> "Totals":
        return Totals(*(vars(self)[name] - value for name, value in vars(other).items()))

    def __str__(self) -> str:
        lines = [
            f"In all: {self.packed_calls:,} of {count(self.calls, 'call')} packed; {count(self.slots, 'slot')}, "
            f"{count(self.real_tokens, 'real token')}, {self.computed_tokens:,} computed."
        ]
        for why, calls in self.left_as_they_came.most_common():
            lines.append(f"Left as it came, {count(calls, 'time')}, because {why}.")
        return "\n".join(lines)
