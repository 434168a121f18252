"""What a call needs to know about the model as it is now. Models gain adapters, hooks and shards after `isolate`."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ...models import internals, sharding
from ...models.hooks import Hook, is_users
from ..patch import Patch
from ..policy import CUT


class Scan:
    """One walk over the model's modules. It needs no batch, so it is done while the device is still busy."""

    def __init__(self, model: Any) -> None:
        self.cut_modules: list[nn.Module] = []
        self.checkpointed: list[tuple[nn.Module, str]] = []  # a layer, and the attribute with its checkpoint function
        self.hooks: list[Hook] = []  # the user's own forward hooks inside the model
        self.forwards: list[Any] = []  # what others have put in place of the `forward` of single modules
        self.in_training = 0  # how many modules are
        self.has_new_module = False
        self.has_adapter_by_row = False
        self.has_backward_hook = False
        modules, configs = internals.all_modules(model), {}
        for module in modules:
            attributes = vars(module)
            self.in_training += attributes["training"]
            if CUT not in attributes:
                self.has_new_module |= not _only_wraps(module)
            elif attributes[CUT]:
                self.cut_modules.append(module)
            for name in internals.HOOK_TABLES:
                if attributes[name] and module is not model:
                    self._add_hooks(attributes[name], name in internals.FORWARD_HOOK_TABLES)
            for name in internals.CHECKPOINT_FUNCTIONS:
                if name in attributes:
                    self.checkpointed.append((module, name))
            if "forward" in attributes and not isinstance(attributes["forward"], Patch):
                self.forwards.append(attributes["forward"])
            if "config" in attributes:
                configs[id(attributes["config"])] = attributes["config"]
        for table in internals.GLOBAL_FORWARD_HOOKS:
            self._add_hooks(table, is_forward=True)
        self.configs = tuple(config for config in configs.values() if isinstance(config, PreTrainedConfig))
        self.is_sharded = sharding.is_sharded(modules)

    def _add_hooks(self, table: dict[int, Any], is_forward: bool) -> None:
        for key, function in table.items():
            self.has_adapter_by_row |= _is_from_peft(function)
            if not is_users(function):
                continue
            if is_forward:
                self.hooks.append(Hook(table, key, function))
            else:
                self.has_backward_hook = True


def _only_wraps(module: nn.Module) -> bool:
    """True for torch's containers, and for its wrappers for checkpointing, compiling and sharding."""
    return type(module).__module__.startswith("torch.") and next(module.children(), None) is not None


def _is_from_peft(hook: Any) -> bool:
    """Activated LoRA and `adapter_names` reach the layers through hooks that PEFT adds for the one call."""
    return getattr(getattr(hook, "func", None), "__module__", "").startswith("peft.")
