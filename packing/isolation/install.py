"""`isolate` and `explain`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from ..errors import PackingError, count, require_choice
from ..models.properties import input_device
from .attention import register
from .kernels import KERNELS
from .patches import Entry, Isolation, PerSegment
from .probe import CannotRun, examine

Model = TypeVar("Model", bound=nn.Module)
_ATTRIBUTE = "_packing_isolation"


def isolate(model: Model, *, kernel: str = "auto") -> Model:
    """Make `model` treat each example of a packed row as if it were alone. In place; returns `model`.

    Only packed calls change. Padded batches, `generate`, `state_dict` and `save_pretrained` do not.
    A short experiment on the model decides how each layer is handled, and checks the result; a model
    that fails it is refused and left untouched. Calling again repeats the experiment.

    Args:
        model: a transformers language model, or a wrapper around one, such as PEFT's.
        kernel: "auto", or one of "flash_attention_3", "flash_attention_2", "torch_varlen" and "sdpa".
    """
    require_choice("kernel", kernel, ["auto", *KERNELS])
    inner = _transformers_model(model)
    isolation = vars(inner).get(_ATTRIBUTE) or _install(inner)
    # The probe runs where the model is now, which may not be where the chosen kernel will run.
    isolation.kernel = "auto"
    try:
        if not all(parameter.is_meta for parameter in inner.parameters()):  # else on the first packed call
            # A model with CUDA-only kernels waits likewise, as Trainer will move it to the GPU later.
            movable = torch.cuda.is_available() and input_device(inner).type == "cpu"
            with suppress(CannotRun) if movable else nullcontext():
                examine(isolation)
    except BaseException:
        _uninstall(isolation)
        raise
    isolation.kernel = kernel
    return model


@dataclass(frozen=True)
class Explanation:
    """How an isolated model handles a packed row. `str()` gives it in words."""

    one_pass: bool  # False if all the layers run once per example
    kernels: dict[str, str]  # each attention kernel of the latest packed call, and why it was chosen
    per_segment: dict[str, str]  # each module that runs once per segment, and why

    def __str__(self) -> str:
        lines = ["One pass over the packed row." if self.one_pass else "One pass for each example."]
        lines += [f"Attention kernel: {name} ({why})." for name, why in self.kernels.items()]
        groups: dict[str, list[str]] = {}
        for name, why in self.per_segment.items():
            groups.setdefault(why, []).append(name)
        for why, names in groups.items():
            more = f" and {count(len(names) - 1, 'other')}" if len(names) > 1 else ""
            lines.append(f"Once per segment: {names[0]}{more}, because {why}.")
        return "\n".join(lines)


def explain(model: nn.Module) -> Explanation:
    """Say which kernels an isolated model uses, which of its modules run per segment, and why."""
    isolation = vars(_transformers_model(model)).get(_ATTRIBUTE)
    if isolation is None:
        raise PackingError("This model is not isolated. Call packing.isolate(model) first.")
    names = {module: name for name, module in model.named_modules()}
    if isolation.fallback:
        body = next(patch.module for patch in isolation.patches if isinstance(patch, Entry) and patch.is_body)
        return Explanation(False, {}, {names[body] or "the model": isolation.fallback})
    cuts = {names[p.module]: p.cut.reason for p in isolation.patches if isinstance(p, PerSegment) and p.cut}
    return Explanation(True, dict(isolation.kernels_used), cuts)


def is_isolated(model: nn.Module) -> bool:
    return any(_ATTRIBUTE in vars(module) for module in model.modules())


@contextmanager
def temporarily_isolated(model: nn.Module, kernel: str = "auto") -> Iterator[None]:
    """For experiments that must leave the model as it was. Holds no lock: the caller owns the model."""
    if is_isolated(model):
        yield
        return
    isolation = vars(_transformers_model(isolate(model, kernel=kernel)))[_ATTRIBUTE]
    try:
        yield
    finally:
        _uninstall(isolation)


def _transformers_model(model: Any) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else []
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise PackingError(f"Expected a transformers model or a wrapper around one; got {type(model).__name__}.")
    if inner.config.is_encoder_decoder:
        raise PackingError(f"{type(inner).__name__} is an encoder-decoder. Only decoders can be packed.")
    return inner


def _install(model: Any) -> Isolation:
    register()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    isolation = vars(model)[_ATTRIBUTE] = Isolation(model, "auto", examine)
    entries = [
        Entry(module, isolation)
        for module in model.modules()
        if isinstance(module, PreTrainedModel) and embeddings in module.modules()
    ]
    inner = [entry for entry in entries[1:] if head not in entry.module.modules()]
    for entry in inner or entries[-1:]:
        entry.is_body = True
    return isolation


def _uninstall(isolation: Isolation) -> None:
    for patch in isolation.patches[::-1]:
        patch.remove()
    del vars(isolation.model)[_ATTRIBUTE]
