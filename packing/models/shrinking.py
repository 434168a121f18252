"""A small random model that packs like a large one, made from the large one's config alone.

Whether a way of packing leaks depends on the kinds of layer, on windows and on how positions are encoded. It does not
depend on widths or weights. So the widths shrink, and all other values stay. Windows shrink too, so that short probes
cross them. Of the layers, the first few stay, as many as it takes to have one of each kind.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from ..core.errors import PackingError
from .anatomy import context_length, layers_of
from .random_models import SHRUNK, SPECIAL, random_model, tiny_config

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


def describe(shrunk: Any) -> str:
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
