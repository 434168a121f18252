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


@dataclass(frozen=True)
class Fit:
    """The policy, and the facts about the model as it is now that a call needs."""

    policy: Policy
    configs: tuple[Any, ...]
    cut_modules: list[nn.Module]
    sharded: bool
    noisy_embeddings: bool  # NEFTune is on


def refit(isolation: Isolation, entered: nn.Module, forward: Callable[..., Any]) -> Fit | None:
    """For a call that has reached `entered`, whose hooks have run. `forward` calls it again without them.

    None means that PEFT has handed the layers something for each row of this batch, so it cannot be packed.
    """
    modules = list(isolation.model.modules())
    if any(map(_has_row_hook, modules)):
        return None
    with isolation.deciding:  # waits only while another thread decides
        sharded = sharding.is_sharded(modules)
        if not isolation.in_trial:
            sharding.refuse_split_rows()
            if _is_stale(isolation, modules):
                isolation.policy, isolation.ranks_agree = None, False
            if sharded and not isolation.ranks_agree:
                sharding.agree_on_policy(isolation, lambda: decide(isolation, entered, forward))
            elif isolation.policy is None:
                decide(isolation, entered, forward)
        policy = isolation.policy
    assert policy is not None

    follow_checkpoints(modules)
    if isolation.wishes.unpads:
        patch_head(isolation.model)
    cut_modules = [module for module in modules if cut_of(module)]
    for module in cut_modules:
        set_cut(module, cut_of(module))  # patches it again if another library has replaced its `forward`
    if policy.per_example or cut_modules:
        sharding.refuse_zero_3(isolation.model)
    configs = [vars(module).get("config") for module in modules]
    distinct_configs = {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}
    noisy = _scale_noise_per_example(isolation.model.get_input_embeddings())
    return Fit(policy, tuple(distinct_configs.values()), cut_modules, sharded, noisy)


def _is_stale(isolation: Isolation, modules: list[nn.Module]) -> bool:
    policy = isolation.policy
    if policy is None or any(DECISION not in vars(module) and not _only_wraps(module) for module in modules):
        return True
    # On another device a module may gain or lose a kernel that takes boundaries. Attention chooses at each call.
    has_cuts = policy.per_example or any(map(cut_of, modules))
    return bool(has_cuts) and policy.device != next(isolation.model.parameters()).device.type


def _only_wraps(module: nn.Module) -> bool:
    """As torch's wrappers for checkpointing, compiling and sharding do, and its containers."""
    return type(module).__module__.startswith("torch.") and next(module.children(), None) is not None


def follow_checkpoints(modules: Any) -> None:
    for module in modules:
        attributes = vars(module)
        for name in internals.CHECKPOINT_FUNCTIONS:
            if name in attributes and not isinstance(attributes[name], FollowedCheckpoint):
                attributes[name] = FollowedCheckpoint(attributes[name])


def _scale_noise_per_example(embeddings: nn.Module) -> bool:
    """Returns whether NEFTune is adding noise now."""
    hooks = internals.forward_hooks(embeddings)
    for key, hook in hooks.items():
        if "neftune" in getattr(hook, "__name__", ""):
            hooks[key] = NoisePerExample(hook)  # under the same key, so that Trainer can still remove it
    return embeddings.training and any(isinstance(hook, NoisePerExample) for hook in hooks.values())


def _has_row_hook(module: nn.Module) -> bool:
    """Activated LoRA and `adapter_names` reach the layers through hooks that PEFT adds for the one call."""
    hooks = internals.forward_pre_hooks(module).values()
    return any(getattr(getattr(hook, "func", None), "__module__", "").startswith("peft.") for hook in hooks)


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
