"""`check` and `survey`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import update_wrapper
from typing import Any

import torch

from .. import batch as batching
from ..errors import PackingError, require_choice
from ..isolation import is_isolated
from ..models.anatomy import model_inside
from ..models.state import undisturbed
from ..recipes import RECIPES
from .causes.repair import attempt
from .conclusion import Evidence
from .data.features import first_of, own_rows, plain_rows, probes_from
from .data.reach import limits
from .data.real import RealProbes
from .data.rows import Row
from .examination import Detector, Progress
from .fixes import ISOLATE_AND_COLLATE, fixes_for, with_fix
from .report import Report, Survey
from .results import could_not_run
from .running.subject import Subject, call_model


def check(
    model: Any,
    collate: Callable[[list[Any]], Any] | None = None,
    forward: Callable[[Any, dict[str, Any]], Any] | None = None,
    *,
    features: Sequence[Any] | None = None,
    max_length: int | None = None,
    eos_token_id: int | None = None,
    on_progress: Progress | None = None,
) -> Report:
    """Test whether packed examples get what they would alone, through your own collator and forward call.

    The model is checked as given, in its own mode, and is left as it was found.

    Args:
        model: a transformers or PEFT model, a wrapper around one, or any `nn.Module` that embeds tokens.
        collate: a list of `{"input_ids": list, "labels": list}` -> a dict of model inputs.
            By default `packing.collate`.
        forward: `(model, batch)` -> the model's output. By default `model(**batch)`.
        features: real examples, in the form that your collator takes. They are judged first, and the probes are
            made from them.
        max_length: the longest row to probe. By default, what the model runs quickly and in little memory.
        eos_token_id: what the probes end with. By default the collator's tokenizer's, or else the config's.
        on_progress: receives a few words before each stage.
    """
    collate, forward, given = collate or batching.collate, forward or call_model, first_of(features)
    detector, inner = Detector(max_length, on_progress or (lambda _: None)), model_inside(model)
    with undisturbed(inner):
        collate = collate if given else _taking_lists(collate)
        try:
            is_ours = collate is batching.collate
            own = Subject.of(model, collate, forward, eos_token_id)
            rows = plain_rows(given, inner) if is_ours else own_rows(given, own)
        except Exception as error:  # the user's collator
            if isinstance(error, PackingError):
                raise
            return Evidence(inner, results=[could_not_run("run", error)]).report()

    def check_with(collate: Any, forward: Any, stop_early: bool = True) -> Report:
        subject = Subject.of(model, collate, forward, eos_token_id)
        with undisturbed(inner):
            probes = _probes(subject, rows, detector)
        return detector.examine(subject, probes, stop_early=stop_early).report()

    report = check_with(collate, forward, stop_early=False)
    codes = {found.code for found in report.findings}
    return with_fix(report, model, fixes_for(collate, forward, codes, check_with), detector.on_progress)


def survey(
    model: Any,
    *,
    recipes: Sequence[str] | None = None,
    features: Sequence[Any] | None = None,
    max_length: int | None = None,
    on_progress: Progress | None = None,
) -> dict[str, Report]:
    """Check the common recipes, or the named ones, on this model: recipe name -> report."""
    *_, reports = surveying(model, recipes, features, max_length, on_progress or (lambda _: None))
    return Survey(reports)


def surveying(
    model: Any,
    recipes: Sequence[str] | None,
    features: Sequence[Any] | None,
    max_length: int | None,
    say: Progress,
    tokenizer: Any = None,
) -> Iterator[dict[str, Report]]:
    """`survey`, yielding the reports so far after each recipe. In between, the model is as it was."""
    names = list(recipes or RECIPES)
    for name in names:
        require_choice("recipe", name, RECIPES)
    detector, inner = Detector(max_length, set_ups=len(names)), model_inside(model)
    rows = plain_rows(first_of(features), inner)

    def check_recipe(name: str) -> Report:
        detector.on_progress = lambda stage: say(f"{RECIPES[name].title}: {stage.lower()}")
        try:
            with undisturbed(model), RECIPES[name].applied(model) as collate:
                subject = Subject.of(model, collate, call_model, tokenizer=tokenizer)
                report = detector.examine(subject, _probes(subject, rows, detector)).report()
        except PackingError as error:  # isolate refused the model
            report = Evidence(inner, results=[could_not_run("run", error)]).report()
        note = "This model is isolated already, which mends every recipe that marks its boundaries."
        return replace(report, notes=[*report.notes, note]) if is_isolated(model) else report

    reports = {}
    for name in names:
        reports[name] = check_recipe(name)
        yield dict(reports)
    faulty = [name for name, report in reports.items() if report.verdict in ("leaks", "differs")]
    if faulty and (reports.get("isolate") or check_recipe("isolate")).verdict == "exact":
        reports |= {name: replace(reports[name], fix=ISOLATE_AND_COLLATE) for name in faulty}
    yield reports


def _probes(subject: Subject, rows: list[Row], detector: Detector) -> RealProbes | None:
    reach = limits(subject.model, detector.max_length, None, detector.set_ups)
    return probes_from(rows, subject, reach, detector.set_ups, must_fit=bool(detector.max_length))


def _taking_lists(collate: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Made-up probes hold lists. A collator that is written for tensors gets them as those."""

    def with_tensors(features: list[Any]) -> Any:
        return collate([{name: torch.tensor(values) for name, values in each.items()} for each in features])

    def works(candidate: Callable[[list[Any]], Any]) -> bool:
        return attempt(lambda: candidate([{"input_ids": [5, 6], "labels": [5, 6]} for _ in range(2)])) is not None

    return update_wrapper(with_tensors, collate) if not works(collate) and works(with_tensors) else collate
