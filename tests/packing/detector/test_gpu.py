"""The detector on real kernels. Random weights only, so that these run without a network."""

import importlib.util

import pytest
import torch
import transformers

import packing
from packing.core.batch import to_device
from packing.core.collate import pad
from packing.models.random_models import small_llama, tiny_model
from tests.packing.detector.support import block, changed, codes
from tests.support import make_features

pytestmark = pytest.mark.gpu
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def verdicts(reports):
    return {name: report.verdict for name, report in reports.items()}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_survey(dtype):
    recipes = None if dtype == torch.bfloat16 else ["naive", "isolate"]
    reports = packing.survey(small_llama("cuda", dtype), recipes=recipes)
    leaking = ("naive", "positions_ones_mask", "positions_default_cache")
    wanted = {name: "leaks" if name in leaking else "exact" for name in reports}
    assert verdicts(reports) == wanted, "\n".join(map(str, reports.values()))
    assert reports["isolate"].reach["gradient_row_tokens"] > 4096


@pytest.mark.parametrize("architecture", ["mistral", "gpt2", "mixtral", "lfm2"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_an_isolated_model_is_exact(architecture, dtype):
    report = packing.check(packing.isolate(tiny_model(architecture).to("cuda", dtype)), max_length=600)
    assert report.verdict == "exact", str(report)


def test_tf32_is_noise(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    report = packing.check(packing.isolate(small_llama("cuda")))
    assert report.verdict == "exact", str(report)


def test_a_flipped_gradient_and_a_far_leak_in_bf16():
    def flipped(model, batch):
        output = model(**batch)
        return 2 * output.loss.detach() - output.loss, output.logits

    def far(batch, _):
        places = torch.arange(batch["input_ids"].shape[1])
        return batch["attention_mask"].masked_fill((places[:, None] > 4000) & (places == 3), 0).bfloat16()

    model = small_llama("cuda", torch.bfloat16)
    assert codes(packing.check(model, forward=flipped)) == ["gradients_differ"]
    assert codes(packing.check(model, changed(block, attention_mask=far))) == ["mask_open"]


@pytest.mark.parametrize("collator", ["packed", "autopack"])
def test_a_trainer_with_autocast_checkpointing_and_neftune(tmp_path, collator):
    options = {"bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 5, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(str(tmp_path), report_to=[], **options)
    model = packing.isolate(small_llama()) if collator == "packed" else packing.autopack(small_llama())
    collate = packing.collate if collator == "packed" else pad
    features = make_features([130, 19, 257, 64, 700] * 4)
    report = packing.check_trainer(transformers.Trainer(model, arguments, collate, features))
    assert report.verdict == "exact" and report.reach["real_batches"] == 2, str(report)


def test_no_recipe_takes_the_device_down():
    assert verdicts(packing.survey(tiny_model("gpt2", n_positions=300).cuda(), max_length=4096))["isolate"] == "exact"
    report = packing.check(small_llama("cuda"), features=[{"input_ids": [5, 6, 50_000]}], max_length=64)
    assert report.verdict == "inconclusive"
    torch.cuda.synchronize()


@pytest.mark.skipif(not importlib.util.find_spec("flash_attn"), reason="needs flash-attn")
def test_flash_attention_is_given_no_4d_mask():
    model = small_llama("cuda", torch.bfloat16)
    model.set_attn_implementation("flash_attention_2")
    found = verdicts(packing.survey(model))
    assert [found[name] for name in ("mask_only", "positions_4d_mask")] == ["inconclusive"] * 2
    assert (found["naive"], found["isolate"]) == ("leaks", "exact")
    torch.cuda.synchronize()


def test_a_check_takes_about_the_memory_of_a_training_step_in_fp32():
    model = packing.isolate(tiny_model("llama", vocab_size=50_000, hidden_size=512).cuda())

    def peak(work):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        model.zero_grad()
        return torch.cuda.max_memory_allocated() - before

    def train():
        output = model(**to_device(packing.collate(make_features([512] * 4)), "cuda"))
        output.loss.backward()

    step = peak(train)
    model.bfloat16()
    assert peak(lambda: packing.check(model, max_length=2048)) < 1.25 * step
