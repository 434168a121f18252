"""The detector on the collators and losses that people write by hand."""

import pytest
import torch
import transformers

import packing
from packing.core.collate import pad
from tests.packing.detector.support import codes, llama
from tests.packing.detector.test_trainer import FEATURES, check_trainer, plain

IDS = [feature["input_ids"] for feature in FEATURES[:4]]


def flat(rows, resets=True):
    ids = torch.cat([torch.as_tensor(row) for row in rows])[None]
    positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
    batch = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "use_cache": False}
    return batch | {"position_ids": positions} if resets else batch


def letters(text):
    return [10 + ord(letter) % 50 for letter in text]


EOS = llama().config.eos_token_id
COLLATORS = {  # each: what it makes of a feature, and the features that it takes
    "adds an EOS": (lambda f: [*f["input_ids"], EOS], [{"input_ids": ids} for ids in IDS]),
    "adds a BOS and an EOS": (lambda f: [1, *f["input_ids"], EOS], [{"input_ids": ids} for ids in IDS]),
    "own field": (lambda f: f["input_ids"][: f["size"]], [{"input_ids": ids, "size": len(ids)} for ids in IDS]),
    "own name": (lambda f: f["tokens"], [{"tokens": ids} for ids in IDS]),
    "tensors": (lambda f: f["input_ids"].clone(), [{"input_ids": torch.tensor(ids)} for ids in IDS]),
    "text": (lambda f: [*letters(f), EOS], ["The first one.", "Two", "Another example, and longer."]),
}


@pytest.mark.parametrize("name", COLLATORS)
def test_a_collator_is_judged_on_the_features_that_it_takes(name):
    tokens_of, features = COLLATORS[name]
    right, wrong = (
        packing.check(llama(), lambda rows: flat([*map(tokens_of, rows)], resets), features=features, max_length=64)  # noqa: B023
        for resets in (True, False)
    )
    assert (right.verdict, wrong.verdict) == ("exact", "leaks"), str(right)
    assert any("adds" in note and "an EOS after" in note for note in right.notes) == name.startswith("adds")


def test_made_up_probes_suit_a_collator_that_adds_an_eos_to_tensors():
    def collate(rows):
        end = torch.tensor([EOS])
        return packing.collate([{name: torch.cat([values, end]) for name, values in row.items()} for row in rows])

    assert packing.check(llama(), collate, max_length=64).verdict == "exact"


def test_labelled_padding_is_no_addition():
    def collate(rows):
        ids = torch.tensor([[*row["input_ids"], *[EOS] * 70][:70] for row in rows])
        return {"input_ids": ids, "labels": ids}

    assert "extra_targets" in codes(packing.check(llama(), collate, features=FEATURES[:3], max_length=64))


def test_the_report_on_an_autopacked_trainer_says_that_it_ran_no_whole_step(tmp_path):
    trainer = plain(tmp_path, FEATURES, collator=pad)
    trainer.args.gradient_accumulation_steps = 2
    assert "join micro-batches" not in str(check_trainer(trainer).unreached)
    assert "join micro-batches" in str(check_trainer(packing.autopack(trainer)).unreached)


def test_a_padded_job_whose_mask_hides_each_eos_is_exact(tmp_path):
    rows = [{"input_ids": [*ids, EOS], "labels": [*ids, EOS], "attention_mask": [1] * len(ids) + [0]} for ids in IDS]
    report = check_trainer(plain(tmp_path, rows, model=packing.isolate(llama())))
    assert report.verdict == "exact", str(report)


@pytest.mark.parametrize(("answer", "verdict"), [(None, "inconclusive"), (False, "exact"), (True, "leaks")])
def test_an_eos_that_may_end_a_turn_or_an_example_is_asked_about(tmp_path, answer, verdict):
    chats = [{"input_ids": [10, *first, EOS, 11, *second, EOS]} for first, second in zip(IDS, IDS[::-1], strict=True)]
    report = check_trainer(plain(tmp_path, chats, collator=pad), eos_ends_example=answer)
    assert report.verdict == verdict, str(report)
    assert ("eos_ends_example=True" in str(report.findings)) == (answer is None)


@pytest.mark.parametrize("divisor", [lambda trainer: trainer.args.gradient_accumulation_steps, lambda _: 4])
def test_a_loss_that_is_divided_twice(tmp_path, divisor):
    class Twice(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) / divisor(self)

    report = check_trainer(
        plain(tmp_path, FEATURES, Twice, model=packing.isolate(llama()), gradient_accumulation_steps=4)
    )
    assert (report.verdict, codes(report)) == ("differs", ["accumulation_factor"]) and "compute_loss" in report.fix


def test_a_loss_that_adds_up_its_softmax_in_another_order_is_exact():
    """As TRL's does. Over a real vocabulary, torch's own sum is the less accurate one."""

    def forward(model, batch):
        logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits[0, :-1]
        return torch.nn.functional.nll_loss(logits - logits.logsumexp(-1, keepdim=True), batch["labels"][0, 1:])

    model = packing.isolate(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    ids = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        ["user: Hi?\nassistant: Yes.", "No, sir."]
    )
    features = [{"input_ids": each} for each in ids["input_ids"]]
    assert packing.check(model, forward=forward, features=features, max_length=24).verdict == "exact"
