import numpy as np
import pytest
import torch

import packing
from packing.core.collate import pad

EXAMPLES = [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {"input_ids": [8, 9], "labels": [8, 9]}]
JOINED = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, 7, 8, 9]}


@pytest.mark.parametrize(
    "features",
    [
        EXAMPLES,
        [{name: torch.tensor(values) for name, values in example.items()} for example in EXAMPLES],
        [{**JOINED, "seq_lengths": [3, 2]}],
        [{**JOINED, "position_ids": np.array([0, 1, 2, 0, 1], np.int16)}],
        [{"input_ids": [5, 6, 7, 8, 9], "completion_mask": [0, 0, 1, 1, 1], "seq_lengths": [3, 2]}],
        [{"input_ids": [0, 5, 6, 7], "labels": [0, -100, -100, 7], "attention_mask": [0, 1, 1, 1]}, EXAMPLES[1]],
    ],
)
def test_every_form_gives_the_same_row(features):
    batch = packing.collate(features)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9]]
    assert batch["labels"].tolist() == [[-100, -100, 7, -100, 9]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5] and batch["cu_seq_lens_q"].dtype == torch.int32
    assert batch["max_length_q"] == 3 and batch["use_cache"] is False and "attention_mask" not in batch


def test_the_features_are_not_changed():
    labels = np.array([8, 9])
    packing.collate([{"input_ids": labels, "labels": labels}])
    assert labels.tolist() == [8, 9]


def test_padding_is_masked_and_unlabelled():
    batch = pad(EXAMPLES, 4)
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]
    assert batch["labels"].tolist() == [[-100, -100, 7, -100], [-100, 9, -100, -100]]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([], "no features"),
        (["text"], "packing.tokenize"),
        ([{"input_ids": []}], "no tokens"),
        ([{"input_ids": [1, 2], "labels": [1]}], "must match"),
        ([{"input_ids": [[1, 2]]}], "flat list"),
        ([{**JOINED, "seq_lengths": [3, 3]}], "truncated after packing"),
    ],
)
def test_bad_features_are_refused(features, message):
    with pytest.raises(packing.PackingError, match=message):
        packing.collate(features)


def test_per_token_columns_are_joined_and_lose_their_padding():
    first = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "advantages": [9.0, 0.5, 1.5]}
    second = {"input_ids": [8], "advantages": torch.tensor([2.0])}
    batch = packing.collate([first | {"token_type_ids": [0, 1, 0]}, second | {"token_type_ids": [1]}])
    assert batch["advantages"].tolist() == [[0.5, 1.5, 2.0]] and batch["advantages"].dtype == torch.float32
    assert batch["token_type_ids"].tolist() == [[1, 0, 1]] and "per_example" not in batch


@pytest.mark.parametrize(
    "features",
    [
        [EXAMPLES[0] | {"weight": 0.5, "query": "a", "tags": [1]}, EXAMPLES[1] | {"weight": 2.0, "tags": [2, 3]}],
        [{**JOINED, "seq_lengths": [3, 2], "weight": np.array([0.5, 2]), "query": ["a", None], "tags": [[1], [2, 3]]}],
    ],
)
def test_other_columns_have_a_value_for_each_example(features):
    expected = {"weight": [0.5, 2.0], "query": ["a", None], "tags": [[1], [2, 3]]}
    assert packing.collate(features)["per_example"] == expected


@pytest.mark.parametrize(
    ("column", "values", "positions"),
    [("position_ids", [2, 3, 4, 2, 3], [2, 3, 4, 2, 3]), ("attention_mask", [1, 1, 1, 2, 2], [0, 1, 2, 0, 1])],
)
def test_a_rows_own_marks_of_its_boundaries_are_kept(column, values, positions):
    batch = packing.collate([{**JOINED, column: values}])
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5] and batch["position_ids"].tolist() == [positions]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"pixel_values": np.zeros((3, 4, 4))}, "has pixel_values, and only text"),
        ({"image_grid_thw": torch.ones(1, 3)}, "has image_grid_thw"),
        ({"advantages": [1.0, 2.0, 3.0]}, "Feature 1 has no advantages"),
        ({"token_type_ids": [0, 0]}, "3 input_ids but 2 token_type_ids"),
    ],
)
def test_a_column_that_cannot_be_carried_is_refused_by_name(extra, message):
    with pytest.raises(packing.PackingError, match=message):
        packing.collate([EXAMPLES[0] | extra, EXAMPLES[1]])


@pytest.mark.parametrize("batching", [packing.collate, pad])
def test_unpack(batching):
    batch = batching(EXAMPLES)
    values = batch["input_ids"][..., None].float().requires_grad_()
    for tensor in (values, values.flatten(0, 1)):
        parts = packing.unpack(tensor, batch)
        assert [part.tolist() for part in parts] == [[[5], [6], [7]], [[8], [9]]] and parts[0].requires_grad
    with pytest.raises(packing.PackingError, match="shifted by one"):
        packing.unpack(values[:, 1:], batch)
