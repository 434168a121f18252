"""The results so far, as report.json and as a table."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT, VERSION = "packing-lab/gpu", 1
REHEARSAL = "REHEARSAL at a small size on the CPU. It says nothing about a GPU."
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
NOT_RUN, UNFINISHED = "not run", "unfinished"


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # passed, failed or skipped
    summary: str  # one line: the main figures, or why it failed or was skipped
    figures: dict[str, Any] = field(default_factory=dict)


class MachineReport:
    """It keeps the parts of an earlier report in the same folder, if that was made on the same set-up."""

    format, version, rehearsal = FORMAT, VERSION, REHEARSAL

    @staticmethod
    def checks_in(part: dict[str, Any]) -> list[Check]:
        """Of a stored part: those that ran, and then one for each reason why others were skipped."""
        checks, skipped = [Check(**check) for check in part["checks"]], defaultdict(list)
        for check in checks:
            if check.status == SKIPPED:
                skipped[check.summary].append(check.name)
        titles = {why: names[0] if len(names) == 1 else f"{len(names)} checks" for why, names in skipped.items()}
        ran = [check for check in checks if check.status != SKIPPED]
        return ran + [Check(title, SKIPPED, why) for why, title in titles.items()]

    def __init__(self, folder: Path, machine: dict[str, Any], names: Iterable[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.machine = folder / "report.json", machine
        self.parts: dict[str, Any] = {name: {"status": NOT_RUN, "seconds": 0, "checks": []} for name in names}
        if self.path.exists():
            earlier = json.loads(self.path.read_bytes())
            if earlier.get("machine") == machine:
                self.parts.update(earlier["parts"])
            else:
                self.path.replace(folder / "report.earlier.json")
        self._run_now: list[str] = []

    def start(self, part: str) -> None:
        self._run_now.append(part)
        self.parts[part] = {"status": UNFINISHED, "seconds": 0, "checks": []}
        self._save()

    def add(self, part: str, check: Check) -> None:
        self.parts[part]["checks"].append(asdict(check))
        self._save()

    def finish(self, part: str, seconds: float) -> None:
        statuses = {check["status"] for check in self.parts[part]["checks"]}
        status = next((status for status in (FAILED, PASSED) if status in statuses), SKIPPED)
        self.parts[part].update(status=status, seconds=round(seconds))
        self._save()

    @property
    def has_failed(self) -> bool:
        return any(self.parts[part]["status"] == FAILED for part in self._run_now)

    def _save(self) -> None:
        content = {"format": FORMAT, "version": VERSION, "machine": self.machine, "parts": self.parts}
        draft = self.path.with_suffix(".tmp")
        draft.write_text(json.dumps(content, indent=1), "utf-8")
        draft.replace(self.path)  # in one step, so a run that is cut off leaves a whole file

    def __str__(self) -> str:
        machine = self.machine
        lines = [f"{machine['device']}, torch {machine['torch']}, transformers {machine['transformers']}"]
        if machine["rehearsal"]:
            lines.append(REHEARSAL)
        for name, part in self.parts.items():
            tally = Counter(check["status"] for check in part["checks"])
            counts = "".join(f", {number} {status}" for status, number in tally.items())
            lines.append(f"\n{name}: {part['status']} ({part['seconds']} s{counts})")
            lines += map(line_of, self.checks_in(part))
        return "\n".join([*lines, f"\nAll figures are in {self.path}, which the app's Speed view opens."])


def line_of(check: Check) -> str:
    return f"  {check.status:<8} {check.name:<30} {check.summary}"
