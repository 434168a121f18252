"""Putting a saved PEFT adapter on its base model, whole or not at all.

PEFT only warns about weights that it cannot place, and what then runs is the bare base model.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import PackingError, brief, count

# PEFT saves resized embeddings and heads a second time, under names that it never reads.
_SECOND_COPIES = (".modules_to_save.", ".lm_head.token_adapter.")
_REMEDY = "Use the adapter_config.json that was saved with these weights, and the base model they were trained on."


def load_adapter(model: Any, source: str, **where: str) -> Any:
    """`where` may hold the Hub's `revision` and `subfolder`."""
    import peft

    vocabulary = _saved_vocabulary(model, peft.load_peft_weights(source, device="cpu", **where))
    if vocabulary not in (None, model.get_input_embeddings().weight.shape[0]):
        model.resize_token_embeddings(vocabulary, mean_resizing=False)  # the adapter brings the new rows

    mismatch = f"The adapter weights of {source} do not match its adapter_config.json"
    try:
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.PeftModel.from_pretrained(model, source, is_trainable=True, **where)
            # Only this second call tells which weights found no place.
            result = adapted.load_adapter(source, adapted.active_adapter, is_trainable=True, **where)
    except (KeyError, RuntimeError, ValueError) as error:
        if isinstance(error, KeyError) or "size mismatch" in str(error) or "not found in the base" in str(error):
            raise PackingError(f"{mismatch} ({brief(error)}). {_REMEDY}") from error
        raise
    if missing := result.missing_keys:
        raise PackingError(f"{mismatch}: it lacks {count(len(missing), 'weight')}, such as {missing[0]}. {_REMEDY}")
    if spare := [key for key in result.unexpected_keys if not any(name in key for name in _SECOND_COPIES)]:
        raise PackingError(f"{mismatch}: {spare[0]} fits nowhere ({count(len(spare), 'such weight')}). {_REMEDY}")
    return adapted.eval()


def _saved_vocabulary(model: Any, weights: Mapping[str, Tensor]) -> int | None:
    """The number of rows of the embeddings or the head that the adapter holds, if it holds either."""
    width = model.get_input_embeddings().weight.shape[1]
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in layers]
    wrappers = ("", ".base_layer", ".token_adapter.base_layer")
    endings = tuple(f".{name}{wrapper}.weight" for name in names for wrapper in wrappers)
    for key, weight in weights.items():
        if key.endswith(endings) and weight.shape[1:] == (width,):
            return len(weight)
    return None
