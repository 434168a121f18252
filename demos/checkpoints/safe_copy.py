"""Making a copy of one part of a stranger's checkpoint that is safe to load: its tokenizer, config or weights.

`trust_remote_code=False` is not enough: a config can name a pickle, a kernel to download or another file to read.
So a copy holds only safetensors, vocabularies, a chat template, and JSON files that are written anew here.
The model's size is known before its weights are fetched. A tokenizer's copy is only ever run by `confining`.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from packing.lab import ModelFiles, PackingError

from ..server.confining import Limits, confined
from ..server.hosting import MB, Hosting

_CONFIG, _INDEX, _ADAPTER = "config.json", "model.safetensors.index.json", "adapter_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATE = "chat_template.jinja"
_MOST_BYTES = dict.fromkeys((_CONFIG, _ADAPTER, _TEMPLATE), MB) | dict.fromkeys((_INDEX, *_TOKENIZER_SETTINGS), 4 * MB)
_MOST_BYTES |= dict.fromkeys(_VOCABULARIES, 64 * MB)
_WEIGHTS = re.compile(r"(adapter_)?model(-[\w-]+|\.safetensors-[\w-]+)?\.safetensors", re.ASCII)
_PICKLE = re.compile(r"(adapter_model|pytorch_model[\w-]*)\.bin|[\w.-]+\.pth?", re.ASCII)
_STEERS_LOADING = re.compile(
    r"^_|implementation|auto_map|transformers_weights|_files?$|custom_|(fusion|kernel|distributed)_config|_plan$|tokenizer_class"
)
_NAMES_TOKENS = re.compile(r"\w+_tokens?|added_tokens_decoder|chat_template")
_A_TOKENIZER = re.compile(r"\w*Tokenizer(Fast|sBackend)?")
_LARGEST = {r"heads?$": 256, r"(vocab|hidden|intermediate|state|chunk)_size|_dim$|^n_(embd|inner)$": 300_000}
_LORA = {"r", "lora_alpha", "use_rslora", "use_dora", "fan_in_fan_out", "bias", "target_modules", "modules_to_save"}
_LORA_IGNORED = {"peft_type", "peft_version", "task_type", "inference_mode", "init_lora_weights", "lora_dropout"}
_LORA_IGNORED |= {"base_model_name_or_path", "revision", "auto_mapping", "megatron_core", "qalora_group_size"}
_ELSEWHERE = "Run `packing check` on your machine."

Base = Callable[[str, Path], str]  # admits an adapter's base model into a folder, and returns what to call it


@dataclass(frozen=True)
class Files:
    sizes: dict[str, int]
    fetch: Callable[[str, Path], Any]  # copies the file of that name into a folder

    @property
    def is_adapter(self) -> bool:
        return _CONFIG not in self.sizes and any(name.startswith("adapter_") for name in self.sizes)

    @property
    def has_vocabulary(self) -> bool:
        return any(name in self.sizes for name in _VOCABULARIES[:3])

    def copy(self, name: str, folder: Path) -> None:
        if self.sizes[name] > _MOST_BYTES[name]:
            raise PackingError(f"Its {name} is over {_MOST_BYTES[name] // MB} MB, which no real one is.")
        self.fetch(name, folder)

    def read(self, name: str, folder: Path) -> dict[str, Any]:
        """A JSON file. It is empty if there is none."""
        if name not in self.sizes:
            return {}
        self.copy(name, folder)
        found = json.loads((folder / name).read_bytes())
        (folder / name).unlink()
        if not isinstance(found, dict):
            raise PackingError(f"Its {name} does not hold a JSON object. Save the checkpoint again.")
        return found

    def weights(self, hosting: Hosting) -> list[str]:
        """Their files' names, if they may be loaded here."""
        names = [
            name for name in self.sizes if _WEIGHTS.fullmatch(name) and name.startswith("adapter") == self.is_adapter
        ]
        if not names:
            wanted = "adapter_model.safetensors" if self.is_adapter else "model.safetensors"
            pickles = [name for name in self.sizes if _PICKLE.fullmatch(name)]
            why = f" {pickles[0]} is a pickle, which can run code, so it is not loaded here." if pickles else ""
            raise PackingError(f"It has no {wanted}.{why}")
        if (size := sum(self.sizes[name] for name in names)) > hosting.checkpoint_bytes:
            limit = hosting.checkpoint_bytes // MB
            raise PackingError(f"Its weights are too large: {size // MB:,} MB, where the limit here is {limit:,}.")
        return names


def is_wanted(name: str) -> bool:
    return name in _MOST_BYTES or bool(_WEIGHTS.fullmatch(name) or _PICKLE.fullmatch(name))


def make_safe_copy(files: Files, part: str, folder: Path, hosting: Hosting, base: Base | None) -> None:
    """Fill `folder`, or raise. Without `base`, adapters are refused."""
    folder.mkdir(exist_ok=True)
    weights = files.weights(hosting) if part == "weights" else []
    if part == "tokenizer":
        _copy_tokenizer(files, folder)
    if files.is_adapter and not (part == "tokenizer" and files.has_vocabulary):
        _copy_adapter(files, folder, base, with_weights=bool(weights))
    elif part != "tokenizer":
        _copy_config(files, folder, hosting, weights)
    for name in weights:
        files.fetch(name, folder)


def require_small(parameters: int, hosting: Hosting) -> None:
    if parameters > hosting.parameters:
        limit = hosting.parameters / 1e9
        raise PackingError(f"It is too large: {parameters / 1e9:.1f}B parameters, where the limit here is {limit}B.")


def _write(folder: Path, name: str, content: Any) -> None:
    (folder / name).write_text(json.dumps(content))


def _copy_tokenizer(files: Files, folder: Path) -> None:
    if not files.has_vocabulary and not files.is_adapter:
        raise PackingError(
            "It has no tokenizer.json. Add that, with tokenizer_config.json and any chat_template.jinja."
        )
    for name in {*_VOCABULARIES, _TEMPLATE} & files.sizes.keys():
        files.copy(name, folder)
    if not files.has_vocabulary:  # an adapter may bring only a template
        return
    for name in {*_TOKENIZER_SETTINGS} & files.sizes.keys():
        _write(folder, name, _plain_tokenizer(files.read(name, folder)))
    config = files.read(_CONFIG, folder)
    if config.get("model_type") in CONFIG_MAPPING:  # transformers chooses the tokenizer's class by it
        _write(folder, _CONFIG, {name: str(config.get(name, "5.0")) for name in ("model_type", "transformers_version")})
    elif _TOKENIZER_SETTINGS[0] not in files.sizes:
        raise PackingError("It has no tokenizer_config.json, which names its EOS token. Add that file.")


def _plain_tokenizer(given: dict[str, Any]) -> dict[str, Any]:
    """Its switches and its tokens. Any other text may name a file."""
    plain = {key: value for key, value in given.items() if isinstance(value, int) or _NAMES_TOKENS.fullmatch(key)}
    plain = {key: value for key, value in plain.items() if not _STEERS_LOADING.search(key) and "remote" not in key}
    kind = str(given.get("tokenizer_class"))
    return plain | ({"tokenizer_class": kind} if _A_TOKENIZER.fullmatch(kind) else {})


def _copy_adapter(files: Files, folder: Path, base: Base | None, with_weights: bool) -> None:
    if base is None:
        raise PackingError("An adapter's base model must not be another adapter.")
    if _ADAPTER not in files.sizes:
        raise PackingError(f"These are an adapter's weights, without its {_ADAPTER}. Add that file.")
    given = files.read(_ADAPTER, folder)
    lora = _plain_lora(given) if with_weights else {}
    name = given.get("base_model_name_or_path")
    _write(folder, _ADAPTER, lora | {"base_model_name_or_path": name and base(str(name), folder / "base")})


def _copy_config(files: Files, folder: Path, hosting: Hosting, weights: list[str]) -> None:
    if _CONFIG not in files.sizes:
        raise PackingError(f"It has no {_CONFIG}. Upload that under “Your model” to have its architecture checked.")
    config = _plain_config(files.read(_CONFIG, folder), bool(weights))
    if config.get("model_type") not in CONFIG_MAPPING:
        raise PackingError(f"Its model_type is not in transformers, and its own code is never run here. {_ELSEWHERE}")
    _write(folder, _CONFIG, config)
    if weights and hosting.public:
        require_small(confined("Its config", ModelFiles(str(folder)).architecture, Limits()).parameters, hosting)
    if index := weights and files.read(_INDEX, folder).get("weight_map"):
        if not set(index.values()) <= set(weights):
            raise PackingError(f"Its {_INDEX} names a file that is missing, or is not safetensors.")
        _write(folder, _INDEX, {"metadata": {}, "weight_map": index})


def _plain_config(value: Any, with_weights: bool) -> Any:
    if isinstance(value, list):
        return [_plain_config(item, with_weights) for item in value]
    if not isinstance(value, dict):
        return value
    if value.pop("quantization_config", None) and with_weights:
        raise PackingError(f"It is quantised, which can load kernels from elsewhere. {_ELSEWHERE}")
    for key, item in value.items():  # few parameters can still ask for huge activations
        if isinstance(item, int) and any(re.search(name, key) and item > most for name, most in _LARGEST.items()):
            raise PackingError(f"Its {key} is {item:,}, which is too large. {_ELSEWHERE}")
    return {key: _plain_config(item, with_weights) for key, item in value.items() if not _STEERS_LOADING.search(key)}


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
        raise PackingError(f"Only plain LoRA adapters are loaded here, and its {unusual[0]} is unusual. {_ELSEWHERE}")
    return {key: given[key] for key in _LORA & given.keys()} | {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
