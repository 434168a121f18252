"""A report, as an object, as text, as JSON and as HTML. `to_dict` is a stored format: only ever add fields."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from html import escape
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import display
from ..core.display import Html, element
from ..core.errors import PackingError, count
from ..recipes import RECIPES
from .findings import WORST_FIRST, Finding

FORMAT, VERSION = "packing-lab/report", 1
_SURVEY_FORMAT = "packing-lab/survey"
VERDICTS = {
    "exact": "Logits, loss and gradients match the examples run alone, within measured noise.",
    "leaks": "An output depends on another example's tokens, or on later tokens.",
    "differs": "No logit depends on another example, but the logits, labels, loss or gradients differ from alone.",
    "inconclusive": "A check could not run, could not have seen a fault, or saw a gap that it cannot judge.",
}
SCOPE = (
    "Leakage belongs to a model together with its pipeline. This verdict holds for this collator, call, "
    "device, dtype, kernel and these versions. Weights alone do not show how they were once trained."
)


@dataclass
class Report:
    """`str(report)` is the whole report as text."""

    verdict: str = "inconclusive"
    findings: list[Finding] = field(default_factory=list)
    fix: str | None = None  # code that was applied, checked again and found exact
    notes: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)  # lengths and cases that no probe reached
    environment: dict[str, str] = field(default_factory=dict)
    measurements: dict[str, Any] = field(default_factory=dict)
    reach: dict[str, int] = field(default_factory=dict)  # how many batches ran, and the largest of each size
    checks: dict[str, str] = field(default_factory=dict)  # each that ran -> "pass", "fail" or "unknown"
    stand_in: str | None = None  # what was checked in place of the real weights

    @property
    def meaning(self) -> str:
        """Of the verdict. "Exact" claims only what was compared."""
        meaning = VERDICTS[self.verdict]
        not_compared = [name for name in ("loss", "gradients") if self.checks and name not in self.checks]
        if self.verdict == "exact" and not_compared:
            compared = "Logits and gradients" if "gradients" in self.checks else "Logits"
            compared += " and loss" * ("loss" in self.checks)
            meaning = meaning.replace("Logits, loss and gradients", compared)
            meaning += f" Not compared: {' and '.join(not_compared)}."
        return f"{meaning} {self.stand_in or ''}".strip()

    @property
    def is_faulty(self) -> bool:
        return self.verdict in ("leaks", "differs")

    @property
    def lines(self) -> list[str]:
        """Its findings and its details."""
        return [*map(str, self.findings), *details(self)]

    @property
    def mask(self) -> MeasuredMask | None:
        return MeasuredMask(**self.measurements["mask"]) if "mask" in self.measurements else None

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        for finding in fields["findings"]:
            finding["tokens"] = [list(token) for token in finding["tokens"]]
        return {"format": FORMAT, "version": VERSION, **fields, "scope": SCOPE}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Report:
        """Of any release. Fields that it did not have yet stay empty."""
        known = {name: stored[name] for name in vars(cls()) if name in stored}
        findings = [Finding(**{**each, "tokens": list(map(tuple, each["tokens"]))}) for each in stored["findings"]]
        return cls(**{**known, "findings": findings})

    def __str__(self) -> str:
        return as_text({"": self})

    def _repr_html_(self) -> Html:
        parts = [element("p", _in_colour(self.verdict), ". ", self.meaning)]
        parts += [element("p", found) for found in self.findings]
        if self.mask:
            parts.append(_both_masks(self.mask))
        if self.fix:
            parts += [element("p", "Fix, applied and checked again:"), element("pre", self.fix)]
        parts.append(element("ul", *(element("li", line) for line in details(self))))
        parts.append(element("small", ", ".join(f"{name} {value}" for name, value in self.environment.items())))
        return element("div", *parts)


class Reports(dict[str, Report]):
    """Reports by recipe name, as `survey` returns them. A notebook shows them as a table."""

    scope = SCOPE

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Reports:
        """A survey or a single report, of any release."""
        by_name = stored["reports"] if stored["format"] == _SURVEY_FORMAT else {"": stored}
        if not by_name or any(each["format"] != FORMAT for each in by_name.values()):
            raise ValueError("another format")
        if stored["version"] > VERSION:
            raise PackingError("This report is from a newer version of Packing Lab. Update the app.")
        return cls({name: Report.from_dict(each) for name, each in by_name.items()})

    def to_dict(self) -> dict[str, Any]:
        by_recipe = {name: report.to_dict() for name, report in self.items()}
        return {"format": _SURVEY_FORMAT, "version": VERSION, "reports": by_recipe}

    def with_stand_in(self, stand_in: str | None) -> Reports:
        return Reports({name: replace(report, stand_in=stand_in) for name, report in self.items()})

    def as_json(self) -> str:
        return as_json(self)

    def as_html(self) -> str:
        return as_html(self)

    def _repr_html_(self) -> Html:
        return display.table(
            [name, _in_colour(report.verdict), report.findings[0].cause if report.findings else ""]
            for name, report in self.items()
        )


def _in_colour(verdict: str) -> Html:
    return element("strong", verdict, style=f"color: {display.VERDICT_COLOURS[verdict]}")


def _both_masks(mask: MeasuredMask) -> Html:
    sides = {"As measured": True, "As it should be": False}
    both = (
        element("div", element("strong", title), mask.svg(side), style="flex: 0 1 340px")
        for title, side in sides.items()
    )
    caption = element("small", f"{mask.caption} Red is a leak.")
    return element("div", element("div", *both, style="display: flex; gap: 16px"), caption)


def overall(reports: Mapping[str, Report]) -> str:
    """One report's verdict. A survey passes if any recipe is exact, as some are wrong on purpose."""
    verdicts = {report.verdict for report in reports.values()}
    return next(verdict for verdict in ("exact", *WORST_FIRST) if verdict in verdicts)


def summary(reports: Mapping[str, Report], titles: Mapping[str, str] | None = None) -> str:
    """`titles` are what to call the recipes, in place of the names that the command takes."""
    first = next(iter(reports.values()))
    if len(reports) == 1:
        return first.meaning
    safe = [name for name, report in reports.items() if report.verdict == "exact"]
    if titles:
        safe = [f"“{titles[name]}”" if name in titles else name for name in safe]
    where = "this architecture" if first.stand_in else "this checkpoint"
    said = f"Safe on {where}: {', '.join(safe)}." if safe else f"No recipe was shown to be safe on {where}."
    return f"{said} {first.stand_in or ''}".strip()


def details(report: Report) -> list[str]:
    """The report's lines besides its findings: the effect on real data, how far it looked, the noise, the notes."""
    lines, measured = [], report.measurements
    if report.checks:
        lines.append(f"Checks: {', '.join(f'{name} {outcome}' for name, outcome in report.checks.items())}.")
    if impact := measured.get("impact"):
        is_rounding = report.verdict == "exact" and impact["top_prediction_changed"] > 0
        lines.append(
            f"On {impact['tokens']:,} tokens of your examples, the top prediction changes at "
            f"{impact['top_prediction_changed']:.0%} of them, "
            f"and the mean KL from the alone run is {impact['mean_kl']:.3g} nats."
            + (" That is no more than rounding does to the alone run." if is_rounding else "")
        )
    if "batches" in report.reach and report.verdict != "leaks":
        lines.append(_how_far(report.reach))
    if report.unreached and report.verdict != "leaks":
        lines.append(
            f"Not reached, so not vouched for: {'; '.join(report.unreached)}. max_length sets how far to look."
        )
    if "noise" in measured:
        lines.append(
            f"Logits lie up to {measured['gap']:.2g} from the alone run's, and a known leak moves them by "
            f"{measured['control_gap']:.3g}. Rounding moves a correct run by {measured['noise']:.1g} times the "
            "logits' standard deviation."
        )
    if "gradient_error" in measured and report.verdict == "exact":
        lines.append(
            f"Gradients lie within {measured['gradient_error']:.1g} of the alone run's, relative to their size."
        )
    return lines + report.notes


def _how_far(reach: Mapping[str, int]) -> str:
    batches = f"{reach['batches']} batch{'es' if reach['batches'] > 1 else ''}"
    text = (
        f"Looked at {batches} ({reach['real_batches'] or 'none'} of your own data), with up to "
        f"{count(reach['examples'], 'example')} in up to {count(reach['rows'], 'row')}. The longest example had "
        f"{reach['example_tokens']:,} tokens, and the longest row {reach['row_tokens']:,}."
    )
    if "gradient_row_tokens" in reach:
        text += f" Gradients were compared on rows of up to {reach['gradient_row_tokens']:,} tokens."
    return text


def as_text(reports: Mapping[str, Report]) -> str:
    def wrapped(text: str, first: str = "") -> str:
        return textwrap.fill(text, 100, initial_indent=first, subsequent_indent=" " * len(first))

    blocks = []
    for name, report in reports.items():
        lines = [f"{name + ': ' if name else ''}{report.verdict.upper()}. {report.meaning}"]
        lines += [wrapped(str(found), "  * ") for found in report.findings]
        blocks.append("\n".join(lines + [wrapped(line, "  - ") for line in details(report)]))
    for fix in dict.fromkeys(report.fix for report in reports.values() if report.fix):
        blocks.append("Fix, applied and checked again:\n\n" + textwrap.indent(fix, "    "))
    environment = next(iter(reports.values())).environment
    blocks += [wrapped(", ".join(f"{k} {v}" for k, v in environment.items())), wrapped(SCOPE)]
    if len(reports) > 1:  # the table comes last, where a terminal shows it without scrolling
        table = [
            f"{name:<26}{r.verdict:<14}{', '.join(f.code for f in r.findings)}".rstrip() for name, r in reports.items()
        ]
        blocks += ["\n".join([f"{'recipe':<26}{'verdict':<14}cause", *table]), summary(reports)]
    return "\n\n".join(blocks)


# The attention mask as measured: which tokens moved when an example's tokens were replaced.


class Block(NamedTuple):
    """Tokens that read other tokens. All are numbered through the shown examples, end to end."""

    readers: range
    read: range
    is_leak: bool  # otherwise it is an example reading itself


@dataclass(frozen=True)
class MeasuredMask:
    """Stored in a report as `measurements["mask"]`."""

    batch: str  # completes "Measured in ..."
    examples: list[int]  # those shown, in the order of the row
    examples_in_batch: int
    tokens: list[list[str]]  # of each shown example; ids if the job has no tokenizer
    reads: list[list[list[list[int]]]]  # [replaced][watched] -> the runs, [start, end), of positions that moved
    is_causal: bool

    def blocks(self, as_measured: bool) -> Iterator[Block]:
        """Without `as_measured`, the mask that it should be. In a causal one, an example's own block is a triangle."""
        edges = [0, *accumulate(map(len, self.tokens))]
        for source, (start, end) in enumerate(pairwise(edges)):
            yield Block(range(start, end), range(start, end), False)
            for offset, runs in zip(edges, self.reads[source] if as_measured else [], strict=False):
                yield from (Block(range(offset + a, offset + b), range(start, end), True) for a, b in runs)

    def svg(self, as_measured: bool) -> display.Html:
        shapes = []
        for readers, read, is_leak in self.blocks(as_measured):
            corners = [(read.start, readers.start), (read.start, readers.stop), (read.stop, readers.stop)]
            corners += [(read.stop, readers.start)] if is_leak or not self.is_causal else []
            points = " ".join(f"{x},{y}" for x, y in corners)
            kind, tone = ("leak", display.LEAK) if is_leak else ("own", display.colour(0))
            shapes.append(f'<polygon class="{kind}" points="{points}" fill="{tone}"/>')
        label = "The mask as measured" if as_measured else "The mask as it should be"
        return display.square_svg(sum(map(len, self.tokens)), shapes, label)

    @property
    def caption(self) -> str:
        numbers = ", ".join(str(example + 1) for example in self.examples)
        shown = (
            ""
            if len(self.examples) == self.examples_in_batch
            else f" (examples {numbers} of {self.examples_in_batch:,})"
        )
        return (
            f"Measured in {self.batch}{shown}. Each line is a token, and is filled under the examples that it depends "
            "on: its outputs moved when their tokens were replaced."
        )


def runs_of(positions: NDArray) -> list[list[int]]:
    """
    >>> runs_of(np.array([0, 1, 2, 5]))
    [[0, 3], [5, 6]]
    """
    parts = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [[int(part[0]), int(part[-1]) + 1] for part in parts if len(part)]


# Files. Each takes a dict of reports by recipe name.


_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
pre { padding: .8rem; background: #8882; overflow-x: auto } small { opacity: .75 }
"""


def as_json(reports: Mapping[str, Report]) -> str:
    return json.dumps(
        next(iter(reports.values())).to_dict() if len(reports) == 1 else Reports(reports).to_dict(), indent=1
    )


def as_html(reports: Mapping[str, Report]) -> str:
    model = escape(next(iter(reports.values())).environment.get("model", ""))
    titles = {name: recipe.title for name, recipe in RECIPES.items()}
    parts = [f"<h1>Packing check: {model}</h1><p>{escape(summary(reports, titles))}</p>"]
    for name, report in reports.items():
        title = titles.get(name, name or "Verdict")
        parts.append(f"<h2>{escape(title)}</h2>")
        parts += [f"<pre>{escape(RECIPES[name].code)}</pre>"] if name in RECIPES else []
        parts.append(report._repr_html_())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta name="packing-lab-report" content="{VERSION}"><title>Packing check</title><style>{_STYLE}</style>'
        f"<body>{''.join(parts)}<hr><p>{escape(SCOPE)}</p></body></html>"
    )
