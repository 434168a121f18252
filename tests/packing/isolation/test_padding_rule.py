"""One rule for padding and stray labels, whoever computes the loss."""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional

import packing
from packing.models.random_models import tiny_config, tiny_model
from tests.support import error, gradients, make_features, padded, run_alone, tiny_encoder

FEATURES = [dict.fromkeys(("input_ids", "labels"), each["input_ids"]) for each in make_features([12, 7, 4, 9])]
TARGETS = 32 - 4
QUIET = pytest.mark.filterwarnings("ignore::packing.PackingWarning")


@pytest.fixture(scope="module")
def originals():
    model = tiny_model("opt", num_hidden_layers=2, dropout=0.0)  # learned positions
    return packing.autopack(copy.deepcopy(model)), run_alone(model, FEATURES)


@pytest.fixture
def model(originals):
    return copy.deepcopy(originals[0])


@pytest.fixture
def alone(originals):
    return originals[1]


def labelled_everywhere(features, side):
    if side == "packed":
        batch = packing.collate(features)
        batch = {name: batch[name] for name in ("input_ids", "position_ids")}
    else:
        batch = padded(features, side, spare=0 if side == "left" else 2)
    return batch | {"labels": batch["input_ids"].clone()}


@pytest.mark.parametrize("side", ["left", "packed"])
@pytest.mark.parametrize("style", ["labels", "shift_labels", "ignore_index", "num_items_in_batch"])
def test_the_models_own_loss(model, alone, side, style):
    batch = labelled_everywhere(FEATURES, side)
    if style == "shift_labels":
        batch["shift_labels"] = functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    elif style == "ignore_index":
        batch["ignore_index"] = 127
    elif style == "num_items_in_batch":
        batch["num_items_in_batch"] = batch["labels"][:, 1:].numel()
    given = copy.deepcopy(batch["labels"])
    with pytest.warns(packing.PackingWarning, match="left out"):
        loss = model(**batch).loss
    assert error(loss, alone[1]) < 1e-5 and error(gradients(model, loss), alone[2]) < 1e-4
    assert torch.equal(batch["labels"], given) and packing.explain(model).totals.packed_calls == 1


def test_a_count_over_other_micro_batches_that_cannot_be_corrected_is_warned_of(model):
    with pytest.warns(packing.PackingWarning, match="num_items_in_batch may still count them"):
        model(**padded(FEATURES, "left"), num_items_in_batch=100)


@QUIET
@pytest.mark.sample("left-0.0", "right-0.1", "packed-0.1")
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("side", ["left", "right", "packed"])
def test_trainer_with_accumulation_and_label_smoothing(tmp_path, model, side, smoothing):
    def trained(model, collate, size):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size, "max_steps": 1}
        options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "label_smoothing_factor": smoothing}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **sizes, **options)
        start = torch.nn.utils.parameters_to_vector(model.parameters())
        loss = transformers.Trainer(model, arguments, collate, FEATURES).train().training_loss
        return torch.tensor(loss), torch.nn.utils.parameters_to_vector(model.parameters()) - start

    collate = partial(labelled_everywhere, side=side)
    wanted = trained(packing.restore(copy.deepcopy(model)), *((collate, 2) if side == "right" else (padded, 1)))
    assert max(map(error, trained(model, collate, 2), wanted)) < 1e-4


@pytest.mark.parametrize("side", ["left", "both"])
def test_a_users_loss_trains_nothing_on_padding_and_is_told(model, alone, side):
    batch = padded(FEATURES, side)
    labels = batch.pop("labels")
    logits = model(**batch).logits
    loss = functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / TARGETS
    with pytest.warns(packing.PackingWarning, match="loss reads padding before"):
        assert error(gradients(model, loss), alone[2]) < 1e-4


@pytest.mark.filterwarnings("error::packing.PackingWarning")
def test_hidden_states_of_padding_are_copies_and_only_a_loss_that_reads_them_is_refused(model):
    batch = padded(FEATURES)
    del batch["labels"]
    hidden = model.model(**batch)[0]
    assert torch.equal(hidden[2, -1], hidden[2, 3])
    (hidden * batch["attention_mask"][..., None]).sum().backward(retain_graph=True)
    with pytest.raises(packing.PackingError, match="depends on the padding after"):
        hidden.sum().backward()


@pytest.mark.parametrize("label", [-1, 128])
@pytest.mark.parametrize("place", [1, 8, 9], ids=["padding", "first token", "later token"])
def test_what_the_untouched_model_refuses_is_still_refused(model, label, place):
    batch = padded(FEATURES, "left")
    batch["labels"][2, place] = label
    with pytest.raises(IndexError):
        model(**batch)


class IgnoresThePadToken(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **inputs):
        output = super().forward(input_ids, **inputs)
        if labels is None:
            return output
        loss = functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:], ignore_index=0)
        return transformers.modeling_outputs.CausalLMOutput(loss, output.logits)


@QUIET
def test_a_loss_that_ignores_the_pad_token_keeps_its_labels():
    model, batch = IgnoresThePadToken(tiny_config("llama")).eval(), labelled_everywhere(FEATURES, "right")
    wanted = model(**batch).loss
    assert error(packing.autopack(model)(**batch).loss, wanted) < 1e-5


@pytest.mark.filterwarnings("error::packing.PackingWarning")
def test_labels_that_the_collator_has_shifted_keep_their_first_and_last_targets(model):
    examples = [{"input_ids": each["input_ids"][:-1], "labels": each["input_ids"][1:]} for each in FEATURES]
    batch = labelled_everywhere(examples, "packed")
    batch["labels"] = batch["shift_labels"] = torch.tensor([[label for each in examples for label in each["labels"]]])
    assert error(model(**batch).loss, run_alone(model, FEATURES)[1]) < 1e-5


def test_a_token_classifier_with_labels_on_its_padding():
    model, batch = tiny_encoder(transformers.AutoModelForTokenClassification, num_labels=5), padded(FEATURES)
    labels = batch["input_ids"] % 5
    wanted = model(**batch | {"labels": labels}).loss
    with pytest.warns(packing.PackingWarning, match="its padding has labels"):
        assert error(packing.autopack(model)(**batch | {"labels": labels}).loss, wanted) < 1e-5


def test_an_encoders_masked_tokens_are_computed_unless_they_are_pad_tokens():
    untouched, batch = tiny_encoder(transformers.AutoModel, pad_token_id=0), padded(FEATURES)
    ids, mask = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 4), batch["attention_mask"]
    with pytest.warns(packing.PackingWarning, match="attention_mask is 0 on other tokens"):
        assert torch.equal(packing.autopack(copy.deepcopy(untouched))(ids, mask)[0], untouched(ids, mask)[0])


def test_a_mask_that_numbers_the_examples_weighs_none_of_them_more():
    model, batch = tiny_model("mixtral", output_router_logits=True), packing.collate(FEATURES)
    wanted = model(**padded(FEATURES)).aux_loss
    found = packing.isolate(model)(batch["input_ids"], batch["seq_idx"] + 1).aux_loss
    assert error(found, wanted) < 1e-5
