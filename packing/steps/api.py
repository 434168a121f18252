"""`autopack`, `restore` and `explain`, which take either a model or a trainer."""

from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from ..core.errors import PackingError
from ..core.segments import valid_capacity
from ..isolation.explain import Explanation, explain_model
from ..isolation.install import autopack_model, restore_model
from .trainer import autopack_trainer, is_trainer, models_of, restore_trainer, savings_of

Either = TypeVar("Either")


def autopack(
    model: Either,
    *,
    capacity: int | None = None,
    share_prefixes: bool = True,
    kernel: str = "auto",
    check: bool = True,
) -> Either:
    """Pack every padded batch of a model on its way in, or every optimiser step of a trainer. In place; returns it.

    A batch runs as one row without its padding, a prefix that its examples share is computed once, and each real
    token gets what its example gets alone. Outputs come back in the padded shape, so heads and losses need no change.
    `generate` and calls with a cache are untouched. A call that cannot be packed rightly runs as it came, with a
    warning. `explain` tells what was saved, and `restore` undoes it.

    A trainer has all of its models packed, and a prefix is then computed once for all the micro-batches of a step.

    Args:
        model: a transformers language model, classifier, encoder or vision-language model, a wrapper around one or
            more, or a transformers or TRL trainer.
        capacity: for a trainer, the most distinct tokens in one pass through the layers. By default the slots of its
            largest micro-batch, which keeps to the memory that the job needs anyway. On an accelerator the default
            is raised after the first optimiser step, if there is memory to spare.
        share_prefixes: compute a prefix that examples have in common only once, in packed rows too.
        kernel, check: as for `isolate`.
    """
    capacity = None if capacity is None else valid_capacity(capacity)
    options: dict[str, Any] = {"share_prefixes": share_prefixes, "kernel": kernel, "check": check}
    if capacity is not None and not (is_trainer(model) and share_prefixes):
        raise PackingError(
            "A capacity is for sharing prefixes across the micro-batches of a step. Pass the trainer with "
            "share_prefixes=True, or use packing.step(model, batches, capacity) in a loop of your own."
        )
    if is_trainer(model):
        autopack_trainer(model, capacity, options)
    else:
        autopack_model(model, **options)  # type: ignore[type-var]
    return model


def restore(model: Either) -> Either:
    """Undo `isolate` or `autopack` on a model or a trainer. In place; returns it.

    The model then gives the outputs that it gave before, and pickles without this library.
    """
    if is_trainer(model):
        restore_trainer(model)
    elif isinstance(model, nn.Module):
        restore_model(model)
    else:
        raise PackingError(f"Expected a model or a trainer; got {type(model).__name__}.")
    return model


def explain(model: Any) -> Explanation:
    """Say how an isolated model runs: its kernels, the modules that run per segment, and what its calls have cost.

    For a trainer, or a wrapper around several models, the tokens are those of all its models together.
    """
    if not is_trainer(model):
        return explain_model(model)
    how, savings = explain_model(nn.ModuleList(models_of(model))), savings_of(model)
    advice = savings.advice() if savings else ""
    return replace(how, notes=(*how.notes, advice)) if advice else how
