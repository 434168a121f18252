"""The three changes that `isolate` makes to transformers' own classes. They last while any model is isolated.

1. A config names our attention function while its model is in a packed row.
2. A model that is given a new `forward` tells us, so that calls still come to us first.
3. A Trainer shows us its batches before it counts their labels.

None of them changes anything for a model that is not isolated.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from itertools import islice
from typing import Any
from weakref import WeakSet

import transformers

from ..models import internals
from .head import before_trainer_counts
from .layers import attention_name, register_attention
from .state import Isolation

_lock = threading.Lock()
_undo = ExitStack()
_isolations: WeakSet[Isolation] = WeakSet()
_is_patched = False


def patch_transformers(isolation: Isolation, on_new_forward: Callable[[Any], None]) -> None:
    global _is_patched
    with _lock:
        _isolations.add(isolation)
        if not _is_patched:
            _is_patched = True
            _patch_config()
            _patch_model(on_new_forward)
            _patch_trainer()


def unpatch_transformers(isolation: Isolation) -> None:
    """Unless another model still needs the patches."""
    global _is_patched
    with _lock:
        _isolations.discard(isolation)
        if all(each.removed for each in _isolations):
            _undo.close()
            _is_patched = False


def _patch_config() -> None:
    """The config's own choice stays in its `__dict__`, so saving and copying never see ours."""

    def write(config: Any, name: str | None) -> None:
        config.__dict__[internals.OWN_ATTENTION] = name

    def delete(config: Any) -> None:
        config.__dict__.pop(internals.OWN_ATTENTION, None)

    register_attention()
    _replace(transformers.PreTrainedConfig, internals.OWN_ATTENTION, property(attention_name, write, delete))


def _patch_model(on_new_forward: Callable[[Any], None]) -> None:
    def set_attribute(model: Any, name: str, value: Any) -> None:
        super(transformers.PreTrainedModel, model).__setattr__(name, value)
        if name == "forward":
            on_new_forward(model)

    _replace(transformers.PreTrainedModel, "__setattr__", set_attribute)


def _patch_trainer() -> None:
    def in_training(trainer: Any, epoch_iterator: Iterator, num_batches: int, *args: Any, **kwargs: Any) -> Any:
        batches = list(islice(epoch_iterator, num_batches))
        before_trainer_counts(trainer, batches)
        return originals["get_batch_samples"](trainer, iter(batches), num_batches, *args, **kwargs)

    def in_evaluation(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        before_trainer_counts(trainer, [inputs])
        return originals["prediction_step"](trainer, model, inputs, *args, **kwargs)

    originals = {}
    for name, method in {"get_batch_samples": in_training, "prediction_step": in_evaluation}.items():
        originals[name] = getattr(transformers.Trainer, name)
        _replace(transformers.Trainer, name, wraps(originals[name])(method))


def _replace(owner: type, name: str, ours: Any) -> None:
    before = vars(owner).get(name)
    setattr(owner, name, ours)

    @_undo.callback
    def put_back() -> None:
        if vars(owner).get(name) is not ours:  # another library has wrapped ours since, so it has to stay
            return
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
