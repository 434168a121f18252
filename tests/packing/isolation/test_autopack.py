"""`autopack`: padded batches lose their padding and share their prefixes, and every real token stays exact."""

import copy
import io

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.neftune import activate_neftune

import packing
from packing.isolation.state import is_isolated
from packing.models.random_models import tiny_config, tiny_model
from tests.stand_ins import STAND_INS, pretend_gpu
from tests.support import (
    distinct_tokens,
    error,
    gradients,
    make_family,
    make_features,
    padded,
    run_alone,
    run_packed,
    run_padded,
    tiny_encoder,
)

FAMILY = make_family()
REAL, DISTINCT = sum(len(feature["input_ids"]) for feature in FAMILY), distinct_tokens(FAMILY)


def computed(model):
    return packing.explain(model).computed_tokens


@pytest.mark.parametrize("side", ["left", "right", "both"])
@pytest.mark.parametrize("share", [False, True])
def test_each_side_of_padding(side, share):
    model = tiny_model("gpt2")  # learned positions, which left padding shifts on the untouched model
    wanted = run_alone(model, FAMILY)
    assert max(map(error, run_padded(packing.autopack(model, share_prefixes=share), FAMILY, side), wanted)) < 1e-4
    how = packing.explain(model)
    assert (how.slots, how.real_tokens, how.computed_tokens) == (6 * 19, REAL, DISTINCT if share else REAL)
    assert f"114 slots, {REAL} real tokens" in str(how)


def test_packed_rows_share_too_but_not_under_isolate():
    wanted = run_alone(tiny_model("jamba"), FAMILY)
    for prepare, tokens in ((packing.autopack, DISTINCT), (packing.isolate, REAL)):
        model = prepare(tiny_model("jamba"))
        assert max(map(error, run_packed(model, FAMILY), wanted)) < 1e-4 and computed(model) == tokens


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "jamba"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_and_checkpointing(architecture, reentrant):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(architecture, num_hidden_layers=2), config).train()
    wanted = run_alone(model, FAMILY)
    packing.autopack(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert max(map(error, run_padded(model, FAMILY, "left"), wanted)) < 1e-4 and computed(model) == DISTINCT


@pytest.mark.slow
def test_smollm_in_bf16(smollm, quick_bf16):
    family = make_family()[:3]
    truth = run_alone(smollm, family)
    alone = run_alone(smollm.bfloat16(), family)
    found = run_padded(packing.autopack(smollm), family, "both")
    assert all(error(f, t) < 3 * error(a, t) + 5e-3 for f, a, t in zip(found, alone, truth, strict=True))
    assert computed(smollm) == distinct_tokens(family) and not packing.explain(smollm).per_segment


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("kernel", STAND_INS)
@pytest.mark.parametrize("architecture", ["mistral", "llama4_text"])  # a fork inside a window, and inside a chunk
def test_fused_kernels_get_unequal_offsets(monkeypatch, kernel, architecture):
    model = tiny_model(architecture, **({"moe_layers": []} if architecture == "llama4_text" else {}))
    wanted = run_alone(model, FAMILY)
    packing.autopack(model)
    pretend_gpu(monkeypatch, (9, 0), kernel)
    with torch.autocast("cpu", torch.float16):
        assert max(map(error, run_padded(model, FAMILY), wanted)) < 0.01
    assert [*packing.explain(model).kernels] == [kernel] and computed(model) == DISTINCT


def test_length_dependent_rope_shares_nothing_and_says_so():
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32}
    model, family = tiny_model("llama", **rope), make_family(scale=3)
    wanted = run_alone(model, family, fresh=True)
    assert max(map(error, run_padded(packing.autopack(model), family), wanted)) < 1e-4
    assert "depend on an example's whole length" in str(packing.explain(model))


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "gpt_oss", "jamba"])
def test_the_auxiliary_loss_counts_a_shared_token_for_each_example(architecture):
    model = tiny_model(architecture, output_router_logits=True)
    wanted = model(**padded(FAMILY)).aux_loss
    found = packing.autopack(copy.deepcopy(model))
    aux_loss = found(**padded(FAMILY)).aux_loss
    assert error(aux_loss, wanted) < 1e-5 and error(gradients(found, aux_loss), gradients(model, wanted)) < 1e-4
    assert computed(found) == DISTINCT


def test_dropout_is_drawn_once_for_a_shared_token_and_again_alike_in_the_backward_pass():
    model = packing.autopack(tiny_model("llama", attention_dropout=0.3, num_hidden_layers=1).double()).train()
    weight, batch = model.model.layers[0].self_attn.v_proj.weight, padded(FAMILY)

    def logits():
        torch.manual_seed(0)
        return model(**batch).logits * batch["attention_mask"][..., None]

    before, direction = logits(), torch.randn_like(weight)
    assert torch.equal(before[0, :11], before[1, :11]) and not torch.equal(before[0], model(**batch).logits[0])
    slope = (torch.autograd.grad(before.sum(), weight)[0] * direction).sum()
    weight.data += 1e-4 * direction
    assert float((logits().sum() - before.sum()) / 1e-4) == pytest.approx(float(slope), rel=0.02)


def test_work_and_kept_memory_follow_the_distinct_tokens():
    model = packing.autopack(tiny_model("mistral", vocab_size=4096), check=False)

    def cost(features):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with (
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
            FlopCounterMode(display=False) as work,
        ):
            model(**padded(features))
        weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        return work.get_total_flops(), sum(size for address, size in kept.items() if address not in weights)

    [prompt] = make_features([200])
    many = [{name: [*values, 20 + answer] for name, values in prompt.items()} for answer in range(8)]
    assert all(eight < 1.1 * two for eight, two in zip(cost(many), cost(many[:2]), strict=True))


def test_a_head_that_changes_the_logits_and_a_loss_on_the_logits():
    model = tiny_model("gemma2", final_logit_softcapping=1.0, attn_logit_softcapping=None)
    wanted = run_alone(model, FAMILY)
    assert max(map(error, run_padded(packing.autopack(model), FAMILY), wanted)) < 1e-4
    model, batch = tiny_model("llama"), padded(FAMILY)
    wanted = gradients(model, packing.example_losses(model(**batch).logits, batch)[0].sum())
    losses, _ = packing.example_losses(packing.autopack(model)(**batch).logits, batch)
    assert error(gradients(model, losses.sum()), wanted) < 1e-4
    del batch["labels"]
    assert error(model(**batch, logits_to_keep=3).logits, model(**batch).logits[:, -3:]) < 1e-5


def test_generate_and_calls_with_a_cache_are_untouched():
    def behaviour(model):
        batch = padded(FAMILY, "left")
        del batch["labels"]
        generated = model.generate(**batch, max_new_tokens=3, do_sample=False, pad_token_id=0)
        return generated, model(**batch, use_cache=True).past_key_values.layers[0].keys

    model = packing.autopack(tiny_model("llama"))
    assert all(map(torch.equal, behaviour(model), behaviour(tiny_model("llama"))))
    unasked = model.train()(**padded(FAMILY)).past_key_values
    with pytest.raises(packing.PackingError, match="Pass use_cache=True"):
        model(torch.full((6, 1), 20), past_key_values=unasked)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda batch: batch["attention_mask"][0, 3].zero_(), "padding between its tokens"),
        (lambda batch: batch["attention_mask"][2].zero_(), "only padding"),
        (lambda batch: batch.update(output_attentions=True), "attention weights"),
    ],
)
def test_a_batch_that_cannot_lose_its_padding_runs_as_it_came(change, why):
    batch = padded(FAMILY)
    change(batch)
    with pytest.warns(packing.PackingWarning, match=why):
        found = packing.autopack(tiny_model("llama"))(**batch).logits
    assert torch.equal(found, tiny_model("llama")(**batch).logits)


def test_nothing_is_shared_where_equal_ids_may_not_mean_equal_states():
    model, batch = packing.autopack(tiny_model("gpt2")), padded(FAMILY)
    positions = torch.arange(19) + torch.tensor([0, 1, 2, 3, 4, 0])[:, None]
    found, real = model(**batch, position_ids=positions).logits, batch["attention_mask"].bool()
    assert error(found[real], tiny_model("gpt2")(**batch, position_ids=positions).logits[real]) < 1e-4
    assert computed(model) == REAL - 19  # only the last example, which repeats the first at the same positions
    model(inputs_embeds=torch.randn(6, 19, 64), attention_mask=batch["attention_mask"])
    assert computed(model) == REAL
    activate_neftune(model.train(), 5.0)
    model(**batch)
    assert computed(model) == REAL and "NEFTune" in str(packing.explain(model))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_reward_model_gives_one_score_for_each_example(side):
    torch.manual_seed(0)
    model = transformers.Qwen3ForSequenceClassification(tiny_config("qwen3", num_labels=1, pad_token_id=0)).eval()
    wanted = torch.cat([model(torch.tensor([feature["input_ids"]])).logits for feature in FAMILY])
    wanted_gradients, batch = gradients(model, wanted.sum()), padded(FAMILY, side)
    found = packing.autopack(model)(batch["input_ids"], batch["attention_mask"]).logits
    assert found.shape == (6, 1) and error(found, wanted) < 1e-4 and computed(model) == DISTINCT
    assert error(gradients(model, found.sum()), wanted_gradients) < 1e-4


@pytest.mark.parametrize("architecture", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize("kind", ["SequenceClassification", "MaskedLM"])
def test_encoders_lose_their_padding_and_share_nothing(architecture, kind):
    options = {"pad_token_id": 0, "initializer_range": 0.2}
    if architecture == "modernbert":
        options |= {"local_attention": 8, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
    model = tiny_encoder(getattr(transformers, f"AutoModelFor{kind}"), architecture, **options)
    batch = padded(FAMILY)
    del batch["labels"]
    if architecture == "bert":
        batch["token_type_ids"] = (torch.arange(19) > 3) * batch["attention_mask"]
    real = batch["attention_mask"].bool() if kind == "MaskedLM" else slice(None)
    wanted = model(**batch).logits[real]
    wanted_gradients = gradients(model, wanted.square().sum())
    found = packing.autopack(model)(**batch).logits[real]
    assert error(found, wanted) < 1e-4 and error(gradients(model, found.square().sum()), wanted_gradients) < 1e-3
    assert computed(model) == REAL and packing.explain(model).one_pass


def llava():
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(text_config=tiny_config("llama"), vision_config=vision, image_token_index=5)
    return transformers.LlavaForConditionalGeneration(config), lambda count: {
        "pixel_values": torch.randn(count, 3, 8, 8)
    }


def qwen_vl():
    text = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    vision |= {
        "patch_size": 2,
        "temporal_patch_size": 1,
        "deepstack_visual_indexes": [0],
        "num_position_embeddings": 16,
    }
    ids = {"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 4, "vision_end_token_id": 7}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)

    def images(count):
        return {"pixel_values": torch.randn(count * 16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]] * count)}

    return transformers.Qwen3VLForConditionalGeneration(config), images


@pytest.mark.parametrize("build", [llava, qwen_vl])
def test_vision_language_batches_lose_their_padding(build):
    torch.manual_seed(0)
    model, images = build()
    features = [{"input_ids": [20, 4, 5, 5, 5, 5, 7, *feature["input_ids"]]} for feature in FAMILY[:3]]
    batch = padded([feature | {"labels": feature["input_ids"]} for feature in features]) | images(3)
    if build is qwen_vl:
        batch["mm_token_type_ids"] = (batch["input_ids"] == 5).int()
    real = batch["attention_mask"].bool()
    wanted = model.eval()(**batch)
    wanted_gradients = gradients(model, wanted.loss)
    found = packing.autopack(model)(**batch)
    assert error(found.logits[real], wanted.logits[real]) < 1e-4
    assert error(gradients(model, found.loss), wanted_gradients) < 1e-4
    assert computed(model) == real.sum()
    run_padded(model, FAMILY)
    assert computed(model) == DISTINCT


def test_a_copy_packs_too_and_a_saved_checkpoint_is_plain(tmp_path):
    model, file = packing.autopack(tiny_model("lfm2")), io.BytesIO()
    wanted = run_alone(model, FAMILY)
    torch.save(model, file)
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert max(map(error, run_padded(each, FAMILY), wanted)) < 1e-4 and computed(each) == DISTINCT
    model.save_pretrained(tmp_path)
    assert not is_isolated(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(("architecture", "side"), [("electra", "left"), ("convbert", "right"), ("qwen3", "right")])
def test_a_head_that_reads_a_padding_slot_and_a_row_longer_than_the_context(architecture, side):
    options = {"pad_token_id": 3, "max_position_embeddings": 40, "initializer_range": 0.2}  # the batch is padded with 0
    options |= {"num_key_value_heads": 2} if architecture == "qwen3" else {"embedding_size": 32}
    model = tiny_encoder(transformers.AutoModelForSequenceClassification, architecture, **options)
    wanted = torch.cat([model(torch.tensor([feature["input_ids"]])).logits for feature in FAMILY])
    batch = padded(FAMILY, side)
    assert error(packing.autopack(model)(batch["input_ids"], batch["attention_mask"]).logits, wanted) < 1e-4


def test_training_on_a_batch_that_was_first_seen_in_inference_mode():
    model = packing.autopack(tiny_model("mistral"))
    with torch.inference_mode():
        model(**padded(FAMILY))
    assert max(map(error, run_padded(model, FAMILY), run_alone(model, FAMILY))) < 1e-4
