"""Loading models, PEFT adapters and tokenizers, with failures that name their cause."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch
import transformers
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError
from torch import Tensor

from ..core.errors import Message, PackingError, Remedy, brief, causes_of, count
from . import internals
from .devices import free_memory, is_out_of_memory, pick_device, pick_dtype

_HALF_PRECISION = Remedy("dtype", "bfloat16", "To halve its size")
_MARKS_OF_A_FOLDER = ("config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json")
_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<path>[^?#]*).*", re.IGNORECASE)
_HUB_PATH = re.compile(
    r"(?P<id>(?:[\w.-]+/)??[\w.-]+)"
    r"(?:/(?P<view>tree|blob|resolve|commit)/(?P<revision>[^/]+)(?:/(?P<inside>.*))?|/(?:discussions|commits)\b.*)?"
)


def load_tokenizer(source: str, *, trust_remote_code: bool = False) -> Any:
    source, where = _resolved(source)
    with explained(source):
        base = _adapter_base(source, where)
        if base and not _file_of(source, "tokenizer_config.json", where):
            with _as_the_base_model():
                tokenizer = load_tokenizer(base, trust_remote_code=trust_remote_code)
            if template := _file_of(source, "chat_template.jinja", where):
                tokenizer.chat_template = Path(template).read_text("utf-8")
            return tokenizer
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code, **where)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # transformers makes an empty one from a config
        raise PackingError(
            f"{source} has no tokenizer files. Add tokenizer.json to its files.",
            Remedy("tokenizer", when="To use another tokenizer"),
        )
    return tokenizer


def load_config(source: str, *, trust_remote_code: bool = False) -> Any:
    """For an adapter, that of its base model."""
    source, where = _resolved(source)
    if base := _adapter_base(source, where):
        with _as_the_base_model():
            return load_config(base, trust_remote_code=trust_remote_code)
    return _load_config(source, where, trust_remote_code)


def _load_config(source: str, where: dict[str, str], trust_remote_code: bool) -> Any:
    with explained(source):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code, **where)
    remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_causal = remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or is_encoder or not is_causal:
        raise PackingError(
            f"{source} is a {config.model_type} model, which is not a causal language model. "
            "Only decoders that predict the next token can be packed and checked."
        )
    return config


def load_model(
    source: str,
    *,
    device: str = "auto",
    dtype: str = "auto",
    attention: str | None = None,
    trust_remote_code: bool = False,
    random_weights: bool = False,
) -> Any:
    """A Hub id or URL, a folder or a PEFT adapter -> a model in eval mode."""
    source, where = _resolved(source)
    place = pick_device(device)
    options = {"dtype": pick_dtype(dtype, place), "trust_remote_code": trust_remote_code}
    if base := _adapter_base(source, where):
        with _as_the_base_model():
            model = load_model(
                base, device=device, dtype=dtype, attention=attention, trust_remote_code=trust_remote_code
            )
        with explained(source):
            return load_adapter(model, source, **where)
    config = _load_config(source, where, trust_remote_code)
    # Always stated, even as None: otherwise config.json could name a kernel for transformers to download and run.
    internals.set_attention_implementation(config, attention)
    with explained(source):
        _require_memory(source, parameter_count(config, trust_remote_code), options["dtype"], place, config)
        if random_weights:
            with place:
                return transformers.AutoModelForCausalLM.from_config(config, **options).eval()
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            source, config=config, attn_implementation=attention, output_loading_info=True, **options, **where
        )
        if missing := sorted(loading["missing_keys"]):
            raise PackingError(
                f"{source} lacks {len(missing)} of the weights of a causal language model, such as {missing[0]}. "
                "It is incomplete, or was saved without its language-model head."
            )
        return model.to(place).eval()


def is_adapter(source: str) -> bool:
    return _adapter_base(*_resolved(source)) is not None


def parameter_count(config: Any, trust_remote_code: bool = False) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))


def _require_memory(source: str, parameters: int, dtype: Any, device: torch.device, config: Any) -> None:
    free = free_memory(device)
    needed = parameters * (0.5 if getattr(config, "quantization_config", None) else dtype.itemsize)
    if needed > free:
        fits_in_half = dtype.itemsize > 2 and needed / 2 < free
        raise PackingError(
            f"{source} is too large: its {parameters / 1e9:.1f}B parameters need {math.ceil(needed / 2**30):,} GB, "
            f"and {device} has {free / 2**30:.0f} GB free. Choose a smaller model of its family.",
            *([_HALF_PRECISION] if fits_in_half else []),
        )


def parse_hub_url(source: str) -> tuple[str, dict[str, str]]:
    """The model's id, and any `revision` and `subfolder` that the URL names. Other text comes back as it is.

    >>> parse_hub_url("https://hf.co/owner/name/blob/main/config.json?library=transformers")
    ('owner/name', {})
    >>> parse_hub_url("hf.co/owner/name/tree/step1000/final")
    ('owner/name', {'revision': 'step1000', 'subfolder': 'final'})
    """
    url = _HUB_URL.fullmatch(source)
    if not url:
        return source, {}
    path = _HUB_PATH.fullmatch(url["path"].strip("/"))
    if not path or path["id"].split("/")[0] in ("datasets", "spaces", "collections", "models"):
        raise PackingError(f"{source} is not the page of a model. Paste the address of the model's own page.")
    where = {}
    if path["revision"] not in (None, "main"):
        where["revision"] = unquote(path["revision"])
    inside = unquote(path["inside"] or "")
    if folder := inside if path["view"] == "tree" else inside.rpartition("/")[0]:
        where["subfolder"] = folder
    return path["id"], where


def as_typed(source: str) -> str:
    """Without the quotes that "Copy as path" puts around it, and with ~ spelled out."""
    return os.path.expanduser(str(source).strip().strip("\"'“”"))


def _resolved(source: str) -> tuple[str, dict[str, str]]:
    source, where = parse_hub_url(as_typed(source))
    if "://" in source:
        raise PackingError(f"{source} is not on the Hub. Download the checkpoint, and give its folder.")
    if not source:
        raise PackingError("Name a checkpoint: an id on the Hub, such as distilbert/distilgpt2, or a folder.")
    if os.path.isdir(source):
        if not any(Path(source, name).exists() for name in _MARKS_OF_A_FOLDER):
            missing = "adapter_config.json" if any(Path(source).glob("adapter_model.*")) else "config.json"
            raise PackingError(f"The folder {source} has no {missing}. Give the folder that save_pretrained wrote.")
    elif os.path.isfile(source) and not source.endswith(".json"):
        raise PackingError(f"{source} is a single file. Give the folder that holds it and its config.json.")
    elif not os.path.exists(source) and (source.startswith((".", "/")) or source.count("/") > 1):
        raise PackingError(f"The folder {source} does not exist. Check the path.")
    return source, where


def _file_of(source: str, name: str, where: dict[str, str]) -> str | None:
    """The local path of one of the checkpoint's files, or None if it has no such file."""
    try:
        return transformers.utils.cached_file(source, name, **where)
    except OSError:
        return None


def _adapter_base(source: str, where: dict[str, str]) -> str | None:
    with explained(source):
        path = None if os.path.isfile(source) else _file_of(source, "adapter_config.json", where)
        base = path and json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    if path and not base:
        raise PackingError(f"The adapter {source} does not name its base model. Set base_model_name_or_path in it.")
    return base


@contextmanager
def _as_the_base_model() -> Iterator[None]:
    try:
        yield
    except PackingError as error:
        where = "This adapter's base model, the base_model_name_or_path in its adapter_config.json, cannot be loaded"
        error.args = (error.message.at(where),)
        raise


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Turn whatever loading raises into its cause and a fix."""
    try:
        yield
    except PackingError:
        raise
    except Exception as error:  # transformers wraps the real cause in OSError, ValueError or RuntimeError
        raise PackingError(_diagnose(source, error)) from error


def _diagnose(source: str, error: BaseException) -> str:
    chain = causes_of(error)
    text = " ".join(map(str, chain)).lower()

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    if caused_by(hub_errors.GatedRepoError):
        return f"{source} is gated. Accept its terms on the Hub, and log in with `hf auth login`."
    if caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        return (
            f"{source} was not found: it is no folder here, and no public model on the Hub. Check the name, or log in."
        )
    if "trust_remote_code" in text:
        return Message(f"{source} needs to run code of its own.", Remedy("trust_remote_code", True, "If you trust it"))
    if caused_by(SafetensorError, EOFError) or "failed reading zip" in text:
        return f"The weights of {source} are truncated or damaged. Download or copy them again."
    if caused_by(json.JSONDecodeError):
        return f"A JSON file of {source} is truncated or damaged. Download or copy it again."
    if any(map(is_out_of_memory, chain)):
        return Message(f"{source} is too large for the free memory. Choose a smaller model.", _HALF_PRECISION)
    if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError, ConnectionError) or "connect" in text:
        return (
            f"{source} could not be downloaded: it was not found, or the Hub cannot be reached. "
            "Check the name and the network, or give a local folder."
        )
    if caused_by(FileNotFoundError) or "no file named" in text or "does not appear to have" in text:
        return f"A file of {source} is missing ({brief(error)}). Download or copy the whole checkpoint."
    return f"{source} could not be loaded ({brief(error)})."


# PEFT only warns about adapter weights that it cannot place, and then runs the bare base model. Here that is an error.


# PEFT saves resized embeddings and heads a second time, under names that it never reads.
_SECOND_COPIES = (".modules_to_save.", ".lm_head.token_adapter.")
_REMEDY = "Use the adapter_config.json that was saved with these weights, and the base model they were trained on."


def load_adapter(model: Any, source: str, **where: str) -> Any:
    """`where` may hold the Hub's `revision` and `subfolder`."""
    import peft

    vocabulary = _saved_vocabulary(model, peft.load_peft_weights(source, device="cpu", **where))
    if vocabulary not in (None, model.get_input_embeddings().weight.shape[0]):
        model.resize_token_embeddings(vocabulary, mean_resizing=False)  # the adapter brings the new rows

    mismatch = f"The adapter weights of {source} do not match its adapter_config.json"
    try:
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.PeftModel.from_pretrained(model, source, is_trainable=True, **where)
            # Only this second call tells which weights found no place.
            result = adapted.load_adapter(source, adapted.active_adapter, is_trainable=True, **where)
    except (KeyError, RuntimeError, ValueError) as error:
        if isinstance(error, KeyError) or "size mismatch" in str(error) or "not found in the base" in str(error):
            raise PackingError(f"{mismatch} ({brief(error)}). {_REMEDY}") from error
        raise
    if missing := result.missing_keys:
        raise PackingError(f"{mismatch}: it lacks {count(len(missing), 'weight')}, such as {missing[0]}. {_REMEDY}")
    if spare := [key for key in result.unexpected_keys if not any(name in key for name in _SECOND_COPIES)]:
        raise PackingError(f"{mismatch}: {spare[0]} fits nowhere ({count(len(spare), 'such weight')}). {_REMEDY}")
    return adapted.eval()


def _saved_vocabulary(model: Any, weights: Mapping[str, Tensor]) -> int | None:
    """The number of rows of the embeddings or the head that the adapter holds, if it holds either."""
    width = model.get_input_embeddings().weight.shape[1]
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in layers]
    wrappers = ("", ".base_layer", ".token_adapter.base_layer")
    endings = tuple(f".{name}{wrapper}.weight" for name in names for wrapper in wrappers)
    for key, weight in weights.items():
        if key.endswith(endings) and weight.shape[1:] == (width,):
            return len(weight)
    return None
