"""A fused kernel that is wrong on this device is found at its first use, and the next one takes over."""

import sys

import pytest
import torch

import packing
from packing.isolation.attention import choose
from packing.isolation.attention.kernel import LayerFacts
from packing.models.devices import CPU
from packing.models.random_models import tiny_model
from tests.stand_ins import flash_2, pretend_gpu
from tests.support import error, make_family, run_alone, run_padded


def without_gradient(index):
    def kernel(*tensors, max_seqlen_q, **options):
        tensors = [0.8 * each + 0.2 * each.detach() if n == index else each for n, each in enumerate(tensors)]
        return flash_2(*tensors, max_seqlen_q=max_seqlen_q, **options)

    return kernel


def changed(**changes):
    def kernel(*tensors, max_seqlen_q, **options):
        options |= {name: change(options.get(name)) for name, change in changes.items()}
        return flash_2(*tensors, max_seqlen_q=max_seqlen_q, **options)

    return kernel


def no_image(*_, max_seqlen_q, **__):
    raise RuntimeError("no kernel image is available for execution on the device")


def no_backward(*tensors, max_seqlen_q, **options):
    output = flash_2(*tensors, max_seqlen_q=max_seqlen_q, **options)
    output.register_hook(lambda _: no_image(max_seqlen_q=0))
    return output


def other_heads(q, k, v, max_seqlen_q, **options):
    k, v = (each.repeat(1, q.shape[1] // each.shape[1], 1) for each in (k, v))
    return flash_2(q, k, v, max_seqlen_q=max_seqlen_q, **options)


def draws_twice(*tensors, max_seqlen_q, **options):
    forward, backward = (flash_2(*tensors, max_seqlen_q=max_seqlen_q, **options) for _ in range(2))
    return forward.detach() + (backward - backward.detach())


FAULTS = {
    "raises": (no_image, {}, "raises on this device"),
    "raises going back": (no_backward, {}, "raises on this device"),
    "query gradient": (without_gradient(0), {}, "gradient of the queries"),
    "value gradient": (without_gradient(2), {}, "gradient of the values"),
    "no window": (changed(window_size=lambda _: (-1, -1)), {"window": 4096}, "output differs"),
    "window off by one": (changed(window_size=lambda sides: (sides[0] + 1, 0)), {"window": 512}, "differs"),
    "always causal": (changed(causal=lambda _: True), {"causal": False, "window": 64}, "output differs"),
    "no softcap": (changed(softcap=lambda _: 0.0), {"softcap": True}, "output differs"),
    "grouped heads": (other_heads, {"group_size": 3}, "output differs"),
    "no dropout": (changed(dropout_p=lambda _: 0.0), {"dropout": True}, "ignores dropout"),
    "two dropouts": (draws_twice, {"dropout": True}, "drops other weights"),
}


@pytest.fixture
def install(monkeypatch):
    def as_flash_attention_2(kernel):
        pretend_gpu(monkeypatch, (8, 0), "flash_attention_2", "torch_varlen")
        sys.modules["flash_attn"].flash_attn_varlen_func = kernel

    return as_flash_attention_2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_passed_over_where_a_right_one_is_not(install, fault, dtype):
    kernel, needs, why = FAULTS[fault]
    layer = LayerFacts((8, 0), dtype, 64, 64, **needs)
    install(flash_2)
    assert choose.choose_kernel(layer, CPU)[0] == "flash_attention_2"
    install(kernel)
    chosen, reason = choose.choose_kernel(layer, CPU)
    assert chosen == ("sdpa" if layer.softcap else "torch_varlen") and why in reason


def test_a_kernel_that_was_asked_for_and_is_wrong_is_an_error(install):
    install(without_gradient(1))
    with pytest.raises(packing.PackingError, match="gradient of the keys differs"):
        choose.choose_kernel(LayerFacts((8, 0), torch.bfloat16, 64, 64), CPU, "flash_attention_2")


def test_the_first_use_may_be_inside_checkpointing_and_autocast_and_is_proved_once(install):
    """The self-check compares no gradients, so only the proof stands between this kernel and the weights."""
    model, family, calls = tiny_model("mistral").train(), make_family(), []
    wanted = run_alone(model, family)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    packing.autopack(model, check=False)

    def kernel(*tensors, max_seqlen_q, **options):
        calls.append(options["window_size"])
        return without_gradient(2)(*tensors, max_seqlen_q=max_seqlen_q, **options)

    install(kernel)
    state = torch.get_rng_state()
    for _ in range(2):
        with torch.autocast("cpu", torch.float16):
            assert max(map(error, run_padded(model, family), wanted)) < 0.01
    assert calls == [(7, 0)] and torch.equal(state, torch.get_rng_state())
    assert "not flash_attention_2, as its gradient of the values" in packing.explain(model).kernels["torch_varlen"]
