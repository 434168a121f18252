"""TRL's own trainers, unchanged, reach the same weights with `autopack` as without."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

import packing
from packing.models.random_models import tiny_config, tiny_model
from packing.steps.trainer import models_of, training
from tests.packing.steps.runs import OPTIONS, weights
from tests.support import error

pytestmark = pytest.mark.filterwarnings("error::packing.PackingWarning")

PROMPTS = [f"Answer briefly, and in one line. What follows {number}{'?' * number}" for number in range(1, 5)]
SHORT, LONG = [f" It is {number + 1}." for number in range(4)], [" I do not know" + "!" * n for n in range(4)]
SIZES = {"vocab_size": 384, "num_hidden_layers": 2, "eos_token_id": 1, "pad_token_id": 0}
COMMON = OPTIONS | {"max_steps": 3, "bf16": False, "max_grad_norm": 0.5}
PAIRS = {"prompt": PROMPTS, "chosen": SHORT, "rejected": LONG}


def language_model(architecture, scale=1.0):
    options = {"layer_types": ["conv", "full_attention"]} if architecture == "lfm2" else {}
    options |= {"output_router_logits": True, "router_aux_loss_coef": 0.5} if architecture == "mixtral" else {}
    model = tiny_model(architecture, **SIZES, **options)
    model.get_output_embeddings().weight.data *= scale
    return model


def reward_model():
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(tiny_config("qwen3", num_labels=1, **SIZES))


def given(data, lora=False):
    torch.manual_seed(0)
    adapter = (
        {"peft_config": peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)} if lora else {}
    )
    return {
        "train_dataset": datasets.Dataset.from_dict(data),
        "processing_class": transformers.ByT5Tokenizer(),
        **adapter,
    }


def sft(architecture, folder, lora, **options):
    model = language_model(architecture)
    return trl.SFTTrainer(
        model, trl.SFTConfig(folder, **options), **given({"prompt": PROMPTS, "completion": LONG}, lora)
    )


def dpo(architecture, folder, lora, **options):
    models = language_model(architecture), None if lora else language_model(architecture, 0.9)
    return trl.DPOTrainer(*models, trl.DPOConfig(folder, **options), **given(PAIRS, lora))


def kto(architecture, folder, lora, **options):
    models = language_model(architecture), None if lora else language_model(architecture, 0.9)
    data = {"prompt": PROMPTS * 2, "completion": SHORT + LONG, "label": [True] * 4 + [False] * 4}
    options["per_device_train_batch_size"] = max(options["per_device_train_batch_size"], 2)  # its KL term needs two
    return trl.KTOTrainer(*models, trl.KTOConfig(folder, **options), **given(data, lora))


def reward(architecture, folder, lora, **options):
    return trl.RewardTrainer(reward_model(), trl.RewardConfig(folder, **options), **given(PAIRS, lora))


def by_the_tokens(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def grpo(architecture, folder, lora, kinds=(trl.GRPOTrainer, trl.GRPOConfig), **options):
    language_model(architecture, 0.9).save_pretrained(folder / "reference")
    model = language_model(architecture)
    model.config.name_or_path = str(folder / "reference")  # from which the trainer loads its reference model
    config = kinds[1](folder, **{"num_generations": 2, "beta": 0.1, "max_completion_length": 6} | options)
    more = {"reward_processing_classes": [None, transformers.ByT5Tokenizer()]}
    return kinds[0](model, [by_the_tokens, reward_model()], config, **given({"prompt": PROMPTS}, lora), **more)


def rloo(*args, **options):
    return grpo(*args, kinds=(trl.RLOOTrainer, trl.RLOOConfig), **options)


def distillation(architecture, folder, lora, **options):
    student, teacher = language_model(architecture), language_model(architecture, 2.0)
    config = trl.DistillationConfig(folder, max_completion_length=6, **options)
    return trl.DistillationTrainer(student, teacher, config, **given({"prompt": PROMPTS}, lora))


def trained(build, architecture, folder, prepare, lora=False, **options):
    """The trainer, and how its weights moved."""
    trainer = build(architecture, folder, lora, **COMMON | options)
    start = weights(trainer.model)
    prepare(trainer)
    trainer.train()
    return trainer, weights(trainer.model) - start


def assert_same_weights(build, architecture, folder, prepare, **options):
    _, wanted = trained(build, architecture, folder, lambda _: None, **options)
    trainer, found = trained(build, architecture, folder, prepare, **options)
    assert wanted.any() and error(found, wanted) < 1e-3
    return trainer


def sizes(batch_size, accumulation):
    return {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}


def name_of(value):
    return getattr(value, "__name__", str(value))


TRAINERS = (sft, dpo, kto, grpo, rloo, reward, distillation)


@pytest.mark.sample("dpo-llama")
@pytest.mark.parametrize(
    ("build", "architecture"), [*((each, "llama") for each in TRAINERS), (dpo, "lfm2")], ids=name_of
)
def test_with_each_model_autopacked(tmp_path, build, architecture):
    def prepare(trainer):
        for model in models_of(trainer):
            packing.autopack(model)

    trainer = assert_same_weights(build, architecture, tmp_path, prepare, **sizes(4, 1))
    for model in models_of(trainer):
        totals = packing.explain(model).totals
        assert 0 < totals.computed_tokens < totals.real_tokens <= totals.slots


@pytest.mark.sample("sft-False-None", "dpo-True-None", "kto-False-4096", "grpo-False-None", "reward-False-30")
@pytest.mark.parametrize("capacity", [None, 4096, 30])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("build", TRAINERS, ids=name_of)
def test_with_the_trainer_autopacked(tmp_path, build, lora, capacity):
    """At a batch of 1, where only the whole step can share the prompts' common start."""
    trainer = assert_same_weights(
        build, "llama", tmp_path, lambda each: packing.autopack(each, capacity=capacity), lora=lora, **sizes(1, 4)
    )
    models = models_of(trainer)
    assert len(models) == 1 + (build in (grpo, rloo)) + (build is distillation or not (lora or build in (sft, reward)))
    for model in models:
        totals = packing.explain(model).totals
        assert 0 < totals.computed_tokens < (0.95 if capacity == 30 else 0.65) * totals.real_tokens


@pytest.mark.sample("sft-mixtral")
@pytest.mark.parametrize(("build", "architecture"), [(sft, "mixtral"), (dpo, "mixtral"), (sft, "lfm2")], ids=name_of)
def test_experts_and_hybrids(tmp_path, build, architecture):
    trainer = assert_same_weights(
        build, architecture, tmp_path, lambda each: packing.autopack(each, capacity=200), **sizes(1, 4)
    )
    totals = packing.explain(trainer).totals
    assert totals.computed_tokens < 0.65 * totals.real_tokens


@pytest.mark.sample(every=3)
@pytest.mark.parametrize(
    "more", [{"num_iterations": 2, "steps_per_generation": 2}, {"steps_per_generation": 8}, {"steps_per_generation": 2}]
)
def test_grpo_that_generates_more_or_less_often_than_it_steps(tmp_path, more):
    trainer = assert_same_weights(grpo, "llama", tmp_path, packing.autopack, **sizes(1, 4), **more)
    totals = packing.explain(trainer.model).totals
    assert totals.computed_tokens < 0.7 * totals.real_tokens


def test_the_manuals_move_from_trls_packing_keeps_the_objective_in_training_and_evaluation(tmp_path, tokenizer):
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
        for q, a in zip(PROMPTS, LONG, strict=True)
    ]
    chats = datasets.Dataset.from_dict({"messages": turns})

    def job():
        config = trl.SFTConfig(tmp_path, **COMMON | {"max_steps": 1}, max_length=2048)
        model = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1)
        return trl.SFTTrainer(model, config, train_dataset=chats, eval_dataset=chats, processing_class=tokenizer)

    plain, moved = job(), job()
    packing.isolate(moved.model)
    moved.data_collator = packing.collate
    moved.train_dataset = packing.pack_dataset(moved.train_dataset.select_columns(["input_ids", "labels"]), 2048)
    found, wanted = ((each.train().training_loss, each.evaluate()["eval_loss"]) for each in (moved, plain))
    assert found == pytest.approx(wanted, rel=1e-5) and error(weights(moved.model), weights(plain.model)) < 1e-5


@pytest.mark.parametrize("name", ["_buffered_inputs", "_step", "_get_per_token_logps_and_entropies"])
def test_a_private_name_that_grpo_no_longer_has_is_reported_with_the_versions(tmp_path, name, monkeypatch):
    trainer = grpo("llama", tmp_path, False, **COMMON | sizes(2, 2))
    monkeypatch.delattr(trainer if name in vars(trainer) else trl.GRPOTrainer, name)
    says = f"Less is shared.*{name} is missing.*trl {trl.__version__}"
    with pytest.warns(packing.PackingWarning, match=says), training(packing.autopack(trainer)):
        pass
