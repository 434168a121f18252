"""What a call leaves behind: the figures for `explain`, and a warning where it took a slower path."""

from ..batch.contents import Contents
from .context import Call
from .policy import Isolation, LastCall, cut_of
from .upkeep import Fit


def record_unchanged(isolation: Isolation, contents: Contents, why: str | None, *, announce: bool = True) -> None:
    """A padded batch ran as it came."""
    isolation.last_call = LastCall(contents.size, contents.segments.total, contents.size, why)
    if announce:
        isolation.say_once(f"A batch ran as it came, with its padding, because {why}.")


def record_packed(isolation: Isolation, fit: Fit, contents: Contents, call: Call, did_less: str | None) -> None:
    policy = fit.policy
    if isolation.in_trial:
        for kind, pattern in call.patterns_measured:
            if policy.sights.setdefault(kind, pattern) != pattern:
                policy.sights[kind] = None
    kernels = dict(call.kernels.values())
    if policy.no_fused_kernel and isolation.wishes.kernel == "auto" and kernels:
        kernels = {"sdpa": policy.no_fused_kernel}
    if call.offsets.is_cuda:
        _announce_loops(isolation, fit, call, kernels)
    if not kernels and isolation.last_call:  # compiled code chooses only while it is traced
        kernels = isolation.last_call.kernels
    isolation.last_call = LastCall(contents.size, call.segments.total, call.segments.distinct, did_less, kernels)


def _announce_loops(isolation: Isolation, fit: Fit, call: Call, kernels: dict[str, str]) -> None:
    """A CPU loses nothing by a call for each segment, and a GPU does."""
    if "sdpa" in kernels and isolation.wishes.kernel == "auto":
        isolation.say_once(f"Attention runs once per segment, which is slower on a GPU: {kernels['sdpa']}.")
    for module in fit.cut_modules:
        cut = cut_of(module)
        if cut is not None and not (cut.takes_boundaries and call.passes_boundaries):
            name = type(module).__name__
            isolation.say_once(f"{name} runs once per segment, which is slower on a GPU, because {cut.reason}.")
