"""The parts of any model that reads tokens. A plain `nn.Module` has only some of them."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..errors import PackingError
from . import internals
from .parts import outermost_text_models
from .properties import context_length


def model_inside(given: Any) -> Any:
    """The model to judge: the transformers or PEFT model in any wrapper, or else a module that embeds tokens."""
    if not isinstance(given, nn.Module):
        raise PackingError(f"Expected a model, a torch.nn.Module; got {type(given).__name__}.")
    found = outermost_text_models(given)
    if not found and not _tables(given):
        raise PackingError(f"{type(given).__name__} has no nn.Embedding, so it reads no tokens and packs no examples.")
    if not found:
        return given
    if found[0].config.is_encoder_decoder:
        raise PackingError(f"{type(found[0]).__name__} is an encoder-decoder, which the detector cannot judge.")
    adapters = (module for module in given.modules() if hasattr(type(module), "get_base_model"))
    return next((module for module in adapters if found[0] in module.modules()), found[0])


def is_plain(model: Any) -> bool:
    """Whether it is not from transformers."""
    return not isinstance(getattr(model, "config", None), PreTrainedConfig)


def config_of(model: Any) -> Any:
    return PreTrainedConfig() if is_plain(model) else model.config


def embeddings_of(model: Any) -> Any:
    """A plain module may also have a table of positions. That of its tokens is as large as some layer's output."""
    if not is_plain(model):
        return model.get_input_embeddings()
    widths = {module.out_features for module in model.modules() if isinstance(module, nn.Linear)}
    return max(_tables(model), key=lambda table: table.num_embeddings in widths - {table.embedding_dim})


def head_of(model: Any) -> Any:
    """The layer that gives a logit for each token of the vocabulary, or None."""
    return None if is_plain(model) else model.get_output_embeddings()


def body_of(model: Any) -> nn.Module:
    """The innermost transformers model that holds the embeddings."""
    embeddings = embeddings_of(model)
    models = [module for module in model.modules() if "config" in vars(module) and module is not embeddings]
    return model if is_plain(model) else [module for module in models if embeddings in module.modules()][-1]


def layers_of(model: Any) -> list[nn.Module]:
    stacks = [module for module in body_of(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))


def vocabulary_size(model: Any) -> int:
    return embeddings_of(model).num_embeddings if is_plain(model) else model.config.get_text_config().vocab_size


def context_of(model: Any) -> int | None:
    """A plain module's other tables may hold positions, so no row may be longer than they are."""
    if not is_plain(model):
        return context_length(model.config)
    return min((table.num_embeddings for table in _tables(model) if table is not embeddings_of(model)), default=None)


def uses_flash_attention(model: Any) -> bool:
    return "flash" in str(internals.attention_implementation(config_of(model)))


def neftune_strength(model: Any) -> float | None:
    """Of a model that has NEFTune switched on."""
    return getattr(embeddings_of(model), "neftune_noise_alpha", None)


def _tables(model: nn.Module) -> list[nn.Embedding]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]
