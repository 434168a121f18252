"""Every private name of torch and transformers that this library uses. Look here first after an upgrade."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, checkpoint
from transformers import PreTrainedConfig, PreTrainedModel, modeling_flash_attention_utils
from transformers.loss.loss_utils import LOSS_MAPPING

_IMPLEMENTATION = "_attn_implementation_internal"

# Where transformers and torch's CheckpointWrapper keep the function that checkpoints a layer.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
CHECKPOINT_FUNCTIONS = (CHECKPOINT_FUNCTION, "checkpoint_fn")
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")  # a module's attributes
HOOK_TABLES = (*FORWARD_HOOK_TABLES, "_backward_pre_hooks", "_backward_hooks")
GLOBAL_FORWARD_HOOKS = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)
RECOMPUTED_ENOUGH = checkpoint._StopRecomputationError  # with which a checkpoint ends a function early
ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")  # of a layer of PEFT's
FORWARD_BENEATH_HOOKS = "_old_forward"  # what Accelerate's device hooks call, and put back when they are removed

COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)  # behind `.to()`, `.float()` and `.clone()`
OperatorMode = _python_dispatch.TorchDispatchMode  # sees every operator, those of a backward pass too
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # for a tensor subclass that only handles operators


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str | None) -> None:
    """For the config and its sub-configs, without the checks and downloads of `set_attn_implementation`."""
    config._attn_implementation = name


def override_attention_implementation(override: Callable[[Any], str | None]) -> None:
    """From now on, a config names `override(config)` as its attention wherever that is not None.

    The config's own choice stays in its `__dict__`, so saving and copying do not see the override.
    """
    if isinstance(vars(PreTrainedConfig).get(_IMPLEMENTATION), property):
        return

    def read(config: Any) -> str | None:
        return override(config) or config.__dict__.get(_IMPLEMENTATION)

    def write(config: Any, name: str | None) -> None:
        config.__dict__[_IMPLEMENTATION] = name

    def delete(config: Any) -> None:
        config.__dict__.pop(_IMPLEMENTATION, None)

    setattr(PreTrainedConfig, _IMPLEMENTATION, property(read, write, delete))


def own_attention_implementation(config: Any) -> str | None:
    """What the config names by itself, whatever `override_attention_implementation` says."""
    return config.__dict__.get(_IMPLEMENTATION)


def after_forward_is_set(callback: Callable[[Any], None]) -> None:
    """From now on, `model.forward = ...` on any transformers model is followed by `callback(model)`."""

    def set_attribute(model: Any, name: str, value: Any) -> None:
        super(PreTrainedModel, model).__setattr__(name, value)
        if name == "forward":
            callback(model)

    PreTrainedModel.__setattr__ = set_attribute


def all_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in another order, without the Python call that it makes for each module at each depth."""
    modules, seen = [model], {model, None}
    for module in modules:  # the list grows as it is read
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules


def all_in(modules: list[nn.Module], table: str) -> list[Tensor]:
    """Their own "_parameters" or "_buffers"."""
    return [tensor for module in modules for tensor in vars(module)[table].values() if tensor is not None]


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's live table of forward hooks."""
    return module._forward_hooks


def remove_hooks(module: nn.Module, hooks: list[Any]) -> None:
    """Forward hooks and pre-hooks whose handles were not kept, as a handle does not survive copying the model."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, own in table.items() if own in hooks]:
            del table[key]
            module._forward_hooks_with_kwargs.pop(key, None)


def enclosing_calls() -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """Each module that this thread is in a call of, from the innermost out, with the keywords that it was given."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is nn.Module._call_impl.__code__:
            module, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
            yield module, {"input_ids": args[0], **kwargs} if args else kwargs


def is_replica(module: nn.Module) -> bool:
    """Whether it is one of the copies that `nn.DataParallel` makes for each call."""
    return getattr(module, "_is_replica", False)


def loss_function(model: Any) -> Any:
    """`model.loss_function`, without the warning that it logs for a model that names none."""
    return vars(model).get("_loss_function") or LOSS_MAPPING.get(getattr(model, "loss_type", None) or "ForCausalLM")


def forget_loss_function(model: Any) -> None:
    """Undo `model.loss_function = ...`."""
    vars(model).pop("_loss_function", None)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers: writing to it changes the module."""
    return module._buffers


WEIGHT_TABLES = ("_parameters", "_buffers")  # a module's attributes, in which `module.weight` is looked up


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def viewed_tensor(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def without_fsdp_casts(module: Any) -> tuple[Any, dict[str, Any]] | None:
    """For a unit of FSDP2: an object, and the attributes with which it leaves inputs and outputs in their type."""
    if not hasattr(module, "_get_fsdp_state"):
        return None
    state = module._get_fsdp_state()
    return state, {"_mp_policy": replace(state._mp_policy, cast_forward_inputs=False, output_dtype=None)}


def tensor_without_memory(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass whose `__torch_dispatch__` supplies the values."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def write_counts(tensors: list[Any]) -> list[int]:
    return [tensor._version for tensor in tensors]


def is_partitioned(module: nn.Module) -> bool:
    """Whether ZeRO-3 has partitioned the module's own weights."""
    for weight in module._parameters.values():
        if weight is not None:
            return hasattr(weight, "ds_id")
    return False


def modules_of_unit(module: Any) -> tuple[nn.Module, ...]:
    """The modules whose weights FSDP2 gathers together with this one's. Empty if it is no unit of FSDP2."""
    return module._get_fsdp_state()._modules if hasattr(module, "_get_fsdp_state") else ()


def full_shape(weight: Tensor) -> tuple[int, ...]:
    """Also of a weight that ZeRO-3 has partitioned, which has no values of its own."""
    return tuple(getattr(weight, "ds_shape", weight.shape))


def backward_pass_id() -> int:
    """A number for the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """The number that autograd will give the next node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def current_node_number() -> int | None:
    """The number of the node whose gradient this thread is computing."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_in_a_checkpoint() -> bool:
    """In one that is not reentrant. Its nodes are made as usual, and the first that needs a value recomputes it all."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def is_being_transformed() -> bool:
    """By `torch.func` or `torch.jit.trace`, which both need to follow every value through the model."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def outside_transforms() -> Any:
    return torch._C._DisableFuncTorch()


# Gives what `torch.compile` has installed to compile the Python functions that this thread calls, or None.
active_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback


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
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """A registered operator's code runs with autograd switched off at a deeper level than `no_grad`."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def varlen_flash_attention(*args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's own FlashAttention 2, which has a backward pass.

    `args` are the query, the key, the value, their offsets and longest runs, the dropout, and whether it is causal.
    """
    return torch.ops.aten._flash_attention_forward(*args, return_debug_mask=False, **kwargs)[0]


def hub_varlen_function(repository: str) -> Callable[..., Any] | None:
    """`flash_attn_varlen_func` of the Hub kernel that transformers fetched when it loaded a model."""
    functions, _ = modeling_flash_attention_utils.lazy_import_flash_attention(repository)
    return functions[1]


def cpu_flash_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The kernel behind SDPA on a CPU. Unlike SDPA, it also gives the logarithm of each softmax's denominator."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, causal, scale=scale)


def cpu_flash_attention_backward(tensors: tuple[Tensor, ...], causal: bool, scale: float) -> tuple[Tensor, ...]:
    """From the output's gradient, the query, the key, the value and the two results of `cpu_flash_attention`."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, scale=scale)


def is_registered_operator(function: Any) -> bool:
    """Whether it is called as `torch.ops.*`, as the kernels of bitsandbytes and flash-attn are."""
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def gradient_hooks(parameter: Tensor) -> list[Any]:
    return [*(parameter._backward_hooks or {}).values(), *accumulation_hooks(parameter).values()]


def accumulation_hooks(parameter: Tensor) -> dict[int, Any]:
    """The live table of the hooks that run once a gradient is complete, such as a fused optimiser's."""
    hooks = parameter._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


def before_trainer_counts(callback: Callable[[Any, list[Any]], None]) -> None:
    """From now on, `callback(trainer, batches)` runs before any Trainer counts the labels of its batches."""
    from transformers import Trainer

    count = Trainer._get_num_items_in_batch
    if getattr(count, "callback", None) is callback:
        return

    @wraps(count)
    def counting(trainer: Any, batches: list[Any], *args: Any, **kwargs: Any) -> Any:
        callback(trainer, batches)
        return count(trainer, batches, *args, **kwargs)

    vars(counting)["callback"] = callback
    Trainer._get_num_items_in_batch = counting


def trainer_inputs(trainer: Any, batch: Any) -> Any:
    """What `training_step` hands to `compute_loss`. GRPO generates and scores its completions here."""
    return trainer._prepare_inputs(batch)


def keep_unused_columns(trainer: Any) -> list[bool]:
    """Make a copy of a trainer leave its dataset's columns in place. The list fills if it would have removed any."""
    asked = []

    def keep(dataset: Any, description: str | None = None) -> Any:
        asked.append(True)
        return dataset

    trainer._remove_unused_columns = keep
    return asked


def without_unused_columns(trainer: Any, collator: Any) -> Any:
    return trainer._get_collator_with_removed_columns(collator)


def trl_prepared_its_dataset(trainer: Any) -> bool:
    return hasattr(trainer, "_prepare_dataset") and not getattr(trainer, "_skip_prepare_dataset", False)
