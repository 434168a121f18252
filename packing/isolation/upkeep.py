"""Keeping the policy and the patches in step with the model.

Models change after `isolate`: they get adapters, checkpointing, hooks and shards, and move to a GPU. So each call
patches what is new, and a new module or device has the policy decided again.
"""

from dataclasses import replace
from typing import Any

from ..models import internals, sharding
from .deciding.search import decide
from .patch import Patch
from .policy import CUT, Isolation, Policy, cut_of, slow_but_exact
from .running.checkpointing import FollowedCheckpoint
from .running.head import patch_head
from .running.layers import NoisePerExample, set_cut, set_cuts
from .running.scan import Scan


def scan_and_patch(isolation: Isolation) -> Scan:
    """Scan the model, and patch any checkpoint function that it has gained."""
    found = Scan(isolation.model)
    for module, name in found.checkpointed:
        if not isinstance(vars(module)[name], FollowedCheckpoint):
            vars(module)[name] = FollowedCheckpoint(vars(module)[name])
    return found


def refresh(isolation: Isolation, found: Scan, entry: Patch) -> tuple[Policy, Scan]:
    """Bring the policy, and the patches on the head, the cuts and NEFTune, up to date. The scan may be new too."""
    model = isolation.model
    with isolation.lock:
        if isolation.trial:
            return isolation.trial.policy, found
        sharding.refuse_split_rows()
        if _is_out_of_date(isolation, found):
            isolation.policy, isolation.ranks_agree = None, False
        if found.is_sharded and not isolation.ranks_agree:
            _agree_on_policy(isolation, entry)
            found = scan_and_patch(isolation)
        elif isolation.policy is None:
            examine(isolation, entry.module, entry)
            found = scan_and_patch(isolation)
        policy = isolation.policy
    assert policy is not None

    for module in found.cut_modules:
        set_cut(module, cut_of(module))  # patches it again if another library has replaced its `forward`
    if isolation.options.remove_padding:
        patch_head(model)
    hooks = internals.forward_hooks(model.get_input_embeddings())
    for key, hook in hooks.items():
        if "neftune" in getattr(hook, "__name__", ""):
            hooks[key] = NoisePerExample(hook)  # under the same key, so that Trainer can still remove it
    return policy, found


def examine(isolation: Isolation, start: Any, forward: Any) -> Policy:
    with isolation.lock:  # no other thread may find the model without a policy in between
        return adopt(isolation, decide(isolation, start, forward))


def adopt(isolation: Isolation, policy: Policy) -> Policy:
    isolation.policy, isolation.standings = policy, {}
    set_cuts(isolation.model, policy.cuts)
    if policy.why_per_example:
        isolation.warn_once(slow_but_exact(isolation.model, policy.why_per_example))
    return policy


def _is_out_of_date(isolation: Isolation, found: Scan) -> bool:
    policy = isolation.policy
    if policy is None or found.has_new_module:
        return True
    # On another device a module may gain or lose a kernel that takes boundaries. Attention chooses at each call.
    has_cuts = policy.why_per_example or found.cut_modules
    return bool(has_cuts) and policy.device != next(isolation.model.parameters()).device.type


def _agree_on_policy(isolation: Isolation, entry: Patch) -> None:
    """Give every rank the policy of the first rank that has one. Often only rank 0 had weights before sharding.

    If none has one, all ranks decide together, because the experiments call the sharded layers.
    """
    model, own = isolation.model, isolation.policy
    if own is not None:  # wrappers may have renamed the modules since
        own = replace(own, cuts={name: cut for name, module in model.named_modules() if (cut := cut_of(module))})
    agreed = sharding.first_offer(own, model)
    if agreed is None:
        agreed = sharding.first_offer(decide(isolation, entry.module, entry), model)
    adopt(isolation, agreed)
    isolation.ranks_agree = True


def remove_patches(model: Any) -> None:
    """Take the cuts, and the patches for checkpointing and NEFTune, off the model."""
    for module in model.modules():
        attributes = vars(module)
        set_cut(module, None)
        attributes.pop(CUT)
        for name in internals.CHECKPOINT_FUNCTIONS:
            if isinstance(attributes.get(name), FollowedCheckpoint):
                attributes[name] = attributes[name].checkpoint
        hooks = internals.forward_hooks(module)
        hooks.update({key: hook.hook for key, hook in hooks.items() if isinstance(hook, NoisePerExample)})
