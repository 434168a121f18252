"""`packing.step` with the real kernels."""

import pytest

import packing
from packing.batch import to_device
from packing.models.tiny import tiny_model
from tests.packing.training.test_step import micro_batches, plain, shuffled_groups, stepped
from tests.support import distinct_tokens, error

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::packing.PackingWarning")]
FEATURES = shuffled_groups(prompt=300)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("capacity", [None, 200, 4096])
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_bf16_gradients_are_as_close_to_fp32_as_those_of_the_plain_loop(architecture, capacity, checkpointing):
    model = tiny_model(architecture).cuda().train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    batches = [to_device(batch, "cuda") for batch in micro_batches(1, FEATURES)]
    _, truth = plain(model, batches)
    _, in_bf16 = plain(model.bfloat16(), batches)
    _, found = stepped(model, batches, capacity)
    assert (found - truth).norm() < 2 * (in_bf16 - truth).norm()
    how = packing.explain(model)
    assert "sdpa" not in how.kernels and how.totals.computed_tokens <= 2 * distinct_tokens(FEATURES)


def test_fp32_gradients_are_those_of_the_plain_loop():
    model = tiny_model("llama").cuda().train()
    batches = [to_device(batch, "cuda") for batch in micro_batches(1, FEATURES)]
    wanted = plain(model, batches)
    assert max(map(error, stepped(model, batches), wanted)) < 1e-3
