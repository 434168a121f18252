"""Remedies, smallest first. One is offered only after it has been applied and the whole check has passed."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from ..batch import Batch, collate
from ..errors import PackingError, brief
from ..isolation import temporarily_isolated
from ..models.state import undisturbed
from .report import Report
from .running.subject import call_model

# Faults that `isolate` alone may mend, since the batch does mark its boundaries.
MODEL_FAULTS = {
    "recurrent_state",
    "positions_ignored",
    "boundaries_dropped",
    "flash_rows",
    "leak",
    "mask_2d",
    "cache",
    "segment_ids_as_mask",
    "length_dependent_rope",
    "row_index",
    "neftune",
}
ISOLATE_AND_COLLATE = "import packing\n\nmodel = packing.isolate(model)\ncollate = packing.collate"


@dataclass(frozen=True)
class Fix:
    code: str
    check: Callable[[], Report]  # checks the set-up with the fix applied
    isolates: bool = False


def fixes_for(
    own_collate: Any, own_forward: Any, codes: set[str], check: Callable[[Any, Any], Report]
) -> Iterable[Fix]:
    """`check` takes a collator and a forward call."""

    def without_mask_and_cache(features: Any) -> Batch:
        batch = own_collate(features)
        return {**{name: value for name, value in batch.items() if name != "attention_mask"}, "use_cache": False}

    def fix(code: str, isolates: bool, collate: Any = own_collate, forward: Any = own_forward) -> Fix:
        return Fix(code, lambda: check(collate, forward), isolates)

    if codes <= {"mask_2d", "cache"}:
        code = 'batch.pop("attention_mask", None)\nbatch["use_cache"] = False'
        yield fix(code, False, collate=without_mask_and_cache)
    if codes <= MODEL_FAULTS:
        yield fix("import packing\n\nmodel = packing.isolate(model)", True)
    yield fix(ISOLATE_AND_COLLATE, True, collate=collate)
    if own_forward is not call_model:
        code = ISOLATE_AND_COLLATE + "\n\n\ndef forward(model, batch):\n    return model(**batch)"
        yield fix(code, True, collate=collate, forward=call_model)


def with_fix(report: Report, model: Any, fixes: Iterable[Fix], on_progress: Callable[[str], None]) -> Report:
    if report.verdict not in ("leaks", "differs"):
        return report
    why = "none of the usual remedies passed the check"
    for fix in fixes:
        on_progress("Trying a fix")
        try:
            with undisturbed(model), temporarily_isolated(model) if fix.isolates else nullcontext():
                if fix.check().verdict == "exact":
                    return replace(report, fix=fix.code)
        except PackingError as error:
            why = brief(error).rstrip(".")
    return replace(report, notes=[*report.notes, f"No fix is offered: {why}."])
