"""Finding the parts of a model: the language model in a wrapper, and its embeddings, body, layers and head.

    wrapper (PEFT, DDP, a module of the user's)
      model (LlamaForCausalLM)
        body (LlamaModel): embeddings, layers, final norm
        head (lm_head)

The detector also takes a *plain* model: an `nn.Module` that is not from transformers, and has only some of these.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.errors import PackingError
from . import internals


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
    """The model without its head. A vision-language model has two such levels, and its text decoder is the last."""
    head, candidates = model.get_output_embeddings(), text_models(model)
    return [module for module in candidates[1:] if head not in module.modules()] or candidates[-1:]


def model_inside(given: Any) -> Any:
    """For the detector: the transformers or PEFT model in any wrapper, or else a plain model."""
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
    """The innermost of its `bodies`. A plain model is its own."""
    return model if is_plain(model) else bodies(model)[-1]


def layers_of(model: Any) -> list[nn.Module]:
    stacks = [module for module in body_of(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))


def vocabulary_size(model: Any) -> int:
    return embeddings_of(model).num_embeddings if is_plain(model) else model.config.get_text_config().vocab_size


def context_of(model: Any) -> int | None:
    """The most tokens that it takes. In a plain model, any table besides the tokens' may hold positions."""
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


def special_tokens(model: Any) -> list[int]:
    """The ids that its config names: padding, EOS, an image's placeholder and the like."""
    config = config_of(model)
    settings = [*vars(config).items(), *vars(config.get_text_config()).items()]
    return _ids(value for name, value in settings if name.endswith(("token_id", "token_index")))


def _ids(values: Iterable[Any]) -> list[int]:
    """Each value is an id, a list of ids, or None."""
    flat = [token for value in values for token in (value if isinstance(value, list) else [value])]
    return [token for token in flat if isinstance(token, int)]


def ordinary_tokens(model: Any) -> np.ndarray:
    """Token ids that mean nothing special to the model. Reserved ids lie at both ends of a vocabulary."""
    size = vocabulary_size(model)
    return np.setdiff1d(np.arange(size // 8, size - size // 8), special_tokens(model))


def has_experts(model: Any) -> bool:
    return any("expert" in name for name, _ in model.named_parameters())


def context_length(config: Any) -> int | None:
    text = config.get_text_config()
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)


class Vocabulary:
    """Which token ids are special to a model, and ordinary ones to make probes from."""

    def __init__(self, model: Any, tokenizer: Any = None, eos: int | None = None) -> None:
        self.size = vocabulary_size(model)
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        self.chat_template = str(getattr(tokenizer, "chat_template", None) or "")
        self._tokenizer = tokenizer if hasattr(tokenizer, "decode") else None
        sources = (tokenizer, config_of(model).get_text_config(), getattr(model, "generation_config", None))
        ends, pads, starts = (self._named(f"{name}_token_id", *sources) for name in ("eos", "pad", "bos"))

        self.ends = list(dict.fromkeys(ends if eos is None else [eos, *ends]))
        self.eos = next(iter(self.ends), None)
        self.pad = next((token for token in pads if token != self.eos), None)
        self.bos = next((token for token in starts if token != self.pad), None)
        self._special = [*self.ends, *pads, *starts, *special_tokens(model)]
        ordinary = np.setdiff1d(np.arange(self.size), self._special)
        self.edges: list[int] = np.unique(ordinary[[0, 1, -2, -1]]).tolist()  # the lowest ids and the highest
        shuffled = np.random.default_rng(0).permutation(ordinary[2:-2])
        self._replacements, self.pool = np.split(shuffled, [max(len(shuffled) // 5, 2)])

    def is_special(self, tokens: Any) -> NDArray[np.bool_]:
        return np.isin(tokens, self._special)

    def replace(self, tokens: NDArray) -> NDArray:
        """Another token for each ordinary one. Special tokens stay, since a call may find boundaries by them."""
        drawn = np.random.default_rng(1).choice(self._replacements[1:], len(tokens))
        drawn = np.where(drawn == tokens, self._replacements[0], drawn)
        return np.where(self.is_special(tokens), tokens, drawn)

    def text_of(self, token: int) -> str | None:
        return None if self._tokenizer is None else self._tokenizer.decode([token])

    def _named(self, name: str, *sources: Any) -> list[int]:
        return [token for token in _ids(getattr(source, name, None) for source in sources) if 0 <= token < self.size]
