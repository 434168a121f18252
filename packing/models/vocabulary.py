"""Which token ids mean something special to a model, and others to put in a token's place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .anatomy import config_of, vocabulary_size


class Vocabulary:
    def __init__(self, model: Any, tokenizer: Any = None, eos: int | None = None) -> None:
        self.size = vocabulary_size(model)
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        self.chat_template = str(getattr(tokenizer, "chat_template", None) or "")
        self._tokenizer = tokenizer if hasattr(tokenizer, "decode") else None
        config = config_of(model)
        sources = (tokenizer, config.get_text_config(), getattr(model, "generation_config", None))
        ends, pads, starts = (self._named(f"{name}_token_id", *sources) for name in ("eos", "pad", "bos"))

        self.ends = list(dict.fromkeys(ends if eos is None else [eos, *ends]))
        self.eos = next(iter(self.ends), None)
        self.pad = next((token for token in pads if token != self.eos), None)
        self.bos = next((token for token in starts if token != self.pad), None)
        names = [name for name in vars(config) | vars(sources[1]) if name.endswith(("token_id", "token_index"))]
        others = [token for name in names for token in self._named(name, config, sources[1])]  # such as an image's slot
        self._special = [*self.ends, *pads, *starts, *others]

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
        values = [getattr(source, name, None) for source in sources]
        tokens = [token for value in values for token in (value if isinstance(value, list) else [value])]
        return [token for token in tokens if isinstance(token, int) and 0 <= token < self.size]
