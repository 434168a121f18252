"""Every decoder architecture in the installed transformers, tiny and random."""

import warnings

import pytest

import packing
from packing.models.random_models import decoder_architectures, tiny_model
from tests.support import (
    assert_exact,
    distinct_tokens,
    error,
    make_family,
    make_features,
    run_alone,
    run_packed,
    run_padded,
)

FEATURES = make_features([13, 19, 1, 11])
FAMILY = make_family()
MAY_RUN_PER_EXAMPLE = {"bloom", "inkling2_text", "inkling2_loop_text", "kolibri1_1", "hy_v4"}  # hy_v4 on 5.17
MAY_SHARE_NOTHING = {*MAY_RUN_PER_EXAMPLE, "phimoe", "doge"}  # doge on 5.17
CAUSAL = [name for name in decoder_architectures() if name != "cpmant"]  # which sees later tokens even alone


@pytest.mark.sample("llama", "bloom", "mamba", "gpt_oss", "qwen3_next", "deepseek_v3", every=16)
@pytest.mark.parametrize("architecture", CAUSAL)
def test_logits_loss_and_gradients_are_those_of_the_examples_alone(architecture):
    """In a packed row, and in a padded batch with shared prefixes. One experiment on the model serves both."""
    model = tiny_model(architecture)
    alone, family_alone = run_alone(model, FEATURES), run_alone(model, FAMILY)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        packing.autopack(model)
        assert max(map(error, run_packed(model, FEATURES), alone)) < 3e-4
        assert packing.explain(model).computed_tokens == 44  # nothing shared: the path that `isolate` takes
        assert max(map(error, run_padded(model, FAMILY, "both"), family_alone)) < 3e-4
    how = packing.explain(model)
    assert how.one_pass or architecture in MAY_RUN_PER_EXAMPLE
    assert how.one_pass != any(warning.category is packing.PackingWarning for warning in said)
    assert how.computed_tokens == distinct_tokens(FAMILY) or architecture in MAY_SHARE_NOTHING, how.notes


@pytest.mark.sample("llama", "lfm2")
@pytest.mark.parametrize("architecture", ["llama", "mamba", "jamba", "qwen3_next", "lfm2", "falcon", "mpt", "rwkv"])
def test_default_initialisation_hides_nothing_from_the_trials(architecture):
    quiet, loud = (packing.isolate(tiny_model(architecture, loud=flag)) for flag in (False, True))
    assert packing.explain(quiet).per_segment.keys() == packing.explain(loud).per_segment.keys()
    assert_exact(tiny_model(architecture, loud=False), FEATURES, tolerance=2e-5)


@pytest.mark.parametrize("architecture", ["mamba", "bloom", "mpt"])
def test_the_comparison_fails_without_isolate(architecture):
    model = tiny_model(architecture)
    assert error(run_packed(model, FEATURES)[0], run_alone(model, FEATURES)[0]) > 0.01
