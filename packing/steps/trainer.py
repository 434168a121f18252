"""Whole optimiser steps in transformers' Trainer and in TRL's. This is the one file that knows their methods."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import PackingError, warn
from ..isolation.install import autopack_model, restore_model
from ..isolation.state import Isolation, Totals, isolations_in
from ..models import internals
from ..models.anatomy import outermost_text_models
from ..models.experiments import is_experiment, overridden
from ..models.sharding import ExtraBackward
from .plans import Capacity, can_have_trunk, read_ahead
from .step import Step

_TRAINING = "_packing_job"


def is_trainer(thing: Any) -> bool:
    return not isinstance(thing, nn.Module) and hasattr(thing, "get_batch_samples") and hasattr(thing, "training_step")


def autopack_trainer(trainer: Any, capacity: int | None, options: dict[str, Any]) -> None:
    autopack_model(trainer.model, **options)
    for model in models_of(trainer)[1:]:
        try:
            autopack_model(model, **options)
        except PackingError as error:
            warn(f"One of the trainer's other models is left as it is. {error}")
    if not isinstance(trainer, _WholeSteps):
        trainer.__class__ = _with_whole_steps(trainer.__class__)
    setattr(trainer, _TRAINING, _Training(capacity, options))


def restore_trainer(trainer: Any) -> None:
    for model in models_of(trainer):
        restore_model(model)
    if isinstance(trainer, _WholeSteps):
        trainer.__class__ = type(trainer).__bases__[-1]
        delattr(trainer, _TRAINING)


def models_of(trainer: Any) -> list[nn.Module]:
    """The policy, and then any reference, teacher or reward model, under whatever name the trainer has it."""
    held: list[Any] = []
    for value in vars(trainer).values():
        held += value.values() if type(value) is dict else value if type(value) is list else [value]
    models, seen = [], set[nn.Module]()
    for model in (trainer.model, *held):
        inside = set(outermost_text_models(model)) if isinstance(model, nn.Module) else set()
        if inside - seen:
            models.append(model)
            seen |= inside
    return models


def savings_of(trainer: Any) -> Savings | None:
    return getattr(trainer, _TRAINING).savings if isinstance(trainer, _WholeSteps) else None


@contextmanager
def training(trainer: Any) -> Iterator[None]:
    """Around `train()` of an autopacked trainer."""
    state = getattr(trainer, _TRAINING)
    state.start(trainer)
    own_step = vars(trainer).get("training_step")  # it takes the place of ours, which counts the tokens
    counted = {"training_step": state.savings.counting()(own_step)} if own_step else {}
    try:
        with overridden([trainer], **counted):
            yield
    finally:
        state.abandon_step()
    state.savings.count(trainer.accelerator)
    if trainer.is_world_process_zero():
        print(state.savings)


@cache
def _with_whole_steps(kind: type) -> type:
    """A subclass of the same name, since trainers put their class's name into model cards."""
    mixins = (_ScoresInChunks,) if hasattr(kind, "_get_per_token_logps_and_entropies") else (_WholeSteps,)
    return type(kind.__name__, (*mixins, kind), {"__module__": kind.__module__})


class _WholeSteps:
    """A mixin for the trainer. Each method does what the trainer's does, and tells `_Training` of it."""

    _packing_job: _Training

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with training(self):
            return super().train(*args, **kwargs)  # type: ignore[misc]

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        if not is_experiment():
            self._packing_job.begin_step(self, batches)
        return batches, items

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._packing_job.micro_batch(self, model):
            return super().training_step(model, *args, **kwargs)  # type: ignore[misc]

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)  # type: ignore[misc]
        if _generates(self):
            self._packing_job.look_ahead(self)
        return inputs

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._packing_job.savings.for_the_log())
        super().log(logs, *args, **kwargs)  # type: ignore[misc]


class _ScoresInChunks(_WholeSteps):
    """GRPO and RLOO score a whole generation batch without gradients, one chunk of `batch_size` rows at a time."""

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        size = kwargs.get("batch_size") or (args[1] if len(args) > 1 else None)
        with ExitStack() as stack:
            if size and not torch.is_grad_enabled():
                chunks = zip(input_ids.split(size), attention_mask.split(size), strict=True)
                batches = [{"input_ids": ids, "attention_mask": mask} for ids, mask in chunks]
                stack.callback(self._packing_job.scoring_step(self, model, batches).end)
            scores = super()._get_per_token_logps_and_entropies  # type: ignore[misc]
            return scores(model, input_ids, attention_mask, *args, **kwargs)


def _generates(trainer: Any) -> bool:
    """The batches of GRPO and RLOO hold only prompts. The real ones are made in a step's first micro-batch."""
    return hasattr(trainer, "_buffered_inputs")


def _generated_ahead(trainer: Any, most: int) -> list[dict[str, Tensor]]:
    """The micro-batches from this one on, until the step ends or the trainer generates again."""
    buffered, number = trainer._buffered_inputs, getattr(trainer, "_step", None)
    if not isinstance(buffered, list) or number is None:
        return []
    period = len(buffered) * getattr(trainer, "num_iterations", 1)
    batches = [buffered[(number + ahead) % len(buffered)] for ahead in range(min(most, period - number % period))]
    return [_prompts_and_answers(batch) for batch in batches]


def _prompts_and_answers(batch: Any) -> Any:
    if not all(f"{part}_{name}" in batch for part in ("prompt", "completion") for name in ("ids", "mask")):
        return batch
    joined = {
        "input_ids": torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
        "attention_mask": torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
    }
    return {**batch, **joined}


def _why_not_whole_steps(trainer: Any) -> str | None:
    if why := _why_missing(trainer, "_prepare_inputs", "_buffered_inputs", "_step"):
        return why
    if getattr(trainer.args, "activation_offloading", False):
        return "activation offloading keeps nothing from one micro-batch to the next"
    if "training_step" in vars(trainer):
        return "its training_step was replaced on the instance; override it in a subclass"
    if trainer.accelerator.has_lomo_optimizer:
        return "LOMO updates the weights in each backward pass"
    return None


def _why_missing(trainer: Any, *names: str) -> str | None:
    """Warns if TRL's GRPO or RLOO trainer no longer has one of these private names."""
    kind = type(trainer).__bases__[-1]  # without our own methods
    is_known = any(base.__name__ in ("GRPOTrainer", "RLOOTrainer") for base in kind.__mro__)
    for name in names if is_known else ():
        if name not in vars(trainer) and not hasattr(kind, name):
            why = internals.lacks(f"{kind.__name__}.{name}")
            warn(f"Less is shared across micro-batches, because {why}. Upgrade packing-lab.")
            return why
    return None


class _TrainerBackward(ExtraBackward):
    """DeepSpeed must run each backward pass itself, and updates the weights after the one that is marked as last."""

    def __init__(self, wrapper: nn.Module, accelerator: Any) -> None:
        super().__init__(wrapper)
        self._accelerator = accelerator

    @contextmanager
    def not_the_last(self) -> Iterator[None]:
        is_last = self._accelerator.sync_gradients
        self._accelerator.sync_gradients = is_last and not self.is_deepspeed
        try:
            with super().not_the_last():
                yield
        finally:
            self._accelerator.sync_gradients = is_last

    def backward(self, scalar: Tensor) -> None:
        self._accelerator.backward(scalar) if self.is_deepspeed else scalar.backward()


class _Training:
    """The state of one trainer's `train()`: the open step, and the micro-batches that are still to come."""

    def __init__(self, capacity: int | None, options: dict[str, Any]) -> None:
        self._capacity, self._options = Capacity(capacity), options
        self.savings = Savings([], self._capacity)
        self._batches: list[Any] = []  # the micro-batches of this optimiser step that are still to come
        self._step: Step | None = None
        self._planned_batches = 0  # how many of them the open `_step` has planned for
        self._current: tuple[Any, ExitStack] | None = None  # in a micro-batch: the model, and what to undo after it

    def start(self, trainer: Any) -> None:
        self.abandon_step()
        _why_missing(trainer, "_get_per_token_logps_and_entropies")
        self._capacity = Capacity(self._capacity.asked, never_shrinks=True)
        self.savings = Savings(_isolations_of(trainer), self._capacity, _why_not_whole_steps(trainer))

    def begin_step(self, trainer: Any, batches: list[Any]) -> None:
        if self._step is not None:  # a callback ended the epoch in the middle of a step
            self._end_step(ends_the_step=False)
        if not isolations_in(trainer.model):  # `model_init` has made a new one
            autopack_model(trainer.model, **self._options)
            self.start(trainer)
        if self._batches:  # our `training_step` was passed over
            self.savings.count(trainer.accelerator)
        self._batches, self._planned_batches = list(batches), 0

    def abandon_step(self) -> None:
        if self._step is not None:
            self._step.end(has_failed=True)
        self._step, self._batches, self._planned_batches = None, [], 0

    @contextmanager
    def micro_batch(self, trainer: Any, model: Any) -> Iterator[None]:
        if not self._batches or is_experiment():  # someone else is calling `training_step`
            yield
            return
        try:
            with self.savings.counting(), ExitStack() as stack:
                self._current = model, stack
                backward = partial(self._backward, trainer, trainer.accelerator.backward)
                stack.enter_context(overridden([trainer.accelerator], backward=backward))
                if self._step is not None:
                    self._hold_back()
                elif not _generates(trainer):
                    self.look_ahead(trainer)
                yield
            with self.savings.counting():
                self._after_micro_batch(trainer)
            if not self._batches:
                self.savings.count(trainer.accelerator)
        except BaseException:
            self.abandon_step()
            raise
        finally:
            self._current = None

    def _backward(self, trainer: Any, backward: Any, *args: Any, **kwargs: Any) -> None:
        """End the step with its last backward pass, so that a `training_step` that edits gradients has them all."""
        backward(*args, **kwargs)
        if self._current and self._step and self._planned_batches == 1 and not self._step.has_loss_without_backward:
            self._current[1].close()
            self._end_step(ends_the_step=trainer.accelerator.sync_gradients)

    def look_ahead(self, trainer: Any) -> None:
        """Open a `Step` for the micro-batches that are known by now."""
        if self._current is None or self._planned_batches > 0 or self.savings.why_not_whole_steps:
            return
        batches = _generated_ahead(trainer, len(self._batches)) if _generates(trainer) else self._batches
        isolations, batch_sets = self.savings.isolations, read_ahead(batches)
        backward = _TrainerBackward(self._current[0], trainer.accelerator)
        tokens = self._capacity.begin_step(isolations, backward, batch_sets)
        self._step = Step(isolations, batch_sets, backward, tokens, self._capacity.asked is None)
        self._planned_batches = max(len(batches), 1)
        self._hold_back()

    def scoring_step(self, trainer: Any, model: Any, batches: list[Any]) -> Step:
        """For calls without gradients. It has the room of the training steps, and tells nothing about their memory."""
        backward, batch_sets = _TrainerBackward(model, trainer.accelerator), read_ahead(batches)
        return Step(
            isolations_in(model), batch_sets, backward, self._capacity.of(batch_sets), self._capacity.asked is None
        )

    def _hold_back(self) -> None:
        """Keep DDP and DeepSpeed from ending the step with this micro-batch, as the passes' backward comes after it."""
        if self._current is not None and self._step is not None and self._step.joins_batches:
            self._current[1].enter_context(self._step.backward.not_the_last())

    def _after_micro_batch(self, trainer: Any) -> None:
        self._batches.pop(0)
        self._planned_batches -= 1
        if self._step is not None and self._planned_batches:
            self._step.run_pending_backwards(even_incomplete=False)
        elif self._step is not None:
            self._end_step(ends_the_step=trainer.accelerator.sync_gradients)

    def _end_step(self, ends_the_step: bool) -> None:
        assert self._step is not None
        self._step.run_pending_backwards(even_incomplete=True, ends_the_step=ends_the_step)
        self._step.end()
        self.savings.add_plans(self._step)
        self._step = None


def _isolations_of(trainer: Any) -> list[Isolation]:
    return list(dict.fromkeys(each for model in models_of(trainer) for each in isolations_in(model)))


_LEAST_RATIO = 1.02


class Savings:
    """What packing has saved a trainer so far, for its logs and for the line that ends its training."""

    def __init__(self, isolations: list[Isolation], capacity: Capacity, why_not_whole_steps: str | None = None) -> None:
        self.isolations, self.why_not_whole_steps = isolations, why_not_whole_steps
        self._capacity = capacity
        self._in_training, self._why_not_served = Totals(), ""  # without the calls of evaluation and of callbacks
        self._tokens = torch.zeros(3, dtype=torch.long)  # slots, real and computed, of all models on all ranks
        # Of the trained model's steps on this rank: what was planned, and what one pass for each step would give.
        self._planned_tokens = self._planned_passes = self._least_tokens = self._steps = self._one_pass_capacity = 0
        for isolation in isolations:
            isolation.savings_reported = True

    def add_plans(self, step: Step) -> None:
        """Of a step that is over."""
        if not (step.batch_sets and step.isolations):
            return
        trained = step.isolations[0]
        why_no_sharing = trained.policy and trained.policy.why_no_sharing
        if why_no_sharing or (step.joins_batches and not step.has_served):
            self._why_not_served = why_no_sharing or step.why_not_served
            return
        planned = step.plans.of(step.batch_sets[0], trained, can_have_trunk(trained))
        by_themselves = planned.tree.distinct_in_each
        self._planned_tokens += planned.plan.computed_tokens if planned.is_worth_it else sum(by_themselves)
        self._planned_passes += planned.plan.passes if planned.is_worth_it else len(by_themselves)
        self._least_tokens += planned.tree.distinct
        self._steps += 1
        self._one_pass_capacity = max(self._one_pass_capacity, planned.tree.distinct)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around the calls that train. It may be nested."""
        outside_training = self._totals() - self._in_training
        yield
        self._in_training = self._totals() - outside_training

    def count(self, accelerator: Any) -> None:
        """At the end of a step, on every rank."""
        own = self._in_training
        self._tokens = torch.tensor([own.slots, own.real_tokens, own.computed_tokens])
        if accelerator.num_processes > 1:
            self._tokens = accelerator.reduce(self._tokens.to(accelerator.device), "sum")

    def for_the_log(self) -> dict[str, int]:
        _, real, computed = self._tokens.tolist()
        return {"real_tokens": real, "computed_tokens": computed}

    def __str__(self) -> str:
        slots, real, computed = self._tokens.tolist()
        gain = slots / computed if computed else 1.0
        sentences = [
            f"packing: computed {computed:,} tokens for {real:,} real ones in {slots:,} slots ({gain:.2f}x fewer)."
        ]
        if gain < _LEAST_RATIO:
            reasons = self._in_training.left_as_they_came.most_common(1)
            sentences += [f"A typical micro-batch gained nothing, because {why}." for why, _ in reasons]
        if self._steps:
            sentences.append(f"The capacity was {self._capacity.tokens:,} tokens, {self._capacity.reason}.")
        return " ".join([*sentences, self.advice()]).strip()

    def advice(self) -> str:
        if why := self.why_not_whole_steps or (not self._steps and self._why_not_served):
            return f"Nothing was shared across micro-batches, because {why}."
        if not self._steps:
            return ""
        passes = round(self._planned_passes / self._steps, 1)
        if passes == 1 or self._one_pass_capacity <= self._capacity.tokens:
            return "A larger capacity would gain nothing."
        saved = f"{1 - self._least_tokens / self._planned_tokens:.0%}"
        tokens = "but compute as many tokens" if saved == "0%" else f"and {saved} fewer tokens"
        return f"With capacity={self._one_pass_capacity:,}, a step would take 1 pass instead of {passes:g}, {tokens}."

    def _totals(self) -> Totals:
        return sum((isolation.totals for isolation in self.isolations), Totals())
