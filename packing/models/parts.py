"""Finding the parts of a model: the transformers model inside a wrapper, and its body."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import PackingError


def transformers_model(model: Any) -> Any:
    """The first language model in `model`, which may be a wrapper."""
    return language_models(model)[0]


def language_models(model: Any) -> list[Any]:
    """The outermost transformers models in `model` that can be packed. There is at least one."""
    found = outermost_text_models(model) if isinstance(model, nn.Module) else []
    if not found:
        raise PackingError(f"Expected a transformers model or a wrapper around one; got {type(model).__name__}.")
    packable = [inner for inner in found if not inner.config.is_encoder_decoder]
    if not packable:
        name = type(found[0]).__name__
        raise PackingError(f"{name} is an encoder-decoder, which cannot be packed. Use padded batches.")
    return packable


def outermost_text_models(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel) and _reads_tokens(module):
        return [module]
    return list(dict.fromkeys(inner for child in module.children() for inner in outermost_text_models(child)))


def _reads_tokens(model: Any) -> bool:
    """False for a vision tower, and for a mere holder of other models."""
    try:
        return model.get_input_embeddings() is not None and hasattr(model.config.get_text_config(), "vocab_size")
    except NotImplementedError:
        return False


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
