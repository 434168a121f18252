"""Every decoder architecture in the installed transformers, tiny and random."""

import warnings

import pytest

import packing
from packing.models.tiny import decoder_architectures, tiny_model
from tests.support import assert_exact, error, make_features, run_alone, run_packed

FEATURES = make_features([13, 19, 1, 11])
MAY_RUN_PER_EXAMPLE = {"bloom", "inkling2_text", "inkling2_loop_text", "kolibri1_1", "hy_v4"}  # hy_v4 on 5.17
CAUSAL = [name for name in decoder_architectures() if name != "cpmant"]  # which sees later tokens even alone


@pytest.mark.parametrize("architecture", CAUSAL)
def test_logits_loss_and_gradients_are_those_of_the_examples_alone(architecture):
    model = tiny_model(architecture)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_exact(model, FEATURES, tolerance=3e-4)
    one_pass = packing.explain(model).one_pass
    assert one_pass or architecture in MAY_RUN_PER_EXAMPLE
    assert one_pass != any(warning.category is packing.PackingWarning for warning in said)


@pytest.mark.parametrize("architecture", ["llama", "mamba", "jamba", "qwen3_next", "lfm2", "falcon", "mpt", "rwkv"])
def test_default_initialisation_hides_nothing_from_the_probe(architecture):
    quiet, loud = (packing.isolate(tiny_model(architecture, loud=flag)) for flag in (False, True))
    assert packing.explain(quiet).per_segment.keys() == packing.explain(loud).per_segment.keys()
    assert_exact(tiny_model(architecture, loud=False), FEATURES, tolerance=2e-5)


@pytest.mark.parametrize("architecture", ["mamba", "bloom", "mpt"])
def test_the_comparison_fails_without_isolate(architecture):
    model = tiny_model(architecture)
    assert error(run_packed(model, FEATURES)[0], run_alone(model, FEATURES)[0]) > 0.01
