"""Hooks that notice a packed batch which went round `isolate`, because another library replaced `forward`.

Hooks outlive such a replacement. They cannot mend the call, but they keep it from leaking in silence.
"""

import threading
from typing import Any

import torch
from torch import nn

from ...batch.contents import read_contents
from ...devices import HOW_TO_USE_ONE_GPU
from ...errors import PackingError
from ...models import internals
from ..patch import Patch
from .scopes import current_scope

_thread = threading.local()
BYPASSED = (
    "Something has replaced a forward method of this model since it was isolated, so the examples of this row could "
    "read each other. Call packing.isolate(model) again, after every other library has patched the model."
)


def note_packed_pass() -> None:
    _thread.packed_pass = True


def add(module: nn.Module) -> None:
    remove(module)
    module.register_forward_pre_hook(before_call)
    module.register_forward_hook(after_call, with_kwargs=True)


def remove(module: nn.Module) -> None:
    internals.remove_hooks(module, [before_call, after_call])


def _may_be_bypassed(module: nn.Module) -> bool:
    return not torch.compiler.is_compiling() and current_scope() is None and Patch.on(module) is None


def before_call(module: nn.Module, args: tuple) -> None:
    if internals.is_replica(module):  # its `forward` would still call the original, on the first GPU
        raise PackingError(
            "An isolated model cannot run under nn.DataParallel, which Trainer uses when plain python sees several "
            f"GPUs. Start with torchrun, or {HOW_TO_USE_ONE_GPU}."
        )
    if _may_be_bypassed(module):
        _thread.packed_pass = False


def after_call(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    if _may_be_bypassed(module) and not getattr(_thread, "packed_pass", False):
        contents = read_contents({"input_ids": args[0] if args else None, **kwargs})
        if contents is not None and contents.packed:
            raise PackingError(BYPASSED)
