"""What a call leaves behind: the figures for `explain`, and a warning where it took a slower way."""

from ...batch.contents import Contents
from ..policy import Isolation, LastCall, cut_of
from .call import Call, Row


def record_as_it_came(isolation: Isolation, contents: Contents, why: str | None, warns: bool = True) -> None:
    isolation.record(LastCall(contents.size, contents.segments.total, contents.size, why))
    if warns:
        isolation.warn_once(f"A batch ran as it came, with its padding, because {why}.")


def record_packed(call: Call, row: Row, fallback_reason: str | None) -> None:
    isolation, kernels = call.isolation, dict(row.kernels.values())
    if kernels and call.policy.why_no_fused_kernel and call.options.kernel == "auto":
        kernels = {"sdpa": call.policy.why_no_fused_kernel}
    if row.offsets.is_cuda:
        _warn_of_loops(call, row, kernels)
    if not kernels and isolation.last_call:  # compiled code chooses its kernel only while it is traced
        kernels = isolation.last_call.kernels
    isolation.record(LastCall(call.contents.size, row.segments.total, row.segments.distinct, fallback_reason, kernels))


def _warn_of_loops(call: Call, row: Row, kernels: dict[str, str]) -> None:
    """A call for each segment costs a CPU nothing, but slows a GPU down."""
    if "sdpa" in kernels and call.options.kernel == "auto":
        call.isolation.warn_once(f"Attention runs once per segment, which is slower on a GPU: {kernels['sdpa']}.")
    for module in call.scan.cut_modules:
        cut = cut_of(module)
        if cut is not None and not (cut.takes_boundaries and row.passes_boundaries):
            name = type(module).__name__
            call.isolation.warn_once(f"{name} runs once per segment, which is slower on a GPU, because {cut.reason}.")
