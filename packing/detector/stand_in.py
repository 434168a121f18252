"""A copy of a trainer that loads and steps as the real one would, and whose counters and logs are thrown away."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ..core.batch import Batch
from ..core.errors import PackingError
from ..models import internals
from ..models.anatomy import Vocabulary, embeddings_of, model_inside, neftune_strength
from ..models.experiments import experiment, overridden, reseed, set_training
from .job import IN_THIS_PROCESS, LoadedBatch, TrainStep, on_all_shards
from .rows import SAMPLE_SIZE, DatasetSample, RowReader, extra_inputs


def stand_in_for(trainer: Any) -> Any:
    stand_in = copy.copy(trainer)
    vars(stand_in).update(_with_new_containers(vars(trainer)))
    stand_in.args, stand_in.state = copy.copy(trainer.args), copy.copy(trainer.state)
    stand_in.args.report_to = []
    stand_in.optimizer = None
    vars(stand_in).pop("get_batch_samples", None)  # where `packing check --` has stepped in
    stand_in.current_gradient_accumulation_steps = 1

    accelerator = stand_in.accelerator = copy.copy(trainer.accelerator)
    vars(accelerator).update(_with_new_containers(vars(accelerator)))
    accelerator.backward = lambda *_, **__: None
    if accelerator.num_processes > 1:
        # The processes check their own batches, each at its own pace, so none may wait for another.
        accelerator.gather = accelerator.gather_for_metrics = partial(_as_if_gathered, accelerator.num_processes)
    return stand_in


def _with_new_containers(value: Any) -> Any:
    """Copy dicts and lists at every depth, but not what they hold."""
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: _with_new_containers(item) for key, item in value.items()})
        return copied
    return copy.copy(value) if isinstance(value, list | deque) else value


def _as_if_gathered(processes: int, tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(tensor)] * processes)


@contextmanager
def as_in_training(trainer: Any, model: Any) -> Iterator[None]:
    """Set the model up as `train()` would: train mode, gradient checkpointing and NEFTune."""
    with ExitStack() as stack:
        stack.enter_context(experiment(trainer.model, keep_dropout=True))
        set_training(trainer.model, True)
        # `training_step` calls this, which would undo an experiment in eval mode.
        stack.enter_context(overridden([trainer.model], train=lambda mode=True: trainer.model))
        _start_checkpointing(trainer.args, model, stack)
        if trainer.args.neftune_noise_alpha and neftune_strength(model) is None:
            hook = internals.require("transformers.integrations.neftune.neftune_post_forward_hook", "Checking NEFTune")
            embeddings = embeddings_of(model)
            stack.enter_context(overridden([embeddings], neftune_noise_alpha=trainer.args.neftune_noise_alpha))
            stack.enter_context(embeddings.register_forward_hook(hook))
        yield


def _start_checkpointing(args: Any, model: Any, stack: ExitStack) -> None:
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if not getattr(args, name):
        return
    reentrant = (getattr(args, f"{name}_kwargs") or {}).get("use_reentrant", False)
    layers = [module for module in model.modules() if getattr(module, "gradient_checkpointing", None) is False]
    function = {internals.CHECKPOINT_FUNCTION: partial(checkpoint, use_reentrant=reentrant)}
    stack.enter_context(overridden(layers, gradient_checkpointing=True, **function))
    if reentrant:  # which gives no gradients unless its input asks for one
        embeddings = embeddings_of(model)
        stack.enter_context(embeddings.register_forward_hook(lambda _, __, output: output.requires_grad_()))


def training_step_of(trainer: Any, note: Callable[[str], None], micro_batches: list[Batch] | None = None) -> TrainStep:
    """The trainer's own `training_step`, with our function in the place of its backward pass.

    The batch is a whole optimiser step, or one of `micro_batches`.
    """

    def step(batch: Batch, backward: Callable[[Any], None]) -> None:
        reached = []

        def on_backward(loss: torch.Tensor, **_: Any) -> None:
            reached.append(True)
            with torch.autocast(loss.device.type, enabled=False):
                backward(loss)

        whole_step = micro_batches or [batch]
        _, items = trainer.get_batch_samples(iter(whole_step), len(whole_step), trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(whole_step)
        try:
            with (
                overridden([trainer.args], gradient_accumulation_steps=len(whole_step)),
                overridden([trainer.accelerator], backward=on_backward),
                trainer.accelerator.autocast(),
            ):
                trainer.training_step(trainer.model, dict(batch), items)
        except Exception:
            if reached or not _has_own_training_step(trainer):
                raise
        if not reached:
            compute_loss_of(trainer)(batch, backward)
            note("The training_step does not reach accelerator.backward, so compute_loss was checked in its place.")

    return step


def _has_own_training_step(trainer: Any) -> bool:
    return not getattr(trainer.training_step, "__module__", "").startswith(("transformers.", "trl."))


def compute_loss_of(trainer: Any) -> TrainStep:
    def step(batch: Batch, backward: Callable[[Any], None]) -> None:
        with trainer.accelerator.autocast(), trainer.compute_loss_context_manager():
            loss = trainer.compute_loss(trainer.model, dict(batch))
        backward(loss)

    return step


_BATCHES = 2


def load_batches(trainer: Any) -> tuple[Callable[[list[Any]], Any], list[LoadedBatch]]:
    """The function that turns the dataset's rows into a batch, and the batches. `trainer` is a stand-in."""
    if trainer.train_dataset is None:
        raise PackingError("The trainer has no train_dataset, so there are no batches to check.")
    reseed(trainer.model, trainer.args.seed)
    removes_columns = internals.keep_unused_columns(trainer)
    loader = trainer.get_train_dataloader()
    inner = getattr(loader, "base_dataloader", loader)  # beneath Accelerate's wrapper, which keeps shared state
    if not isinstance(inner, DataLoader):
        return trainer.data_collator, on_all_shards(
            trainer.model, [LoadedBatch([], batch) for batch in islice(loader, _BATCHES)]
        )

    collate = internals.without_unused_columns(trainer, inner.collate_fn) if removes_columns else inner.collate_fn

    recording = copy.copy(inner)
    record_rows(recording, collate)
    loaded = list(islice(recording, _BATCHES))
    if not loaded:
        raise PackingError("The trainer's loader gives no batch. Is the dataset empty, or smaller than one batch?")
    loaded = on_all_shards(trainer.model, loaded)
    return (lambda rows: collate([rows])) if loaded[0].is_binned else collate, loaded


def record_rows(loader: DataLoader, collate: Callable[[Any], Any]) -> None:
    """From now on the loader gives `LoadedBatch`es, in this process."""
    vars(loader).update(collate_fn=partial(LoadedBatch.of, collate), generator=None, **IN_THIS_PROCESS)


def sample_of(trainer: Any, eos_ends_example: bool | None) -> DatasetSample:
    model = model_inside(trainer.model)
    # TRL leaves this column in place when it is told to train on prompts too.
    unused = {"completion_mask"} if getattr(trainer, "completion_only_loss", True) is False else set()
    was_packed = internals.trl_prepared_its_dataset(trainer) and getattr(trainer.args, "packing", False)
    rows = on_all_shards(model, list(islice(trainer.train_dataset, SAMPLE_SIZE)))
    reader = RowReader(extra_inputs(model), frozenset(unused))
    return DatasetSample(rows, Vocabulary(model, trainer.processing_class), reader, eos_ends_example, was_packed)
