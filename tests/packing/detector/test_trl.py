"""TRL's own trainers, unchanged, with and without `autopack`."""

import copy

import datasets
import pytest
import torch
import transformers
import trl

import packing
from tests.packing.detector.support import codes, llama

PROMPTS = ["a b c d e f g h i j k l", "m n o p q r s", "a b c d e f g t u", "v w x y z a b c d e"]
GOOD, BAD = [" c d e", " t u v w x", " a", " q r s t"], [" z y", " b", " m n o p q r", " f g"]
PAIRS = {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}
DATA = {
    "SFT": {"prompt": PROMPTS * 2, "completion": GOOD + BAD},
    "DPO": PAIRS,
    "KTO": {"prompt": PROMPTS * 2, "completion": GOOD + BAD, "label": [True] * 4 + [False] * 4},
    "GRPO": {"prompt": PROMPTS},
    "Reward": PAIRS,
}


def letters():
    """A tokenizer that fits a tiny model."""
    import tokenizers

    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2} | {chr(ord("a") + index): 20 + index for index in range(26)}
    vocabulary |= {f"<{index}>": index for index in range(128) if index not in vocabulary.values()}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def build(kind, folder, autopack, **options):
    model = llama(pad_token_id=0)
    if kind == "Reward":
        model.config.num_labels = 1
        model = transformers.LlamaForSequenceClassification(model.config)
    more = {"ref_model": copy.deepcopy(model)} if kind in ("DPO", "KTO") else {}
    if kind == "GRPO":
        more["reward_funcs"] = lambda completions, **_: [float(hash(len(text)) % 5) for text in completions]
        options |= {"num_generations": 2, "max_completion_length": 6}
    for each in (model, more.get("ref_model")) if autopack else ():
        if each is not None:
            packing.autopack(each)
    options = {"report_to": [], "use_cpu": True, "bf16": False, "per_device_train_batch_size": 4, **options}
    arguments = getattr(trl, f"{kind}Config")(output_dir=folder, **options)
    dataset = datasets.Dataset.from_dict(DATA[kind])
    trainer = getattr(trl, f"{kind}Trainer")
    return trainer(model=model, args=arguments, train_dataset=dataset, processing_class=letters(), **more)


def check(trainer):
    return packing.check_trainer(trainer, max_length=64)


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("autopack", [False, True])
@pytest.mark.parametrize("kind", DATA)
def test_each_trainer_is_exact_and_left_as_it_was(tmp_path, kind, autopack):
    trainer = build(kind, tmp_path, autopack)
    report = check(trainer)
    assert report.verdict == "exact", str(report)
    assert report.reach["real_batches"] and report.reach["real_gradient_batches"]
    assert not trainer._metrics["train"] and getattr(trainer, "_buffered_inputs", None) is None
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


@pytest.mark.sample("GRPO")
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_bf16_is_no_alarm(tmp_path, kind):
    report = check(build(kind, tmp_path, autopack=True, bf16=True))
    assert report.verdict == "exact", str(report)


def mix_rows(model):
    model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden + 0.1 * hidden.roll(1, 0) - 0.1 * hidden)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("kind", ["DPO", "KTO", "GRPO", "Reward"])
def test_a_leak_between_rows_is_found(tmp_path, kind):
    trainer = build(kind, tmp_path, autopack=False)
    mix_rows(trainer.model)
    assert check(trainer).verdict == "leaks"


def test_a_leak_in_the_reference_model_is_found(tmp_path):
    trainer = build("DPO", tmp_path, autopack=False)
    mix_rows(trainer.ref_model)
    report = check(trainer)
    assert report.verdict == "leaks" and "ref_model" in report.findings[0].evidence


def test_a_gradient_that_reaches_another_row_is_found(tmp_path):
    def spill(_, __, hidden):
        other = hidden.roll(1, 0) - hidden
        return hidden + other - other.detach()

    trainer = build("DPO", tmp_path, autopack=False)
    trainer.model.model.layers[0].register_forward_hook(spill)
    assert check(trainer).verdict != "exact"


def test_answers_that_are_joined_with_no_boundary_are_not_vouched_for(tmp_path):
    def collate(rows):
        ids = torch.tensor([[token for row in rows for token in row["prompt_ids"] + row["chosen_ids"]]] * 2)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "completion_mask": torch.ones_like(ids)}

    trainer = build("DPO", tmp_path, autopack=False)
    trainer.data_collator = collate
    assert codes(check(trainer)) == ["blind"]
