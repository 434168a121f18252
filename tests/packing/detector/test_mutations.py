"""A sample of the mutation benchmark: the first mutation of each family, and correct set-ups."""

import pytest

from tests.harness.mutations.faults import MUTATIONS
from tests.harness.outcomes import outcome

FAMILIES = [mutation.family for mutation in MUTATIONS.values()]
SAMPLE = [("faulty", 0, FAMILIES.index(family)) for family in dict.fromkeys(FAMILIES)]
SAMPLE += [("faulty", 5, 52), ("faulty", 5, 171)]  # at a rare token, in collators that deal out or sort examples
SAMPLE += [("faulty", 6, 208), ("faulty", 6, 138)]  # the same; and in the gradients of a hybrid's 78th example
SAMPLE += [("faulty", 7, 196)]  # only where two examples with a rare token are neighbours
SAMPLE += [("faulty", 8, 48)]  # far along the row, in a collator that puts the longest example first
SAMPLE += [("faulty", 11, 174)]  # in padding to a multiple of 8, and only beside an example with no final EOS
SAMPLE += [("faulty", 12, 121)]  # only where the last example has an EOS inside
SAMPLE += [("correct", 4, 29)]  # a smoothed loss that, in one batch, has the value of a loss over the prompts too
SAMPLE += [("correct", 0, number) for number in range(3)]


@pytest.mark.sample("faulty-0-0", "faulty-0-6", "faulty-0-11", "faulty-0-20", "correct-0-0", "correct-0-2")
@pytest.mark.parametrize(("kind", "seed", "number"), SAMPLE)
def test_the_detector_agrees_with_brute_force(kind, seed, number):
    result = outcome(kind, seed, number)
    assert result.is_right, f"{result.verdict}: {result.description}"
