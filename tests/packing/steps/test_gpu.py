"""`packing.step` with the real kernels."""

import pytest
import torch

import packing
from packing.core.batch import to_device
from packing.models.devices import release_memory
from packing.models.random_models import small_llama, tiny_model
from tests.packing.steps.test_step import micro_batches, plain, shuffled_groups, stepped
from tests.simulated.test_capacity import steps_of, train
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
    assert "sdpa" not in how.kernels
    if capacity:  # a first step at the default has no room for the copies of a prefix's keys and values
        assert how.totals.computed_tokens <= 2 * distinct_tokens(FEATURES)


def test_fp32_gradients_are_those_of_the_plain_loop():
    model = tiny_model("llama").cuda().train()
    batches = [to_device(batch, "cuda") for batch in micro_batches(1, FEATURES)]
    wanted = plain(model, batches)
    assert max(map(error, stepped(model, batches), wanted)) < 1e-3


def test_the_default_capacity_is_raised_as_far_as_the_memory_allows():
    def capacity_within(gigabytes):
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(gigabytes * 2**30 / torch.cuda.mem_get_info()[1])
        try:
            model = packing.autopack(small_llama("cuda").train(), check=False)
            passes = train(model, steps_of(model, 3))
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return packing.explain(model).capacity, passes[-1]

    (tight, _), (ample, passes) = capacity_within(1), capacity_within(6)
    assert 512 < tight < 2048 < ample and passes <= 2
