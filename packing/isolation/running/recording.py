"""What a call leaves behind: the figures for `explain`, and a warning where it took a slower way or gained nothing."""

from ...batch.contents import Contents
from ...devices import is_accelerator
from ...models import internals
from ...models.state import is_experiment
from ..policy import Isolation, cut_of
from ..totals import LastCall, Totals
from .call import Call, Row

NOTHING_TO_SAVE = "it has no padding and no shared prefix"
_CALLS_TO_JUDGE_BY = 8
_LEAST_GAIN = 0.02  # of the slots


def record_as_it_came(isolation: Isolation, why: str, contents: Contents | None = None, warns: bool = True) -> None:
    """Without `contents`, the call is counted and its tokens are not."""
    if warns:
        isolation.warn_once(f"A batch ran as it came, because {why}.")
    slots, real = (0, 0) if contents is None else (contents.size, contents.segments.total)
    totals = Totals(slots=slots, real_tokens=real, computed_tokens=slots)
    totals.left_as_they_came[why] = 1
    _record(isolation, LastCall(slots, real, slots, None if why == NOTHING_TO_SAVE else why), totals)


def record_packed(call: Call, outcome: LastCall) -> None:
    call.isolation.is_accounted_for |= (call.caller_packed or call.way.is_served) and not is_experiment()
    tokens = {name: getattr(outcome, name) for name in ("slots", "real_tokens", "computed_tokens")}
    _record(call.isolation, outcome, Totals(packed_calls=1, **tokens))


def _record(isolation: Isolation, last_call: LastCall, totals: Totals) -> None:
    if isolation.trial is None:
        isolation.last_call = last_call
    if is_experiment() or internals.backward_pass_id() != -1:  # checkpointing repeats a call that was counted
        return
    with isolation.lock:
        isolation.totals += totals
    if isolation.totals.calls == _CALLS_TO_JUDGE_BY:
        _warn_if_nothing_was_gained(isolation)


def _warn_if_nothing_was_gained(isolation: Isolation) -> None:
    totals = isolation.totals
    has_gained = isolation.is_accounted_for or totals.computed_tokens < (1 - _LEAST_GAIN) * totals.slots
    if has_gained or isolation.has_warned:
        return
    [(why, _)] = totals.left_as_they_came.most_common(1) or [("it has hardly any padding or shared prefix", 0)]
    advice = " packing.autopack(trainer) and packing.step also share across micro-batches." * (why == NOTHING_TO_SAVE)
    isolation.warn_once(
        f"Packing has saved nothing in this model's first {totals.calls} calls. A typical one gained nothing "
        f"because {why}. packing.explain(model) has the totals.{advice}"
    )


def outcome_of(call: Call, row: Row, fallback_reason: str | None) -> LastCall:
    isolation, kernels = call.isolation, dict(row.kernels.values())
    if is_accelerator(row.offsets.device):
        _warn_of_loops(call, row)
    if not kernels and isolation.last_call:  # compiled code chooses its kernel only while it is traced
        kernels = isolation.last_call.kernels
    return LastCall(call.contents.size, row.segments.total, row.segments.distinct, fallback_reason, kernels)


def _warn_of_loops(call: Call, row: Row) -> None:
    """A call for each segment costs a CPU nothing, but slows a GPU down."""
    for module in call.scan.cut_modules:
        cut = cut_of(module)
        if cut is not None and not (cut.takes_boundaries and row.passes_boundaries):
            name = type(module).__name__
            call.isolation.warn_once(f"{name} runs once per segment, which is slower on a GPU, because {cut.reason}.")
