"""Finding the parts of a model: the transformers model inside a wrapper, and its body."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import PackingError


def transformers_model(model: Any) -> Any:
    """The outermost transformers model in `model`, which may be a wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise PackingError(f"Expected a transformers model or a wrapper around one; got {type(model).__name__}.")
    if inner.config.is_encoder_decoder:
        raise PackingError(f"{type(inner).__name__} is an encoder-decoder, which cannot be packed. Use padded batches.")
    return inner


def text_models(model: Any) -> list[nn.Module]:
    """`model` and the transformers models in it that hold the token embeddings, from the outside in."""
    embeddings = model.get_input_embeddings()
    return [
        module for module in model.modules() if isinstance(module, PreTrainedModel) and embeddings in module.modules()
    ]


def bodies(model: Any) -> list[nn.Module]:
    """The *body* is the model without its head. A vision-language model has two: its text decoder is the last."""
    head, candidates = model.get_output_embeddings(), text_models(model)
    return [module for module in candidates[1:] if head not in module.modules()] or candidates[-1:]
