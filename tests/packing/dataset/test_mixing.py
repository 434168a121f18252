import datasets
import pytest
import torch
import transformers

import packing
from packing.models.random_models import tiny_model

LABELLED = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7]] * 3, "labels": [[-100, -100, 7]] * 3})
MASKED = datasets.Dataset.from_dict({"input_ids": [[11, 12, 13, 14]] * 2, "completion_mask": [[0, 0, 0, 1]] * 2})
PLAIN = datasets.Dataset.from_dict({"input_ids": [[8, 9]] * 4})
TARGETS = [7] * 3 + [9] * 4 + [14] * 2


def targets(rows):
    labels = packing.collate(rows)["labels"]
    return sorted(labels[labels != -100].tolist())


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_datasets_with_and_without_labels_mix_before_and_after_packing(as_stream, order):
    parts = [each.to_iterable_dataset() if as_stream else each for each in (PLAIN, LABELLED, MASKED)][::order]
    assert targets(packing.pack_dataset(datasets.concatenate_datasets(parts), 8, buffer_size=3)) == TARGETS
    packed = [packing.pack_dataset(part, capacity) for part, capacity in zip(parts, (8, 64, 1 << 16), strict=True)]
    assert targets(datasets.concatenate_datasets(packed)) == TARGETS


def test_a_packed_stream_keeps_its_shards_and_each_example_comes_once():
    source = datasets.Dataset.from_dict({"input_ids": [[5, 10 + n] for n in range(40)]}).to_iterable_dataset(4)
    rows = packing.pack_dataset(source, 6)

    def with_worker(row):
        return row, torch.utils.data.get_worker_info().id

    found = list(torch.utils.data.DataLoader(rows, None, num_workers=2, collate_fn=with_worker))
    assert rows.num_shards == 4 and {worker for _, worker in found} == {0, 1}
    assert targets([row for row, _ in found]) == list(range(10, 50))
    assert targets(packing.pack_dataset(source.skip(30), 6)) == list(range(40, 50))


def test_trainers_loader_for_a_stream_leaves_the_offsets_whole(tmp_path):
    rows = packing.pack_dataset(LABELLED.to_iterable_dataset(), 9)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True)
    [batch] = transformers.Trainer(tiny_model("llama"), arguments, packing.collate, rows).get_train_dataloader()
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 6, 9]
