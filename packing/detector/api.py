"""`check` and `survey`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from .. import batch as batching
from ..errors import PackingError, brief, require_choice
from ..isolation import is_isolated
from ..measure.divergence import diverge
from ..models.state import undisturbed, without_dropout
from ..recipes import RECIPES
from .causes.catalogue import finding
from .fixes import ISOLATE_AND_COLLATE, add_fix, fixes_for
from .locate import locate
from .report import Report
from .subject import Subject, call_model, observe
from .verdict import Examiner

Progress = Callable[[str], None]
_IMPACT_TOKENS = 512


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
        features: real tokenised examples, on which to measure how far predictions move.
        max_length: the longest probe. By default, what the model runs quickly and in little memory.
        eos_token_id: what the probes end with. By default the collator's tokenizer's, or else the config's.
        on_progress: receives a few words before each stage.
    """
    require_language_model(model)
    collate = collate or batching.collate
    eos = getattr(getattr(collate, "tokenizer", None), "eos_token_id", None) if eos_token_id is None else eos_token_id
    subject = Subject(model, collate, forward or call_model, eos)
    examiner = Examiner(max_length, on_progress or (lambda _: None))
    report = _examine(examiner, subject, features)
    codes = {found.code for found in report.findings}
    fixes = fixes_for(subject, codes, lambda fixed: examiner.examine(fixed, hasty=True))
    add_fix(report, model, fixes, examiner.on_progress)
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
    examiner = Examiner(max_length)

    def examine(name: str) -> Report:
        examiner.on_progress = lambda stage: say(f"{RECIPES[name].title}: {stage.lower()}")
        try:
            with undisturbed(model), RECIPES[name].applied(model) as collate:
                return _examine(examiner, Subject(model, collate), features)
        except PackingError as error:  # isolate refused the model
            return Report(findings=[finding("cannot_run", brief(error))])

    reports = {}
    for name in names:
        reports[name] = examine(name)
        yield dict(reports)
    faulty = [report for report in reports.values() if report.verdict in ("leaks", "differs")]
    if faulty and (reports.get("isolate") or examine("isolate")).verdict == "exact":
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


def _examine(examiner: Examiner, subject: Subject, features: Sequence[Any] | None) -> Report:
    report = examiner.examine(subject)
    if features and report.verdict != "inconclusive":
        examiner.on_progress("Measuring the effect on your examples")
        try:
            with undisturbed(subject.model), without_dropout(subject.model):
                report.measurements["impact"] = _impact(subject, features)
        except Exception as error:  # the verdict stands without it
            report.notes.append(f"The effect on your examples could not be measured ({brief(error)}).")
    return report


def _impact(subject: Subject, features: Sequence[Any]) -> dict[str, float]:
    """How far the set-up moves the predictions on the first few real examples."""
    chosen, room = [], _IMPACT_TOKENS
    for feature in features[:16]:
        size = min(room, _IMPACT_TOKENS // 2)
        ids = list(feature["input_ids"][:size])
        if ids:
            chosen.append({"input_ids": ids, "labels": list(feature.get("labels", ids)[:size])})
            room -= len(ids)
    batch = subject.batch(chosen)
    found, packed = locate(batch, chosen), subject.run(batch, whole=True).logits
    moved = []
    for example, feature in enumerate(chosen):
        places = found.intact(example)
        if len(places):
            part = [{name: values[: len(places)] for name, values in feature.items()}]
            inputs = {"input_ids": batching.collate(part)["input_ids"], "use_cache": False}
            alone = observe(subject.model, call_model, inputs, whole=True).logits
            change = diverge(packed[places], alone, part)
            moved.append((change.kl, change.top_ids[:, 0] != alone.argmax(-1).numpy()))
    kl, changed = (np.concatenate(column) for column in zip(*moved, strict=True))
    return {
        "examples": len(moved),
        "tokens": len(kl),
        "mean_kl": float(kl.mean()),
        "max_kl": float(kl.max()),
        "top_prediction_changed": float(changed.mean()),
    }
