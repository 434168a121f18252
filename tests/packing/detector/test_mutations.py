"""A sample of the mutation benchmark: the first mutation of each family, and a few correct set-ups."""

import pytest

from benchmarks.detector import outcome
from benchmarks.mutations.faults import MUTATIONS

FAMILIES = [mutation.family for mutation in MUTATIONS.values()]
SAMPLE = [("faulty", FAMILIES.index(family)) for family in dict.fromkeys(FAMILIES)]
SAMPLE += [("correct", number) for number in range(4)]


@pytest.mark.parametrize(("kind", "number"), SAMPLE)
def test_the_detector_agrees_with_brute_force(kind, number):
    result = outcome(kind, 0, number)
    assert result.is_right, f"{result.verdict}: {result.description}"
