"""`isolate`, and `autopack` and `restore`, for models."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from ..core.errors import PackingError, require_choice, warn
from ..models import internals, sharding
from ..models.anatomy import bodies, language_models, outermost_text_models, text_models
from ..models.devices import input_device, is_accelerator, pick_device
from .attention.choose import KERNEL_NAMES
from .call import FollowedCheckpoint
from .dispatch import Entry, enter_a_new_forward
from .forward import add_guard, remove_guard
from .global_patches import patch_transformers, unpatch_transformers
from .head import DistinctHead, DistinctLoss
from .layers import NoisePerExample
from .per_segment import set_cut
from .probe import WrongDevice, probe_model, wrapper_problem
from .refusals import no_packed_rows
from .state import CUT, ISOLATION, Isolation, Options, is_isolated, isolations_in

Model = TypeVar("Model", bound=nn.Module)


def isolate(model: Model, *, kernel: str = "auto", check: bool = True) -> Model:
    """Make `model` treat each example of a packed row as if it were alone. In place; returns `model`.

    Padded batches, `generate`, `state_dict` and `save_pretrained` give what they gave before, except that a 4D mask of
    0 and 1 is made to block, and `nn.DataParallel` is refused. Made-up rows decide how each layer is handled. A model
    that cannot be made exact is refused, and left as it was. A model that is autopacked stays so.

    While any model is isolated, three of transformers' classes are patched (see `isolation/global_patches`).

    Args:
        model: a transformers language model, or a wrapper around one or more, such as PEFT's.
        kernel: "auto", or one of "flash_attention_2", "flash_attention_3", "flash_attention_4", "torch_varlen"
            and "sdpa".
        check: run the *self-check*, which compares the first call of each kind with the untouched model, and a later
            one now and then. It has nothing to do with `packing.check`.
    """
    _set_up(model, kernel=kernel, check=check)
    return model


def autopack_model(model: Model, *, share_prefixes: bool = True, kernel: str = "auto", check: bool = True) -> Model:
    """`packing.autopack` for a model: isolate it, and pack every padded batch on its way in."""
    _set_up(model, kernel=kernel, check=check, remove_padding=True, share_prefixes=share_prefixes)
    return model


def autopack_keeping_options(model: nn.Module) -> None:
    """A model that is isolated already keeps its `kernel` and its `check`."""
    _set_up(model, remove_padding=True, share_prefixes=True)


def restore_model(model: Model) -> Model:
    gc.collect()  # an isolated model that was dropped, but not yet freed, would keep transformers patched
    for isolation in isolations_in(model):
        _uninstall(isolation)
    return model


@contextmanager
def temporarily_isolated(model: nn.Module, kernel: str = "auto") -> Iterator[None]:
    """For experiments that must leave the model as it was. Holds no lock: the caller owns the model."""
    if is_isolated(model):
        yield
        return
    _set_up(model, kernel=kernel, check=False)
    try:
        yield
    finally:
        for isolation in isolations_in(model):
            _uninstall(isolation)


def _set_up(model: nn.Module, **options: Any) -> None:
    require_choice("kernel", options.get("kernel", "auto"), ["auto", *KERNEL_NAMES])
    isolations = [vars(inner).get(ISOLATION) or Isolation(inner) for inner in language_models(model)]
    earlier = {each: (each.options, each.wrapper_problem) for each in isolations if is_isolated(each.model)}
    for message in internals.missing_capabilities():
        warn(message)
    try:
        for isolation in isolations:
            isolation.options = replace(isolation.options, **options)
            isolation.policy, isolation.ranks_agree, isolation.kernels = None, False, {}
            _install(isolation)
        probed = [isolation for isolation in isolations if _probe_if_it_can_run(isolation, model)]
        for isolation in probed:  # only now, as the wrapper may call all of its models
            _probe_wrapper(isolation, model)
    except BaseException:
        for isolation in isolations:
            if isolation in earlier:  # it stays isolated, and is probed at its next packed call
                isolation.options, isolation.wrapper_problem = earlier[isolation]
            else:
                _uninstall(isolation)
        raise
    for inner in outermost_text_models(model):
        if ISOLATION not in vars(inner):
            warn(f"{type(inner).__name__} is an encoder-decoder, which cannot be packed, so it is left as it is.")


def _probe_if_it_can_run(isolation: Isolation, outermost: nn.Module) -> bool:
    """A model that has no weights yet, is sharded or needs a GPU is probed at its first packed call instead."""
    inner = isolation.model
    if all(parameter.is_meta for parameter in inner.parameters()) or sharding.is_sharded(outermost.modules()):
        return False
    try:
        probe_model(isolation, inner, inner)
    except WrongDevice:
        if is_accelerator(pick_device()) and not is_accelerator(input_device(inner)):
            return False  # its kernels may need a GPU, and Trainer will move it there
        raise
    return True


def _probe_wrapper(isolation: Isolation, outermost: nn.Module) -> None:
    wrapper = _unknown_wrapper(outermost, isolation.model)
    if wrapper is not None and isolation.policy is not None:
        isolation.wrapper_problem = wrapper_problem(isolation, isolation.policy, wrapper)
    if isolation.why_needs_padded_batch and not isolation.options.remove_padding:
        raise PackingError(no_packed_rows(wrapper or isolation.model, isolation.why_needs_padded_batch))


def _unknown_wrapper(outermost: nn.Module, inner: nn.Module) -> nn.Module | None:
    """The outermost wrapper around `inner` that may compute something. Those of torch and PEFT only pass calls on."""
    for module in outermost.modules():
        if module is inner:
            break
        if not type(module).__module__.startswith(("torch.", "peft.")) and inner in module.modules():
            return module
    return None


def _install(isolation: Isolation) -> None:
    model = isolation.model
    vars(model)[ISOLATION] = isolation
    patch_transformers(isolation, enter_a_new_forward)
    own_bodies = bodies(model)
    for module in text_models(model):
        entry = Entry.on(module) or Entry(module, isolation, module in own_bodies)
        entry.isolation = isolation  # the entry may be an old one that another library's patch kept in place
    # Trainer reads the model's signature to choose its columns, so that entry must also be above Accelerate's hooks.
    if internals.FORWARD_BENEATH_HOOKS in vars(model) and not isinstance(vars(model).get("forward"), Entry):
        Entry(model, isolation, model in own_bodies, outermost=True)
    for module in {model, own_bodies[0]}:
        add_guard(module)


def _uninstall(isolation: Isolation) -> None:
    model = isolation.model
    isolation.removed, isolation.options = True, Options()
    if isolation.step_capacity is not None:
        isolation.step_capacity.stop_measuring()
    _remove_layer_patches(model)
    for module in model.modules():
        for kind in (Entry, Entry, DistinctHead):  # there may be an entry above Accelerate's hooks, and one beneath
            if patch := kind.on(module):
                patch.remove()
        remove_guard(module)
    for name, value in list(vars(model).items()):
        if isinstance(value, DistinctLoss | Isolation):
            del vars(model)[name]
    unpatch_transformers(isolation)


def _remove_layer_patches(model: Any) -> None:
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
