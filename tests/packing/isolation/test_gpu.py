"""The real kernels. Random weights only, so that these run without a network."""

import warnings

import accelerate
import peft
import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import packing
from packing.core.batch import to_device
from packing.isolation.attention import choose
from packing.isolation.attention.kernel import LayerFacts
from packing.measure import machine_checks
from packing.measure.machine import Skipped
from packing.models.random_models import small_llama, tiny_model
from tests.support import (
    distinct_tokens,
    error,
    make_family,
    make_features,
    padded,
    run_alone,
    run_packed,
    run_padded,
)

pytestmark = pytest.mark.gpu
FEATURES = make_features([130, 19, 1, 257, 64])
FAMILY = make_family(scale=13)


def assert_as_close_as_alone(found, alone, truth):
    errors = [(error(f, t), error(a, t)) for f, a, t in zip(found, alone, truth, strict=True)]
    assert all(own < 3 * of_alone + 5e-3 for own, of_alone in errors), errors


def assert_one_fused_pass(model):
    how = packing.explain(model)
    assert how.one_pass and not how.per_segment and how.kernels and "sdpa" not in how.kernels, how


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt_oss", "jamba", "qwen3_next", "falcon", "mpt"])
def test_fp32_is_exact(architecture):
    """Short examples: without their optional kernels, recurrent layers launch several kernels for each token."""
    model, features, family = tiny_model(architecture).cuda(), make_features([70, 19, 1]), make_family()
    with torch.backends.cudnn.flags(allow_tf32=False):
        alone, family_alone = run_alone(model, features), run_alone(model, family)
        packing.autopack(model)
        assert max(map(error, run_packed(model, features), alone)) < 1e-3
        assert max(map(error, run_padded(model, family, "both"), family_alone)) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", choose.KERNEL_NAMES)
def test_each_kernel_with_and_without_shared_prefixes_windows_and_grouped_heads(kernel, dtype):
    try:
        passed, _, figures = machine_checks.check_kernel(kernel, dtype, torch.device("cuda"))
    except Skipped as reason:
        pytest.skip(str(reason))
    assert passed, figures


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_size", [16, 64, 80, 128])
@pytest.mark.parametrize(
    "needs", [{}, {"window": 8}, {"window": 4096, "group_size": 4}, {"causal": False, "window": 64}, {"dropout": True}]
)
def test_pytorchs_kernel_passes_its_proof(needs, head_size, dtype):
    device = torch.device("cuda:0")
    layer = LayerFacts(choose.gpu_capability(device), dtype, head_size, head_size, **needs)
    assert choose.choose_kernel(layer, device, "torch_varlen")[0] == "torch_varlen"


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("features", [FEATURES, make_features([2, 1, 1, 2])])
def test_half_precision_is_as_close_to_fp32_as_the_examples_alone_are(architecture, features):
    model = tiny_model(architecture).cuda()
    truth, alone = run_alone(model, features), run_alone(model.bfloat16(), features)
    packed = run_packed(packing.isolate(model), features)
    assert_one_fused_pass(model)
    assert_as_close_as_alone(packed, alone, truth)
    first = len(features[0]["input_ids"])
    swapped = run_packed(model, [*make_features([first], seed=1), *features[1:]])[0]
    assert torch.equal(swapped[first:], packed[0][first:])


def test_shared_prefixes_inside_chunks():
    model = tiny_model("llama4_text", moe_layers=[]).cuda()
    truth, alone = run_alone(model, FAMILY), run_alone(model.bfloat16(), FAMILY)
    found = run_padded(packing.autopack(model), FAMILY, "left")
    assert_as_close_as_alone(found, alone, truth)
    assert packing.explain(model).computed_tokens == distinct_tokens(FAMILY)


def test_attention_dropout_in_a_fused_kernel():
    model = packing.autopack(tiny_model("llama", attention_dropout=0.3).cuda().bfloat16()).train()
    first, second = (run_padded(model, FAMILY) for _ in range(2))
    assert_one_fused_pass(model)
    assert not torch.equal(first[0], second[0]) and first[2].isfinite().all()


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "gemma3_text", "qwen3"])
def test_bf16_noise_causes_no_needless_cut(architecture):
    model = packing.autopack(tiny_model(architecture).cuda().bfloat16())
    run_padded(model, FAMILY)
    assert_one_fused_pass(model)
    assert packing.explain(model).computed_tokens == distinct_tokens(FAMILY)


def test_tf32_causes_no_needless_cut(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    how = packing.explain(packing.autopack(small_llama("cuda")))
    assert how.one_pass and not how.per_segment and how.shares_prefixes


def test_isolate_after_accelerates_mixed_precision(fresh_accelerate):
    model = accelerate.Accelerator(mixed_precision="bf16").prepare(small_llama())
    run_packed(packing.isolate(model), FEATURES)
    assert_one_fused_pass(model)


def test_qlora_runs_in_one_pass(tmp_path):
    pytest.importorskip("bitsandbytes")
    small_llama().save_pretrained(tmp_path)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=four_bits, device_map=0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora).train()
    with torch.autocast("cuda", torch.bfloat16):
        alone = run_alone(model, FEATURES)
    packing.isolate(model)
    with torch.autocast("cuda", torch.bfloat16):
        assert max(map(error, run_packed(model, FEATURES), alone)) < 0.05
    assert_one_fused_pass(model)


def test_a_model_that_is_moved_after_isolate_is_examined_on_the_gpu():
    model = packing.isolate(tiny_model("lfm2")).cuda()
    wanted = run_alone(model, FEATURES)
    with torch.backends.cudnn.flags(allow_tf32=False), pytest.warns(packing.PackingWarning, match="slower on a GPU"):
        assert max(map(error, run_packed(model, FEATURES), wanted)) < 2e-3
    assert model._packing_isolation.policy.device == "cuda"


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_autopack_waits_for_the_device_once(architecture):
    model = packing.autopack(tiny_model(architecture).cuda().bfloat16())
    batch = to_device(padded(FAMILY, "both"), "cuda")
    model(**batch).loss.backward()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model(**batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [(warning.filename, warning.lineno) for warning in said if "synchronizing" in str(warning.message)]
    assert len(waits) == 1, waits


@pytest.mark.parametrize("shares", [False, True])
def test_inductor_with_cuda_graphs_replays_no_stale_row(shares):
    """The rows have the same size and other boundaries, so each could be run by a graph that recorded another."""
    model = tiny_model("llama", num_hidden_layers=1).cuda().bfloat16()
    prepare, run = (packing.autopack, run_padded) if shares else (packing.isolate, run_packed)
    family = make_family(scale=3)
    rows = [family[start:] + family[:start] for start in range(5)]
    wanted = [run_alone(model, features) for features in rows]
    torch.compiler.reset()
    counters.clear()
    prepare(model).compile(mode="reduce-overhead", dynamic=False)
    for features, alone in zip(rows, wanted, strict=True):
        torch.compiler.cudagraph_mark_step_begin()
        assert max(map(error, run(model, features), alone)) < 0.06
    assert 0 < counters["stats"]["unique_graphs"] <= 8
    assert_one_fused_pass(model)
