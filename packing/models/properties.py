"""Facts about a model that experiments on it need."""

from typing import Any

import numpy as np
import torch


def ordinary_tokens(model: Any) -> np.ndarray:
    """Token ids that mean nothing special to the model: not padding, EOS, an image slot or the like."""
    special: list[int] = []
    for config in (model.config, model.config.get_text_config()):
        for name, value in vars(config).items():
            if name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
                special += value if isinstance(value, list) else [value]
    size = model.config.get_text_config().vocab_size
    return np.setdiff1d(np.arange(size // 8, size - size // 8), special)  # reserved ids sit at both ends


def input_device(model: Any) -> torch.device:
    device = next(getattr(model, "get_input_embeddings", lambda: model)().parameters()).device
    return torch.device("cpu") if device.type == "meta" else device  # offloaded weights are on "meta"


def has_experts(model: Any) -> bool:
    return any("expert" in name for name, _ in model.named_parameters())


def context_length(config: Any) -> int | None:
    text = config.get_text_config()
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
