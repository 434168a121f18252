"""Inputs that must not reach a GPU. An index out of range there ends the process, and the user's job with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..errors import PackingError
from ..segments import IGNORE
from .anatomy import config_of, embeddings_of, uses_flash_attention, vocabulary_size


def refuse_unsafe_inputs(model: Any, inputs: Mapping[str, Any], is_isolated: bool = False) -> None:
    _refuse_unknown_tokens(model, inputs)
    if not uses_flash_attention(model):
        return
    mask, tokens = inputs.get("attention_mask"), inputs.get("input_ids")
    isolate_takes_over = is_isolated and inputs.get("cu_seq_lens_q") is not None
    if torch.is_tensor(mask) and mask.ndim > 2 and not isolate_takes_over:
        raise PackingError("Flash attention cannot take a 4D mask, so this was not run. Use sdpa, or drop the mask.")
    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        if inputs.get(name) is not None and tokens is not None:
            offsets = np.asarray(torch.as_tensor(inputs[name]).cpu()).ravel()
            if offsets.min() < 0 or offsets.max() > tokens.numel() or (np.diff(offsets) < 0).any():
                raise PackingError(f"{name} points outside the batch, so flash attention was not run on it.")


def _refuse_unknown_tokens(model: Any, inputs: Mapping[str, Any]) -> None:
    size = max(getattr(embeddings_of(model), "num_embeddings", 0), vocabulary_size(model))
    # A model replaces its image tokens before it embeds them, so their ids may lie past the vocabulary.
    slots = [value for name, value in vars(config_of(model)).items() if name.endswith(("token_id", "token_index"))]
    for name in ("input_ids", "labels", "shift_labels"):
        values = inputs.get(name)
        if not torch.is_tensor(values) or values.is_floating_point():
            continue
        outside = set(values[(values < 0) | (values >= size)].tolist())
        outside -= {slot for slot in slots if isinstance(slot, int)} if name == "input_ids" else {IGNORE}
        if outside:
            raise PackingError(
                f"The batch's {name} hold {min(outside)}, and the model knows {size:,} tokens. "
                f"Use the model's own tokenizer, and {IGNORE} for labels without a loss."
            )
