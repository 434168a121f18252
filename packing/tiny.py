"""A short name for `packing.models.tiny`, for scripts that reproduce a fault."""

from .models.tiny import decoder_architectures, small_llama, tiny_config, tiny_model

__all__ = ["decoder_architectures", "small_llama", "tiny_config", "tiny_model"]
