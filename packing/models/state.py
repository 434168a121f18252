"""Running an experiment on a model, and leaving the model as it was found."""

import copy
import logging
import pickle
import random
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..devices import RandomState, accelerators_of, manual_seed, random_state_kept
from . import internals

_SMALL_BUFFER = 1 << 16
_thread = threading.local()


def twin(model: Any) -> Any:
    """A second model on the same weights, which can be isolated or put in train mode by itself."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in model.parameters()})


def set_training(model: nn.Module, training: bool) -> None:
    """Flip the flags alone: some modules override `train()` to merge weights or drop state."""
    for module in model.modules():
        # In eval mode, bitsandbytes rewrites a 4-bit weight on the CPU for good, into a form with no backward pass.
        module.training = training or type(module).__module__.startswith("bitsandbytes.")


def _may_change(buffer: torch.Tensor, module: nn.Module) -> bool:
    """Running statistics are small. A large buffer is a quantised weight or a table, or in training a queue."""
    return buffer.numel() <= _SMALL_BUFFER or (module.training and buffer.is_floating_point())


def _copy(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.clone() if buffer.numel() <= _SMALL_BUFFER else buffer.to("cpu", copy=True)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Restore each module's mode and running state: batch statistics, dynamic RoPE's frequencies."""
    saved = [_ModuleState(module) for module in model.modules()]
    try:
        yield
    finally:
        for state in saved:
            state.restore()


class _ModuleState:
    """One module's mode, counters and buffers, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.attributes = {
            name: value
            for name, value in vars(module).items()
            if name == "training" or value is None or type(value) in (int, torch.Tensor)
        }
        self.buffers = dict(internals.own_buffers(module))
        self.contents = [
            (buffer, internals.write_count(buffer), _copy(buffer))
            for buffer in self.buffers.values()
            if buffer is not None and not buffer.is_inference() and _may_change(buffer, module)
        ]

    def restore(self) -> None:
        vars(self.module).update(self.attributes)
        internals.own_buffers(self.module).update(self.buffers)
        for buffer, writes, content in self.contents:
            if internals.write_count(buffer) != writes:
                buffer.detach().copy_(content)


@contextmanager
def overridden(owners: Iterable[Any], **values: Any) -> Iterator[None]:
    """Set these attributes on each owner. Afterwards one that came from the class comes from the class again."""
    tables = [vars(owner) for owner in owners]
    before = [{name: table[name] for name in values if name in table} for table in tables]
    for table in tables:
        table.update(values)
    try:
        yield
    finally:
        for table, own in zip(tables, before, strict=True):
            for name in values:
                table.pop(name, None)
            table.update(own)


def reseed(model: nn.Module, seed: int) -> None:
    """So that random layers and shuffling collators do the same each time."""
    random.seed(seed)
    np.random.seed(seed)
    manual_seed(seed, accelerators_of(model))


def is_experiment() -> bool:
    """Whether this thread is within `undisturbed`. Its calls of a model are then not the user's."""
    return getattr(_thread, "is_experiment", False)


def all_random_states(model: nn.Module) -> tuple:
    """Those of torch, Python and NumPy, in a form that can be compared."""
    return RandomState(accelerators_of(model)), random.getstate(), pickle.dumps(np.random.get_state())


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """`preserved`, and also the random state, with the warnings of deliberately odd calls silenced."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    logger = logging.getLogger("transformers")
    level, was_experiment = logger.level, is_experiment()
    with preserved(model), random_state_kept(accelerators_of(model)), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logger.setLevel(logging.ERROR)
        _thread.is_experiment = True
        try:
            yield
        finally:
            _thread.is_experiment = was_experiment
            logger.setLevel(level)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Zero every rate of dropout, jitter and NEFTune. Stay in training mode, which decides more than these."""
    rates = _dropout_rates(list(model.modules()), in_configs=True)
    before = [attributes[name] for attributes, name in rates]
    for attributes, name in rates:
        attributes[name] = 0.0
    try:
        yield
    finally:
        for (attributes, name), value in zip(rates, before, strict=True):
            attributes[name] = value


def has_dropout(model: nn.Module) -> bool:
    """Whether a module that is in training mode has a rate above 0."""
    return bool(_dropout_rates([module for module in internals.all_modules(model) if module.training]))


def _dropout_rates(modules: list[nn.Module], in_configs: bool = False) -> list[tuple[dict[str, Any], str]]:
    """Each rate above 0, as a table of attributes and its name there."""
    owners = [vars(module) for module in modules]
    if in_configs:
        configs = [attributes["config"] for attributes in owners if hasattr(attributes.get("config"), "to_dict")]
        owners += {id(config): vars(config) for config in configs}.values()
    rates = [(vars(module), "p") for module in modules if isinstance(module, nn.Dropout) and module.p]
    rates += [(attributes, "neftune_noise_alpha") for attributes in owners if attributes.get("neftune_noise_alpha")]
    return rates + [
        (attributes, name)
        for attributes in owners
        for name, value in attributes.items()
        if isinstance(value, float) and value and ("drop" in name or "jitter" in name)
    ]
