"""`check` and `survey`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any

import torch

from ..core.collate import collate as packing_collate
from ..core.errors import PackingError, require_choice
from ..core.labels import MASKS, PER_TOKEN
from ..isolation.state import is_isolated
from ..models.anatomy import model_inside
from ..models.experiments import experiment
from ..recipes import RECIPES
from .checks import check_layout
from .examination import Detector, Evidence, Progress
from .findings import attempt, could_not_run
from .fixes import COLLATE, ISOLATE, Fix, as_code, fixes_for_call, with_fix
from .job import Job, as_labelled_alone, call_model, read_row
from .probes import SHORT_ROW, Probes, limits, probes_from_rows
from .report import Report, Reports
from .rows import SAMPLE_SIZE, Case, DatasetRow, RowReader, extra_inputs, is_tokenised, same_type_as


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

    The model is checked as given, and is left as it was found. A model is loaded in eval mode, so call `model.train()`
    first to check it as it trains. Dropout is off during the check. A job in half precision is judged in fp32 first.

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
    detector, inner = Detector(max_length, on_progress or (lambda _: None)), model_inside(model)
    features = _first_features(features)
    collator, call = collate or packing_collate, forward or call_model
    with experiment(inner):
        collator = collator if features else _taking_lists(collator)
        try:
            job = Job.of(model, collator, call, eos_token_id)
            rows = _plain_rows(features, inner) if collator is packing_collate else _own_rows(features, job)
        except PackingError:
            raise
        except Exception as error:  # from the user's collator
            return Evidence(inner, results=[could_not_run("run", error)]).report()

    def check_with(fix: Fix) -> Report:
        edited = SimpleNamespace(collate=collator, forward=call)
        for edit in fix:
            edit.apply(edited)
        job = Job.of(model, edited.collate, edited.forward, eos_token_id)
        return detector.examine(job, _probes(job, rows, detector), stop_early=bool(fix)).report()

    report = check_with([])
    if not report.is_faulty:
        return report
    return with_fix(report, model, fixes_for_call(report, call is not call_model), check_with, detector.on_progress)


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
    return Reports(reports)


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
    detector, inner = Detector(max_length, jobs=len(names)), model_inside(model)
    rows = _plain_rows(_first_features(features), inner)

    def check_recipe(name: str) -> Report:
        detector.on_progress = lambda stage: say(f"{RECIPES[name].title}: {stage.lower()}")
        try:
            with experiment(model, keep_dropout=True), RECIPES[name].applied(model) as collate:
                job = Job.of(model, collate, call_model, tokenizer=tokenizer)
                report = detector.examine(job, _probes(job, rows, detector)).report()
        except PackingError as error:  # isolate refused the model
            report = Evidence(inner, results=[could_not_run("run", error)]).report()
        note = "This model is isolated already, which mends every recipe that marks its boundaries."
        return replace(report, notes=[*report.notes, note]) if is_isolated(model) else report

    reports = {}
    for name in names:
        reports[name] = check_recipe(name)
        yield dict(reports)
    faulty = [name for name, report in reports.items() if report.is_faulty]
    if faulty and (reports.get("isolate") or check_recipe("isolate")).verdict == "exact":
        reports |= {name: replace(reports[name], fix=as_code([ISOLATE, COLLATE])) for name in faulty}
    yield reports


def _taking_lists(collate: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Made-up probes hold lists. A collator that is written for tensors gets them as those."""

    def with_tensors(features: list[Any]) -> Any:
        return collate([{name: torch.tensor(values) for name, values in each.items()} for each in features])

    def works(candidate: Callable[[list[Any]], Any]) -> bool:
        return attempt(lambda: candidate([{"input_ids": [5, 6], "labels": [5, 6]} for _ in range(2)])) is not None

    return update_wrapper(with_tensors, collate) if not works(collate) and works(with_tensors) else collate


# From the user's `features` to the first batches.


_EXAMPLES_RUN = 16


def _first_features(features: Sequence[Any] | None) -> list[Any]:
    return [] if features is None else [features[index] for index in range(min(len(features), SAMPLE_SIZE))]


def _plain_rows(features: list[Any], model: Any) -> list[DatasetRow]:
    """For our own collators: one row for each example, with its labels and the other inputs of the model."""
    reader, rows = RowReader(extra_inputs(model)), []
    for packed in map(reader.read, features):
        for number, example in enumerate(packed.examples):
            columns = packed.only(number).columns
            own = {name: value for name, value in columns.items() if name in PER_TOKEN or name in reader.inputs}
            is_unpadded = len(own["input_ids"]) == len(example)
            labelled = {"input_ids": list(example.ids), "labels": list(example.labels)}
            rows.append(reader.read(own | labelled if is_unpadded else {**example.extras, **labelled}))
    if features and not rows:
        raise PackingError("The features hold no tokens. Pass tokenised examples, as packing.tokenize makes them.")
    return rows


def _own_rows(features: list[Any], job: Job) -> list[DatasetRow]:
    """For the user's collator: each feature with all of its columns, as their dataset has it."""
    reader, rows = RowReader(extra_inputs(job.model)), []
    asks_for_labels = replace(reader, labels_of=partial(as_labelled_alone, job))
    for feature in features:
        if not is_tokenised(feature):
            rows.append(read_row(job, reader, feature))
        elif len((row := reader.read(feature)).examples) != 1 or row.tokens < len(feature["input_ids"]):
            rows += _plain_rows([feature], job.model)  # it is packed or padded already
        else:
            says_what_to_train = any(feature.get(name) is not None for name in ("labels", *MASKS))
            rows.append((reader if says_what_to_train else asks_for_labels).read(_with_labels(feature, row)))
    return rows


def _with_labels(feature: Mapping[str, Any], row: DatasetRow) -> dict[str, Any]:
    return {**feature, "labels": same_type_as(feature["input_ids"], list(row.examples[0].labels))}


def _probes(job: Job, rows: list[DatasetRow], detector: Detector) -> Probes | None:
    """The first batch holds as many of the user's examples as are affordable, and as their collator takes."""
    if not rows:
        return None
    jobs, must_fit = detector.jobs, bool(detector.max_length)
    reach = limits(job.model, detector.max_length, None, jobs)
    room = min(reach.row, max(reach.backward // min(jobs, 2), SHORT_ROW // 3))
    most = max(room // 3, 2) if len(rows) > 1 else room  # so that long examples still get neighbours
    chosen: list[DatasetRow] = []
    for row in rows[:_EXAMPLES_RUN]:
        if room > 1 or len(chosen) < 1 + (not row.can_be_resized):
            chosen.append(row.resized(min(room, most, row.tokens)) if row.can_be_resized else row)
            room -= chosen[-1].tokens

    def fits(rows: list[DatasetRow]) -> bool:
        with experiment(job.model):  # a collator may draw random numbers
            layout = attempt(lambda: check_layout(job.batch(rows), Case("", rows).examples))
        return layout is not None and all(fault.code != "tokens_lost" for fault in layout.findings)

    # We chose how many go together. That is no fault if each fits by itself, unless the user asked for such a row.
    while len(chosen) > 2 and not must_fit and not fits(chosen) and all(fits([row]) for row in chosen):
        chosen = chosen[: (len(chosen) + 1) // 2]
    own = [Case("your examples", chosen, is_real=True)]
    longest = max(rows, key=lambda row: row.tokens)
    if longest.tokens > max(row.tokens for row in chosen) and longest.can_be_resized and jobs == 1:
        own.append(Case("your longest example", [longest.resized(min(longest.tokens, reach.row))], is_real=True))
    return probes_from_rows(own, [*chosen, *rows[len(chosen) :]], job.vocabulary, batch_size=None)
