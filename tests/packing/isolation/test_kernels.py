"""The GPU kernels' calls, on the CPU, against stand-ins that enforce and follow each documented contract."""

import copy
import sys
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, modeling_flash_attention_utils

import packing
from packing.core.segments import Segments
from packing.isolation.attention import choose
from packing.isolation.attention.kernel import AttentionOptions, AttentionPattern, LayerFacts, Spans
from packing.models.devices import CPU
from packing.models.random_models import tiny_model
from tests.stand_ins import STAND_INS, flash_2, flash_4, pretend_gpu
from tests.support import error, make_family, make_features, run_alone, run_packed, run_padded

FEATURES = make_features([13, 19, 1, 11])


@pytest.fixture
def pretend(monkeypatch):
    return partial(pretend_gpu, monkeypatch)


@pytest.mark.sample(every=5)
@pytest.mark.parametrize("kernel", STAND_INS)
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt2"])
def test_each_kernel_is_called_as_its_contract_says(pretend, kernel, architecture):
    model = tiny_model(architecture, **({"attn_logit_softcapping": 0.5} if architecture == "gemma2" else {}))
    model.set_attn_implementation("eager")  # transformers' SDPA path drops the softcap
    wanted = run_alone(model, FEATURES)
    packing.isolate(model)
    pretend((9, 0), kernel)
    with torch.autocast("cpu", torch.float16):
        found = run_packed(model, FEATURES)
    assert max(map(error, found, wanted)) < 0.01
    assert [*packing.explain(model).kernels] == [
        "sdpa" if (kernel, architecture) == ("torch_varlen", "gemma2") else kernel
    ]


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "needs", "kernel", "why"),
    [
        ((9, 0), torch.bfloat16, 64, {}, "flash_attention_3", "fastest"),
        ((8, 0), torch.float16, 64, {}, "flash_attention_2", "Hopper"),
        ((10, 0), torch.bfloat16, 128, {}, "flash_attention_4", "SM100"),
        ((12, 0), torch.bfloat16, 256, {}, "flash_attention_2", "heads of 256"),
        ((12, 0), torch.bfloat16, 256, {"dropout": True}, "sdpa", "heads of 256"),
        ((8, 9), torch.bfloat16, 224, {}, "sdpa", "heads of 224"),
        ((9, 0), torch.bfloat16, 64, {"dropout": True}, "flash_attention_2", "dropout"),
        ((9, 0), torch.bfloat16, 64, {"dropout": True, "softcap": True}, "sdpa", "with a softcap"),
        ((9, 0), torch.bfloat16, 64, {"sinks": True}, "sdpa", "sinks"),
        ((9, 0), torch.bfloat16, 512, {}, "sdpa", "head size"),
        ((9, 0), torch.float32, 64, {}, "sdpa", "fp16 or bf16"),
        ((7, 5), torch.float16, 64, {}, "sdpa", "older than Ampere"),
    ],
)
def test_the_choice_and_its_reason(pretend, capability, dtype, size, needs, kernel, why):
    pretend(capability, *STAND_INS)
    chosen, reason = choose.choose_kernel(LayerFacts(capability, dtype, size, size, **needs), CPU)
    assert chosen == kernel and why in reason


def test_the_draft_of_version_4_inside_flash_attn_2_is_not_taken_for_it(pretend):
    pretend((10, 0), "flash_attention_2", "flash_attention_4")
    sys.modules["flash_attn.cute"].flash_attn_varlen_func = lambda q, k, v, cu_seqlens_q=None, cu_seqlens_k=None: q
    assert choose.choose_kernel(LayerFacts((10, 0), torch.bfloat16, 64, 64), CPU)[0] == "flash_attention_2"


def test_a_kernel_that_was_asked_for_and_cannot_run_is_an_error():
    model = packing.isolate(tiny_model("llama"), kernel="flash_attention_2")
    with pytest.raises(packing.PackingError, match="not on a CUDA or ROCm device"):
        run_packed(model, FEATURES)


@pytest.mark.parametrize(
    ("capability", "loaded_with", "needs", "kernel"),
    [
        ((9, 0), "flash_attention_2", {}, "flash_attention_2"),
        ((9, 0), "paged|flash_attention_4", {}, "flash_attention_4"),
        ((8, 0), "flash_attention_3", {}, "flash_attention_3"),
        ((9, 0), "flash_attention_4", {"dropout": True}, "flash_attention_2"),
        ((9, 0), "sdpa", {}, "flash_attention_3"),
        ((9, 0), "someone/flash-attn2", {}, "flash_attention_3"),  # its contract is unknown
    ],
)
def test_the_models_own_flash_attention_comes_first(pretend, capability, loaded_with, needs, kernel):
    pretend(capability, *STAND_INS)
    assert (
        choose.choose_kernel(LayerFacts(capability, torch.bfloat16, 64, 64, **needs), CPU, "auto", loaded_with)[0]
        == kernel
    )


@pytest.mark.parametrize(
    ("repository", "function"), [("kernels-community/flash-attn2", flash_2), ("kernels-community/flash-attn4", flash_4)]
)
def test_a_kernel_from_the_hub(pretend, monkeypatch, repository, function):
    model, family = tiny_model("mistral"), make_family()
    wanted = run_alone(model, family)
    packing.autopack(model, check=False)  # the untouched model cannot run this stand-in
    pretend((9, 0), "torch_varlen")
    fetched = {repository: (None, function, None, None, None)}
    monkeypatch.setattr(modeling_flash_attention_utils, "_lazy_imports", lambda name, *_, **__: fetched[name])
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    model.config._attn_implementation = repository
    with torch.autocast("cpu", torch.float16):
        assert max(map(error, run_padded(model, family), wanted)) < 0.01
    assert packing.explain(model).kernels == {repository: "the model was loaded with it"}


def test_pytorchs_real_kernel_accepts_our_call_on_meta_tensors():
    pattern = AttentionPattern(window=8)
    spans = Spans(Segments([13, 31], [0, 4]), pattern)
    options = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    query, key = torch.empty(40, 4, 16, **options), torch.empty(40, 2, 16, **options)
    output = choose.KERNELS["torch_varlen"].attend(query, key, key, spans, AttentionOptions(0.25, pattern, 0.1))
    output.sum().backward()
    assert output.shape == query.shape and key.grad.shape == key.shape


def test_sharing_on_a_cpu_keeps_the_gradient_of_a_model_with_huge_scores():
    """Pythia's keys have a large part in common, which makes the softmax's denominators coarse."""
    name, rules = "EleutherAI/pythia-70m", "You are a careful teacher of arithmetic. Show each step of your work. "
    questions = ["What is 2 + 2?", "Ann has three apples, and eats one of them.", "How many legs do five ducks have?"]
    features = packing.tokenize([rules + question for question in questions], AutoTokenizer.from_pretrained(name))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    truth = run_alone(copy.deepcopy(model).double(), features)[2]
    alone = run_alone(model, features)[2]
    shared = run_padded(packing.autopack(model, check=False), features)[2]
    assert (shared - truth).norm() < 2 * (alone - truth).norm()
