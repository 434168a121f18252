from functools import partial

import datasets
import pytest
import torch
import transformers
import trl

import packing
from packing.core.collate import pad
from packing.isolation.layers import NoisePerExample
from packing.models.random_models import tiny_model
from tests.packing.detector.support import codes, llama, naive
from tests.support import make_features

FEATURES = make_features([9, 14, 21, 6, 17, 11] * 4)


check_trainer = partial(packing.check_trainer, max_length=64)


def sft(tmp_path, tokenizer, architecture, dataset=None, **options):
    options = {"max_length": 48, "bf16": False, "report_to": [], "use_cpu": True, **options}
    dataset = dataset or datasets.Dataset.from_list(FEATURES)
    arguments = trl.SFTConfig(tmp_path, **options)
    return trl.SFTTrainer(
        tiny_model(architecture, num_hidden_layers=2), arguments, train_dataset=dataset, processing_class=tokenizer
    )


def plain(tmp_path, dataset, kind=transformers.Trainer, collator=packing.collate, model=None, **options):
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True, **options)
    return kind(model or llama(), arguments, data_collator=collator, train_dataset=dataset)


@pytest.mark.sample("False")
@pytest.mark.parametrize("bf16", [False, True])
def test_trl_bfd_on_llama_is_exact_and_the_trainer_is_untouched(tmp_path, tokenizer, bf16):
    trainer = sft(tmp_path, tokenizer, "llama", packing=True, gradient_accumulation_steps=2, bf16=bf16)
    report = check_trainer(trainer)
    assert report.verdict == "exact", str(report)
    assert not trainer._metrics["train"] and trainer._total_train_tokens == 0
    assert not trainer.model.model.layers[0].gradient_checkpointing and not trainer.model.training
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_trl_wrapped_leaks(tmp_path, tokenizer):
    report = check_trainer(sft(tmp_path, tokenizer, "llama", packing=True, packing_strategy="wrapped"))
    assert (report.verdict, codes(report)[0]) == ("leaks", "no_boundaries")
    assert 'packing_strategy = "bfd"' in report.fix


@pytest.mark.slow
def test_trl_bfd_on_mamba_leaks_until_the_fix_is_run(tmp_path, tokenizer):
    trainer = sft(tmp_path, tokenizer, "mamba", packing=True)
    report = check_trainer(trainer)
    assert (report.verdict, codes(report)) == ("leaks", ["recurrent_state"])
    exec(report.fix, {"trainer": trainer})
    assert check_trainer(trainer).verdict == "exact"


def test_trl_truncating_examples_or_packed_rows_is_found(tmp_path, tokenizer):
    assert "tokens_lost" in codes(check_trainer(sft(tmp_path, tokenizer, "llama", packing=True, max_length=16)))
    rows = packing.pack_dataset(datasets.Dataset.from_list(FEATURES), 96)
    assert "tokens_lost" in codes(check_trainer(sft(tmp_path, tokenizer, "llama", rows)))


def test_averaged_micro_batch_means_are_found(tmp_path):
    class MeanOfMeans(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    trainer = plain(tmp_path, FEATURES, MeanOfMeans, gradient_accumulation_steps=4)
    report = check_trainer(trainer)
    assert (report.verdict, codes(report)) == ("differs", ["accumulation"])
    exec(report.fix, {"trainer": trainer})
    assert check_trainer(trainer).verdict == "exact"


def test_text_joined_into_blocks_leaks(tmp_path):
    tokens = [token for feature in FEATURES for token in feature["input_ids"]]
    blocks = [{"input_ids": tokens[at : at + 32], "labels": tokens[at : at + 32]} for at in range(0, 288, 32)]
    trainer = plain(tmp_path, blocks, collator=transformers.default_data_collator, per_device_train_batch_size=1)
    assert check_trainer(trainer).verdict == "leaks"


@pytest.mark.sample("True-0.0")
@pytest.mark.parametrize(("equal", "smoothing"), [(False, 0.1), (True, 0.0), (True, 0.1)])
def test_our_own_set_up_is_exact(tmp_path, equal, smoothing):
    kind = type("T", (packing.EqualExampleWeight, transformers.Trainer), {}) if equal else transformers.Trainer
    rows = packing.pack_dataset(datasets.Dataset.from_list(FEATURES), 48)
    model = packing.isolate(tiny_model("jamba", num_hidden_layers=2))
    trainer = plain(tmp_path, rows, kind, model=model, gradient_accumulation_steps=2, label_smoothing_factor=smoothing)
    report = check_trainer(trainer)
    assert report.verdict == "exact", str(report)


def changed(change):
    return datasets.Dataset.from_list([change(feature["input_ids"], feature["labels"]) for feature in FEATURES])


def measures_mask(ids, labels):
    return {"input_ids": ids, "completion_mask": [int(label != -100) for label in labels]}


@pytest.mark.sample(every=3)
@pytest.mark.parametrize(
    ("dataset", "wanted"),
    [
        (lambda: changed(measures_mask), ["prompt_mask_lost"]),
        (lambda: packing.pack_dataset(changed(measures_mask), 48), []),
        (lambda: changed(lambda ids, labels: {"input_ids": ids}), []),
        (
            lambda: changed(lambda ids, labels: {"input_ids": ids, "labels": [*labels[1:], -100]}),
            ["targets_lost", "double_shift"],
        ),
        (lambda: changed(lambda ids, labels: {"input_ids": ids, "labels": [*labels[:-1], -100]}), ["eos_masked"]),
    ],
)
def test_faults_that_stand_in_the_dataset(tmp_path, dataset, wanted):
    assert codes(check_trainer(plain(tmp_path, dataset()))) == wanted


def test_packed_rows_that_lost_their_boundaries_leak(tmp_path):
    rows = packing.pack_dataset(datasets.Dataset.from_list(make_features(range(5, 25))), 48)
    trainer = plain(tmp_path, rows.select_columns(["input_ids", "labels"]))
    assert "eos_unclear" in [found.code for found in check_trainer(trainer).findings]
    assert check_trainer(trainer, eos_ends_example=True).verdict == "leaks"


def chats(count=24):
    """Each opens like the others, and has an EOS after each of its two turns."""
    pairs = zip(make_features([5, 9, 7] * 8)[:count], make_features([8, 6, 11] * 8, seed=1), strict=False)
    return [{"input_ids": [1, *first["input_ids"], 7, *second["input_ids"]]} for first, second in pairs]


@pytest.mark.sample(every=6)
@pytest.mark.parametrize("examples", [FEATURES, chats()], ids=["texts", "conversations"])
@pytest.mark.parametrize("how", ["strategy changed afterwards", "beforehand", "beforehand and packed again"])
def test_wrapped_rows_leak_however_they_came_about(tmp_path, tokenizer, examples, how):
    dataset = datasets.Dataset.from_list(examples)
    if how == "strategy changed afterwards":
        trainer = sft(tmp_path, tokenizer, "llama", dataset, packing=True, packing_strategy="wrapped")
        trainer.args.packing_strategy = "bfd"
    else:
        rows = trl.pack_dataset(dataset, 48, "wrapped")
        trainer = sft(tmp_path, tokenizer, "llama", rows, packing=how.endswith("again"))
    report = check_trainer(trainer)
    assert report.verdict == "leaks", str(report)


@pytest.mark.slow
def test_a_collator_that_takes_boundaries_from_eos_is_right_only_without_an_eos_inside(tmp_path):
    def collate(rows):
        ids = torch.tensor([token for row in rows for token in row["input_ids"]])
        return packing.collate({"input_ids": part} for part in ids.tensor_split((ids[:-1] == 2).nonzero()[:, 0] + 1))

    texts = [{"input_ids": feature["input_ids"]} for feature in FEATURES]
    assert check_trainer(plain(tmp_path, texts, collator=collate)).verdict == "exact"
    report = check_trainer(plain(tmp_path, chats(), collator=collate), eos_ends_example=False)
    assert report.verdict == "differs" and "inner_special_token" in codes(report), str(report)


def test_real_batches_run_at_their_real_shape_whatever_the_probes_reach(tmp_path):
    def collate(rows):
        batch = packing.collate(rows)
        batch["position_ids"] = batch["position_ids"].clamp(max=300)
        return batch

    report = check_trainer(plain(tmp_path, make_features([320, 330]), collator=collate))
    assert codes(report) == ["positions_not_reset"] and "trainer's loader" in report.findings[0].evidence
    assert report.reach["row_tokens"] == 650


@pytest.mark.slow
def test_neftune_is_weakened_by_packing_until_the_model_is_isolated(tmp_path):
    trainer = plain(tmp_path, FEATURES, neftune_noise_alpha=5)
    report = check_trainer(trainer)
    assert (report.verdict, codes(report)) == ("differs", ["neftune"])
    assert not trainer.model.get_input_embeddings()._forward_hooks
    exec(report.fix, {"trainer": trainer})
    assert check_trainer(trainer).verdict == "exact"


@pytest.mark.parametrize("is_scaled_by_example", [True, False])
def test_neftune_is_measured_on_an_isolated_model_too(tmp_path, monkeypatch, is_scaled_by_example):
    trainer = plain(tmp_path, FEATURES[:8], neftune_noise_alpha=5)
    packing.isolate(trainer.model)
    if not is_scaled_by_example:
        monkeypatch.setattr(NoisePerExample, "__call__", lambda self, *arguments: self.hook(*arguments))
    assert codes(check_trainer(trainer)) == ([] if is_scaled_by_example else ["neftune"])


def llava():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4)
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config, image_token_index=5)
    return transformers.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("keeps_images", [True, False])
def test_a_collator_that_loses_the_images(tmp_path, keeps_images):
    torch.manual_seed(0)
    rows = [{"input_ids": [5] * 4 + f["input_ids"], "pixel_values": torch.randn(3, 8, 8)} for f in FEATURES[:8]]
    rows = [row | {"labels": [-100] * 4 + row["input_ids"][4:]} for row in rows]

    def collate(rows):
        batch = pad([{name: row[name] for name in ("input_ids", "labels")} for row in rows])
        return batch | {"pixel_values": torch.stack([row["pixel_values"] for row in rows])} if keeps_images else batch

    report = check_trainer(plain(tmp_path, rows, collator=collate, model=llava()))
    assert codes(report) == ([] if keeps_images else ["inputs_lost"]), str(report)


@pytest.mark.parametrize(("join", "verdict"), [(packing.collate, "exact"), (naive, "leaks")])
def test_a_collator_that_tokenises_is_checked_on_real_batches(tmp_path, join, verdict):
    def collate(rows):
        return join([{"input_ids": [*row["text"].encode(), 2]} for row in rows])

    rows = [{"text": text} for text in ("One fish.", "Two fish swim.", "Red!", "Blue fish")]
    report = check_trainer(plain(tmp_path, rows, collator=collate, remove_unused_columns=False))
    assert report.verdict == verdict and report.reach["batches"] == report.reach["real_batches"], str(report)


def test_the_trainers_own_training_step_is_what_runs(tmp_path):
    class Forgetful(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            return super().training_step(model, {name: inputs[name] for name in ("input_ids", "labels")}, *args)

    assert codes(check_trainer(plain(tmp_path, FEATURES, Forgetful)))[0] == "no_boundaries"


def test_a_trainer_that_cannot_be_checked_says_so_in_words(tmp_path):
    report = check_trainer(plain(tmp_path, FEATURES, collator=lambda rows: rows[0]["prompt_ids"]))
    assert report.verdict == "inconclusive" and "KeyError" not in str(report)
    assert "cannot be checked, because its loader fails" in report.findings[0].evidence
    assert "no train_dataset" in check_trainer(plain(tmp_path, None)).findings[0].evidence
