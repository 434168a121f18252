"""Whatever a packed call is handed is used, or refused by name."""

import warnings

import pytest
import torch
import transformers
from transformers.integrations.neftune import activate_neftune

import packing
from packing.core.segments import Segments
from packing.models.random_models import tiny_model
from packing.recipes import RECIPES
from tests.support import error, make_features, run_alone, run_packed, tiny_encoder

FEATURES = make_features([13, 19, 11])
ROW = Segments([13, 19, 11])


def alone(model, **columns):
    """Each example's logits, with its own entry of each column."""
    rows = [{"input_ids": torch.tensor([feature["input_ids"]])} for feature in FEATURES]
    for name, values in columns.items():
        rows = [row | {name: value} for row, value in zip(rows, values, strict=True)]
    return torch.cat([model(**row, use_cache=False).logits for row in rows], 1)


@pytest.mark.parametrize("architecture", ["gpt2", "opt"])
@pytest.mark.parametrize("stated", [False, True])
def test_the_callers_positions_are_used_wherever_they_start(architecture, stated):
    model, batch = tiny_model(architecture), packing.collate(FEATURES)
    positions = batch["position_ids"] + torch.from_numpy(ROW.segment_ids + 3)
    wanted = alone(model, position_ids=positions.split([13, 19, 11], 1))
    assert error(alone(model), wanted) > 0.01
    inputs = batch if stated else {"input_ids": batch["input_ids"]}
    assert error(packing.isolate(model)(**inputs | {"position_ids": positions}).logits, wanted) < 1e-4


@pytest.mark.parametrize("architecture", ["lfm2", "mistral"])
@pytest.mark.parametrize("kept", [("position_ids",), (), ("position_ids", "cu_seq_lens_q")])
def test_a_block_diagonal_mask_marks_boundaries(architecture, kept):
    model, batch = tiny_model(architecture), packing.collate(FEATURES)
    mask = RECIPES["mask_only"].collate(FEATURES)["attention_mask"]
    inputs = {name: batch[name] for name in ("input_ids", *kept)} | {"attention_mask": mask}
    wanted = alone(model)
    assert error(model(**inputs).logits, wanted) > 0.01
    assert error(packing.isolate(model)(**inputs).logits, wanted) < 1e-4


def test_a_mask_that_says_more_than_the_boundaries_is_obeyed():
    model, mask = tiny_model("llama"), torch.from_numpy(ROW.mask())
    for start in ROW.offsets[:-1]:
        mask[start : start + 4, start : start + 4] = True  # a prompt that is read in both directions
    wanted = alone(model, attention_mask=[mask[None, None, place, place] for place in ROW.slices])
    assert error(alone(model), wanted) > 0.01
    with pytest.warns(packing.PackingWarning, match="once per example.*4D attention_mask"):
        found = packing.isolate(model)(**packing.collate(FEATURES), attention_mask=mask[None, None])
    assert error(found.logits, wanted) < 1e-4


def test_a_mask_that_crosses_the_boundaries_is_refused_unless_attention_alone_decides():
    batch, mask = packing.collate(FEATURES), torch.from_numpy(ROW.mask(isolated=False))[None, None]
    tree = {"input_ids": batch["input_ids"], "position_ids": batch["position_ids"], "attention_mask": mask}
    llama = packing.isolate(tiny_model("llama"))
    assert torch.equal(llama(**tree).logits, tiny_model("llama")(**tree).logits)
    for model, inputs in ((llama, batch | tree), (packing.isolate(tiny_model("lfm2")), tree)):
        with pytest.raises(packing.PackingError, match="4D attention_mask lets tokens see across"):
            model(**inputs)


@pytest.mark.filterwarnings("ignore::packing.PackingWarning")
@pytest.mark.parametrize("architecture", ["hrm_text", "gpt2"])  # they shape the mask, and they are embedded
def test_token_types_reach_the_model(architecture):
    model, types = tiny_model(architecture), [[1] * 3 + [0] * (length - 3) for length in ROW.lengths]
    wanted = alone(model, token_type_ids=[torch.tensor([own]) for own in types])
    assert error(alone(model), wanted) > 0.01
    batch = packing.collate([feature | {"token_type_ids": own} for feature, own in zip(FEATURES, types, strict=True)])
    assert error(packing.isolate(model)(**batch).logits, wanted) < 1e-4
    assert packing.explain(model).one_pass


def test_an_id_is_harmless_and_an_unused_weight_is_named():
    model = packing.isolate(tiny_model("llama"))
    wanted = run_packed(model, FEATURES)
    with warnings.catch_warnings():
        warnings.simplefilter("error", packing.PackingWarning)
        found = run_packed(model, [feature | {"id": 7, "query": "text", "state": "done"} for feature in FEATURES])
        run_packed(model, [feature | {"loss_mask": [1] * len(feature["input_ids"])} for feature in FEATURES])
    assert all(map(torch.equal, found, wanted))
    with pytest.warns(packing.PackingWarning, match="'weight', which neither the model nor its own loss uses"):
        run_packed(model, [feature | {"weight": weight} for feature, weight in zip(FEATURES, [1, 0.5, 2], strict=True)])
    with pytest.warns(packing.PackingWarning, match="'token_weights'"):  # as TRL calls it: the body, with no labels
        batch = packing.collate([feature | {"token_weights": feature["input_ids"]} for feature in FEATURES])
        model.model(**{name: value for name, value in batch.items() if name != "labels"})


def test_a_repeated_position_inside_an_example_is_no_boundary():
    inputs = {"input_ids": torch.arange(20, 25)[None], "position_ids": torch.tensor([[0, 1, 2, 2, 3]])}
    assert torch.equal(packing.isolate(tiny_model("llama"))(**inputs).logits, tiny_model("llama")(**inputs).logits)


@pytest.mark.parametrize("items", [None, 0])
def test_a_batch_with_no_target_has_a_loss_of_zero(items):
    model = packing.isolate(tiny_model("llama"))
    loss = model(**packing.collate([{"input_ids": [20, 21], "labels": [-100, -100]}]), num_items_in_batch=items).loss
    loss.backward()
    assert loss == 0 and not any(parameter.grad.any() for parameter in model.parameters())


def test_neftune_has_the_strength_that_it_has_alone():
    model, features = packing.isolate(tiny_model("llama")).train(), make_features([16, 400, 16])
    handle, batch = activate_neftune(model, 5.0), packing.collate(features)
    noisy = model(**batch, output_hidden_states=True).hidden_states[0]
    noise = packing.unpack(noisy - model.get_input_embeddings().weight[batch["input_ids"]], batch)
    assert [float(own.abs().max()) for own in noise] == pytest.approx([5 / 32, 5 / 160, 5 / 32], rel=0.02)
    handle.remove()
    assert torch.equal(model(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize("size", [1.0, 1e-4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_does_not_count_from_zero_keeps_its_own_positions(dtype, size):
    model = tiny_encoder(transformers.AutoModelForCausalLM, "roberta", is_decoder=True).to(dtype)
    table = model.roberta.embeddings.position_embeddings
    table.weight.data *= size
    packing.isolate(model)
    table.weight.data = torch.randn_like(table.weight)  # as training might leave them
    assert error(run_packed(model, FEATURES)[0], run_alone(model, FEATURES)[0]) < 0.03
    assert packing.explain(model).one_pass


def test_a_pooler_gives_one_output_for_each_example():
    model, features = tiny_encoder(transformers.AutoModel), make_features([5, 9, 5, 9, 5])
    wanted = torch.cat([model(torch.tensor([feature["input_ids"]])).pooler_output for feature in features])
    found = packing.isolate(model)(**packing.collate(features)).pooler_output
    assert found.shape == wanted.shape and error(found, wanted) < 1e-4


def test_a_reward_model_is_refused_for_what_it_is():
    model = transformers.LlamaForSequenceClassification(tiny_model("llama").config)
    with pytest.raises(packing.PackingError, match=r"one output for each row.*autopack"):
        packing.isolate(model)
    with pytest.raises(packing.PackingError, match="one output for each row"):
        packing.autopack(model)(input_ids=torch.tensor([[20, 21, 22]]), position_ids=torch.tensor([[0, 1, 0]]))


class ReadsKeywords(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **inputs):
        self.positions = inputs.get("position_ids")
        return super().forward(input_ids, **inputs)


def test_a_subclass_finds_the_positions_among_its_keywords():
    model, batch = packing.isolate(ReadsKeywords(tiny_model("llama").config)), packing.collate(FEATURES)
    model(**batch)
    assert model.positions is batch["position_ids"]
