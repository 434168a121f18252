import datasets
import pytest
import transformers
import trl

import packing
from packing.models.tiny import tiny_model
from tests.support import make_features

FEATURES = make_features([9, 14, 21, 6, 17, 11] * 4)


def codes(report):
    return [found.code for found in report.findings]


def sft(tmp_path, tokenizer, architecture, dataset=None, **options):
    options = {"max_length": 48, "bf16": False, "report_to": [], "use_cpu": True, **options}
    dataset = dataset or datasets.Dataset.from_list(FEATURES)
    arguments = trl.SFTConfig(tmp_path, **options)
    return trl.SFTTrainer(tiny_model(architecture), arguments, train_dataset=dataset, processing_class=tokenizer)


def plain(tmp_path, dataset, kind=transformers.Trainer, collator=packing.collate, model=None, **options):
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True, **options)
    return kind(model or tiny_model("llama"), arguments, data_collator=collator, train_dataset=dataset)


@pytest.mark.parametrize("bf16", [False, True])
def test_trl_bfd_on_llama_is_exact_and_the_trainer_is_untouched(tmp_path, tokenizer, bf16):
    trainer = sft(tmp_path, tokenizer, "llama", packing=True, gradient_accumulation_steps=2, bf16=bf16)
    report = packing.check_trainer(trainer)
    assert report.verdict == "exact", str(report)
    assert not trainer._metrics["train"] and trainer._total_train_tokens == 0
    assert not trainer.model.model.layers[0].gradient_checkpointing and not trainer.model.training
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_trl_wrapped_leaks(tmp_path, tokenizer):
    report = packing.check_trainer(sft(tmp_path, tokenizer, "llama", packing=True, packing_strategy="wrapped"))
    assert (report.verdict, codes(report)[0]) == ("leaks", "no_boundaries")
    assert 'packing_strategy = "bfd"' in report.fix


def test_trl_bfd_on_mamba_leaks_until_the_fix_is_run(tmp_path, tokenizer):
    trainer = sft(tmp_path, tokenizer, "mamba", packing=True)
    report = packing.check_trainer(trainer)
    assert (report.verdict, codes(report)) == ("leaks", ["recurrent_state"])
    exec(report.fix, {"trainer": trainer})
    assert packing.check_trainer(trainer).verdict == "exact"


def test_trl_truncating_examples_or_packed_rows_is_found(tmp_path, tokenizer):
    assert "tokens_lost" in codes(packing.check_trainer(sft(tmp_path, tokenizer, "llama", packing=True, max_length=16)))
    rows = packing.pack_dataset(datasets.Dataset.from_list(FEATURES), 96)
    assert "tokens_lost" in codes(packing.check_trainer(sft(tmp_path, tokenizer, "llama", rows)))


def test_averaged_micro_batch_means_are_found(tmp_path):
    class MeanOfMeans(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    trainer = plain(tmp_path, FEATURES, MeanOfMeans, gradient_accumulation_steps=4)
    report = packing.check_trainer(trainer)
    assert (report.verdict, codes(report)) == ("differs", ["accumulation"])
    exec(report.fix, {"trainer": trainer})
    assert packing.check_trainer(trainer).verdict == "exact"


def test_text_joined_into_blocks_leaks(tmp_path):
    tokens = [token for feature in FEATURES for token in feature["input_ids"]]
    blocks = [{"input_ids": tokens[at : at + 32], "labels": tokens[at : at + 32]} for at in range(0, 288, 32)]
    trainer = plain(tmp_path, blocks, collator=transformers.default_data_collator, per_device_train_batch_size=1)
    assert packing.check_trainer(trainer).verdict == "leaks"


@pytest.mark.parametrize("equal", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_our_own_set_up_is_exact(tmp_path, equal, smoothing):
    kind = type("T", (packing.EqualExampleWeight, transformers.Trainer), {}) if equal else transformers.Trainer
    rows = packing.pack_dataset(datasets.Dataset.from_list(FEATURES), 48)
    model = packing.isolate(tiny_model("jamba"))
    trainer = plain(tmp_path, rows, kind, model=model, gradient_accumulation_steps=2, label_smoothing_factor=smoothing)
    report = packing.check_trainer(trainer)
    assert report.verdict == "exact", str(report)


def changed(change):
    return datasets.Dataset.from_list([change(feature["input_ids"], feature["labels"]) for feature in FEATURES])


def with_mask(ids, labels):
    return {"input_ids": ids, "completion_mask": [int(label != -100) for label in labels]}


@pytest.mark.parametrize(
    ("dataset", "wanted"),
    [
        (lambda: changed(with_mask), ["prompt_mask_lost"]),
        (lambda: packing.pack_dataset(changed(with_mask), 48), []),
        (lambda: changed(lambda ids, labels: {"input_ids": ids}), []),
        (
            lambda: changed(lambda ids, labels: {"input_ids": ids, "labels": [*labels[1:], -100]}),
            ["targets_lost", "double_shift"],
        ),
        (lambda: changed(lambda ids, labels: {"input_ids": ids, "labels": [*labels[:-1], -100]}), ["eos_masked"]),
    ],
)
def test_faults_that_stand_in_the_dataset(tmp_path, dataset, wanted):
    assert codes(packing.check_trainer(plain(tmp_path, dataset()))) == wanted


def test_packed_rows_that_lost_their_boundaries_leak(tmp_path):
    rows = packing.pack_dataset(datasets.Dataset.from_list(make_features(range(5, 25))), 48)
    report = packing.check_trainer(plain(tmp_path, rows.select_columns(["input_ids", "labels"])))
    assert report.verdict == "leaks"


def test_conversations_are_not_taken_for_joined_examples(tmp_path):
    chats = changed(lambda ids, labels: {"input_ids": [*ids, 7, *ids], "labels": [*labels, -100, *labels]})
    report = packing.check_trainer(plain(tmp_path, chats))
    assert report.verdict == "exact" and "taken for conversations" in report.notes[-1]
