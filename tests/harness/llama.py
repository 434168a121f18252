"""A model of the size that people train on one GPU."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig


def llama_1b(device: torch.device | str) -> Any:
    """A random Llama of 1.2B parameters in bf16, with the shape of Llama 3.2 1B."""
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
