"""All that differs between devices: choosing one, waiting for it, its random state, its dtypes and its memory.

`torch.get_device_module` gives `torch.cuda` (which ROCm uses too), `torch.mps` or `torch.xpu`. They offer much the
same functions, but MPS lacks several. So the code here asks a module what it has, and not what it is called.
"""

import gc
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from ..core.errors import PackingError, require_choice

CPU = torch.device("cpu")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
HOW_TO_USE_ONE_GPU = "choose one GPU with CUDA_VISIBLE_DEVICES"

# The allocators of MPS and the CPU raise a plain RuntimeError, and so do cuBLAS and Intel's driver.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|allocate memory|not enough memory|invalid buffer size|ALLOC_FAILED|OUT_OF_DEVICE_MEMORY", re.I
)
_ABOUT_A_DEVICE = re.compile("cuda|gpu|cpu|device|triton|flash", re.I)


def pick_device(name: str = "auto") -> torch.device:
    """For "auto": this machine's accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or CPU
    try:
        device = torch.device(name.strip().lower().replace("rocm", "cuda"))
    except RuntimeError:
        raise PackingError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N, rocm, mps or xpu.") from None
    if device.type == "cpu":
        return CPU
    count = torch.get_device_module(accelerator).device_count() if accelerator else 0
    if not is_accelerator(device) or (device.index or 0) >= count:
        others = [f"{accelerator.type}:{index}" for index in range(count)] if accelerator else []
        raise PackingError(f"There is no {name} device here. Use {' or '.join([*others, 'cpu'])}.")
    return device


def is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type


def accelerators_of(model: nn.Module) -> list[torch.device]:
    """Those that hold its weights."""
    if torch.accelerator.current_accelerator() is None:  # which spares a walk over the model
        return []
    devices = dict.fromkeys(weight.device for weight in model.parameters())
    return [device for device in devices if is_accelerator(device)]


def device_name(device: torch.device) -> str:
    if is_accelerator(device) and hasattr(module := torch.get_device_module(device), "get_device_name"):
        return module.get_device_name(device)
    return device.type.upper()


def hide_accelerators() -> None:
    """Keep this process on the CPU. It must not have used a GPU yet."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def asks_for_another_device(error: BaseException) -> bool:
    """Whether it reads like the complaint of a layer whose kernel runs only on a GPU."""
    return bool(_ABOUT_A_DEVICE.search(str(error)))


def wait(device: torch.device) -> None:
    """Until the device has done all that was launched. A clock must do this before it is read."""
    if is_accelerator(device):
        module = torch.get_device_module(device)
        which = [device] if module.device_count() > 1 else []  # MPS takes no argument
        module.synchronize(*which)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device, without waiting for it where that is safe: on CUDA, from pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class RandomState:
    """torch's random state as it is now, on the CPU and on these accelerators."""

    def __init__(self, accelerators: Iterable[torch.device]) -> None:
        self._on_cpu = torch.get_rng_state()
        self._on_devices = {each: torch.get_device_module(each).get_rng_state(each) for each in accelerators}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and self._as_bytes() == other._as_bytes()

    def _as_bytes(self) -> list[bytes]:
        return [state.numpy().tobytes() for state in (self._on_cpu, *self._on_devices.values())]

    def restore(self) -> None:
        torch.set_rng_state(self._on_cpu)
        for device, state in self._on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def random_state_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    """What is drawn inside, on the CPU or on these devices, changes no later draw."""
    before = RandomState(filter(is_accelerator, devices))
    try:
        yield
    finally:
        before.restore()


def manual_seed(seed: int, devices: Iterable[torch.device] = ()) -> None:
    """Seed the CPU and these devices. `torch.manual_seed` would seed every device of the machine."""
    torch.default_generator.manual_seed(seed)
    for device in filter(is_accelerator, devices):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """For "auto": bf16 where the hardware has it, and otherwise fp32. Never fp16, in which some models overflow."""
    require_choice("dtype", name, ["auto", *DTYPES])
    if name != "auto":
        return DTYPES[name]
    has_bf16 = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return torch.bfloat16 if has_bf16 and has_bf16(including_emulation=False) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast casts to on this device, or None if it is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Autocast to this dtype, or with None no autocast."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def uses_tf32(device: torch.device) -> bool:
    """Reading the old flag raises once the new one has been set, as `TrainingArguments(tf32=True)` does."""
    matmul = torch.backends.cuda.matmul
    return device.type == "cuda" and (getattr(matmul, "fp32_precision", None) or matmul.allow_tf32) in ("tf32", True)


@contextmanager
def without_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    name, off = ("fp32_precision", "ieee") if hasattr(matmul, "fp32_precision") else ("allow_tf32", False)
    before = getattr(matmul, name)
    setattr(matmul, name, off)
    try:
        yield
    finally:
        setattr(matmul, name, before)


def allocated_memory(device: torch.device) -> int:
    """What this process's tensors take on an accelerator. It does not wait for the device."""
    module = torch.get_device_module(device)
    if hasattr(module, "memory_allocated"):
        return module.memory_allocated(device)
    return module.current_allocated_memory()


def free_memory(device: torch.device) -> int:
    """What more they can take without swapping."""
    on_host = psutil.virtual_memory().available
    if not is_accelerator(device):
        return on_host
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        free, total = module.mem_get_info(device)
        held = module.memory_reserved(device)
        share = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device.index)
        limit = min(free + held, int(share * total))
    else:  # a Mac's GPU shares the memory of the host
        limit = min(on_host + module.driver_allocated_memory(), module.recommended_max_memory())
    return max(limit - allocated_memory(device), 0)


def highest_memory(device: torch.device) -> int:
    """The most that an accelerator has held since its peak was last reset. If it keeps none, what it holds now."""
    module = torch.get_device_module(device)
    return getattr(module, "max_memory_allocated", allocated_memory)(device)


def keeps_a_peak(device: torch.device) -> bool:
    return is_accelerator(device) and hasattr(torch.get_device_module(device), "max_memory_allocated")


@contextmanager
def peak_memory(device: torch.device, weights: Iterable[Tensor] = ()) -> Iterator[Callable[[], int]]:
    """Gives a function for the peak that the block adds. It resets the device's own peak, so it is for benchmarks.

    The CPU and MPS keep no peak. There it is the most that autograd holds for the backward pass, without `weights`.
    """
    if keeps_a_peak(device):
        torch.get_device_module(device).reset_peak_memory_stats(device)
        before = allocated_memory(device)
        yield lambda: highest_memory(device) - before
        return
    counted = weakref.WeakSet(weight.untyped_storage() for weight in weights)
    changes = [0]  # as tensors are saved and freed

    def count(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()) not in counted:
            counted.add(storage)
            changes.append(storage.nbytes())
            weakref.finalize(storage, changes.append, -storage.nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield lambda: max(accumulate(changes))


def release_memory() -> None:
    """Hand back what a failed run or a dropped model still holds."""
    gc.collect()
    if is_accelerator(device := pick_device()):
        torch.get_device_module(device).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """
    >>> is_out_of_memory(RuntimeError("MPS backend out of memory")), is_out_of_memory(RuntimeError("shapes differ"))
    (True, False)
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a handler that would blame the model or a way of packing. Running out of memory says nothing about those."""
    if is_out_of_memory(error):
        raise error


def input_device(model: Any) -> torch.device:
    device = next(getattr(model, "get_input_embeddings", lambda: model)().parameters()).device
    return torch.device("cpu") if device.type == "meta" else device  # offloaded weights are on "meta"
