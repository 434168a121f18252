"""Running an experiment on a model, and leaving the model as it was found."""

import copy
import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from . import internals

_LARGEST_COPIED_BUFFER = 1 << 16  # running statistics are small; large buffers are weights or tables


def twin(model: Any) -> Any:
    """A second model on the same weights, which can be isolated or put in train mode by itself."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in model.parameters()})


def set_training(model: nn.Module, training: bool) -> None:
    """Flip the flags alone: some modules override `train()` to merge weights or drop state."""
    for module in model.modules():
        # In eval mode, bitsandbytes rewrites a 4-bit weight on the CPU for good, into a form with no backward pass.
        module.training = training or type(module).__module__.startswith("bitsandbytes.")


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
            (buffer, internals.write_count(buffer), buffer.clone())
            for buffer in self.buffers.values()
            if buffer is not None and not buffer.is_inference() and buffer.numel() <= _LARGEST_COPIED_BUFFER
        ]

    def restore(self) -> None:
        vars(self.module).update(self.attributes)
        internals.own_buffers(self.module).update(self.buffers)
        for buffer, writes, content in self.contents:
            if internals.write_count(buffer) != writes:
                buffer.detach().copy_(content)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """`preserved`, and also the random state, with the warnings of deliberately odd calls silenced."""
    gpus = sorted({p.device.index for p in model.parameters() if p.is_cuda})
    python_state, numpy_state = random.getstate(), np.random.get_state()
    logger = logging.getLogger("transformers")
    level = logger.level
    with preserved(model), torch.random.fork_rng(gpus), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Zero every dropout and jitter rate and stay in training mode, which decides more than dropout."""
    owners = [vars(module) for module in model.modules()]
    configs = [attributes["config"] for attributes in owners if hasattr(attributes.get("config"), "to_dict")]
    owners += {id(config): vars(config) for config in configs}.values()
    rates = [(vars(module), "p") for module in model.modules() if isinstance(module, nn.Dropout)]
    rates += [
        (attributes, name)
        for attributes in owners
        for name, value in attributes.items()
        if isinstance(value, float) and ("drop" in name or "jitter" in name)
    ]
    before = [attributes[name] for attributes, name in rates]
    for attributes, name in rates:
        attributes[name] = 0.0
    try:
        yield
    finally:
        for (attributes, name), value in zip(rates, before, strict=True):
            attributes[name] = value
