"""Sample examples, all model-written. The long ones are put together from stock sentences."""

import random
from dataclasses import dataclass
from functools import cache

from .. import ASSETS

_GOODS = ["crates of pears", "bags of flour", "coils of rope", "tins of paint", "boxes of tiles", "bales of wool"]
_PLACES = ["the harbour", "the old mill", "the north depot", "the market", "the station", "the bakery"]
_SENTENCES = [
    "The van took {n} {goods} to {place}.",
    "At {place}, {n} {goods} were waiting.",
    "Rain held up {n} {goods} near {place}.",
    "We sent back {n} {goods} from {place}.",
]


@dataclass(frozen=True)
class Sample:
    title: str
    text: str
    capacity: int


def _logs(sentence_counts: list[int]) -> str:
    draw = random.Random(0)

    def sentence() -> str:
        return draw.choice(_SENTENCES).format(
            n=draw.randint(2, 99), goods=draw.choice(_GOODS), place=draw.choice(_PLACES)
        )

    days = enumerate(sentence_counts, 1)
    return "\n".join(" ".join([f"Day {day}.", *(sentence() for _ in range(size))]) for day, size in days)


@cache
def samples() -> dict[str, Sample]:
    def stored(name: str) -> str:
        return (ASSETS / "samples" / name).read_text(encoding="utf-8").rstrip()

    draw = random.Random(1)
    skewed = [min(36, 1 + int(draw.lognormvariate(1.3, 0.9))) for _ in range(40)]
    return {
        "secret": Sample("A secret password", stored("secret.txt"), 32),
        "questions": Sample("Prompts and completions", stored("questions.jsonl"), 64),
        "chat": Sample("Chat messages", stored("chat.jsonl"), 96),
        "system": Sample("A shared system prompt", stored("system.jsonl"), 128),
        "pairs": Sample("Preference pairs", stored("pairs.jsonl"), 96),
        "logs": Sample("Logs of 200–300 tokens", _logs([15 + day * 5 % 7 for day in range(24)]), 2048),
        "skewed": Sample("Mostly short, a few long", _logs(skewed), 512),
    }


def sample_named(text: str | None) -> str | None:
    """Links name the samples, so a sample's text never changes."""
    return next((name for name, sample in samples().items() if sample.text == text), None)
