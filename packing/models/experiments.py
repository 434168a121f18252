"""Running an experiment on the user's model, and leaving the model as it was found.

An *experiment* is any call that the library makes for itself: to probe a model, to verify a call, or to find a leak.
"""

from __future__ import annotations

import copy
import inspect
import logging
import pickle
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from . import internals
from .devices import RandomState, accelerators_of, manual_seed, random_state_kept

_SMALL_BUFFER = 1 << 16
_thread = threading.local()


@contextmanager
def experiment(model: nn.Module, *, hooks: Iterable[Hook] = (), keep_dropout: bool = False) -> Iterator[None]:
    """Within it the model can be run repeatably. Afterwards, nothing shows that it was.

    Dropout is off, nothing is compiled, and the warnings of deliberately odd calls are silenced. The modules' modes and
    buffers and all random states are put back, and so is whatever these `hooks` of the user's have written to.
    """
    with ExitStack() as stack:
        stack.enter_context(overridden([_thread], is_experiment=True))
        stack.enter_context(preserved(model))
        stack.enter_context(_hook_state_restored(hooks))
        stack.enter_context(random_state_kept(accelerators_of(model)))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())

        stack.enter_context(warnings.catch_warnings(action="ignore"))
        logger = logging.getLogger("transformers")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)

        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        if not keep_dropout:
            for attributes, name in _dropout_rates(list(model.modules()), in_configs=True):
                stack.callback(attributes.update, {name: attributes[name]})
                attributes[name] = 0.0
        stack.callback(torch.clear_autocast_cache)  # it may hold weights that were cast with no gradient
        yield


def is_experiment() -> bool:
    """Whether this thread is within `experiment`. Its calls of a model are then not the job's own."""
    return getattr(_thread, "is_experiment", False)


def copy_sharing_weights(model: Any) -> Any:
    """A second model on the same weights, which can be isolated or put in train mode by itself."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in model.parameters()})


def set_training(model: nn.Module, training: bool) -> None:
    """Set only the `training` flags. Some modules override `train()` to merge weights or drop state."""
    for module in model.modules():
        # In eval mode, bitsandbytes rewrites a 4-bit weight on the CPU for good, into a form with no backward pass.
        module.training = training or type(module).__module__.startswith("bitsandbytes.")


def _may_change(buffer: torch.Tensor, module: nn.Module) -> bool:
    """Whether a forward pass may write to it. Running statistics are small; a large buffer is usually a table."""
    return buffer.numel() <= _SMALL_BUFFER or (module.training and buffer.is_floating_point())


def _copy(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.clone() if buffer.numel() <= _SMALL_BUFFER else buffer.to("cpu", copy=True)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its mode and buffers back, such as batch statistics and dynamic RoPE's frequencies."""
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
            (buffer, internals.write_counts([buffer]), _copy(buffer))
            for buffer in self.buffers.values()
            if buffer is not None and not buffer.is_inference() and _may_change(buffer, module)
        ]

    def restore(self) -> None:
        vars(self.module).update(self.attributes)
        internals.own_buffers(self.module).update(self.buffers)
        for buffer, writes, content in self.contents:
            if internals.write_counts([buffer]) != writes:
                buffer.detach().copy_(content)


@contextmanager
def overridden(owners: Iterable[Any], **values: Any) -> Iterator[None]:
    """Set these attributes on each owner for the length of the block."""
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


def all_random_states(model: nn.Module) -> tuple:
    """Those of torch, Python and NumPy, in a form that can be compared."""
    return RandomState(accelerators_of(model)), random.getstate(), pickle.dumps(np.random.get_state())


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


# The user's own hooks, as opposed to those of the libraries that load, shard and train the model.


_OURS = __name__.partition(".")[0] + "."  # in another program's environment, this package has another name
_LIBRARIES = ("torch.", "transformers", "accelerate.", "peft.", "deepspeed.", "bitsandbytes.", _OURS)


class Hook(NamedTuple):
    table: dict[int, Any]  # the module's live table of hooks
    key: int
    function: Callable[..., Any]


def is_users(function: Any) -> bool:
    return not (getattr(_innermost(function), "__module__", None) or "").startswith(_LIBRARIES)


def code_of(function: Any) -> Any:
    """What identifies a hook or a wrapper, even if a new function object is made for each call."""
    function = _innermost(function)
    return getattr(function, "__code__", type(function))


def _innermost(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


@contextmanager
def hooks_replaced(hooks: Iterable[Hook], stand_in: Callable[..., Any]) -> Iterator[None]:
    """Within it, `stand_in(hook, *its arguments)` is called in place of each hook."""
    hooks = [hook for hook in hooks if hook.key in hook.table]
    for hook in hooks:
        hook.table[hook.key] = partial(stand_in, hook.function)
    try:
        yield
    finally:
        for hook in hooks:
            hook.table[hook.key] = hook.function  # even if it removed itself: its real call is still to come


def hooks_muted(hooks: Iterable[Hook]) -> Any:
    return hooks_replaced(hooks, lambda *_, **__: None)


@contextmanager
def _hook_state_restored(hooks: Iterable[Hook]) -> Iterator[None]:
    """Afterwards, the lists, dicts and variables that these hooks write to are as they were."""
    holders = {id(holder): holder for hook in hooks for holder in _holders(hook.function)}
    saved = [(holder, _snapshot(holder)) for holder in holders.values()]
    try:
        yield
    finally:
        for holder, contents in saved:
            _put_back(holder, contents)


def _holders(function: Any) -> list[Any]:
    """The containers and variables that a hook can reach through its closure, arguments, globals and `self`."""
    named: list[Any] = []
    while isinstance(function, partial):
        named += [*function.args, *function.keywords.values()]
        function = function.func
    cells = []
    if inspect.ismethod(function):
        named.append(function.__self__)
    elif inspect.isfunction(function):
        cells = [cell for cell in function.__closure__ or () if _snapshot(cell)]
        named += [cell.cell_contents for cell in cells]
        named += function.__defaults__ or ()
        named += [function.__globals__.get(name) for name in function.__code__.co_names]
    else:
        named.append(function)
    named = [vars(each) if _is_users_object(each) else each for each in named]
    outer = [each for each in named if isinstance(each, list | dict | set)]
    inner = [each for holder in outer if isinstance(holder, dict) for each in holder.values()]
    return [*cells, *outer, *(each for each in inner if type(each) in (list, dict, set))]


def _is_users_object(thing: Any) -> bool:
    is_plain = not (inspect.ismodule(thing) or inspect.isclass(thing) or isinstance(thing, list | dict | set))
    return is_plain and hasattr(thing, "__dict__") and is_users(type(thing)) and type(thing).__module__ != "threading"


def _snapshot(holder: Any) -> Any:
    if isinstance(holder, CellType):
        with suppress(ValueError):  # the variable has no value yet
            return [holder.cell_contents]
        return []
    return list(holder.items() if isinstance(holder, dict) else holder)


def _put_back(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, CellType):
        [holder.cell_contents] = contents
    elif isinstance(holder, list):
        holder[:] = contents
    else:
        holder.clear()
        holder.update(dict(contents) if isinstance(holder, dict) else contents)


def has_gradient_hooks(model: nn.Module) -> bool:
    return any(is_users(hook) for weight in model.parameters() for hook in internals.gradient_hooks(weight))
