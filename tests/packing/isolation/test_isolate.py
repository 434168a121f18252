import copy
import io
import subprocess
import sys
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

import packing
from packing.core.collate import pad
from packing.isolation.state import is_isolated
from packing.models.random_models import tiny_config, tiny_model
from tests.support import assert_exact, error, make_features, run_alone, run_packed

FEATURES = make_features([13, 19, 11])
KINDS = pytest.mark.parametrize("architecture", ["llama", "jamba", "gpt_neo"])  # kernel, hybrid, own attention


@pytest.mark.system
def test_smollm(smollm):
    assert_exact(smollm, make_features([30, 7, 21], vocabulary=40_000))
    assert "not on a CUDA or ROCm device" in packing.explain(smollm).kernels["sdpa"]


@pytest.mark.sample("tiny-jamba", "one-llama", "two-gpt_neo")
@KINDS
@pytest.mark.parametrize(
    "lengths", [[1, 1, 5, 1], [1, 2, 3, 5] * 60, [64], [32, 32]], ids=["tiny", "many", "one", "two"]
)
def test_odd_rows(architecture, lengths):
    assert_exact(tiny_model(architecture), make_features(lengths))


@pytest.mark.sample(every=5)
@KINDS
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("isolate_first", [False, True])
def test_gradient_checkpointing(architecture, reentrant, isolate_first):
    model = tiny_model(architecture).train()
    wanted = run_alone(model, FEATURES)
    steps = [
        partial(packing.isolate, model),
        partial(model.gradient_checkpointing_enable, {"use_reentrant": reentrant}),
    ]
    for step in steps if isolate_first else steps[::-1]:
        step()
    assert max(map(error, run_packed(model, FEATURES), wanted)) < 1e-4


def test_torchs_checkpoint_wrapper():
    model = tiny_model("jamba").train()
    wanted = run_alone(model, FEATURES)
    packing.isolate(model)
    model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    assert max(map(error, run_packed(model, FEATURES), wanted)) < 1e-4


def test_two_packed_passes_before_one_checkpointed_backward():
    model = packing.isolate(tiny_model("jamba").train())
    batches = [packing.collate(FEATURES), packing.collate(FEATURES[::-1])]
    found = []
    for _ in range(2):
        loss = sum(model(**batch).loss for batch in batches)
        found.append(torch.autograd.grad(loss, model.get_input_embeddings().weight)[0])
        model.gradient_checkpointing_enable()
    assert error(*found) < 1e-5


@pytest.mark.sample(every=4)
@KINDS
@pytest.mark.parametrize("isolate_first", [False, True])
def test_lora(architecture, isolate_first):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    wanted = run_alone(adapted(tiny_model(architecture)), FEATURES)
    model = tiny_model(architecture)
    model = adapted(packing.isolate(model)) if isolate_first else packing.isolate(adapted(model))
    assert max(map(error, run_packed(model, FEATURES), wanted)) < 1e-4


@pytest.mark.sample(every=4)
@KINDS
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_a_neighbour_changes_nothing(architecture, autocast):
    model = tiny_model(architecture)
    alone = run_alone(model, FEATURES)[0]
    packing.isolate(model if autocast else model.bfloat16())
    swapped = [*make_features([13], seed=1), *FEATURES[1:]]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        (logits, _, gradients), (other, _, _) = run_packed(model, FEATURES), run_packed(model, swapped)
    assert torch.equal(logits[13:], other[13:]) and not torch.equal(logits[:13], other[:13])
    assert (logits - alone).abs().median() < 0.06 * alone.std() and gradients.isfinite().all()


def test_attention_dropout_applies_in_training_only():
    model, batch = packing.isolate(tiny_model("llama", attention_dropout=0.5)), packing.collate(FEATURES)
    assert torch.equal(model(**batch).logits, model(**batch).logits)
    assert not torch.equal(model.train()(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32}),
        (
            "phi3",
            {
                "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
                "max_position_embeddings": 128,
                "original_max_position_embeddings": 32,
            },
        ),
        ("llama4_text", {"floor_scale": 32, "attn_scale": 1.0}),
    ],
)
def test_what_depends_on_length_or_row_index_is_that_of_the_example(architecture, options):
    features, model = make_features([10, 70, 12, 40, 9]), tiny_model(architecture, **options)
    assert error(run_packed(copy.deepcopy(model), features)[0], run_alone(model, features, fresh=True)[0]) > 1e-3
    assert_exact(model, features, fresh=True)


def test_a_multimodal_model_packs_text_and_refuses_images():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=tiny_config("gemma3_text"), vision_config=vision)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    assert_exact(model, FEATURES)
    with pytest.raises(packing.PackingError, match="only text can be packed"):
        model(**packing.collate(FEATURES), pixel_values=torch.zeros(1, 3, 224, 224))


def test_an_auxiliary_loss_is_that_of_the_padded_batch():
    model = tiny_model("mixtral", output_router_logits=True)
    wanted = model(**pad(FEATURES))
    found = packing.isolate(model)(**packing.collate(FEATURES))
    assert error(found.aux_loss, wanted.aux_loss) < 1e-5 and error(found.loss, wanted.loss) < 1e-5


@KINDS
def test_several_rows_marked_by_positions_alone(architecture):
    model, features = tiny_model(architecture), make_features([5, 11, 9, 7])
    alone, batch = run_alone(model, features)[0], packing.collate(features)
    rows = {name: batch[name].view(2, 16) for name in ("input_ids", "position_ids")}
    logits = packing.isolate(model)(**rows, attention_mask=torch.ones(2, 16, dtype=torch.long)).logits
    assert error(logits.flatten(0, 1), alone) < 1e-4


def test_offsets_that_do_not_cover_the_row_are_refused():
    batch = packing.collate(FEATURES) | {"cu_seq_lens_q": torch.tensor([0, 13, 32])}
    with pytest.raises(packing.PackingError, match="rise from 0 to the batch's 43 tokens"):
        packing.isolate(tiny_model("llama"))(**batch)


@pytest.mark.sample(every=2)
@KINDS
def test_nothing_else_changes(architecture, tmp_path):
    def behaviour(model):
        batch = pad(FEATURES)
        left = {name: batch[name].flip(1) for name in ("input_ids", "attention_mask")}
        generated = model.generate(**left, max_new_tokens=4, do_sample=False, pad_token_id=0)
        return [model(**batch).logits, generated, *model.state_dict().values()]

    model, other = tiny_model(architecture), tiny_model(architecture)
    before, keys, neighbour = behaviour(model), list(model.state_dict()), run_packed(other, FEATURES)[0]
    model.save_pretrained(tmp_path / "before")
    state = torch.get_rng_state()
    assert packing.isolate(packing.isolate(model)) is model and torch.equal(state, torch.get_rng_state())
    run_packed(model, FEATURES)
    model.save_pretrained(tmp_path / "after")
    assert all(map(torch.equal, behaviour(model), before)) and list(model.state_dict()) == keys
    assert all(f.read_bytes() == (tmp_path / "after" / f.name).read_bytes() for f in (tmp_path / "before").iterdir())
    assert torch.equal(run_packed(other, FEATURES)[0], neighbour) and not is_isolated(other)


@KINDS
def test_a_copy_is_isolated_and_has_its_own_weights(architecture):
    model = tiny_model(architecture)
    alone, file = run_alone(model, FEATURES)[0], io.BytesIO()
    torch.save(packing.isolate(model), file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for parameter in model.parameters():
        parameter.data.zero_()
    assert all(error(run_packed(each, FEATURES)[0], alone) < 1e-4 for each in copies)


class RunningMean(nn.Module):
    """A token mixer that no list of names knows. Its gate starts closed, so today it does not even leak."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.zeros(()))

    def forward(self, hidden):
        return self.inner(hidden) + self.gate * self.inner(hidden).cumsum(1)


def test_an_unknown_mixer_is_found_even_while_its_weight_is_zero():
    model = tiny_model("llama")
    mixer = model.model.layers[2].mlp = RunningMean(model.model.layers[2].mlp)
    reference = copy.deepcopy(model)
    assert packing.explain(packing.isolate(model)).per_segment == {"model.layers.2.mlp": "it mixes tokens"}
    mixer.gate.data.fill_(1)
    reference.load_state_dict(model.state_dict())
    assert max(map(error, run_packed(model, FEATURES), run_alone(reference, FEATURES))) < 1e-4


def test_mixing_outside_the_layers_is_refused_and_the_model_is_left_alone():
    model = tiny_model("llama")
    model.lm_head = RunningMean(model.lm_head)
    with pytest.raises(packing.PackingError, match="cannot be packed exactly"):
        packing.isolate(model)
    assert not is_isolated(model) and not any("forward" in vars(module) for module in model.modules())


def test_what_is_no_decoder_is_refused():
    with pytest.raises(packing.PackingError, match="Expected a transformers model"):
        packing.isolate(nn.Linear(2, 2))
    with pytest.raises(packing.PackingError, match="not isolated"):
        packing.explain(tiny_model("llama"))


class Census(TorchDispatchMode):
    largest = operations = reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        self.largest = max(self.largest, output.numel() if torch.is_tensor(output) else 0)
        self.operations += 1
        self.reads += function is torch.ops.aten._local_scalar_dense.default
        return output


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_cost_follows_tokens_and_layers_never_read_from_the_device(architecture):
    def census(lengths, layers=2):
        model = packing.isolate(tiny_model(architecture, num_hidden_layers=layers), check=False)
        batch = packing.collate(make_features(lengths))
        with Census() as found:
            model(**batch).loss.backward()
        return found

    few, many = census([3, 5, 12] * 20), census([3, 5, 12] * 200)
    assert many.largest <= 4000 * 128 and many.operations == few.operations
    assert census([3, 5, 12] * 20, layers=4).reads == few.reads


def test_prefix_tuning_is_refused():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = packing.isolate(peft.get_peft_model(tiny_model("llama"), config))
    with pytest.raises(packing.PackingError, match="tuned prefix"):
        model(**packing.collate(FEATURES))


def test_a_model_that_needs_a_gpu_is_refused_where_there_is_none(monkeypatch):
    def like_flash_attention(hidden):
        raise RuntimeError("needs CUDA and half precision")

    model = tiny_model("mamba")
    model.backbone.norm_f.forward = like_flash_attention
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(packing.PackingError, match="Move it to where it can run"):
        packing.isolate(model)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny_model("llama")
    assert packing.explain(packing.isolate(model)).one_pass


@pytest.mark.system
def test_tf32_is_read_however_it_was_set():
    code = "import torch, transformers.utils as u, packing.models.devices as p; d = torch.device('cuda')"
    code += "; assert not p.uses_tf32(d); u.enable_tf32(True); assert p.uses_tf32(d)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
