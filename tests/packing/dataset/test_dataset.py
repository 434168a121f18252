import datasets
import numpy as np
import pytest
import torch

import packing
from packing import PackingError, PackingWarning, pack_dataset
from tests.support import make_features

FEATURES = [
    {**feature, "weights": [index / 2] * len(feature["input_ids"]), "id": index, "tags": ["a"] * (index % 3)}
    for index, feature in enumerate(make_features(np.random.default_rng(0).integers(3, 30, 300).tolist()))
]


def unpacked(rows):
    examples = []
    for row in rows:
        assert row["position_ids"] == [position for length in row["seq_lengths"] for position in range(length)]
        ends = np.cumsum(row["seq_lengths"])
        for at, (length, end) in enumerate(zip(row["seq_lengths"], ends, strict=True)):
            by_token = {name: row[name][end - length : end] for name in ("input_ids", "labels", "weights")}
            examples.append({**by_token, "id": row["id"][at], "tags": row["tags"][at]})
    return sorted(examples, key=lambda example: example["id"])


@pytest.fixture
def dataset():
    parts = [datasets.Dataset.from_list(FEATURES[at : at + 70]) for at in range(0, 300, 70)]
    return datasets.concatenate_datasets(parts)


def test_every_column_of_every_example_is_carried_along(dataset):
    rows = pack_dataset(dataset, 64)
    assert unpacked(rows) == FEATURES and max(map(len, rows["input_ids"])) <= 64
    assert len(rows) == len(packing.plan_rows([len(feature["input_ids"]) for feature in FEATURES], 64))


def test_selections_are_honoured(dataset):
    assert unpacked(pack_dataset(dataset.shuffle(0).filter(lambda e: e["id"] % 2), 64)) == FEATURES[1::2]
    assert unpacked(pack_dataset(dataset.select(range(50, 150)), 64)) == FEATURES[50:150]
    assert len(pack_dataset(dataset.select([]), 64)) == 0
    assert unpacked(pack_dataset(datasets.DatasetDict(train=dataset), 64)["train"]) == FEATURES


def test_a_large_result_is_memory_mapped(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("packing.dataset.rows._IN_MEMORY_UP_TO", 0)
    monkeypatch.setattr("packing.dataset.rows._TOKENS_PER_BATCH", 500)
    dataset.save_to_disk(tmp_path / "in")
    rows = pack_dataset(datasets.load_from_disk(tmp_path / "in"), 64, cache_dir=tmp_path / "cache")
    assert rows.cache_files[0]["filename"].startswith(str(tmp_path / "cache")) and unpacked(rows) == FEATURES


def test_a_stream_is_read_one_buffer_at_a_time():
    read = []

    def endless():
        for index in range(10**9):
            read.append(index)
            yield FEATURES[index % 300]

    next(iter(pack_dataset(datasets.IterableDataset.from_generator(endless), 64, buffer_size=100)))
    assert 100 <= len(read) < 600


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_loses_nothing(dataset, workers):
    rows = pack_dataset(dataset.to_iterable_dataset(num_shards=4), 64, buffer_size=70)
    assert unpacked(torch.utils.data.DataLoader(rows, None, num_workers=workers, collate_fn=dict)) == FEATURES


@pytest.mark.parametrize(
    ("overflow", "segments", "message"),
    [
        ("truncate", [[1, 2, 3, 4], [8, 9]], "truncated 1 example, cutting 2 tokens"),
        ("split", [[1, 2, 3, 4], [5, 6, 8, 9]], "split 1 example"),
        ("drop", [[8, 9]], "dropped 1 example of 6 tokens"),
    ],
)
def test_overflow_is_chosen_and_reported(overflow, segments, message):
    dataset, counts = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3, 4, 5, 6], [], [8, 9]]}), {}
    with pytest.warns(PackingWarning, match=f"left out 1 empty example; {message}"):
        rows = pack_dataset(dataset, 4, strategy="sequential", overflow=overflow, on_report=counts.update)
    assert list(rows["input_ids"]) == segments and counts["packed_tokens"] == sum(map(len, segments))


def test_an_answer_that_was_cut_off_is_counted():
    dataset = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3]], "completion_mask": [[0, 0, 1]]})
    with pytest.warns(PackingWarning, match="1 segment with no target"):
        pack_dataset(dataset, 2, overflow="truncate")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [[1] * 9]}, "Raise the capacity to 9, or set overflow"),
        ({"text": ["a"]}, "Tokenise it first"),
        ({"input_ids": [[1, 2]], "labels": [[1]]}, "index 0 does not have one value of 'labels'"),
        ({"input_ids": [[1, 0]], "attention_mask": [[1, 0]]}, "padded"),
        ({"input_ids": [[1, 2]], "seq_lengths": [[1, 1]]}, "packed already"),
    ],
)
def test_bad_datasets_are_refused(columns, message):
    with pytest.raises(PackingError, match=message):
        pack_dataset(datasets.Dataset.from_dict(columns), 4)


def test_masks_reach_the_labels_and_empty_columns_are_carried():
    columns = {"input_ids": [[5, 6, 7], [8, 9]], "completion_mask": [[0, 0, 1], [0, 1]], "system": [None, None]}
    row = packing.pack_dataset(datasets.Dataset.from_dict(columns), 5)[0]
    assert (row["labels"], row["system"]) == ([-100, -100, 7, -100, 9], [None, None])


def test_rows_marked_by_positions_alone_are_not_merged():
    rows = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7, 8]], "position_ids": [[0, 1, 0, 1]]})
    with pytest.raises(packing.PackingError, match="packed already"):
        packing.pack_dataset(rows, 8)


def test_a_shuffled_stream_gives_new_rows_in_each_epoch():
    source = datasets.Dataset.from_dict({"input_ids": [[n, n] for n in range(40)]}).to_iterable_dataset()
    stream, epochs = packing.pack_dataset(source.shuffle(seed=0), 8), []
    for epoch in (0, 1, 0):
        stream.set_epoch(epoch)
        epochs.append([row["input_ids"] for row in stream])
    assert epochs[0] == epochs[2] != epochs[1]
