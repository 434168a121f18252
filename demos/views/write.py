"""Write it: the learner types the three rules of packing. One section follows each key, and one asks the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from packing.lab import HandMadeRow, PackingError

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..checkpoints.worker import model_work
from ..data.examples import Data, data_of
from ..rules import export
from ..rules.exercises import EXERCISES, INDICES, NO_WINDOW, Case, Exercise, another_case
from ..rules.language import LONGEST, Rule, parse
from ..server.hosting import Hosting
from ..state.settings import MODEL, Settings, setting
from ..ui.controls import Controls
from ..ui.markup import code, figure, join, origin, setter, tag, verdict
from ..ui.panels import Panel, Section, View

_A_RULE: dict[str, Any] = {"in_link": "fragment", "outlasts_lessons": True}
_TITLES = {name: exercise.title for name, exercise in EXERCISES.items()}


@dataclass(frozen=True)
class Options(Settings):
    exercise: str = setting("causal", "Exercise", choices=_TITLES)
    may_read: str = setting("True", "May query q read key k?", **_A_RULE)
    position: str = setting("i", "The position of token i", **_A_RULE)
    label: str = setting("token[i]", "The label of token i", **_A_RULE)


@dataclass(frozen=True)
class _Attempt:
    """One rule, tried on the exercise's row."""

    rule: Rule | None = None  # None if it cannot be worked out
    result: np.ndarray | None = None
    hint: str | None = None  # None if it is right


def _set_up(settings: Options, hosting: Hosting) -> tuple[Exercise, Data, Case, dict[str, _Attempt]]:
    exercise = EXERCISES[settings.choice("exercise")]
    data = data_of(Settings(text=exercise.text, format="text"), chosen(settings, hosting))
    case = Case([feature["input_ids"] for feature in data.features], exercise.window, exercise.shares_prefix)
    return exercise, data, case, {name: _attempt(name, getattr(settings, name), case, exercise) for name in INDICES}


def _attempt(name: str, text: str, case: Case, exercise: Exercise) -> _Attempt:
    try:
        rule = parse(text, INDICES[name])
        rule = rule.as_condition() if name == "may_read" else rule.as_number()
        result = case.result_of(name, rule)
    except PackingError as error:
        return _Attempt(hint=str(error))
    return _Attempt(rule, result, case.hint(name, result) or _on_another_row(name, rule, another_case(exercise)))


def _on_another_row(name: str, rule: Rule, case: Case) -> str | None:
    try:
        hint = case.hint(name, case.result_of(name, rule))
    except PackingError as error:
        hint = str(error)
    return hint and f"Right on this row, but not on one with {_given(case)}. There: {hint}"


def _given(case: Case) -> str:
    window, prefix = case.given["window"], case.given["prefix"]
    constants = [f"window = {window}"] * (window != NO_WINDOW) + [f"prefix = {prefix}"] * bool(prefix)
    return ", ".join([f"cu_seqlens = {case.given['cu_seqlens'].tolist()}", *constants])


# What follows each key.


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    exercise, data, case, attempts = _set_up(settings, hosting)
    is_solved = not any(attempt.hint for attempt in attempts.values())
    hints = (_hint(name, attempt) for name, attempt in attempts.items())
    results = tag("div.results", *hints, _onwards(settings.exercise) if is_solved else _solution(exercise))
    drawing = tag("div.grids", tag("div.grid-holder", data_grid="mask"), tag("div.grid-holder", data_grid="numbers"))
    caption = join([exercise.task.replace("`", ""), " Here ", tag("code", _given(case)), "."])
    legend = tag("p.reach", "A red cell should be closed, and a hollow one open.", aria_live="polite")
    html = [
        figure("rules", exercise.title, caption, tag("div.rules", tag("div", drawing, legend), results)),
        _exported(case, attempts, is_solved),
        origin(f"Tokenised for {chosen(settings, hosting).name}. A rule is never run as Python."),
    ]
    drawn = {name: case.given[name].tolist() for name in ("example", "token")}
    drawn |= {"captions": data.table.captions(drawn["token"]), "right": case.right.mask.astype(int).tolist()}
    for name, attempt in attempts.items():
        if attempt.result is not None:
            wrong = case.is_wrong(name, attempt.result)
            drawn[name] = {"values": attempt.result.astype(int).tolist(), "wrong": wrong.astype(int).tolist()}
    yield Panel(join(html), data=drawn, facts={"solved": "yes" if is_solved else "no"})


def _hint(name: str, attempt: _Attempt) -> Markup:
    title = {"may_read": "Mask", "position": "Positions", "label": "Labels"}[name]
    kind = "inconclusive" if attempt.rule is None else "leaks" if attempt.hint else "exact"
    return tag("p", verdict(kind, f"{title}:" if attempt.hint else title), " ", attempt.hint, data_rule=name)


def _solution(exercise: Exercise) -> Markup:
    lines = (tag("p", tag("code", rule)) for rule in exercise.solution)
    return tag("details", tag("summary", "Show a solution"), *lines, id=f"solution-{exercise.title[0]}")


def _onwards(name: str) -> Markup:
    later = list(EXERCISES)[list(EXERCISES).index(name) + 1 :]
    button = tag("span.not-in-lessons", setter("Next exercise", exercise=later[0])) if later else None
    return tag("p.challenge.solved", tag("b", "✓ Solved."), button)


def _exported(case: Case, attempts: dict[str, _Attempt], is_solved: bool) -> Markup | None:
    rules = {name: attempt.rule for name, attempt in attempts.items() if attempt.rule}
    if len(rules) < len(attempts):
        return None
    caption = "Your three rules, with “and”, “or” and “if” in the form that tensors take."
    caption += "" if is_solved else " They do not solve this exercise yet."
    return figure(
        "export",
        "Your rules as code",
        caption,
        tag("h4", "A PyTorch collator"),
        code(export.collator(rules, case.given)),
        tag("h4", "A FlexAttention mask_mod, which skips the closed tiles"),
        code(export.mask_mod(rules["may_read"], case.given)),
    )


# What waits for a pause.


@model_work()
def _run(checkpoint: Checkpoint, row: HandMadeRow, case: Case) -> Iterator[tuple[Any, float, str]]:
    """The reference is each whole example alone, under the exercise's window if it has one."""
    live, window = holding.for_comparing(checkpoint), case.given["window"]
    alone = None if window == NO_WINDOW else lambda ids: Case([ids], window, False).right
    yield *live.judge(row, case.right, case.tree, alone), live.made_on()


def show_verdict(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Asking the model")
    _, _, case, attempts = _set_up(settings, hosting)
    rules = {name: attempt.rule for name, attempt in attempts.items() if attempt.rule}
    if len(rules) < len(attempts):
        yield Panel(tag("p.outcome", "The model runs once all three rules can be worked out."))
        return
    row, checkpoint = case.row(rules), chosen(settings, hosting)
    judged, gap, made_on = _run.result(checkpoint, row, case)
    kind, reason = judged.verdict, judged.reason
    about = tag("small", f"Largest logit gap from the examples alone: {gap:.2g} · {checkpoint.name} · {made_on}")
    yield Panel(tag("p.outcome", "The model says ", verdict(kind), " ", reason, about), facts={"verdict": kind})


def _body(_: Hosting) -> Markup:
    controls = Controls(Options)
    plain: dict[str, Any] = {
        "spellcheck": "false",
        "autocapitalize": "off",
        "autocomplete": "off",
        "maxlength": LONGEST,
    }
    names = {
        "q, k, i": "places in the row, from 0",
        "example[i]": "the example that token i is in",
        "cu_seqlens[e]": "where example e starts",
        "token[i]": "its id",
        "window, prefix": "as the exercise says",
    }
    help_line = join(join([tag("code", name), f" {meaning}. "]) for name, meaning in names.items())
    return join(
        [
            tag("div.actions.not-in-lessons", controls.chips("exercise")),
            tag("div.rule-boxes", *(controls.box(name, **plain) for name in INDICES)),
            tag("p.which-row", "Each is one line of Python. ", help_line),
            tag("div", VERDICT.place(), id="rules-verdict"),
            SECTION.place(),
        ]
    )


SECTION = Section("rules", show, MODEL, Options, at_once=8, pause_ms=30, needs_weights=True)
VERDICT = Section("verdict", show_verdict, MODEL, Options, at_once=4, pause_ms=700, needs_weights=True)
VIEW = View("write", "Write it", _body, (SECTION, VERDICT), script="rules")
