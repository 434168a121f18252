"""What a check returns, and the verdict that all of them make."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..devices import is_out_of_memory
from ..errors import PackingError, brief
from .catalogue import finding
from .report import WORST_FIRST, Finding


@dataclass(frozen=True)
class Result:
    check: str  # blank if it only carries notes or measurements
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    measured: Mapping[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not self.findings


def noted(text: str) -> Result:
    return Result("", notes=[text])


def verdict_of(findings: Iterable[Finding]) -> str:
    """A leak outweighs any other fault, and a fault outweighs a doubt. Only with none of them is it exact."""
    verdicts = {found.verdict for found in findings}
    return next((verdict for verdict in WORST_FIRST if verdict in verdicts), "exact")


def findings_of(results: Iterable[Result]) -> list[Finding]:
    """The first of each code, with the worst in front."""
    first: dict[str, Finding] = {}
    for found in (found for result in results for found in result.findings):
        first.setdefault(found.code, found)
    return sorted(first.values(), key=lambda found: WORST_FIRST.index(found.verdict))


def outcomes(results: Sequence[Result]) -> dict[str, str]:
    """Each check that ran -> "pass", "fail" or "unknown", over all cases."""
    words = {"exact": "pass", "inconclusive": "unknown", "leaks": "fail", "differs": "fail"}
    checks = dict.fromkeys(result.check for result in results if result.check)
    return {check: words[verdict_of(findings_of(each for each in results if each.check == check))] for check in checks}


def could_not_run(check: str, error: Exception, what: str = "") -> Result:
    if is_out_of_memory(error):
        return Result(check, [finding("out_of_memory", f"{what} {brief(error)}".strip())])
    if isinstance(error, PackingError):
        why = str(error)
    elif isinstance(error, KeyError):
        why = f"The set-up looks for a field {error}, which is not in what it was given."
    else:
        why = f"The set-up raises an error ({brief(error)})."
    return Result(check, [finding("cannot_run", f"{what} {why}".strip())])
