"""The GPU kernels' calls, on the CPU, against stand-ins that enforce and follow each documented contract."""

from functools import partial

import pytest
import torch

import packing
from packing.isolation.attention import choosing, kernels
from packing.isolation.attention.spans import Sight, Spans
from packing.models.tiny import tiny_model
from packing.segments import Segments
from tests.stand_ins import STAND_INS, pretend_gpu
from tests.support import error, make_features, run_alone, run_packed

FEATURES = make_features([13, 19, 1, 11])


@pytest.fixture
def pretend(monkeypatch):
    return partial(pretend_gpu, monkeypatch)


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
    chosen, reason = choosing.choose(choosing.Layer(torch.device("cpu"), dtype, size, size, **needs))
    assert chosen == kernel and why in reason


def test_a_kernel_that_was_asked_for_and_cannot_run_is_an_error():
    model = packing.isolate(tiny_model("llama"), kernel="flash_attention_2")
    with pytest.raises(packing.PackingError, match="not on a CUDA device"):
        run_packed(model, FEATURES)


def test_pytorchs_real_kernel_accepts_our_call_on_meta_tensors(monkeypatch):
    monkeypatch.setattr(choosing, "gpu_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    assert choosing.obstacle("torch_varlen", choosing.Layer(torch.device("meta"), torch.bfloat16, 16, 16)) is None
    spans = Spans(Segments([13, 31], [0, 4]), Sight(window=8))
    options = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    query, key = torch.empty(1, 40, 4, 16, **options), torch.empty(1, 40, 2, 16, **options)
    output = kernels.attend("torch_varlen", query, key, key, spans, kernels.Needs(0.25, Sight(window=8)))
    output.sum().backward()
    assert output.shape == query.shape and key.grad.shape == key.shape
