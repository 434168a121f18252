"""Where the time of one training step goes."""

from typing import Any

from torch.autograd import DeviceType
from torch.profiler import profile

from ..core.batch import Batch
from ..measure.steps import seconds_for

_TOP = 15


def profile_step(model: Any, batch: Batch) -> dict[str, Any]:
    """If the device works for much less than the step takes, the host is the limit. Not every device tells."""
    step_seconds = min(seconds_for(model, [batch]) for _ in range(3))  # apart, as the profiler slows the host down
    with profile() as profiler:
        seconds_for(model, [batch])
    events = profiler.key_averages()
    operators = [event for event in events if event.device_type == DeviceType.CPU]
    kernels = [event for event in events if event.device_type != DeviceType.CPU]
    return {
        "step_ms": 1000 * step_seconds,
        "device_ms": sum(kernel.self_device_time_total for kernel in kernels) / 1000 or None,
        "top_on_host": _top(operators, "self_cpu_time_total"),
        "top_on_device": _top(operators, "self_device_time_total") if kernels else None,
    }


def _top(operators: list[Any], microseconds: str) -> list[dict[str, Any]]:
    costliest = sorted(operators, key=lambda operator: -getattr(operator, microseconds))[:_TOP]
    return [{"name": each.key, "calls": each.count, "ms": getattr(each, microseconds) / 1000} for each in costliest]
