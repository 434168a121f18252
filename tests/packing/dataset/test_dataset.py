import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import packing
from packing import PackingError, PackingWarning, pack_dataset
from packing.dataset.source import token_column
from packing.models.random_models import tiny_model
from tests.support import error, make_features, run_alone, run_packed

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
    monkeypatch.setattr("packing.dataset.packer._IN_MEMORY_UP_TO", 0)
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


def test_a_row_that_is_left_with_no_target_is_left_out():
    columns = {"input_ids": [[1, 2, 3, 4, 5], [6, 7], [8, 9]], "completion_mask": [[0, 0, 0, 0, 1], [0, 1], [1, 0]]}
    dataset, counts = datasets.Dataset.from_dict(columns), {}
    with pytest.warns(PackingWarning, match="cutting 1 token; kept 1 segment with no target.*left out 1 row of 4"):
        rows = pack_dataset(dataset, 4, overflow="truncate", on_report=counts.update)
    assert list(rows["input_ids"]) == [[6, 7, 8, 9]]
    assert counts.items() >= {"rows": 1, "lower_bound": 1, "packed_tokens": 4, "distinct_tokens": 4}.items()
    with pytest.warns(PackingWarning, match="kept 2 segments with no target"):
        kept = pack_dataset(dataset, 4, overflow="truncate", keep_rows_without_targets=True)
    model = tiny_model("llama")
    assert sorted(bool(model(**packing.collate([row])).loss.isfinite()) for row in kept) == [False, True]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [[1] * 9]}, "Raise the capacity to 9. To truncate.*set overflow"),
        ({"text": ["a"]}, "Tokenise it first"),
        ({"input_ids": [[1, 2]], "labels": [[1]]}, "index 0 does not have one value of 'labels'"),
        ({"input_ids": [[1, 0]], "attention_mask": [[1, 0]]}, "padded"),
        ({"input_ids": [[1, 2]], "seq_lengths": [[1, 1]]}, "packed already"),
        ({"input_ids": [[1, 2, 3, 4]], "attention_mask": [[1, 1, 2, 2]]}, "packed already"),
        ({"input_ids": [[1.5, 2.0]]}, "whole numbers"),
        ({"input_ids": [[1, 2]], "labels": [[None, 2]]}, "holds a None"),
        ({"input_ids": [[[1, 2, 3]]], "attention_mask": [[[1, 1, 1]]]}, "batch axis"),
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


def test_a_stream_that_is_not_shuffled_has_other_rows_in_each_epoch(dataset):
    stream, epochs = pack_dataset(dataset.to_iterable_dataset(), 64), []
    for epoch in (0, 1):
        stream.set_epoch(epoch)
        epochs.append({frozenset(row["id"]) for row in stream})
    assert len(epochs[0] & epochs[1]) < 0.3 * len(epochs[0])


@pytest.mark.parametrize("buffer_size", [100, 256, 10_000])
@pytest.mark.parametrize("late", [{"labels": [-100, -100, 6]}, {"completion_mask": [0, 0, 1], "id": "a"}])
def test_a_stream_keeps_columns_that_its_first_examples_lack(buffer_size, late):
    def examples():
        yield from (
            [{"input_ids": [1, 2, 3]}] * 350 + [{"input_ids": [4, 5, 6], **late}] * 300 + [{"input_ids": [1, 2, 3]}]
        )

    rows = pack_dataset(datasets.IterableDataset.from_generator(examples), 3, buffer_size=buffer_size)
    labels = sorted(packing.collate([row])["labels"][0].tolist() for row in rows)
    assert labels == [[-100, -100, 6]] * 300 + [[-100, 2, 3]] * 351


@given(
    chunks=st.lists(st.lists(st.lists(st.integers(0, 127), max_size=20), max_size=4), min_size=1, max_size=4),
    kind=st.sampled_from([pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32()]),
    random=st.randoms(),
)
def test_runs_of_any_length_are_gathered_from_any_chunks(chunks, kind, random):
    column = pa.chunked_array([pa.array([[9], *chunk], pa.list_(kind)).slice(1) for chunk in chunks])
    values, runs = [], []
    for example in column.to_pylist():
        skipped = random.randint(0, len(example))
        runs.append((len(values) + skipped, random.randint(0, len(example) - skipped)))
        values += example
    random.shuffle(runs)
    found = token_column(column).gather(*np.array(runs, int).reshape(-1, 2).T)
    assert found.to_pylist() == [value for start, length in runs for value in values[start : start + length]]


def test_rows_that_share_prefixes_hold_whole_examples_and_are_exact_under_isolate():
    prompts, answers = make_features([20, 25]), make_features([4, 7, 5, 6, 3, 8], seed=1)
    features = []
    for index, answer in enumerate(answers):
        prompt = prompts[index % 2]["input_ids"]
        labels = [-100] * len(prompt) + answer["input_ids"]
        features.append({"input_ids": prompt + answer["input_ids"], "labels": labels, "id": index})
    dataset, counts = datasets.Dataset.from_list(features).shuffle(0), {}
    rows = pack_dataset(dataset, 48, share_prefixes=True, on_report=counts.update)
    assert sorted(map(sorted, rows["id"])) == [[0, 2, 4], [1, 3, 5]] and len(pack_dataset(dataset, 48)) == 5
    assert counts["distinct_tokens"] == 20 + 25 + 33 and counts["packed_tokens"] == 3 * (20 + 25) + 33
    assert len(pack_dataset(dataset, 48, share_prefixes=True, max_row_tokens=70)) == 4
    assert len(list(pack_dataset(dataset.to_iterable_dataset(), 48, share_prefixes=True))) == 2

    model = tiny_model("llama")
    wanted = run_alone(model, [features[index] for row in rows for index in row["id"]])
    assert max(map(error, run_packed(packing.isolate(model), rows), wanted)) < 1e-4


def test_a_folder_that_the_first_release_packed_gives_the_same_batch():
    """Both files were written by commit 53886a4, with `packing pack` and `collate`, from model-written text."""
    here = Path(__file__).parent / "first_release"
    batch = packing.collate(datasets.load_from_disk(here / "rows"))
    for name, wanted in json.loads((here / "batch.json").read_text()).items():
        assert (batch[name].tolist() if torch.is_tensor(batch[name]) else batch[name]) == wanted, name
