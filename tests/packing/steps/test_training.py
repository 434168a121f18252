"""Packed training reaches the weights of padded training."""

import datasets
import pytest
import torch
import trl

import packing
from packing.core.collate import pad
from packing.models.random_models import tiny_model
from tests.packing.steps.runs import FEATURES, OPTIONS, by_hand, rows, weights, with_trainer
from tests.support import error, gradients, make_features, on_two_ranks


def update_error(found, architecture, equal=False):
    start = weights(tiny_model(architecture))
    return error(found - start, by_hand(architecture, equal) - start)


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("equal", [False, True])
@pytest.mark.parametrize(("accumulation", "batch_size"), [(1, 4), (4, 1)])
def test_trainer(tmp_path, accumulation, batch_size, equal):
    trainer = with_trainer(packing.isolate(tiny_model("jamba")), tmp_path, accumulation, batch_size, equal)
    trainer.train()
    assert update_error(weights(trainer.model), "jamba", equal) < 1e-3
    assert update_error(weights(trainer.model), "jamba", not equal) > 0.05


def test_without_isolate_the_weights_differ(tmp_path):
    trainer = with_trainer(tiny_model("mpt"), tmp_path, 1, 4)
    trainer.train()
    assert update_error(weights(trainer.model), "mpt") > 0.05


@pytest.mark.parametrize("collator", [packing.collate, None], ids=["ours", "TRL's"])
def test_sft_trainer(tmp_path, tokenizer, collator):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_length": None, "bf16": False}
    model = packing.isolate(tiny_model("lfm2"))
    arguments = trl.SFTConfig(tmp_path, **sizes, **OPTIONS)
    tokenizer.pad_token_id, before = 2, tokenizer.pad_token_id
    trl.SFTTrainer(model, arguments, collator, rows(), processing_class=tokenizer).train()
    tokenizer.pad_token_id = before
    assert update_error(weights(model), "lfm2") < 1e-3


def test_plain_loop():
    model = packing.isolate(tiny_model("llama").train())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(rows(), batch_size=4, collate_fn=packing.collate):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    assert update_error(weights(model), "llama") < 1e-3


@pytest.mark.system
def test_two_processes_over_gloo(tmp_path):
    on_two_ranks("tests.packing.steps.runs", tmp_path)
    batch = packing.collate(FEATURES)
    loss = float(packing.isolate(tiny_model("llama"))(**batch).loss)
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        assert all(
            update_error(results[name], "jamba", name == "examples") < 1e-3 for name in ("tokens", "examples", "stream")
        )
        assert (results["odd"], results["verdict"]) == (3, "exact") and "uneven_ranks" in results["uneven"]
        assert [targets for targets, _ in results["evaluated"]] == [(batch["labels"] != -100).sum()] * 5
        assert results["evaluated"][0][1] == pytest.approx(loss, rel=1e-5)  # one batch holds every row


def test_a_stream_on_one_process_with_default_arguments(tmp_path):
    stream = packing.pack_dataset(datasets.Dataset.from_list(FEATURES).to_iterable_dataset(), 48)
    trainer = with_trainer(packing.isolate(tiny_model("jamba")), tmp_path, 1, 4, data=stream)
    trainer.train()
    assert update_error(weights(trainer.model), "jamba") < 1e-3


def test_equal_weights_keep_label_smoothing(tmp_path):
    model = packing.isolate(tiny_model("llama"))
    trainer = with_trainer(model, tmp_path, 1, 4, equal=True, label_smoothing_factor=0.3)
    alone = [trainer.label_smoother(model(**pad([f])), pad([f])["labels"], shift_labels=True) for f in FEATURES]
    found = trainer.compute_loss(model, packing.collate(FEATURES))
    assert error(gradients(model, found), gradients(model, sum(alone) / len(alone))) < 1e-4


@pytest.mark.parametrize("batching", [packing.collate, pad])
def test_example_losses(batching):
    model, features = tiny_model("llama"), [*FEATURES[:3], *make_features([1])]
    alone = [float(model(**pad([feature])).loss) for feature in features[:3]]
    losses, targets = packing.example_losses(packing.isolate(model)(**batching(features)).logits, batching(features))
    assert losses.tolist() == pytest.approx([*alone, 0], abs=1e-5) and targets.tolist() == [29, 12, 4, 0]


@pytest.mark.parametrize("last", [[5, 6, 2], [5, 2, 6, 2]])
def test_example_losses_count_an_eos_that_the_mask_took_for_padding(last):
    features = [{"input_ids": ids} for ids in ([7, 8, 9, 10, 11, 2], last)]
    batch, packed = pad(features), packing.collate(features)
    logits = torch.randn(*batch["input_ids"].shape, 16)
    wanted = packing.example_losses(logits[batch["attention_mask"].bool()][None], packed)
    batch["attention_mask"] *= batch["input_ids"] != 2
    losses, targets = packing.example_losses(logits, batch)
    assert targets.tolist() == [5, len(last) - 1] and error(losses, wanted[0]) < 1e-6
