"""Giving a call the fastest way that is right for it.

The ways are tried from the fastest down. One that fails the self-check, or raises, is passed over with a warning. If
none is left, a padded batch runs as it came, and a packed row is refused.
"""

from dataclasses import replace
from enum import IntEnum
from typing import Any

from ..batch.repeats import without_repeated_rows
from ..devices import raise_if_out_of_memory
from ..errors import PackingError, brief
from ..models import internals
from ..models.state import is_experiment
from .checking.check import Differs, Doubt, check
from .checking.kinds import Standing, kind_of, standing_of
from .running import choices, padding
from .running.call import Call, UnsupportedOnAllRanks, UnsupportedOnPackedRow, Way
from .running.inputs import Request
from .running.recording import record_as_it_came, record_packed
from .running.whole import run_packed, run_untouched

_NOT_ABOUT_PACKING = (PackingError, Warning, internals.RECOMPUTED_ENOUGH)
_WITHOUT = {  # what it means to do without each way
    Way.STEP_WITH_TRUNK: "A step could not keep a prefix from one pass for the next",
    Way.STEP: "A step shared nothing across its micro-batches",
    Way.SHARED: "A batch shared no prefixes",
    Way.ONE_PASS: "A batch ran once per example, which is exact but slower",
}


class _Verdict(IntEnum):
    """The ranks of a sharded model go by the highest."""

    RUN = 0
    CHECK_FIRST = 1
    PASS_OVER = 2


def route(call: Call, request: Request) -> Any:
    isolation = call.isolation
    if isolation.trial:
        return run_packed(call, request)
    if not call.caller_packed and (why := call.agreed(choices.why_keep_padding(call, request))):
        record_as_it_came(isolation, why, call.contents)
        return run_untouched(call, request)
    ways_of_step = [] if call.step is None else call.step.ways(call)
    if not (call.caller_packed or ways_of_step) and (why := choices.why_nothing_is_gained(call)):
        record_as_it_came(isolation, why, call.contents, warns=False)
        return run_untouched(call, request)

    if call.caller_packed and not request.is_body:
        call.inputs = without_repeated_rows(dict(call.inputs), request.module)
    warnings = padding.leave_out_stray_labels(call)
    kind, why, raised = kind_of(call, request), None, []
    ways = [*ways_of_step, *choices.ways(call)]
    for way in ways:
        standing = standing_of(call, kind, way)
        attempt = replace(call, way=way, why_no_faster=why)
        try:
            output = _attempt(attempt, request, standing)
        except _NOT_ABOUT_PACKING:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            why = standing.problem = standing.problem or _reason(error, call)
            _refuse_if_no_way_is_left(call, error, why, is_last=way is ways[-1])
            if isinstance(error, Differs):
                standing.gave_a_wrong_result()
            elif not isinstance(error, _PassedOver):
                raised.append(standing)
        else:
            if way is not ways[0]:
                warnings.append(f"{_WITHOUT[ways[ways.index(way) - 1]]}, because {why}.")
            for message in warnings:
                isolation.warn_once(message)
            break
    else:
        output = run_untouched(call, request)
        record_as_it_came(isolation, why or "", call.contents)
    for standing in raised:  # only now, because a call that the untouched model refuses too says nothing about a way
        standing.raised()
    return output


class _PassedOver(UnsupportedOnAllRanks):
    pass


def _attempt(call: Call, request: Request, standing: Standing) -> Any:
    verdict = _Verdict.RUN
    if standing.is_barred:
        verdict = _Verdict.PASS_OVER
    elif standing.is_due and call.options.check and not is_experiment():
        verdict = _Verdict.CHECK_FIRST
    verdict = _Verdict(call.largest_on_any_rank(verdict))
    standing.calls += not is_experiment()
    if verdict is _Verdict.PASS_OVER:
        raise _PassedOver("another rank's batch could not be packed so")
    if verdict is _Verdict.CHECK_FIRST:
        _check(call, request, standing)

    output = run_packed(call, request)
    assert call.outcome is not None
    standing.worked()
    padding.guard_outputs(call, output, is_checked=verdict is _Verdict.CHECK_FIRST)
    record_packed(call, call.outcome)
    return output


def _check(call: Call, request: Request, standing: Standing) -> None:
    try:
        check(call, request, standing)
    except Doubt as doubt:
        if not call.caller_packed:
            raise
        call.isolation.warn_once(f"A packed row could not be confirmed to match a padded batch, because {doubt}.")
    standing.passed_a_check()


def _reason(error: Exception, call: Call) -> str:
    why = str(error) if isinstance(error, UnsupportedOnPackedRow) else f"it fails on a packed row ({brief(error)})"
    return f"{why}; a hook on the model may be the cause" if call.scan.hooks and "hook" not in why else why


def _refuse_if_no_way_is_left(call: Call, error: Exception, why: str, is_last: bool) -> None:
    is_stuck = call.in_lockstep and not isinstance(error, UnsupportedOnAllRanks)
    if not (is_stuck or (is_last and call.caller_packed)):
        return
    if not (isinstance(error, UnsupportedOnPackedRow) or call.scan.hooks):
        raise error  # the model's own complaint, such as a label outside the vocabulary
    if is_stuck:
        raise PackingError(
            f"This batch cannot be packed, because {why}, and one rank of a sharded model cannot change its way "
            "alone. Train this model with DDP, or without packing."
        ) from error
    raise PackingError(
        f"This packed row cannot be run exactly, because {why}. Send padded batches instead, and call "
        "packing.autopack(model) to skip their padding where that is safe."
    ) from error
