"""The GPU kernels' calls, on the CPU, against stand-ins that enforce and follow each documented contract."""

from itertools import pairwise

import pytest
import torch

import packing
from packing.isolation import kernels
from packing.isolation.layout import Layout
from packing.models.tiny import tiny_model
from packing.segments import Segments
from tests.support import error, make_features, run_alone, run_packed

FEATURES = make_features([13, 19, 1, 11])


def varlen(q, k, v, offsets, longest, scale, causal, window, softcap=0.0):
    assert q.ndim == 3 and q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert offsets.dtype == torch.int32 and offsets.is_contiguous() and offsets[0] == 0 and offsets[-1] == len(q)
    assert type(longest) is int and longest == offsets.diff().max() and q.stride(-1) == 1
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    left, right = (len(q) if side < 0 else side for side in window)
    parts = []
    for a, b in pairwise(offsets.tolist()):
        scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), k[a:b].float()) * scale
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        seen = torch.ones(b - a, b - a).tril(0 if causal else right).triu(-left).bool()  # both bounds inclusive
        parts.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v[a:b].float()))
    return torch.cat(parts).to(q.dtype)


def flash_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, **options):
    assert not (dropout_p and options["softcap"]) and cu_seqlens_k is cu_seqlens_q and max_seqlen_k == max_seqlen_q
    scale, causal, window, softcap = map(options.pop, ("softmax_scale", "causal", "window_size", "softcap"))
    assert not options
    return varlen(q, k, v, cu_seqlens_q, max_seqlen_q, scale, causal, window, softcap)


def flash_3(q, k, v, **options):
    assert "dropout_p" not in options
    return flash_2(q, k, v, **options), "the log-sum-exp"


def torch_2_11(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
    assert key.shape == query.shape
    return varlen(query, key, value, cu_seq_q, max_q, scale, False, window_size)


STAND_INS = {"flash_attention_3": flash_3, "flash_attention_2": flash_2, "torch_varlen": torch_2_11}


@pytest.fixture
def pretend(monkeypatch):
    def gpu(capability, *installed):
        monkeypatch.setattr(kernels, "_capability", lambda _: capability)
        monkeypatch.setattr(kernels, "_load", {name: STAND_INS[name] for name in installed}.get)

    return gpu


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
        ((9, 0), torch.bfloat16, 64, {"dropout": 0.1}, "flash_attention_2", "dropout"),
        ((9, 0), torch.bfloat16, 64, {"dropout": 0.1, "softcap": 5.0}, "sdpa", "with a softcap"),
        ((9, 0), torch.bfloat16, 64, {"sinks": torch.zeros(2)}, "sdpa", "sinks"),
        ((9, 0), torch.bfloat16, 512, {}, "sdpa", "head size"),
        ((9, 0), torch.float32, 64, {}, "sdpa", "fp16 or bf16"),
        ((7, 5), torch.float16, 64, {}, "sdpa", "older than Ampere"),
    ],
)
def test_the_choice_and_its_reason(pretend, capability, dtype, size, needs, kernel, why):
    pretend(capability, *STAND_INS)
    query = torch.zeros(1, 4, 2, size, dtype=dtype)
    chosen, reason = kernels.choose(query, query, kernels.Needs(1.0, **needs))
    assert chosen == kernel and why in reason


def test_a_kernel_that_was_asked_for_and_cannot_run_is_an_error():
    model = packing.isolate(tiny_model("llama"), kernel="flash_attention_2")
    with pytest.raises(packing.PackingError, match="not on a CUDA device"):
        run_packed(model, FEATURES)


def test_pytorchs_real_kernel_accepts_our_call_on_meta_tensors():
    pytest.importorskip("torch.nn.attention.varlen")
    options = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    query, key = torch.empty(1, 44, 4, 16, **options), torch.empty(1, 44, 2, 16, **options)
    output = kernels.KERNELS["torch_varlen"](query, key, key, Layout(Segments([13, 31])), kernels.Needs(0.25, window=8))
    output.sum().backward()
    assert output.shape == query.shape and key.grad.shape == key.shape
