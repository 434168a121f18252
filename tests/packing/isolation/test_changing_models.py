"""What training does to a model before and after `isolate`: each is exact, or refused for its real cause."""

import copy
import gc
import threading
from types import MethodType

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import packing
from packing.core.collate import pad
from packing.isolation.per_segment import set_cut
from packing.models.experiments import preserved
from packing.models.random_models import tiny_config, tiny_model
from tests.stand_ins import pretend_gpu
from tests.support import assert_exact, error, gradients, make_family, make_features, run_alone, run_packed, run_padded

FEATURES = make_features([13, 19, 11])


def assert_still_exact(model):
    wanted = run_alone(model, FEATURES)
    assert max(map(error, run_packed(model, FEATURES), wanted)) < 1e-4


def live_weights():
    gc.collect()
    return sum(thing.numel() for thing in gc.get_objects() if type(thing) is nn.Parameter)


@pytest.mark.parametrize("options", [{"modules_to_save": ["conv"]}, {"layer_replication": [[0, 3], [1, 4]]}])
def test_lora_that_copies_a_mixer_after_isolate(options):
    model = packing.isolate(tiny_model("lfm2"))
    model.config.model_type = "llama"  # PEFT replicates the layers of only the types that it knows
    size, before = sum(parameter.numel() for parameter in model.parameters()), live_weights()
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config).eval()
    model.config.num_hidden_layers = len(layers := model.base_model.model.model.layers)
    model.config.layer_types = ["full_attention" if layer.is_attention_layer else "conv" for layer in layers]
    assert live_weights() - before < size / 2
    assert_still_exact(model)
    assert packing.explain(model).one_pass


class Mixer(nn.Module):
    def forward(self, hidden):
        return hidden + hidden.cumsum(1) / 4


def test_a_mixer_that_is_added_after_isolate_is_found():
    model = packing.isolate(tiny_model("llama"))
    model.model.layers[1].mlp = Mixer()
    assert_still_exact(model)
    assert packing.explain(model).per_segment == {"model.layers.1.mlp": "it mixes tokens"}


def test_a_cut_that_is_found_during_an_experiment_outlasts_it():
    model = packing.isolate(tiny_model("llama"))
    mixer = model.model.layers[1].mlp = Mixer()
    set_cut(mixer, None)  # as if it had been there all along
    model._packing_isolation.policy = None
    with preserved(model):  # as in the detector
        run_packed(model, FEATURES)
    assert_still_exact(model)


def test_isolating_twice_keeps_the_cuts():
    assert_still_exact(packing.isolate(packing.isolate(tiny_model("mamba"))))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["plain first", "packed first"])
def test_a_plain_and_a_packed_forward_before_one_checkpointed_backward(reentrant, order):
    model = packing.isolate(tiny_model("lfm2")).train()
    batches = [pad(FEATURES), packing.collate(FEATURES[:2])][::order]
    wanted = gradients(model, sum(model(**batch).loss for batch in batches))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert error(gradients(model, sum(model(**batch).loss for batch in batches)), wanted) < 1e-5


def checkpointed(module, reentrant):
    own = module.forward
    module.forward = lambda x, *a, **k: checkpoint(lambda x: own(x, *a, **k), x, use_reentrant=reentrant)


@pytest.mark.parametrize("architecture", ["mamba", "llama"])
@pytest.mark.parametrize(("outer", "inner"), [(True, None), (False, None), (True, True), (True, False), (False, False)])
def test_hand_written_checkpoints_also_nested_whatever_ran_since(architecture, outer, inner):
    model = packing.isolate(tiny_model(architecture, num_hidden_layers=2))
    batches = [packing.collate(FEATURES), pad(FEATURES), packing.collate(FEATURES[:2])]
    wanted = gradients(model, sum(model(**batch).loss for batch in batches))
    for layer in model.base_model.layers:
        if inner is not None:
            checkpointed(layer, inner)
        checkpointed(layer, outer)
    assert error(gradients(model, sum(model(**batch).loss for batch in batches)), wanted) < 1e-5


def test_accelerates_hooks_may_be_removed_after_isolate():
    model = tiny_model("mamba")
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    packing.isolate(model)
    assert_still_exact(model)
    assert_still_exact(remove_hook_from_module(model, recurse=True))


def test_a_replaced_forward_is_patched_again_or_refused():
    model = packing.isolate(tiny_model("mamba"))
    del model.backbone.layers[0].mixer.forward
    assert_still_exact(model)
    for module in (model, model.backbone):  # Mamba's head does not pass the boundaries on to its body
        del module.forward
        with pytest.raises(packing.PackingError, match=r"isolate\(model\) again"):
            module(**packing.collate(FEATURES))
        assert_still_exact(packing.isolate(model))
    model.forward = lambda own=model.forward, **inputs: own(**inputs)
    assert_still_exact(model)


def forward_with_a_fused_loss(self, input_ids=None, attention_mask=None, labels=None, **inputs):
    """As Liger's: it takes the head's weights, and calls neither the head nor the model's loss."""
    logits = self.model(input_ids, attention_mask, **inputs).last_hidden_state @ self.lm_head.weight.T
    loss = None if labels is None else functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    return transformers.modeling_outputs.CausalLMOutput(loss, logits)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("autopack_first", [False, True])
def test_a_new_forward_with_its_own_loss_on_left_padding(autopack_first, lora):
    model = inner = tiny_model("llama")
    if lora:  # PEFT calls `forward` directly, so no hook sees the call
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(inner, config)
    family = make_family()[::-1]
    family[0] = dict.fromkeys(("input_ids", "labels"), family[0]["input_ids"][:7])  # its first token has a label
    wanted = run_alone(model, family)
    if autopack_first:
        packing.autopack(model)
    inner.forward = MethodType(forward_with_a_fused_loss, inner)
    if not autopack_first:
        packing.autopack(model)
    assert max(map(error, run_padded(model, family, "left"), wanted)) < 1e-4


@pytest.mark.parametrize("isolate_first", [False, True])
def test_accelerates_mixed_precision_cuts_nothing_and_unwraps(fresh_accelerate, isolate_first):
    model = tiny_model("llama")
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = (
        accelerator.prepare(packing.isolate(model)) if isolate_first else packing.isolate(accelerator.prepare(model))
    )
    assert error(run_packed(model, FEATURES)[0], run_alone(model, FEATURES)[0]) < 0.03
    assert packing.explain(model).one_pass and not packing.explain(model).per_segment
    assert_still_exact(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def test_qlora_runs_in_one_pass(tmp_path):
    tiny_model("llama", intermediate_size=128, num_hidden_layers=2).save_pretrained(tmp_path)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=four_bits, device_map="cpu")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora).train()
    assert_exact(model, FEATURES, tolerance=0.03)
    assert packing.explain(model).one_pass and not packing.explain(model).per_segment


def test_a_kernel_that_spreads_nan_is_still_used(monkeypatch):
    pretend_gpu(monkeypatch, (9, 0), "flash_attention_3")
    model = packing.isolate(tiny_model("llama").bfloat16())
    run_packed(model, FEATURES)
    how = packing.explain(model)
    assert [*how.kernels] == ["flash_attention_3"] and not how.per_segment


class BoundaryKernel(nn.Module):
    """Mixes each token with the one before. Its kernel, once it has one, masks by multiplying with 0."""

    has_kernel = False

    def forward(self, hidden_states, seq_idx=None, **_):
        before = functional.pad(hidden_states, (0, 0, 1, -1))
        if seq_idx is not None and self.has_kernel:
            before = before * (seq_idx.diff(prepend=seq_idx[:, :1] - 1) == 0)[..., None]
        return hidden_states + before, None


def test_a_boundary_kernel_is_found_once_the_model_is_on_its_device(monkeypatch):
    model = tiny_model("llama")
    model.model.layers[1].self_attn = BoundaryKernel()
    assert [*packing.explain(packing.isolate(model)).per_segment] == ["model.layers.1.self_attn"]
    monkeypatch.setattr(BoundaryKernel, "has_kernel", True)
    object.__setattr__(model._packing_isolation.policy, "device", "elsewhere")
    assert_still_exact(model)
    assert not packing.explain(model).per_segment


def activated_lora(model):
    options = {"target_modules": ["q_proj"], "init_lora_weights": False, "alora_invocation_tokens": [2]}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def test_activated_lora_is_refused_before_and_after():
    with pytest.raises(packing.PackingError, match="Activated LoRA"):
        packing.isolate(activated_lora(tiny_model("llama")))
    with pytest.raises(packing.PackingError, match="Activated LoRA"):
        run_packed(activated_lora(packing.isolate(tiny_model("llama"))), FEATURES)


class Wrapper(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.inner, self.layer = tiny_model("mamba"), layer

    def forward(self, input_ids, **inputs):
        return self.inner(inputs_embeds=self.layer(self.inner.get_input_embeddings()(input_ids)), **inputs)


def test_a_wrapper_is_checked_with_its_own_layers():
    assert packing.explain(packing.isolate(Wrapper(nn.Linear(64, 64)))).one_pass
    with pytest.raises(packing.PackingError, match="Wrapper cannot be packed exactly"):
        packing.isolate(Wrapper(Mixer()))


class MixesInTraining(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **inputs):
        embedded = self.model.embed_tokens(input_ids)
        return super().forward(inputs_embeds=Mixer()(embedded) if self.training else embedded, **inputs)


def test_mixing_only_in_training_is_refused():
    with pytest.raises(packing.PackingError, match="outside its layers, in training"):
        packing.isolate(MixesInTraining(tiny_config("llama")))


class ExpertsWithCapacity(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.gate, self.experts = nn.Linear(64, 4), nn.ModuleList(copy.deepcopy(mlp) for _ in range(4))

    def forward(self, hidden):
        flat = hidden.flatten(0, 1)
        choices, output = self.gate(flat).argmax(-1), torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            admitted = (choices == index).nonzero()[: max(32, len(flat) * 5 // 16), 0]
            output = output.index_add(0, admitted, expert(flat[admitted]))
        return output.view_as(hidden)


def test_experts_with_a_capacity_run_once_per_example():
    model = tiny_model("llama", num_hidden_layers=1)
    model.model.layers[0].mlp = ExpertsWithCapacity(model.model.layers[0].mlp)
    with pytest.warns(packing.PackingWarning, match="experts have a capacity"):
        assert_exact(model, make_features([30]) * 8)
        features = make_features([30]) * 8 + make_features([20])
        assert max(map(error, run_padded(packing.autopack(model), features), run_alone(model, features))) < 1e-4


def test_context_parallelism_is_refused_by_name(fresh_accelerate):
    model = packing.isolate(tiny_model("llama"))
    accelerate.Accelerator(cpu=True).state.parallelism_config = accelerate.ParallelismConfig(cp_size=2)
    with pytest.raises(packing.PackingError, match="Context parallelism"):
        run_packed(model, FEATURES)


def test_calls_from_other_threads_neither_wait_nor_see_a_packed_call():
    model = packing.isolate(tiny_model("lfm2"), check=False)  # a check would call the hook below more than once
    batches = [packing.collate(FEATURES), pad(FEATURES), pad(FEATURES[:2])]
    wanted = [model(**batch).logits for batch in batches]
    all_inside, found = threading.Barrier(3, timeout=60), {}

    def wait_for_the_others(*_):
        all_inside.wait()

    model.model.layers[1].register_forward_pre_hook(wait_for_the_others)
    threads = [threading.Thread(target=lambda n=n: found.update({n: model(**batches[n]).logits})) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(found[index], logits) for index, logits in enumerate(wanted))


def test_data_parallel_is_refused_by_name():
    replica = packing.autopack(tiny_model("llama"))._replicate_for_data_parallel()
    with pytest.raises(packing.PackingError, match="Start with torchrun"):
        replica(**pad(FEATURES))


class ScoresTheRow(Wrapper):
    def forward(self, input_ids, **inputs):
        logits = super().forward(input_ids, **inputs).logits
        return logits, logits[:, -1, 0]


def test_a_wrappers_refusal_covers_every_output_and_outlasts_a_new_policy():
    with pytest.raises(packing.PackingError, match="one output for each row"):
        packing.isolate(ScoresTheRow(nn.Identity()))
    model = packing.autopack(Wrapper(Mixer()))
    model.inner.backbone.norm_f = nn.Identity()
    with pytest.raises(packing.PackingError, match="cannot be packed exactly"):
        model(**packing.collate(FEATURES))


def test_a_patch_that_names_no_arguments():
    model, batch = tiny_model("mamba"), packing.collate(FEATURES)
    wanted = run_alone(model, FEATURES)[0]
    model.forward = lambda *args, own=model.forward, **kwargs: own(*args, **kwargs)
    assert error(packing.isolate(model)(batch.pop("input_ids"), **batch).logits[0], wanted) < 1e-4
