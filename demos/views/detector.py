"""Detector: the common recipes checked on the visitor's model, or on a small one that is made from its config."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from markupsafe import Markup

from packing.lab import RECIPES, Feature, ModelFiles, PackingError, Report, Reports, TokenTable, count, require_choice

from ..checkpoints import holding
from ..checkpoints.admitting import on_disk
from ..checkpoints.checkpoint import TINY, Checkpoint, chosen, named
from ..checkpoints.inspecting import require_shrinkable, why_no_weights
from ..checkpoints.tokenizing import table_of
from ..checkpoints.worker import model_work
from ..data.examples import data_of
from ..figures import findings
from ..server.hosting import Hosting
from ..state.settings import TOKENS, Settings, setting
from ..ui.controls import Controls
from ..ui.markup import code, figure, join, lead, notes, origin, part, plot, side_by_side, table, tag, verdict
from ..ui.panels import Panel, Section, View
from ..ui.problems import explanation
from . import architectures
from . import report as brought
from .report import measured_mask

_RECIPES = {name: recipe.title for name, recipe in RECIPES.items()}
_SUBJECTS = {"": "Your model"} | {name: f"A tiny random {name}" for name in ModelFiles.architectures()}


@dataclass(frozen=True)
class Options(Settings):
    architecture: str = setting("", "What to check", choices=_SUBJECTS)
    config_only: bool = setting(False, "Only its config, which needs no weights")
    recipes: tuple[str, ...] = setting(tuple(RECIPES), "Recipes", choices=_RECIPES)


def _checked(settings: Options, hosting: Hosting, said: list[str]) -> Checkpoint:
    if settings.choice("architecture"):
        return named(TINY + settings.architecture, hosting)
    checkpoint = chosen(settings, hosting)
    why = None if settings.config_only else why_no_weights(checkpoint)
    if not (why or settings.config_only):
        return checkpoint
    require_shrinkable(checkpoint)
    said += [f"Its weights are not used. {explanation(why, hosting)}"] if why else []
    return checkpoint.only("config")


def _gpu_seconds(checkpoint: Checkpoint, recipes: list[str], *_: Any) -> int:
    """A tiny model, as in every lesson, costs the visitor no quota. The longest lease fits an anonymous visitor."""
    if checkpoint.is_tiny or checkpoint.part == "config":
        return 0
    loading = 30 if checkpoint.is_copy else 10
    return loading + max(20, 5 * len(recipes))  # a single recipe is checked more thoroughly


@model_work(_gpu_seconds)
def _survey(
    checkpoint: Checkpoint, recipes: list[str], features: list[Feature] | None, tokens: TokenTable | None
) -> Iterator[Reports]:
    for reports in holding.for_training(checkpoint).survey(recipes, features, tokens):
        yield Reports({name: _of_model(report, checkpoint.name) for name, report in reports.items()})


def _of_model(report: Report, name: str) -> Report:
    return replace(report, environment={**report.environment, "model": name})


def reports_of(settings: Options, hosting: Hosting, said: list[str]) -> Iterator[Reports]:
    """The reports so far, starting with none. The last has the fixes. Notes are added to `said`."""
    if not settings.recipes:
        raise PackingError("Choose at least one recipe to check.")
    for name in settings.recipes:
        require_choice("recipe", name, RECIPES)
    checkpoint, features, tokens = _checked(settings, hosting, said), None, None
    with on_disk(checkpoint):
        try:
            if checkpoint.part == "weights" and not checkpoint.is_tiny:
                features, tokens = data_of(settings, checkpoint).features[:16], table_of(checkpoint)
        except PackingError as error:
            said.append(f"The effect on your examples is not measured. {explanation(error, hosting)}")
        yield Reports()
        recipes = [name for name in RECIPES if name in settings.recipes]
        yield from _survey.run(checkpoint, recipes, features, tokens, notes=said)


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Fetching and inspecting the checkpoint")
    names = [name for name in RECIPES if name in settings.recipes]
    said: list[str] = []
    for reports in reports_of(settings, hosting, said):
        waiting = [name for name in names if name not in reports]
        status = f"Checking “{RECIPES[waiting[0]].title}”" if waiting else "Verifying the fix"
        html = [lead(f"Checked {len(reports)} of {count(len(names), 'recipe')}."), notes(said), _table(names, reports)]
        yield Panel(join(html), status=status, progress=len(reports) / (len(names) + 1))
    figures: dict[str, Any] = {}
    faulty = [name for name, report in reports.items() if report.verdict != "exact"]
    evidence = [_evidence(name, report, figures, name == (faulty or names)[0]) for name, report in reports.items()]
    fix = next((report.fix for report in reports.values() if report.fix), None)
    environment = next(iter(reports.values())).environment
    html = [
        _lead(reports, environment["model"]),
        notes(said),
        _table(names, reports),
        figure(
            "fix",
            "The fix",
            "Applied, checked again, and found exact. autopack, as in your script, includes it.",
            code(fix),
        )
        if fix
        else Markup(),
        figure(
            "evidence",
            "The evidence",
            "From your examples, or from random ones if the model has no tokenizer.",
            *evidence,
        ),
        origin(" · ".join(f"{name} {value}" for name, value in environment.items()), ". ", Reports.scope),
    ]
    facts = {}
    for name, report in reports.items():
        facts[f"{name}_verdict"] = report.verdict
        facts[f"{name}_cause"] = report.findings[0].cause if report.findings else report.meaning
    files = {"report.html": reports.as_html(), "report.json": reports.as_json()}
    yield Panel(join(html), figures, facts=facts, files=files)


def _lead(reports: Reports, model: str) -> Markup:
    if len(reports) == 1:
        [(name, report)] = reports.items()
        return lead(f"“{RECIPES[name].title}” on {model}: ", verdict(report.verdict), ". ", report.meaning)
    safe = sum(report.verdict == "exact" for report in reports.values())
    stand_in = next(iter(reports.values())).stand_in
    recipes = tag("b", f"{safe} of {len(reports)} recipes")
    return lead(f"On {model}, ", recipes, " give each example what it gets alone. ", stand_in)


def _table(names: list[str], reports: Reports) -> Markup:
    measured = any("impact" in report.measurements for report in reports.values())
    head = ["Recipe", "Verdict", *(["Moved"] if measured else []), "Cause"]

    def line(name: str) -> list[Any]:
        title = join([RECIPES[name].title, tag("small", tag("code", RECIPES[name].code))])
        if name not in reports:
            return [title, "…", *[""] * (len(head) - 2)]
        report = reports[name]
        impact = report.measurements.get("impact")
        moved = f"{impact['top_prediction_changed']:.0%}" if impact else "–"
        cause = tag("span.prose", report.findings[0].cause if report.findings else "")
        return [title, part("verdict", verdict(report.verdict)), *([moved] if measured else []), part("verdict", cause)]

    caption = (
        "“Moved” is the share of your examples' tokens at which the top prediction is no longer the one made alone."
    )
    return figure(
        "verdicts",
        "Verdicts",
        caption if measured else "Each recipe against the examples alone.",
        table(head, map(line, names)),
    )


def _evidence(name: str, report: Report, figures: dict[str, Any], opened: bool) -> Markup:
    measured, plots = report.measurements, []
    if report.verdict == "leaks" and measured.get("influence"):
        figures[f"{name}-influence"] = findings.influence(measured["influence"])
        plots.append(plot(f"{name}-influence", "Which example influences which", "Which example influences which"))
    if report.verdict != "exact" and any(measured.get("layers", {}).values()):
        figures[f"{name}-layers"] = findings.layers(measured["layers"])
        plots.append(plot(f"{name}-layers", "Divergence by layer", "Divergence by layer"))
    heading = tag("summary", RECIPES[name].title, " ", verdict(report.verdict))
    return tag(
        "details",
        heading,
        measured_mask(report),
        side_by_side(*plots),
        tag("ul", *(tag("li", line) for line in report.lines)),
        open=opened,
    )


def _body(_: Hosting) -> Markup:
    controls = Controls(Options)
    invitation = "Does your model keep packed examples apart? Test each recipe against the examples run alone."
    sources = controls.select("architecture"), tag("span.not-in-lessons", controls.switch("config_only"))
    recipes = tag("details", tag("summary", "Choose recipes"), controls.chips("recipes", "checkbox"))
    check = [SECTION.buttons("Check", *sources), recipes, SECTION.place(invitation)]
    return join([*check, brought.body(), architectures.html()])


SECTION = Section("detector", show, TOKENS, Options, on_demand=True)
VIEW = View("detector", "Detector", _body, (SECTION, brought.SECTION), script="measured")
