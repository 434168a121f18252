"""The public functions: `autopack`, `restore` and `explain`, which take a model or a trainer, and `step`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.errors import PackingError, warn
from ..core.segments import valid_capacity
from ..isolation.explain import Explanation, explain_model
from ..isolation.head import labels_known_ahead
from ..isolation.install import autopack_keeping_options, autopack_model, restore_model
from ..isolation.state import isolations_in
from ..models import internals
from ..models.sharding import ExtraBackward
from .plans import Capacity, read_ahead
from .step import Step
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
    `generate` and calls with a cache are untouched. A call that cannot be packed exactly runs unpacked, with a
    warning. `explain` tells what was saved, and `restore` undoes it.

    A trainer has all of its models packed, and a prefix is then computed once for all the micro-batches of a step.

    Args:
        model: a transformers language model, classifier, encoder or vision-language model, a wrapper around one or
            more, or a transformers or TRL trainer.
        capacity: for a trainer, the most distinct tokens in one pass through the layers. By default the slots of its
            largest micro-batch, which keeps to the memory that the job needs anyway. On an accelerator the default
            is raised after the first optimiser step, if there is memory to spare. The default leaves room for the KV
            cache of shared prefixes, and a number that you give does not. An example that is longer gets a longer pass.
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


@contextmanager
def step(model: nn.Module, batches: Iterable[Any], capacity: int | None = None) -> Iterator[None]:
    """Compute each distinct token of these micro-batches once, in a loop that runs them inside the block.

        with packing.step(model, batches):
            for batch in batches:
                model(**batch).loss.backward()
        optimizer.step()

    The model is autopacked if it is not yet, and stays so. A call that is none of `batches` is packed by itself, and so
    is each micro-batch if you have autopacked the model with `share_prefixes=False`.

    Call `backward()` on each loss before the next micro-batch runs: otherwise activations are dropped and recomputed.
    Reading `.grad` before the last `backward()` stops the sharing for this step, and under DDP or FSDP it raises. To
    notice that, the block patches `Parameter.grad`, `autograd.grad` and `autograd.backward` while it lasts.

    Args:
        model: as the loop calls it, inside DDP or FSDP if it has those.
        batches: a list of the step's micro-batches, each a mapping with `input_ids` and its mask or boundaries.
        capacity: as for `autopack`.
    """
    capacity = None if capacity is None else valid_capacity(capacity)
    if isinstance(batches, Iterator) or hasattr(batches, "keys"):
        raise PackingError(
            "packing.step needs a list of micro-batches, which it reads before your loop does. "
            "Pass list(batches), or [batch] for a single one."
        )
    if not isolations_in(model) or not all(each.options.remove_padding for each in isolations_in(model)):
        autopack_keeping_options(model)
    backward = ExtraBackward(model)
    if backward.is_deepspeed:
        warn("packing.step cannot drive a DeepSpeed engine, so each micro-batch is packed by itself. Use a Trainer.")
        batches = []

    loop = _Loop(model, batches := list(batches), backward, capacity)
    try:
        with register_optimizer_step_pre_hook(loop.before_optimizer), labels_known_ahead(isolations_in(model), batches):
            yield
        loop.finish()
    except BaseException as error:
        loop.fail(error)
        raise


class _Loop:
    """Runs a pass's backward as soon as the user's own backward passes have completed its gradients."""

    def __init__(self, model: nn.Module, batches: Iterable[Any], backward: ExtraBackward, capacity: int | None) -> None:
        self._model, self._backward_pass = model, -1
        isolations, batch_sets = isolations_in(model), read_ahead(batches)
        of_job = isolations[0].step_capacity
        if of_job is None or of_job.asked != capacity:
            of_job = Capacity(capacity)
        tokens = of_job.begin_step(isolations, backward, batch_sets)
        self._step = Step(
            isolations,
            batch_sets,
            backward,
            tokens,
            cache_counts_toward_capacity=capacity is None,
            on_gradient=self._after_this_backward,
            finish=self.finish,
        )
        self._held = ExitStack()
        if self._step.joins_batches:
            self._held.enter_context(backward.not_the_last())

    def finish(self) -> None:
        if not self._step.is_over:
            self._held.close()
            self._step.run_pending_backwards(even_incomplete=True, ends_the_step=True)
            self._step.end()

    def fail(self, error: BaseException) -> None:
        """A loop may catch the error and go on, so the micro-batches that did finish get their whole gradients."""
        self._held.close()
        is_complete = not self._step.has_pending_backwards
        # Other ranks would not take part, and an interrupt should not wait.
        if not is_complete and not self._step.backward.is_on_several_ranks and isinstance(error, Exception):
            with suppress(Exception):
                self._step.run_pending_backwards(even_incomplete=True)
                is_complete = True
        if not is_complete:
            error.add_note("packing.step: the gradients of this step are incomplete. Zero them before you go on.")
        self._step.end(has_failed=True)

    def _after_this_backward(self) -> None:
        if internals.backward_pass_id() != self._backward_pass:
            self._backward_pass = internals.backward_pass_id()
            internals.after_this_backward(self._run_pending_backwards)

    def _run_pending_backwards(self) -> None:
        is_late = self._step.is_over  # the user's backward pass comes after the block
        self._step.run_pending_backwards(even_incomplete=is_late, ends_the_step=is_late)
        if is_late:
            self._step.end()

    def before_optimizer(self, optimizer: Any, *_: Any) -> None:
        own = set(self._model.parameters())
        if self._step.is_over or not any(each in own for group in optimizer.param_groups for each in group["params"]):
            return
        self.finish()
