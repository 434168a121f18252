"""The device and the model that the checks run on. Nothing is downloaded unless a model is named."""

import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from ..models.checkpoints import load_config, load_model
from ..models.devices import device_name, dtype_name, is_accelerator, pick_device, pick_dtype
from ..version import __version__

_AS_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49_152}
_AS_SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Setup:
    device: torch.device
    checkpoint: str  # a Hub id or a folder
    model_name: str

    @property
    def is_rehearsal(self) -> bool:
        return not is_accelerator(self.device)

    def load(self, dtype: str = "auto") -> Any:
        return load_model(self.checkpoint, device=str(self.device), dtype=dtype)

    def describe(self) -> dict[str, Any]:
        return {
            "device": device_name(self.device),
            "rehearsal": self.is_rehearsal,
            "dtype": dtype_name(pick_dtype("auto", self.device)),
            "model": self.model_name,
            "system": platform.platform(terse=True),
            "python": platform.python_version(),
            "packing": __version__,
            "torch": str(torch.__version__),
            "transformers": version("transformers"),
        }

    @classmethod
    @contextmanager
    def of(cls, device_name: str, model: str | None, texts: list[str]) -> Iterator["Setup"]:
        """Without a model, it makes a random one with a tokenizer for `texts`."""
        device = pick_device(device_name)
        if model is not None:
            load_config(model)  # a wrong name is one error now, and not a failure of every check
            yield cls(device, model, model)
            return
        sizes, name = (_AS_SMOLLM2, "of SmolLM2-135M's shape") if is_accelerator(device) else (_TINY, "that is tiny")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save_random_checkpoint(folder, texts, sizes)
            yield cls(device, folder, f"A random Llama {name}")


def save_random_checkpoint(folder: str, texts: list[str], sizes: dict[str, int] = _TINY) -> None:
    """With a tokenizer that is trained on `texts`."""
    transformers.logging.disable_progress_bar()
    tokens = ByteLevelBPETokenizer()
    tokens.train_from_iterator(texts, _TINY["vocab_size"], 1, show_progress=False, special_tokens=["<eos>"])
    tokens.save(file := f"{folder}/tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<eos>").save_pretrained(folder)
    shared = {"max_position_embeddings": 8192, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **shared)).save_pretrained(folder)
