"""Running each part in a process of its own, because a faulty kernel spoils the device for the rest of its process.

A part is a module whose `checks(setup)` yields pairs: a name, and a function that returns that check's `Outcome`.
"""

import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import transformers

from ..core.errors import brief
from ..models.devices import is_out_of_memory
from .report import FAILED, PASSED, SKIPPED, Check, MachineReport, line_of
from .setup import Setup

Outcome = tuple[bool, str, dict[str, Any]]  # whether it passed, its summary, and its figures
Checks = Iterator[tuple[str, Callable[[], Outcome]]]

SILENT_SECONDS = 300  # a part that reports nothing for this long has hung


class Skipped(Exception):
    """The check cannot run on this machine. The message says why."""


def against_target(gain: float, target: float, setup: Setup) -> str:
    verdict = "for an accelerator" if setup.is_rehearsal else "met" if gain >= target else "MISSED"
    return f"target {target}x {verdict}"


def run_parts(parts: dict[str, str], chosen: list[str], folder: Path, setup: Setup) -> MachineReport:
    """`parts` gives each part's module."""
    report = MachineReport(folder, setup.describe(), parts)
    for name in chosen:
        report.start(name)
        began = time.monotonic()
        for check in _in_another_process(parts[name], setup):
            report.add(name, check)
            print(line_of(check), file=sys.stderr)
        report.finish(name, time.monotonic() - began)
    return report


def _in_another_process(module: str, setup: Setup) -> Iterator[Check]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_checks, args=(module, setup, sender))
    process.start()
    sender.close()  # so that the pipe ends when the process does
    try:
        while receiver.poll(SILENT_SECONDS):
            yield receiver.recv()
        yield Check("the whole part", FAILED, f"it reported nothing for {SILENT_SECONDS} s, and was stopped")
    except EOFError:
        process.join(SILENT_SECONDS)
        if process.exitcode != 0:
            yield Check("the whole part", FAILED, f"its process ended with code {process.exitcode}")
    finally:
        process.kill()
        process.join()


def _send_checks(module: str, setup: Setup, sender: Connection) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        for name, check in import_module(module).checks(setup):
            sender.send(_run(name, check))
    except Exception as error:  # in the part's set-up
        sender.send(_stopped("the whole part", error))


def _run(name: str, check: Callable[[], Outcome]) -> Check:
    try:
        passed, summary, figures = check()
    except Exception as error:
        return _stopped(name, error)
    return Check(name, PASSED if passed else FAILED, summary, figures)


def _stopped(name: str, error: Exception) -> Check:
    if isinstance(error, Skipped):
        return Check(name, SKIPPED, str(error))
    if is_out_of_memory(error):
        return Check(name, SKIPPED, "this device has too little memory")
    return Check(name, FAILED, brief(error), {"traceback": "".join(traceback.format_exception(error))})
