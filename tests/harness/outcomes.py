"""The detector's verdict on one generated job."""

import time
import warnings
from dataclasses import dataclass

from packing.detector.examination import Detector
from packing.detector.job import Job
from tests.harness.mutations import generator


@dataclass(frozen=True)
class Outcome:
    family: str
    precision: str
    description: str
    verdict: str
    seconds: float

    @property
    def is_right(self) -> bool:
        return self.verdict in (("exact",) if self.family == "correct" else ("leaks", "differs"))


def outcome(kind: str, seed: int, number: int) -> Outcome:
    with warnings.catch_warnings(action="ignore"):
        drawn = getattr(generator, kind)(number, seed)
        set_up = drawn.build()
    start = time.perf_counter()
    report = Detector().examine(Job.of(set_up.model, set_up.collate, set_up.forward)).report()  # with no fix
    seconds = time.perf_counter() - start
    codes = ", ".join(found.code for found in report.findings)
    description = f"{kind} {number}: {drawn.description} (error {drawn.error:.1g}) {codes}"
    return Outcome(drawn.family, drawn.precision, description, report.verdict, seconds)
