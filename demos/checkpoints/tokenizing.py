"""Running a model's tokenizer: in this process for the owner's, and in a confined one for any that was copied."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from packing.lab import ModelFiles, PackingError, Tokenised, TokenTable

from ..server.confining import Limits, confined
from ..server.forgetting import forgettable
from ..server.hosting import MB, Hosting
from ..state.settings import Settings
from . import admitting
from .checkpoint import Checkpoint, chosen, named

T = TypeVar("T")
PLAIN_CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
_LIMITS = Limits()
_GROWTH = 256  # bytes of ids and labels for each character. One example for each turn repeats a conversation.


@forgettable(8)
def table_of(checkpoint: Checkpoint) -> TokenTable:
    return _with_tokenizer(checkpoint, TokenTable.of, _LIMITS)


def tokenise(checkpoint: Checkpoint, examples: Sequence[Any], characters: int, options: dict[str, Any]) -> Tokenised:
    output = min(4 * MB + _GROWTH * characters, 16 * checkpoint.hosting.data_bytes)
    limits = Limits(_LIMITS.seconds + 4 * characters / MB, _LIMITS.memory + 2 * output, output)
    return _with_tokenizer(checkpoint, partial(Tokenised.of, examples, **options), limits)


def saved_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """What `save_pretrained` writes of it, with the plain template if it has none."""
    return {"chat_template.jinja": PLAIN_CHAT.encode()} | _with_tokenizer(checkpoint, ModelFiles.saved, _LIMITS)


def require_one_model(settings: Settings, hosting: Hosting) -> None:
    """Beside uploaded files, a name says where the weights are. If its own tokenizer can be had, it must be theirs."""
    if not (settings.model_files and settings.model.strip()):
        return
    try:
        both = [table_of(each).pieces for each in (chosen(settings, hosting), named(settings.model, hosting))]
    except PackingError:  # as for a gated model
        return
    if any(uploaded != own for uploaded, own in zip(*both, strict=False)):
        raise PackingError(
            f"The uploaded tokenizer is not that of {settings.model:.100}, whose weights would get wrong tokens. "
            "Remove the files to use that model, or clear the name."
        )


def _with_tokenizer(checkpoint: Checkpoint, function: Callable[[Any], T], limits: Limits) -> T:
    if checkpoint.is_tiny:
        raise PackingError("A tiny random model has no tokenizer, so it cannot read examples. Choose another model.")
    if not checkpoint.is_copy:
        return function(_owners_tokenizer(checkpoint))
    with admitting.on_disk(copy := checkpoint.only("tokenizer")):
        limits = replace(limits, hides_tokens=checkpoint.hosting.public)
        return confined(
            "Its tokenizer or chat template", partial(ModelFiles(copy.source).with_tokenizer, function), limits
        )


@forgettable(8)
def _owners_tokenizer(checkpoint: Checkpoint) -> Any:
    return ModelFiles(checkpoint.source).tokenizer()
