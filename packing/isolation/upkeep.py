"""Checking, at each packed call, that the policy still fits the model.

Models change after `isolate`: they get adapters, checkpointing, hooks and shards, and move to a GPU. One walk over
the modules finds all of that. What can be mended is mended, and a new module or device has the policy decided again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..models import internals
from . import sharding
from .deciding import decide
from .head import patch_head
from .patches import FollowedCheckpoint, NoisePerExample, set_cut
from .policy import DECISION, Isolation, Policy, cut_of


class Scan:
    """One walk over the model's modules. It needs no batch, so it is done while the device is still busy."""

    def __init__(self, model: Any) -> None:
        self.modules = internals.all_modules(model)
        self.cut_modules: list[nn.Module] = []
        self.has_new_module = False
        self.has_row_hook = False
        configs = {}
        for module in self.modules:
            attributes = vars(module)
            if DECISION not in attributes:
                self.has_new_module |= not _only_wraps(module)
            elif attributes[DECISION].cut is not None:
                self.cut_modules.append(module)
            for hook in attributes[internals.PRE_HOOKS].values():
                self.has_row_hook |= _is_row_hook(hook)
            if "config" in attributes:
                configs[id(attributes["config"])] = attributes["config"]
            for name in internals.CHECKPOINT_FUNCTIONS:
                if name in attributes and not isinstance(attributes[name], FollowedCheckpoint):
                    attributes[name] = FollowedCheckpoint(attributes[name])
        self.configs = tuple(config for config in configs.values() if isinstance(config, PreTrainedConfig))
        self.sharded = sharding.is_sharded(self.modules)


@dataclass(frozen=True)
class Fit:
    """The policy, and the facts about the model as it is now that a call needs."""

    policy: Policy
    configs: tuple[Any, ...]
    cut_modules: list[nn.Module]
    sharded: bool
    noisy_embeddings: bool  # NEFTune is on
    loaded_with: str | None  # the model's own `attn_implementation`


def refit(isolation: Isolation, scan: Scan, entered: nn.Module, forward: Callable[..., Any]) -> Fit | None:
    """For a call that has reached `entered`, whose hooks have run. `forward` calls it again without them.

    None means that PEFT has handed the layers something for each row of this batch, so it cannot be packed.
    """
    if scan.has_row_hook:
        return None
    with isolation.deciding:  # waits only while another thread decides
        if not isolation.in_trial:
            sharding.refuse_split_rows()
            if _is_stale(isolation, scan):
                isolation.policy, isolation.ranks_agree = None, False
            if scan.sharded and not isolation.ranks_agree:
                sharding.agree_on_policy(isolation, lambda: decide(isolation, entered, forward))
                scan = Scan(isolation.model)
            elif isolation.policy is None:
                decide(isolation, entered, forward)
                scan = Scan(isolation.model)
        policy = isolation.policy
    assert policy is not None

    if isolation.wishes.unpads:
        patch_head(isolation.model)
    for module in scan.cut_modules:
        set_cut(module, cut_of(module))  # patches it again if another library has replaced its `forward`
    if policy.per_example or scan.cut_modules:
        sharding.refuse_zero_3(isolation.model)
    noisy = _scale_noise_per_example(isolation.model.get_input_embeddings())
    loaded_with = internals.own_attention_implementation(isolation.model.config)
    return Fit(policy, scan.configs, scan.cut_modules, scan.sharded, noisy, loaded_with)


def _is_stale(isolation: Isolation, scan: Scan) -> bool:
    policy = isolation.policy
    if policy is None or scan.has_new_module:
        return True
    # On another device a module may gain or lose a kernel that takes boundaries. Attention chooses at each call.
    has_cuts = policy.per_example or scan.cut_modules
    return bool(has_cuts) and policy.device != next(isolation.model.parameters()).device.type


def _only_wraps(module: nn.Module) -> bool:
    """As torch's wrappers for checkpointing, compiling and sharding do, and its containers."""
    return type(module).__module__.startswith("torch.") and next(module.children(), None) is not None


def _scale_noise_per_example(embeddings: nn.Module) -> bool:
    """Returns whether NEFTune is adding noise now."""
    hooks = internals.forward_hooks(embeddings)
    for key, hook in hooks.items():
        if "neftune" in getattr(hook, "__name__", ""):
            hooks[key] = NoisePerExample(hook)  # under the same key, so that Trainer can still remove it
    return embeddings.training and any(isinstance(hook, NoisePerExample) for hook in hooks.values())


def _is_row_hook(hook: Any) -> bool:
    """Activated LoRA and `adapter_names` reach the layers through hooks that PEFT adds for the one call."""
    return getattr(getattr(hook, "func", None), "__module__", "").startswith("peft.")


def restore(model: Any) -> None:
    """Take off what this file and `deciding` put on the model."""
    for module in model.modules():
        attributes = vars(module)
        set_cut(module, None)
        del attributes[DECISION]
        for name in internals.CHECKPOINT_FUNCTIONS:
            if isinstance(attributes.get(name), FollowedCheckpoint):
                attributes[name] = attributes[name].checkpoint
        hooks = internals.forward_hooks(module)
        hooks.update({key: hook.hook for key, hook in hooks.items() if isinstance(hook, NoisePerExample)})
