"""The real kernels. Random weights only, so that these run without a network."""

import pytest
import torch

import packing
from packing.isolation import kernels
from packing.models.tiny import small_llama, tiny_model
from tests.support import assert_exact, error, make_features, run_alone, run_packed

pytestmark = pytest.mark.gpu
FEATURES = make_features([130, 19, 1, 257, 64])


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt_oss", "jamba", "qwen3_next", "falcon", "mpt"])
def test_fp32_is_exact(architecture):
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_exact(tiny_model(architecture).cuda(), FEATURES, tolerance=1e-3)


@pytest.mark.parametrize("kernel", kernels.KERNELS)
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2"])
def test_half_precision_is_as_close_to_fp32_as_the_examples_alone_are(kernel, architecture):
    query = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16, device="cuda")
    if kernel != "sdpa" and (obstacle := kernels._obstacle(kernel, query, query, kernels.Needs(1.0))):
        pytest.skip(obstacle)
    model = tiny_model(architecture).cuda()
    truth, alone = run_alone(model, FEATURES), run_alone(model.bfloat16(), FEATURES)
    packed = run_packed(packing.isolate(model, kernel=kernel), FEATURES)
    assert [*packing.explain(model).kernels] == [kernel]
    assert all(error(p, t) < 3 * error(a, t) + 5e-3 for p, a, t in zip(packed, alone, truth, strict=True))
    swapped = run_packed(model, [*make_features([130], seed=1), *FEATURES[1:]])[0]
    assert torch.equal(swapped[130:], packed[0][130:])


def test_the_detector_tells_recipes_apart_in_bf16():
    reports = packing.survey(small_llama("cuda", torch.bfloat16), recipes=["naive", "isolate"])
    assert [report.verdict for report in reports.values()] == ["leaks", "exact"]
