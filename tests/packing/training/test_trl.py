"""TRL's own trainers, unchanged, reach the same weights with `autopack` as without."""

import datasets
import pytest
import torch
import transformers
import trl

import packing
from packing.models.tiny import tiny_config, tiny_model
from tests.packing.training.runs import OPTIONS, weights
from tests.support import error

PROMPTS = [f"Answer briefly. What follows {number}{'?' * number}" for number in range(1, 5)]
SHORT, LONG = [f" It is {number + 1}." for number in range(4)], [" I do not know" + "!" * n for n in range(4)]
SIZES = {"vocab_size": 384, "num_hidden_layers": 2, "eos_token_id": 1, "pad_token_id": 0}
COMMON = OPTIONS | {"max_steps": 2, "bf16": False, "per_device_train_batch_size": 4}
GENERATING = COMMON | {"max_completion_length": 6}


def language_model(architecture, scale=1.0):
    layers = {"layer_types": ["conv", "full_attention"]} if architecture == "lfm2" else {}
    model = tiny_model(architecture, **SIZES, **layers)
    model.get_output_embeddings().weight.data *= scale
    return model


def sft(prepare, architecture, folder, **shared):
    data = {"prompt": PROMPTS, "completion": LONG}
    return trl.SFTTrainer(prepare(language_model(architecture)), trl.SFTConfig(folder, **COMMON), **given(data, shared))


def dpo(prepare, architecture, folder, **shared):
    models = prepare(language_model(architecture)), prepare(language_model(architecture, 0.9))
    data = {"prompt": PROMPTS, "chosen": SHORT, "rejected": LONG}
    return trl.DPOTrainer(*models, trl.DPOConfig(folder, **COMMON), **given(data, shared))


def kto(prepare, architecture, folder, **shared):
    models = prepare(language_model(architecture)), prepare(language_model(architecture, 0.9))
    data = {"prompt": PROMPTS * 2, "completion": SHORT + LONG, "label": [True] * 4 + [False] * 4}
    return trl.KTOTrainer(*models, trl.KTOConfig(folder, **COMMON), **given(data, shared))


def grpo(prepare, architecture, folder, **shared):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    language_model(architecture, 0.9).save_pretrained(folder / "reference")
    model = prepare(language_model(architecture))
    model.config.name_or_path = str(folder / "reference")  # from which the trainer loads its reference model
    options = trl.GRPOConfig(folder, num_generations=2, beta=0.1, **GENERATING)
    trainer = trl.GRPOTrainer(model, reward, options, **given({"prompt": PROMPTS}, shared))
    prepare(trainer.ref_model)
    return trainer


def reward(prepare, architecture, folder, **shared):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(tiny_config("qwen3", num_labels=1, **SIZES))
    data = {"prompt": PROMPTS, "chosen": SHORT, "rejected": LONG}
    return trl.RewardTrainer(prepare(model), trl.RewardConfig(folder, **COMMON), **given(data, shared))


def distillation(prepare, architecture, folder, **shared):
    student, teacher = prepare(language_model(architecture)), prepare(language_model(architecture, 2.0))
    options = trl.DistillationConfig(folder, **GENERATING)
    return trl.DistillationTrainer(student, teacher, options, **given({"prompt": PROMPTS}, shared))


def given(data, shared):
    return {"train_dataset": datasets.Dataset.from_dict(data), **shared}


@pytest.mark.sample("sft-llama", "dpo-llama", "grpo-llama")
@pytest.mark.parametrize(
    ("build", "architecture"),
    [*((build, "llama") for build in (sft, dpo, kto, grpo, reward, distillation)), (dpo, "lfm2")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_same_weights_from_fewer_tokens(tmp_path, build, architecture):
    updates = []
    for prepare in (lambda model: model, packing.autopack):
        trainer = build(prepare, architecture, tmp_path, processing_class=transformers.ByT5Tokenizer())
        start = weights(trainer.model)
        trainer.train()
        updates.append(weights(trainer.model) - start)
    assert updates[0].any() and error(*updates) < 1e-3
    for model in (trainer.model, getattr(trainer, "ref_model", None), getattr(trainer, "teacher_model", None)):
        if model is not None:
            how = packing.explain(model)
            assert 0 < how.computed_tokens < how.real_tokens < how.slots
