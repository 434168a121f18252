import json

import pytest

from tests.support import on_two_ranks


@pytest.mark.system
def test_fsdp2_on_two_ranks_with_unequal_numbers_of_examples(tmp_path):
    on_two_ranks("tests.packing.isolation.sharded", tmp_path)
    for rank in range(2):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(errors) >= 12 and max(errors.values()) < 3e-4, errors
