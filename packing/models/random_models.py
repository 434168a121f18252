"""Small random models: of any architecture in transformers, or shrunk from the config of a large one."""

from contextlib import suppress
from dataclasses import fields
from typing import Any

import numpy as np
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from ..core.errors import PackingError
from .anatomy import context_length, layers_of
from .devices import manual_seed, random_state_kept

# Sizes shrink by the name of the config field, so a new architecture usually needs no entry. Windows and top-k budgets
# shrink too, so that examples of a dozen tokens cross them.


_SIZES = {
    128: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embedding_dim word_embed_proj_dim mamba_d_ssm ple_embed_dim",
    48: "intermediate_size ffn_dim ffn_hidden_size dff dim_ff moe_intermediate_size expert_ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size "
    "dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size",
    32: "index_n_heads indexer_n_heads",  # with few, many scores are 0, and a row's length breaks the ties
    16: "head_dim dim_head kv_channels v_head_dim swa_head_dim global_head_dim kv_lora_rank q_lora_rank "
    "o_lora_rank index_head_dim indexer_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input router_hidden_size mamba_head_dim hc_lowrank rel_extent ngram_vocab_size_base",
    8: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size local_attention "
    "keep_window_size index_topk indexer_budget qk_rope_head_dim qk_nope_head_dim rotary_dim state_size "
    "ssm_state_size mamba_d_state chunk_size mamba_chunk_size block_size adapter_rank laurel_rank floor_scale "
    "log_scaling_n_floor loop_gate_rank make_ngram_vocab_size_divisible_by",
    4: "num_hidden_layers n_layer n_layers num_layers num_blocks num_attention_heads attention_heads n_head n_heads "
    "num_heads swa_num_attention_heads linear_num_heads linear_num_value_heads "
    "index_num_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "index_block_size split_ngram_parts mamba_num_heads",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token "
    "moe_topk moe_k top_k_experts index_topk_blocks o_groups max_window_layers attn_layer_period "
    "layer_group_size heads_per_ngram",
    1: "n_group topk_group n_groups num_expert_group first_k_dense_replace attn_layer_offset",
}
SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()}
# These have a causal head, but take bytes, audio or images, or serve only as part of another model.
_NOT_TEXT_DECODERS = (
    "bert-generation blt cohere_compass_text dots3_note_text gemma4_assistant gemma4_unified_assistant gpt-sw3 "
    "musicgen musicgen_melody phi4_multimodal trocr whisper xlnet"
)
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": "auto"}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}

# Only what the rules cannot know: constraints between fields, and kinds of layer that the defaults omit.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "falcon_h1": _MAMBA,
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_compression": 2, "index_num_local_tokens": 2, "index_pool_size": 16}
    | {"index_num_sink_tokens": 2, "index_layers": [1], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 4},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def decoder_architectures() -> list[str]:
    """Every text-only, decoder-only architecture in the installed transformers."""
    other_tasks = (
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    return sorted(
        name
        for name, kind in CONFIG_MAPPING.items()
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and not any(kind in task for task in other_tasks)
        and name not in _NOT_TEXT_DECODERS.split()
    )


def tiny_config(model_type: str, **overrides: Any) -> Any:
    kind = CONFIG_MAPPING[model_type]
    defaults = {field.name: field.default for field in fields(kind)}
    shrunk: dict[str, Any] = {name: SHRUNK[name] for name, value in defaults.items() if name in SHRUNK and value}
    for name, value in defaults.items():
        if name.endswith("token_id") and value is not None:
            shrunk[name] = {"bos_token_id": 1, "eos_token_id": 2}.get(name, 0)
    if "kv_lora_rank" in shrunk:  # latent attention has a key and a value for every head
        shrunk.update(num_key_value_heads=4, **({"head_dim": 8} if "head_dim" in shrunk else {}))
    layer_types = list(dict.fromkeys(getattr(kind(), "layer_types", None) or []))
    if "layer_types" in defaults and len(layer_types) > 1 and "num_hidden_layers" not in overrides:
        shrunk["layer_types"] = (layer_types * 2)[:4]
    return kind(**{**shrunk, **SPECIAL.get(model_type, {}), **overrides})


def tiny_model(model_type: str, *, loud: bool = True, **overrides: Any) -> Any:
    return random_model(tiny_config(model_type, **overrides), loud)


def random_model(config: Any, loud: bool = True, trust_remote_code: bool = False) -> Any:
    """A seeded fp32 model in eval mode.

    The default initialisation shrinks some leaks to 4e-5. `loud` draws matrices from N(0, 1 / fan_in) and
    vectors that would be zero from N(0, 0.01), which makes them plain to see.
    """
    with random_state_kept([]), torch.no_grad():
        manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        for name, parameter in model.named_parameters() if loud else ():
            if parameter.ndim > 1 and "A_log" not in name:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif not parameter.any():
                parameter.normal_(std=0.1)
    return model.eval()


def small_llama(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    """A random Llama, 384 wide and 4 deep: real enough to time, and quick on a laptop."""
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 2048}
    config = CONFIG_MAPPING["llama"](num_attention_heads=6, max_position_embeddings=1 << 17, **sizes)
    with random_state_kept([]):
        manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


# Shrinking a large model. Whether a recipe leaks depends on the kinds of layer, on windows and on how positions are
# encoded, and not on widths or weights. So the widths shrink, and the first few layers stay: one of each kind.


_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks")
_SIZES_BY_LAYER = ("hidden_size_per_layer_input", "vocab_size_per_layer_input")
_WINDOWS = ("sliding_window", "sliding_window_size", "window_size", "attention_window_size", "attention_chunk_size")
_FEWEST_LAYERS, _MOST_LAYERS = 2, 512
_ROPE_SWITCH = 64  # the position past which LongRoPE and dynamic RoPE change their frequencies


def shrunk_model(config: Any, keep_vocabulary: bool = False, trust_remote_code: bool = False) -> Any:
    """Seeded, in fp32 and in eval mode. With `keep_vocabulary` it takes the tokens of the real tokenizer."""
    return random_model(shrunk_config(config, keep_vocabulary, trust_remote_code), trust_remote_code=trust_remote_code)


def shrunk_config(config: Any, keep_vocabulary: bool = False, trust_remote_code: bool = False) -> Any:
    text = config.get_text_config()
    depth = getattr(text, "num_hidden_layers", 0)
    if depth > _MOST_LAYERS:
        raise PackingError(f"The config asks for {depth:,} layers, which no real model has. Check it.")
    values = _narrowed(text, keep_vocabulary)
    kinds = _kinds_of_layer(type(text)(**values), trust_remote_code)
    fewest = max([_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
    if fewest < depth == len(kinds):
        with suppress(Exception):  # the config's own validation, where another field counts on the depth
            shallow = type(text)(**_first_layers(values, depth, fewest))
            modules = [modules for modules, _ in _kinds_of_layer(shallow, trust_remote_code)]
            if modules == [modules for modules, _ in kinds[:fewest]]:
                return shallow
    return type(text)(**values)


def describe_shrunk(shrunk: Any) -> str:
    """For the verdict."""
    return (
        f"Checked on a shrunk, random model of {getattr(shrunk, 'num_hidden_layers', 'a few')} layers, made from the "
        "config. It has each kind of layer, the positions and the windows, which are shortened. No weights were read."
    )


def _narrowed(config: Any, keep_vocabulary: bool) -> dict[str, Any]:
    given = config.to_dict()
    for name in ("quantization_config", "dtype", "model_type", "transformers_version"):
        given.pop(name, None)
    context, sizes = context_length(config) or float("inf"), _small_sizes(config.model_type)
    values = dict(given)
    for name, value in given.items():
        is_of_the_vocabulary = "vocab_size" in name or name.endswith("token_id")
        never_applies = name in _WINDOWS and isinstance(value, int) and value >= context
        if not value or never_applies or (keep_vocabulary and is_of_the_vocabulary):
            continue
        if name.endswith("token_id"):
            values[name] = {"bos_token_id": 1, "eos_token_id": 2}.get(name, 0)
        elif name in sizes:
            values[name] = _resized(value, sizes[name])
    if given.get("num_key_value_heads") == given.get("num_attention_heads") is not None:
        values["num_key_value_heads"] = values["num_attention_heads"]
    _fit_rope(values, _head_size(values) / _head_size(given))
    return values


def _small_sizes(model_type: str) -> dict[str, Any]:
    """Those of the architecture's tiny model, which are known to fit each other. None decides a layer's kind."""
    is_known = model_type in CONFIG_MAPPING
    tiny, usual = (tiny_config(model_type).to_dict(), CONFIG_MAPPING[model_type]().to_dict()) if is_known else ({}, {})
    derived = [name for name, value in tiny.items() if type(value) is int and value != usual.get(name)]
    names = [*SHRUNK, *SPECIAL.get(model_type, ()), *derived]
    is_a_size = {name: name in _SIZES_BY_LAYER or not ("layer" in name or name in _DEPTH) for name in names}
    is_a_size |= {"first_k_dense_replace": False, "attention_types": False}
    return {name: tiny.get(name) or SHRUNK.get(name) for name in names if is_a_size[name]}


def _resized(value: Any, small: Any) -> Any:
    """A list has a size for each layer."""
    if isinstance(value, list):
        return [each and _resized(each, small[0] if isinstance(small, list) else small) for each in value]
    return small or value


def _head_size(values: dict[str, Any]) -> float:
    given = values.get("qk_rope_head_dim") or values.get("head_dim")
    return given or (values.get("hidden_size") or 1) / (values.get("num_attention_heads") or 1)


def _fit_rope(values: dict[str, Any], head_share: float) -> None:
    """Its lists have an entry for each frequency, and a head that is `head_share` as wide has fewer of those."""
    rope = values.get("rope_parameters") or {}
    for parameters in [rope, *(each for each in rope.values() if isinstance(each, dict))]:
        for name in {"short_factor", "long_factor"} & parameters.keys():
            factors = parameters[name]
            places = np.linspace(0, len(factors) - 1, round(len(factors) * head_share))
            parameters[name] = [factors[int(place)] for place in places]
        if sections := parameters.get("mrope_section"):
            parameters["mrope_section"] = np.diff(np.round(np.cumsum([0, *sections]) * head_share)).astype(int).tolist()
        if parameters.get("rope_type") == "longrope":
            parameters["original_max_position_embeddings"] = values["original_max_position_embeddings"] = _ROPE_SWITCH
        if parameters.get("rope_type") == "dynamic":
            values["max_position_embeddings"] = _ROPE_SWITCH


def _kinds_of_layer(config: Any, trust_remote_code: bool) -> list[Any]:
    """For each layer: the classes and switches of its modules, and its entries in the config's lists."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    depth = getattr(config, "num_hidden_layers", 0)
    layers = layers_of(model)
    by_layer = [value for value in config.to_dict().values() if isinstance(value, list) and len(value) == depth]
    by_layer = [entries for entries in by_layer if entries != list(range(depth))]  # that one only names every layer

    def switches(module: torch.nn.Module) -> dict[str, Any]:
        return {name: value for name, value in vars(module).items() if isinstance(value, bool | str | None)}

    return [
        ([(type(module), switches(module)) for module in layer.modules()], [entries[index] for entries in by_layer])
        for index, layer in enumerate(layers if len(layers) == depth else [])
    ]


def _first_layers(values: dict[str, Any], depth: int, kept: int) -> dict[str, Any]:
    shallow = dict(values)
    for name, value in values.items():
        if name in _DEPTH and value == depth:
            shallow[name] = kept
        elif isinstance(value, list) and len(value) == depth:
            shallow[name] = value[:kept]
        elif isinstance(value, list) and "layer" in name and all(isinstance(each, int) for each in value):
            shallow[name] = [index for index in value if index < kept]
    return shallow
