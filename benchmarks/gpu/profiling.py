"""Where the time of one training step goes."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from packing.batch import Batch
from packing.devices import peak_memory

_TOP = 15


def profile_step(model: Any, batch: Batch) -> dict[str, Any]:
    """Each figure has a run of its own, as the profiler slows the host down. Those of the device are None on a CPU."""
    on_gpu = model.device.type == "cuda"
    wait = torch.cuda.synchronize if on_gpu else lambda: None

    def step() -> None:
        torch.autograd.grad(model(**batch).loss, list(model.parameters()))

    with peak_memory(model.device, model.parameters()) as peak:  # also the warm-up
        step()
    peak_bytes = peak()
    host_ms, step_ms = zip(*(_timed(step, wait) for _ in range(7)), strict=True)

    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        step()
        wait()
    events = profiler.key_averages()
    operators = [event for event in events if event.device_type == DeviceType.CPU]
    kernels = [event for event in events if event.device_type == DeviceType.CUDA]
    return {
        "step_ms": statistics.median(step_ms),
        "host_ms": statistics.median(host_ms),  # until the last launch; if it is near the step's, the host is the limit
        "device_ms": sum(kernel.self_device_time_total for kernel in kernels) / 1000 if on_gpu else None,
        "syncs": _syncs(step) if on_gpu else None,
        "peak_bytes": peak_bytes,
        "top_on_host": _top(operators, "self_cpu_time_total"),
        "top_on_device": _top(operators, "self_device_time_total") if on_gpu else None,
    }


def _timed(step: Callable[[], None], wait: Callable[[], None]) -> tuple[float, float]:
    """Milliseconds until the host is done, and until the device is."""
    wait()
    start = time.perf_counter()
    step()
    launched = time.perf_counter()
    wait()
    return 1000 * (launched - start), 1000 * (time.perf_counter() - start)


def _syncs(step: Callable[[], None]) -> list[str]:
    """The lines of code at which the host waits for the device."""
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [f"{warning.filename}:{warning.lineno}" for warning in said if "synchronizing" in str(warning.message)]


def _top(operators: list[Any], microseconds: str) -> list[dict[str, Any]]:
    costliest = sorted(operators, key=lambda operator: -getattr(operator, microseconds))[:_TOP]
    return [{"name": each.key, "calls": each.count, "ms": getattr(each, microseconds) / 1000} for each in costliest]
