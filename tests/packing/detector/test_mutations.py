"""A sample of the mutation benchmark: the first mutation of each family, the hardest cases, and correct set-ups."""

import pytest

from benchmarks.detector import outcome
from benchmarks.mutations.faults import MUTATIONS

FAMILIES = [mutation.family for mutation in MUTATIONS.values()]
SAMPLE = [("faulty", FAMILIES.index(family)) for family in dict.fromkeys(FAMILIES)]
SAMPLE += [
    ("faulty", 78),  # a custom loss that weighs examples of equal length wrongly
    ("faulty", 97),  # boundaries from EOS, but only in long examples
    ("faulty", 168),  # a custom loss that crosses a boundary, in a batch of two rows under autocast
    ("faulty", 199),  # a custom loss, and a backward pass that is wrong even on one example
    ("correct", 77),  # LayerNorm in bf16, whose gradients drift over many tokens
]
SAMPLE += [("correct", number) for number in range(3)]


@pytest.mark.parametrize(("kind", "number"), SAMPLE)
def test_the_detector_agrees_with_brute_force(kind, number):
    result = outcome(kind, 0, number)
    assert result.is_right, f"{result.verdict}: {result.description}"
