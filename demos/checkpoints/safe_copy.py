"""Making a copy of a stranger's checkpoint that is safe to load.

`trust_remote_code=False` is not enough: a config can name a pickle, a kernel to download or another file to read.
So the copy holds only safetensors, `tokenizer.json`, and JSON files that are written anew here. It has no chat
template, which could run for ever. The model's size is known before its weights are fetched.
"""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

import packing
from packing import PackingError

from ..server.hosting import LIMIT_MEMORY, MB, Hosting, can_limit_memory

_INDEX, _ADAPTER = "model.safetensors.index.json", "adapter_config.json"
_JSON_BYTES = {
    "config.json": MB,
    _ADAPTER: MB,
    _INDEX: 4 * MB,
    "tokenizer_config.json": 4 * MB,
    "tokenizer.json": 64 * MB,
}
_WEIGHTS = re.compile(r"(adapter_)?model(-[\w-]+|\.safetensors-[\w-]+)?\.safetensors", re.ASCII)
_STEERS_LOADING = re.compile(
    r"^_|implementation|auto_map|transformers_weights|_files?$|custom_|(fusion|kernel|distributed)_config|_plan$|tokenizer_class"
)
_LARGEST = {r"heads?$": 256, r"(vocab|hidden|intermediate|state|chunk)_size|_dim$|^n_(embd|inner)$": 300_000}
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_LORA = {"r", "lora_alpha", "use_rslora", "use_dora", "fan_in_fan_out", "bias", "target_modules", "modules_to_save"}
_LORA_IGNORED = {"peft_type", "peft_version", "task_type", "inference_mode", "init_lora_weights", "lora_dropout"}
_LORA_IGNORED |= {"base_model_name_or_path", "revision", "auto_mapping", "megatron_core", "qalora_group_size"}
# A config can ask for a billion layers, so even a model without weights is built in a process that can be stopped.
_COUNT = """
import sys
from packing import PackingError
from packing.models import checkpoints
try:
    print(checkpoints.parameter_count(checkpoints.load_config(sys.argv[1])))
except PackingError as error:
    print(error.message.cause)
"""
_COUNT_SECONDS = 60


@dataclass(frozen=True)
class Files:
    sizes: dict[str, int]
    fetch: Callable[[str, Path], Any]  # copies the file of that name into a folder


def is_wanted(name: str) -> bool:
    return name in _JSON_BYTES or bool(_WEIGHTS.fullmatch(name))


def make_safe_copy(files: Files, folder: Path, hosting: Hosting, base: Callable[[str, Path], str] | None) -> None:
    """Fill `folder`, or raise. `base` admits an adapter's base model; without it, adapters are refused."""
    folder.mkdir(exist_ok=True)
    adapter = _ADAPTER in files.sizes and "config.json" not in files.sizes
    weights = [name for name in files.sizes if _WEIGHTS.fullmatch(name) and name.startswith("adapter") == adapter]
    if not weights or not ("config.json" in files.sizes or (adapter and base)):
        raise PackingError(
            "A checkpoint needs config.json and model.safetensors, or adapter_config.json and "
            "adapter_model.safetensors. Pickled weights (.bin, .pt) can run code, so they are not loaded here."
        )
    if (size := sum(files.sizes[name] for name in weights)) > hosting.checkpoint_bytes:
        raise _too_large(
            f"Its weights take {size // MB:,} MB, and the limit here is {hosting.checkpoint_bytes // MB:,}"
        )

    def read(name: str) -> dict[str, Any]:
        if name not in files.sizes:
            return {}
        if files.sizes[name] > _JSON_BYTES[name]:
            raise PackingError(f"Its {name} is over {_JSON_BYTES[name] // MB} MB, which no real one is.")
        files.fetch(name, folder)
        found = json.loads((folder / name).read_bytes())
        (folder / name).unlink()
        if not isinstance(found, dict):
            raise PackingError(f"Its {name} does not hold a JSON object. Save the checkpoint again.")
        return found

    def write(name: str, content: Any) -> None:
        (folder / name).write_text(json.dumps(content))

    if adapter and base:
        given = read(_ADAPTER)
        lora = _plain_lora(given)
        write(
            _ADAPTER,
            lora | {"base_model_name_or_path": base(str(given.get("base_model_name_or_path")), folder / "base")},
        )
    else:
        config = _plain_config(read("config.json"))
        if config.get("model_type") not in CONFIG_MAPPING:
            raise PackingError(
                "Its model_type is not in transformers, and its own code is never run here. "
                "Run `packing check` on your machine."
            )
        write("config.json", config)
        if hosting.public:
            _require_small(folder, hosting)
        if index := read(_INDEX).get("weight_map"):
            if not set(index.values()) <= set(weights):
                raise PackingError(f"Its {_INDEX} names a file that is missing, or is not safetensors.")
            write(_INDEX, {"metadata": {}, "weight_map": index})
        if tokenizer := read("tokenizer.json"):
            if _growth([tokenizer.get(stage) for stage in _STAGES]) > 64:
                raise PackingError("Its tokenizer.json can multiply a text's length many times, so it is not run here.")
            write("tokenizer_config.json", _plain_tokenizer(read("tokenizer_config.json"), tokenizer, config))
            write("tokenizer.json", {**tokenizer, "padding": None, "truncation": None})
    for name in weights:
        files.fetch(name, folder)


def _plain_config(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain_config(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("quantization_config"):
        raise PackingError(
            "It is quantised, which can load kernels from elsewhere. Run `packing check` on your machine."
        )
    for key, item in value.items():  # few parameters can still ask for huge activations
        if isinstance(item, int) and any(re.search(name, key) and item > most for name, most in _LARGEST.items()):
            raise _too_large(f"Its {key} is {item:,}")
    return {key: _plain_config(item) for key, item in value.items() if not _STEERS_LOADING.search(key)}


def _plain_lora(given: dict[str, Any]) -> dict[str, Any]:
    unusual = [key for key, value in given.items() if value and key not in _LORA | _LORA_IGNORED]
    for key in ("target_modules", "modules_to_save"):  # anything else is run as a regular expression
        names = given.get(key) or []
        if not isinstance(names, list) or not all(re.fullmatch(r"[\w.]+", str(name)) for name in names):
            unusual.append(key)
    if given.get("peft_type") != "LORA":
        unusual.append("peft_type")
    if given.get("r") not in range(1, 513):
        unusual.append("r")
    if unusual:
        raise PackingError(
            f"Only plain LoRA adapters are loaded here, and this one's {unusual[0]} is unusual. "
            "Run `packing check` on your machine."
        )
    return {key: given[key] for key in _LORA & given.keys()} | {"peft_type": "LORA", "task_type": "CAUSAL_LM"}


def _growth(steps: Any) -> int:
    """Roughly how many times longer a tokenizer's steps can make a text."""
    if isinstance(steps, list):
        return math.prod(map(_growth, steps))
    if not isinstance(steps, dict):
        return 1
    inserted = sum(len(str(steps.get(key) or "")) for key in ("content", "prepend", "precompiled_charsmap"))
    template = len(steps.get("single") or ())
    doubles = steps.get("type") in ("ByteLevel", "NFD", "NFKD", "NFKC", "BertNormalizer")
    return max(1, inserted, template, 2 * doubles) * _growth([*steps.values()])


def _plain_tokenizer(given: dict[str, Any], tokenizer: dict[str, Any], config: dict[str, Any]) -> dict[str, str]:
    plain = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name in ("bos_token", "eos_token"):
        by_id = (added for added in tokenizer.get("added_tokens", ()) if added["id"] == config.get(f"{name}_id"))
        token = given.get(name) or next(by_id, None)
        if token:
            plain[name] = str(token["content"] if isinstance(token, dict) else token)
    return plain


def _require_small(folder: Path, hosting: Hosting) -> None:
    environment = {name: value for name, value in os.environ.items() if "TOKEN" not in name}
    environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(packing.__file__).parents[1])}
    limit = LIMIT_MEMORY if hosting.public or can_limit_memory() else ""  # the owner's own upload may do without
    command = [sys.executable, "-c", limit + _COUNT, str(folder)]
    try:
        answer = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_COUNT_SECONDS).stdout
    except subprocess.TimeoutExpired:
        answer = ""
    answer = answer.strip().rpartition("\n")[2]
    if not answer.isdecimal():
        raise PackingError(
            answer or "No model of a sensible size can be built from its config.json. Check the sizes in it."
        )
    if int(answer) > hosting.parameters:
        raise _too_large(
            f"It has {int(answer) / 1e9:.1f}B parameters, and the limit here is {hosting.parameters / 1e9}B"
        )


def _too_large(fact: str) -> PackingError:
    return PackingError(f"This checkpoint is too large. {fact}. Try a smaller model of its family, or `packing check`.")
