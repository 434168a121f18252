"""Our side of `packing check --` and `packing run --`: start the job, wait for it, and leave no process behind."""

import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from ..core.errors import PackingError, warn
from ..detector.findings import WORST_FIRST, Result, finding, findings_of
from ..detector.report import Report

_VARIABLE = "PACKING_JOB"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH")
NOT_ATTACHED = "If it does train, it may start Python with -I or -E, replace PYTHONPATH, or run in a container."


@contextmanager
def started(
    command: Sequence[str], mode: str, request: dict[str, Any], variables: dict[str, str], **options: Any
) -> Iterator[tuple[subprocess.Popen, Path]]:
    """The job, and the folder that it writes to. `mode` is "check" or "run"."""
    with tempfile.TemporaryDirectory(prefix="packing-") as folder:
        marker = json.dumps({**request, "mode": mode, "folder": folder, "parent": os.getpid()})
        paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        environment = {**os.environ, **variables, _VARIABLE: marker, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        try:
            job = subprocess.Popen(command, env=environment, start_new_session=True, **options)
        except OSError as error:
            raise PackingError(f"{command[0]} cannot be started: {error.strerror}. Check the command.") from None
        try:
            yield job, Path(folder)
        finally:
            _kill_all(job, marker)
        if (refusal := Path(folder, "refusal")).exists():
            raise PackingError(refusal.read_text("utf-8"))


def run_command(command: Sequence[str], capacity: int | None) -> int:
    """Returns its exit code, which for a signal is 128 more than that signal's number, as in a shell."""
    if not command:
        raise PackingError("Put your training command after --, as in: packing run -- python train.py")
    with started(command, "run", {"capacity": capacity}, {}) as (job, folder):
        numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
        before = {number: signal.signal(number, partial(_pass_on, job)) for number in numbers}
        try:
            code = job.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if code == 0 and not (folder / "packed").exists():
            warn(f"The job trained no transformers model, so nothing was packed. {NOT_ATTACHED}")
    return code if code >= 0 else 128 - code


def _pass_on(job: subprocess.Popen, number: int, _: Any) -> None:
    """On Windows the job shares our console, so Ctrl-C has reached it already."""
    with suppress(ProcessLookupError):
        if hasattr(os, "killpg"):
            os.killpg(job.pid, number)
        elif number != signal.SIGINT:
            job.terminate()


def _kill_all(job: subprocess.Popen, marker: str) -> None:
    """Launchers give workers sessions of their own, so they are known by the variable that only this job has.

    They get no chance to react, as a job may save its weights when it is asked to stop.
    """
    while found := [each for each in psutil.process_iter() if _belongs(each, marker)]:
        for stop in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another one die
            for process in found:
                with suppress(psutil.NoSuchProcess):
                    stop(process)
        while any(map(_is_alive, found)):  # freeing its memory can take a while
            time.sleep(0.02)
    job.kill()
    job.wait()


def _belongs(process: psutil.Process, marker: str) -> bool:
    try:
        return process.environ().get(_VARIABLE) == marker
    except psutil.Error:  # it has ended, or is another user's
        return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


# `check` waits for each rank's report, and makes one of them.


_STANDARD_ERROR = 2  # the job's output goes there, so that standard output holds only the report
_VARIABLES = {"TORCHDYNAMO_DISABLE": "1"}  # one step does not repay compiling


def check_command(command: Sequence[str], **options: Any) -> Report:
    """`options` are those of `check_trainer`."""
    with started(command, "check", {"options": options}, _VARIABLES, stdout=_STANDARD_ERROR) as (job, folder):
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
