"""`check` and `survey`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from .. import batch as batching
from ..errors import PackingError, require_choice
from ..isolation import is_isolated
from ..labels import PER_TOKEN
from ..models.anatomy import model_inside
from ..models.state import undisturbed
from ..recipes import RECIPES
from .causes.repair import attempt
from .checks.layout import check_layout
from .conclusion import Evidence
from .data.reach import NEAR, limits
from .data.real import RealProbes
from .data.rows import Case, Reader, Row, extra_inputs
from .data.sample import SAMPLE
from .examination import Detector, Progress
from .fixes import ISOLATE_AND_COLLATE, fixes_for, with_fix
from .report import Report
from .results import could_not_run
from .running.subject import Subject, call_model

_EXAMPLES_RUN = 16


def check(
    model: Any,
    collate: Callable[[list[dict[str, list[int]]]], Any] | None = None,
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
        features: real tokenised examples. They are judged first, and the probes are made from them.
        max_length: the longest row to probe. By default, what the model runs quickly and in little memory.
        eos_token_id: what the probes end with. By default the collator's tokenizer's, or else the config's.
        on_progress: receives a few words before each stage.
    """
    collate, forward = collate or batching.collate, forward or call_model
    detector = Detector(max_length, on_progress or (lambda _: None))
    rows = _rows_of(features, model_inside(model))

    def check_with(collate: Any, forward: Any, stop_early: bool = True) -> Report:
        subject = Subject.of(model, collate, forward, eos_token_id)
        return detector.examine(subject, _probes(subject, rows, detector), stop_early=stop_early).report()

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
    return reports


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
    rows = _rows_of(features, inner)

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


def _rows_of(features: Sequence[Any] | None, model: Any) -> list[Row]:
    """One for each example, with its labels and the other columns that a model or a collator may read."""
    reader, rows = Reader(extra_inputs(model)), []
    for index in range(0 if features is None else min(len(features), SAMPLE)):
        packed = reader.read(features[index])  # type: ignore[index]
        for number, example in enumerate(packed.examples):
            columns = packed.only(number).columns
            own = {name: value for name, value in columns.items() if name in PER_TOKEN or name in reader.inputs}
            is_unpadded = len(own["input_ids"]) == len(example)
            labelled = {"input_ids": list(example.ids), "labels": list(example.labels)}
            rows.append(reader.read(own | labelled if is_unpadded else {**example.extras, **labelled}))
    if not rows and features is not None and len(features):
        raise PackingError("The features hold no tokens. Pass tokenised examples, as packing.tokenize makes them.")
    return rows


def _probes(subject: Subject, rows: list[Row], detector: Detector) -> RealProbes | None:
    """The first batch holds as many of the user's examples as are affordable, and as their collator takes."""
    if not rows:
        return None
    reach = limits(subject.model, detector.max_length, None, detector.set_ups)
    room = min(reach.row, max(reach.backward // min(detector.set_ups, 2), NEAR // 3))
    most = max(room // 3, 2) if len(rows) > 1 else room  # so that long examples still get neighbours
    chosen: list[Row] = []
    for row in rows[:_EXAMPLES_RUN]:
        if room > 1 or not chosen:
            chosen.append(row.resized(min(room, most, row.tokens)) if row.can_be_resized else row)
            room -= chosen[-1].tokens

    def fits(rows: list[Row]) -> bool:
        layout = attempt(lambda: check_layout(subject.batch(rows), Case("", rows).examples))
        return layout is not None and all(fault.code != "tokens_lost" for fault in layout.findings)

    # We chose how many go together. That is no fault if each fits by itself, unless the user asked for such a row.
    while len(chosen) > 2 and not detector.max_length and not fits(chosen) and all(fits([row]) for row in chosen):
        chosen = chosen[: (len(chosen) + 1) // 2]
    own = [Case("your examples", chosen, is_real=True)]
    longest = max(rows, key=lambda row: row.tokens)
    if longest.tokens > max(row.tokens for row in chosen) and longest.can_be_resized and detector.set_ups == 1:
        own.append(Case("your longest example", [longest.resized(min(longest.tokens, reach.row))], is_real=True))
    return RealProbes(own, [*chosen, *rows[len(chosen) :]], subject.vocabulary, batch_size=None)
