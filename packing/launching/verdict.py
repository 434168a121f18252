"""`packing check -- COMMAND`, on our side: wait for each rank's report, and make one of them."""

import json
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..detector.findings import WORST_FIRST, Result, finding, findings_of
from ..detector.report import Report
from .processes import NOT_ATTACHED, started

_STANDARD_ERROR = 2  # the job's output goes there, so that standard output holds only the report
_VARIABLES = {"TORCHDYNAMO_DISABLE": "1"}  # one step does not repay compiling


def check_command(command: Sequence[str], **options: Any) -> Report:
    """`options` are those of `check_trainer`."""
    with started(command, "checked", {"options": options}, _VARIABLES, stdout=_STANDARD_ERROR) as (job, folder):
        while not _are_all(written := _written(folder)) and job.poll() is None and not (folder / "refusal").exists():
            time.sleep(0.1)
        if _are_all(written):
            report = _merged([Report.from_dict(each["report"]) for each in sorted(written, key=lambda e: e["rank"])])
        else:
            report = Report(findings=[finding("cannot_run", _why_none(job.returncode, folder))])
    return replace(report, environment={**report.environment, "command": shlex.join(command)})


def _written(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text("utf-8")) for path in folder.glob("*.json")]


def _are_all(written: list[dict[str, Any]]) -> bool:
    return bool(written) and len(written) >= written[0]["ranks"]


def _merged(reports: list[Report]) -> Report:
    """The worst rank's, with the findings of all."""
    if len(reports) == 1:
        return reports[0]
    worst = min(reports, key=lambda report: (*WORST_FIRST, "exact").index(report.verdict))
    verdicts = ", ".join(report.verdict for report in reports)
    findings = findings_of(Result("", report.findings) for report in (worst, *reports))
    return replace(
        worst, findings=findings, notes=[*worst.notes, f"The verdicts of the {len(reports)} ranks: {verdicts}."]
    )


def _why_none(code: int | None, folder: Path) -> str:
    if code == 0:
        return f"The job ended without training a model on token ids. {NOT_ATTACHED}"
    failure = folder / "failure"
    reason = f": {failure.read_text('utf-8')[:1000].rstrip('.')}" if failure.exists() else ""
    return f"The job failed with exit code {code} before its first training step{reason}. Its output is above."
