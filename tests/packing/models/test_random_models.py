"""A check of the config alone follows the config's values, and not its type."""

import json
import warnings

import pytest
import torch
from transformers import CONFIG_MAPPING

import packing
from packing.cli import main
from packing.models.checkpoints import parameter_count
from packing.models.random_models import SPECIAL, decoder_architectures, shrunk_config, shrunk_model

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}
LLAMA_70B |= {"bos_token_id": 128000, "eos_token_id": [128001, 128009]}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48, "rope_theta": 1e4}
LATE_CONVOLUTION = ["full_attention"] * 9 + ["conv"] + ["full_attention"] * 22


@pytest.mark.parametrize(
    ("kind", "recipe", "harmless", "harmful", "verdict"),
    [
        ("mistral", "positions_4d_mask", {"sliding_window": None}, {"sliding_window": 4096}, "differs"),
        ("mistral", "positions_4d_mask", {"sliding_window": 1 << 20}, {"sliding_window": 32768}, "differs"),
        ("qwen2", "positions_4d_mask", {}, {"use_sliding_window": True, "max_window_layers": 28}, "differs"),
        ("lfm2", "positions_4d_mask", {}, {"layer_types": LATE_CONVOLUTION}, "leaks"),
        ("phi3", "mask_only", {}, {"rope_parameters": LONG_ROPE, "max_position_embeddings": 131072}, "differs"),
    ],
    ids=["window", "window past the context", "window in late layers", "one late convolution", "longrope"],
)
def test_two_configs_of_one_type_get_their_own_verdicts(kind, recipe, harmless, harmful, verdict):
    models = (shrunk_model(CONFIG_MAPPING[kind](**values)) for values in (harmless, harmful))
    assert [packing.survey(model, recipes=[recipe])[recipe].verdict for model in models] == ["exact", verdict]


@pytest.mark.sample("llama", "gemma3_text", "jamba", "deepseek_v3", "zamba2", "gpt_neo")
@pytest.mark.parametrize("kind", decoder_architectures())
def test_the_full_size_config_of_each_architecture_shrinks_to_a_model_that_runs(kind):
    with warnings.catch_warnings(action="ignore"):
        defaults = CONFIG_MAPPING[kind]().to_dict()
        # Some defaults lack a value that every real config has.
        lacking = {name: value for name, value in SPECIAL.get(kind, {}).items() if defaults.get(name) is None}
        factors = {"layer_types": 8, "indexer_head_dim": 16}
        lacking = {name: value * factors[name] if name in factors else value for name, value in lacking.items()}
        config = CONFIG_MAPPING[kind](**lacking)
        model = shrunk_model(config)
    assert parameter_count(model.config) < 2e7
    assert model(torch.arange(5, 45)[None], use_cache=False).logits.isfinite().all()
    assert set(getattr(model.config, "layer_types", None) or ()) == set(getattr(config, "layer_types", None) or ())


def test_a_deep_model_keeps_one_layer_of_each_kind():
    depths = {"llama": 2, "gemma3_text": 6, "deepseek_v3": 4}
    assert {kind: shrunk_config(CONFIG_MAPPING[kind]()).num_hidden_layers for kind in depths} == depths


def test_the_command_checks_a_70b_config_and_says_what_stood_in(tmp_path, capsys):
    CONFIG_MAPPING["llama"](**LLAMA_70B).save_pretrained(tmp_path)
    assert main(["check", f'"{tmp_path}"', "--config-only", "--recipe", "naive"]) == 1
    assert "LEAKS" in (verdict := capsys.readouterr().out.splitlines()[0]) and "shrunk, random model" in verdict
    assert main(["check", str(tmp_path), "--config-only", "--recipe", "isolate", "--json"]) == 0
    assert "No weights were read" in json.loads(capsys.readouterr().out)["stand_in"]
