"""Keeping a call in fp32, once its weights are: no autocast, no TF32, and no narrow inputs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..models import internals
from ..models.anatomy import body_of, config_of, uses_flash_attention
from ..models.devices import autocast, input_device, uses_tf32, without_tf32
from ..models.experiments import overridden
from ..models.gradients import is_half_precision


@contextmanager
def computing_in_fp32(model: Any) -> Iterator[None]:
    device, body = input_device(model), body_of(model)
    with ExitStack() as stack:
        stack.enter_context(autocast(device, None))
        stack.enter_context(_autocast_ignored())
        if uses_tf32(device):
            stack.enter_context(without_tf32())
        if uses_flash_attention(model):
            stack.enter_context(_narrow_only_in_attention(model))
        for module in model.modules():
            if change := internals.without_fsdp_casts(module):
                stack.enter_context(overridden(change[:1], **change[1]))
            if module is body or internals.has_pre_hooks(module):  # a hook may put a narrow mask in
                stack.enter_context(module.register_forward_pre_hook(_widen_inputs, with_kwargs=True))
        yield


def widened(value: Any) -> Any:
    return value.float() if is_half_precision(value) else value


def _widen_inputs(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return tuple(map(widened, args)), {name: widened(value) for name, value in kwargs.items()}


def _autocast_ignored() -> Any:
    """The job's own code enters autocast, so switching it off from outside is not enough."""
    switch: Any = torch.set_autocast_enabled
    thread = threading.get_ident()

    def switch_off(*args: Any) -> None:
        switch(*args[:-1], args[-1] and threading.get_ident() != thread)

    return overridden([torch], set_autocast_enabled=switch_off)


@contextmanager
def _narrow_only_in_attention(model: Any) -> Iterator[None]:
    """Flash attention has no fp32, and another kernel would find other boundaries. So it stays, with its noise."""
    name = str(internals.own_attention_implementation(config_of(model)))
    functions = internals.require("transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS", "Checking flash attention")
    attend = functions[name]

    def narrowly(module: nn.Module, *args: Any, **kwargs: Any) -> tuple:
        output, *rest = attend(module, *(tensor.bfloat16() for tensor in args[:3]), *args[3:], **kwargs)
        return output.float(), *rest

    functions[name] = narrowly
    try:
        yield
    finally:
        del functions[name]
        if functions.get(name) is not attend:
            functions[name] = attend
