"""A sample of the mutation benchmark: the first mutation of each family, the hardest cases, and correct set-ups."""

import pytest

from benchmarks.detector import outcome
from benchmarks.mutations.faults import MUTATIONS

FAMILIES = [mutation.family for mutation in MUTATIONS.values()]
SAMPLE = [("faulty", 0, FAMILIES.index(family)) for family in dict.fromkeys(FAMILIES)]
SAMPLE += [
    ("faulty", 0, 78),  # a custom loss that weighs examples of equal length wrongly
    ("faulty", 0, 97),  # boundaries from EOS, but only in long examples
    ("faulty", 0, 168),  # a custom loss that crosses a boundary, in a batch of two rows under autocast
    ("faulty", 0, 199),  # a custom loss, and a backward pass that is wrong even on one example
    ("faulty", 1, 97),  # a leak between examples of one token
    ("faulty", 1, 209),  # no boundary before a long example, in a batch of three rows
    ("faulty", 2, 74),  # prompts are trained on, but only in batches of many examples
    ("correct", 0, 77),  # LayerNorm in bf16, whose gradients drift over many tokens
]
SAMPLE += [("correct", 0, number) for number in range(3)]


@pytest.mark.sample("faulty-0-0", "faulty-0-6", "faulty-0-11", "faulty-0-20", "correct-0-0")
@pytest.mark.parametrize(("kind", "seed", "number"), SAMPLE)
def test_the_detector_agrees_with_brute_force(kind, seed, number):
    result = outcome(kind, seed, number)
    assert result.is_right, f"{result.verdict}: {result.description}"
