"""Every private name of torch, transformers and TRL that this library uses. Look here first after an upgrade.

A private function or class may be gone in the next release. So none is imported: each is listed under the feature
that needs it, and looked up when used. If one is missing, that feature is off, and `isolate` warns of it.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from enum import Enum
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from ..core.errors import PackingError


class Capability(Enum):
    """What each is called in messages, and then the private names that it needs."""

    STEPS = (
        "Sharing across micro-batches",
        "torch._C._current_graph_task_id",
        "torch.autograd.Variable._execution_engine",
    )
    ANY_CHECKPOINTING = (
        "Gradient checkpointing other than that of transformers or of torch's wrapper",
        "torch._C._current_graph_task_id",
        "torch.autograd.Variable._execution_engine",
        "torch.autograd._get_sequence_nr",
        "torch._C._current_autograd_node",
        "torch._C._autograd._top_saved_tensors_default_hooks",
    )
    COMPILING = (
        "torch.compile",
        "torch._C._dynamo.eval_frame.get_eval_frame_callback",
        "torch._C._dynamo.eval_frame.set_eval_frame",
        "torch._dynamo.maybe_mark_dynamic",
        "torch._C._SetExcludeDispatchKeyGuard",
    )
    TRANSFORMS = ("torch.func", "torch._C._are_functorch_transforms_active", "torch._C._DisableFuncTorch")
    GLOBAL_HOOKS = (
        "Checking calls under global module hooks",
        "torch.nn.modules.module._global_forward_pre_hooks",
        "torch.nn.modules.module._global_forward_hooks",
    )
    LAZY_LOGITS = ("Copying logits only when they are read", "torch.Tensor._make_wrapper_subclass")
    DISTINCT_LOSS = ("Taking the loss once for each distinct token", "transformers.loss.loss_utils.ForCausalLMLoss")
    NOISE_OF_SUMS = ("Measuring the noise of long sums", "torch.utils._python_dispatch.TorchDispatchMode")
    VARLEN_KERNEL = ("The torch_varlen kernel", "torch.ops.aten._flash_attention_forward")
    PREFIX_KERNEL = (
        "The CPU's kernel for shared prefixes",
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    )
    HUB_KERNELS = ("A kernel from the Hub", "transformers.modeling_flash_attention_utils.lazy_import_flash_attention")


def lacks(name: str) -> str:
    """For a message: that this name is missing, and from which versions."""
    libraries = [each for each in ("torch", "transformers", "trl") if each in sys.modules]
    return f"{name} is missing ({', '.join(f'{each} {sys.modules[each].__version__}' for each in libraries)})"


@cache
def why_missing(capability: Capability) -> str | None:
    for name in capability.value[1:]:
        try:
            resolve_name(name)
        except (AttributeError, ImportError):
            return lacks(name)
    return None


def has(capability: Capability) -> bool:
    return why_missing(capability) is None


def missing_capabilities() -> list[str]:
    """A warning for each. This looks the names up anew."""
    why_missing.cache_clear()
    missing = [each for each in Capability if not has(each)]
    return [f"{each.value[0]} is not supported, because {why_missing(each)}. Upgrade packing-lab." for each in missing]


def require(name: str, feature: str, owner: Any = None) -> Any:
    """An attribute of `owner`, or else a full dotted name, for a feature that cannot work without it."""
    try:
        return resolve_name(name) if owner is None else getattr(owner, name)
    except (AttributeError, ImportError):
        raise PackingError(f"{feature} is not supported, because {lacks(name)}. Upgrade packing-lab.") from None


# The attributes of modules and tensors.

WEIGHT_TABLES = ("_parameters", "_buffers")  # in which `module.weight` is looked up
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_TABLES = (*FORWARD_HOOK_TABLES, "_backward_pre_hooks", "_backward_hooks")
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # where transformers keeps a layer's checkpoint function
CHECKPOINT_FUNCTIONS = (CHECKPOINT_FUNCTION, "checkpoint_fn")  # and that of torch's CheckpointWrapper
ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")  # of a PEFT layer
FORWARD_BENEATH_HOOKS = "_old_forward"  # what Accelerate's device hooks call, and put back when they are removed


def all_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in another order, and several times faster."""
    modules, seen = [model], {model, None}
    for module in modules:  # the list grows as it is read
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules


def all_in(modules: list[nn.Module], table: str) -> list[Tensor]:
    """The tensors in one of their `WEIGHT_TABLES`."""
    return [tensor for module in modules for tensor in vars(module)[table].values() if tensor is not None]


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """This and the tables of hooks below are live: writing to one changes its owner."""
    return module._buffers


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def global_forward_hooks() -> list[dict[int, Any]]:
    if not has(Capability.GLOBAL_HOOKS):
        return []
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def accumulation_hooks(parameter: Tensor) -> dict[int, Any]:
    """Those that run once a gradient is complete, such as a fused optimiser's."""
    hooks = parameter._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


def gradient_hooks(parameter: Tensor) -> list[Any]:
    return [*(parameter._backward_hooks or {}).values(), *accumulation_hooks(parameter).values()]


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def remove_hooks(module: nn.Module, hooks: list[Any]) -> None:
    """By their functions, because a hook's handle does not survive copying the model."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, own in table.items() if own in hooks]:
            del table[key]
            module._forward_hooks_with_kwargs.pop(key, None)


def enclosing_calls() -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """The modules that this thread is inside a call of, from the innermost out, each with its keyword arguments."""
    frame, module_call = inspect.currentframe(), inspect.unwrap(nn.Module.__call__).__code__
    while frame := frame and frame.f_back:
        if frame.f_code is module_call:
            module, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
            yield module, {"input_ids": args[0], **kwargs} if args else kwargs


def is_replica(module: nn.Module) -> bool:
    """Whether it is one of the copies that `nn.DataParallel` makes for each call."""
    return getattr(module, "_is_replica", False)


def viewed_tensor(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def write_counts(tensors: list[Any]) -> list[int]:
    """How often each has been changed in place."""
    return [tensor._version for tensor in tensors]


def tensor_without_memory(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass whose `__torch_dispatch__` supplies the values."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


# Sharding.


def is_partitioned(module: nn.Module) -> bool:
    """Whether ZeRO-3 has partitioned the module's own weights."""
    return any(hasattr(weight, "ds_id") for weight in module._parameters.values())


def full_shape(weight: Tensor) -> tuple[int, ...]:
    """Also of a weight that ZeRO-3 has partitioned, which has no values of its own."""
    return tuple(getattr(weight, "ds_shape", weight.shape))


def modules_of_unit(module: Any) -> tuple[nn.Module, ...]:
    """The modules whose weights FSDP2 gathers together with this one's. Empty if it is no unit of FSDP2."""
    return module._get_fsdp_state()._modules if hasattr(module, "_get_fsdp_state") else ()


def without_fsdp_casts(module: Any) -> tuple[Any, dict[str, Any]] | None:
    """For a unit of FSDP2: its state, and the attributes with which that casts no inputs or outputs."""
    if not hasattr(module, "_get_fsdp_state"):
        return None
    state = module._get_fsdp_state()
    return state, {"_mp_policy": replace(state._mp_policy, cast_forward_inputs=False, output_dtype=None)}


# Autograd.


def backward_pass_id() -> int:
    """A number for the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id() if has(Capability.STEPS) else -1


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """The number that autograd will give the next node that this thread makes."""
    return torch.autograd._get_sequence_nr() if has(Capability.ANY_CHECKPOINTING) else 0


def current_node_number() -> int | None:
    """The number of the node whose gradient this thread is computing."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_in_a_checkpoint() -> bool:
    """In one that is not reentrant. Its nodes are made as usual, and the first that needs a value recomputes it all."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) if has(Capability.ANY_CHECKPOINTING) else None
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def is_being_transformed() -> bool:
    """By `torch.func` or `torch.jit.trace`, under which the values of a batch cannot be read."""
    return torch.jit.is_tracing() or (has(Capability.TRANSFORMS) and torch._C._are_functorch_transforms_active())


def outside_transforms() -> Any:
    return torch._C._DisableFuncTorch() if has(Capability.TRANSFORMS) else nullcontext()


def replacing_operators(handler: Callable[..., Any]) -> AbstractContextManager:
    """Within it, `handler(operator, types, args, kwargs)` runs in place of each operator, in a backward pass too."""
    if not has(Capability.NOISE_OF_SUMS):
        return nullcontext()

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True  # such as flex attention

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(operator, types, args, kwargs or {})

    return Mode()


# torch.compile.

# Returns the compiler that `torch.compile` has installed for this thread, or None. A Python function around it would
# itself be compiled. Calling `NoneType` returns None.
active_compiler: Any = torch._C._dynamo.eval_frame.get_eval_frame_callback if has(Capability.COMPILING) else type(None)


def call_under(compiler: Any, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """From inside `torch.compiler.disable`, call a function with an earlier `active_compiler()` back in force."""
    if compiler is None:
        return function(*args, **kwargs)
    disabled = torch._C._dynamo.eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(disabled)


def varying_size(size: int) -> Tensor:
    """An empty tensor of this length, which `torch.compile` does not take for a constant."""
    tensor = torch.empty(size, 0)
    if has(Capability.COMPILING):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """A registered operator's code runs with autograd switched off at a deeper level than `no_grad`."""
    keys, exclude = torch.DispatchKey, require("torch._C._SetExcludeDispatchKeyGuard", "torch.compile")
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


# Attention.

OWN_ATTENTION = "_attn_implementation_internal"  # where a config keeps the name that `attention_implementation` reads


def attention_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_attention_implementation(config: Any, name: str | None) -> None:
    """For the config and its sub-configs, without the checks and downloads of `set_attn_implementation`."""
    config._attn_implementation = name


def own_attention_implementation(config: Any) -> str | None:
    """What the model was loaded with, also inside a packed row."""
    return config.__dict__.get(OWN_ATTENTION)


def varlen_flash_attention(*args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's own FlashAttention 2, which has a backward pass.

    `args` are the query, the key, the value, their offsets and longest runs, the dropout, and whether it is causal.
    """
    return torch.ops.aten._flash_attention_forward(*args, return_debug_mask=False, **kwargs)[0]


def hub_varlen_function(repository: str) -> Callable[..., Any] | None:
    """`flash_attn_varlen_func` of the Hub kernel that transformers fetched when it loaded a model."""
    if not has(Capability.HUB_KERNELS):
        return None
    functions, _ = resolve_name(Capability.HUB_KERNELS.value[1])(repository)
    return functions[1]


def cpu_flash_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The kernel behind SDPA on a CPU. Unlike SDPA, it also gives the logarithm of each softmax's denominator."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, causal, scale=scale)


def cpu_flash_attention_backward(tensors: tuple[Tensor, ...], causal: bool, scale: float) -> tuple[Tensor, ...]:
    """From the output's gradient, the query, the key, the value and the two results of `cpu_flash_attention`."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, scale=scale)


# Training. `steps/trainer` also overrides two private methods of GRPO's.

_CHECKING = "Checking a Trainer"


def trainer_inputs(trainer: Any, batch: Any) -> Any:
    """What `training_step` hands to `compute_loss`. GRPO generates and scores its completions here."""
    return require("_prepare_inputs", _CHECKING, trainer)(batch)


def is_causal_lm_loss(loss: Any) -> bool:
    return has(Capability.DISTINCT_LOSS) and loss is resolve_name(Capability.DISTINCT_LOSS.value[1])


def keep_unused_columns(trainer: Any) -> list[bool]:
    """Make a copy of a trainer leave its dataset's columns in place. The list fills if it would have removed any."""
    asked = []

    def keep(dataset: Any, description: str | None = None) -> Any:
        asked.append(True)
        return dataset

    require("_remove_unused_columns", _CHECKING, trainer)
    trainer._remove_unused_columns = keep
    return asked


def without_unused_columns(trainer: Any, collator: Any) -> Any:
    return require("_get_collator_with_removed_columns", _CHECKING, trainer)(collator)


def trl_prepared_its_dataset(trainer: Any) -> bool:
    return hasattr(trainer, "_prepare_dataset") and not getattr(trainer, "_skip_prepare_dataset", False)
