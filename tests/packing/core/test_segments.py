import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing import PackingError
from packing.core.segments import Segments


@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(1, 9))
def test_everything_agrees_with_the_mask(lengths, tile):
    row = Segments(lengths)
    mask = row.mask()
    assert (mask.sum(1) - 1).tolist() == row.position_ids.tolist()
    assert row.offsets.dtype == np.int32 and row.offsets[row.segment_ids].tolist() == mask.argmax(1).tolist()
    assert (row.allowed_pairs, row.leaking_pairs) == (mask.sum(), (row.mask(isolated=False) & ~mask).sum())
    starts = range(0, row.total, tile)
    assert row.tiles(tile).tolist() == [[mask[a : a + tile, b : b + tile].any() for b in starts] for a in starts]
    assert Segments.from_starts(row.position_ids == 0).lengths.tolist() == lengths


@pytest.mark.parametrize("lengths", [[], [0], [2, -1], [1.5], [[1]], [2**31]])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(PackingError):
        Segments(lengths)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8))
def test_sharing_keeps_one_token_for_each_distinct_prefix(examples):
    prefixes = [tuple(example[: end + 1]) for example in examples for end in range(len(example))]
    distinct = list(dict.fromkeys(prefixes))
    tree = Segments.sharing(examples)
    assert [distinct[source] for source in tree.sources] == prefixes and tree.distinct == len(distinct)
    assert tree.tree_mask().tolist() == [[query[: len(key)] == key for key in distinct] for query in distinct]
