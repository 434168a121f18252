"""`check` and `survey`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from .. import batch as batching
from ..errors import PackingError, brief, require_choice
from ..isolation import is_isolated
from ..models.state import undisturbed
from ..recipes import RECIPES
from .cases import Case, Example, examples_in_row, extra_inputs
from .causes.catalogue import finding
from .fixes import ISOLATE_AND_COLLATE, add_fix, fixes_for
from .reach import NEAR, limits
from .report import Report
from .subject import Subject, call_model
from .verdict import Detector, Progress

_EXAMPLES_READ = 256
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
        collate: a list of `{"input_ids": list, "labels": list}` -> a dict of model inputs.
            By default `packing.collate`.
        forward: `(model, batch)` -> the model's output. By default `model(**batch)`.
        features: real tokenised examples. They are checked like the probes, and count toward the verdict.
        max_length: the longest row to probe. By default, what the model runs quickly and in little memory.
        eos_token_id: what the probes end with. By default the collator's tokenizer's, or else the config's.
        on_progress: receives a few words before each stage.
    """
    require_language_model(model)
    collate = collate or batching.collate
    eos = getattr(getattr(collate, "tokenizer", None), "eos_token_id", None) if eos_token_id is None else eos_token_id
    forward = forward or call_model
    detector = Detector(max_length, on_progress or (lambda _: None))
    real = _real_cases(model, features, max_length)

    def check_with(collate: Any, forward: Any, hasty: bool = True) -> Report:
        return detector.check(Subject.of(model, collate, forward, eos=eos), real, hasty=hasty)

    report = check_with(collate, forward, hasty=False)
    codes = {found.code for found in report.findings}
    add_fix(report, model, fixes_for(collate, forward, codes, check_with), detector.on_progress)
    return report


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
    model: Any, recipes: Sequence[str] | None, features: Sequence[Any] | None, max_length: int | None, say: Progress
) -> Iterator[dict[str, Report]]:
    """`survey`, yielding the reports so far after each recipe. In between, the model is as it was."""
    require_language_model(model)
    names = list(recipes or RECIPES)
    for name in names:
        require_choice("recipe", name, RECIPES)
    detector = Detector(max_length, thorough=len(names) == 1)
    real = _real_cases(model, features, max_length)

    def check_recipe(name: str) -> Report:
        detector.on_progress = lambda stage: say(f"{RECIPES[name].title}: {stage.lower()}")
        try:
            with undisturbed(model), RECIPES[name].applied(model) as collate:
                return detector.check(Subject.of(model, collate, call_model), real)
        except PackingError as error:  # isolate refused the model
            return Report(findings=[finding("cannot_run", brief(error))])

    reports = {}
    for name in names:
        reports[name] = check_recipe(name)
        yield dict(reports)
    faulty = [report for report in reports.values() if report.verdict in ("leaks", "differs")]
    if faulty and (reports.get("isolate") or check_recipe("isolate")).verdict == "exact":
        for report in faulty:
            report.fix = ISOLATE_AND_COLLATE
    for report in reports.values() if is_isolated(model) else ():
        report.notes.append("This model is isolated already, which mends every recipe that marks its boundaries.")
    yield reports


def require_language_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "get_input_embeddings"):
        raise PackingError(
            f"Expected a transformers language model, or a PEFT model around one; got {type(model).__name__}. "
            "Load a checkpoint with AutoModelForCausalLM.from_pretrained, and unwrap DDP with model.module."
        )


def _real_cases(model: Any, features: Sequence[Any] | None, max_length: int | None) -> list[Case]:
    """One batch of the user's examples, as large as is affordable: the first few, and the longest if there is room."""
    if features is None or len(features) == 0:
        return []
    inputs = extra_inputs(model)
    rows = [features[index] for index in range(min(len(features), _EXAMPLES_READ))]
    examples = [example for row in rows for example in examples_in_row(row, inputs)]
    if not examples:
        raise PackingError("The features hold no tokens. Pass tokenised examples, as packing.tokenize makes them.")
    reach = limits(model, max_length, None)
    room = min(reach.row, max(reach.backward, 2 * NEAR))
    longest = max(examples, key=len)
    candidates = (
        examples[:_EXAMPLES_RUN] if longest in examples[:_EXAMPLES_RUN] else [*examples[:_EXAMPLES_RUN], longest]
    )
    chosen: list[Example] = []
    most = room // 2 if len(candidates) > 1 else room  # so that a long first example still gets a neighbour
    for example in candidates:
        if room > 1 or not chosen:
            chosen.append(example.shortened(min(room, most)))
            room -= len(chosen[-1])
    return [Case("your examples", chosen, real=True)]
