"""Detector: the common recipes checked on a visitor's checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any

from markupsafe import Markup

from packing import PackingError
from packing.batch import Feature
from packing.detector import Report, render
from packing.detector.api import surveying
from packing.detector.report import SCOPE, VERDICTS, details
from packing.errors import count, require_choice
from packing.recipes import RECIPES

from ..checkpoints import holding
from ..checkpoints.admitting import on_disk
from ..checkpoints.checkpoint import Checkpoint, described, named
from ..checkpoints.safe_copy import is_wanted
from ..figures import findings
from ..server.hosting import Hosting
from ..server.worker import OutOfMemory, model_work
from ..state.examples import data_of
from ..state.settings import OWN, SOURCE, Settings, setting
from ..state.uploads import Upload
from ..ui.controls import Controls, file_picker
from ..ui.markup import code, figure, join, lead, notes, origin, part, plot, setter, side_by_side, table, tag, verdict
from ..ui.panels import Panel, Section, View
from ..ui.problems import explanation
from . import architectures
from . import report as brought
from .report import measured_mask

Reports = Mapping[str, Report]
_KINDS = {"named": "A named checkpoint", "uploaded": "Uploaded files"}
_RECIPES = {name: recipe.title for name, recipe in RECIPES.items()}


@dataclass(frozen=True)
class Options(Settings):
    checked: str = setting("named", "What to check", choices=_KINDS, outlasts_lessons=True)
    checkpoint: str = setting("", "Checkpoint", outlasts_lessons=True)  # blank for the app's default
    uploads: tuple[Upload, ...] = setting((), "Uploaded files", in_link=None, outlasts_lessons=True)
    recipes: tuple[str, ...] = setting(tuple(RECIPES), "Recipes", choices=_RECIPES)


def checked(settings: Options, hosting: Hosting) -> Checkpoint:
    if settings.choice("checked") == "named":
        return named(settings.checkpoint, hosting)
    if not settings.uploads:
        raise PackingError("No files are uploaded. Add the checkpoint's files, or choose “A named checkpoint”.")
    return described("", settings.uploads, hosting)


def _gpu_seconds(checkpoint: Checkpoint, recipes: list[str], *_: Any) -> int:
    """A tiny model, as in every lesson, costs the visitor no quota. The longest lease fits an anonymous visitor."""
    if checkpoint.is_tiny:
        return 0
    loading = 30 if checkpoint.is_copy else 10
    return loading + max(20, 5 * len(recipes))  # a single recipe is checked more thoroughly


@model_work(_gpu_seconds)
def _survey(checkpoint: Checkpoint, recipes: list[str], features: list[Feature] | None) -> Iterator[Reports]:
    tokenizer = None if features is None else holding.tokenizer_of(checkpoint)
    for reports in surveying(
        holding.for_training(checkpoint).model, recipes, features, None, lambda _: None, tokenizer
    ):
        if any(found.code == "out_of_memory" for report in reports.values() for found in report.findings):
            raise OutOfMemory
        yield {name: replace(r, environment={**r.environment, "model": checkpoint.name}) for name, r in reports.items()}


def reports_of(settings: Options, hosting: Hosting, said: list[str]) -> Iterator[Reports]:
    """The reports so far, starting with none. The last has the fixes. Notes are added to `said`."""
    if not settings.recipes:
        raise PackingError("Choose at least one recipe to check.")
    for name in settings.recipes:
        require_choice("recipe", name, RECIPES)
    checkpoint, features = checked(settings, hosting), None
    with on_disk(checkpoint):
        try:
            features = None if checkpoint.is_tiny else data_of(settings, checkpoint).features[:16]
        except PackingError as error:
            said.append(f"The effect on your examples is not measured. {explanation(error, hosting)}")
        yield {}
        yield from _survey.run(checkpoint, [name for name in RECIPES if name in settings.recipes], features, notes=said)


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
        _files_used(checked(settings, hosting)),
        _table(names, reports),
        _adoption(checked(settings, hosting)),
        figure("fix", "The fix", "Applied, checked again, and found exact.", code(fix)) if fix else Markup(),
        figure(
            "evidence",
            "The evidence",
            "From your examples, or from random ones if the model has no tokenizer.",
            *evidence,
        ),
        origin(" · ".join(f"{name} {value}" for name, value in environment.items()), ". ", SCOPE),
    ]
    facts = {}
    for name, report in reports.items():
        facts[f"{name}_verdict"] = report.verdict
        facts[f"{name}_cause"] = report.findings[0].cause if report.findings else VERDICTS[report.verdict]
    files = {"report.html": render.as_html(reports), "report.json": render.as_json(reports)}
    yield Panel(join(html), figures, facts=facts, files=files)


def _files_used(checkpoint: Checkpoint) -> Markup:
    names = [upload.name for upload in checkpoint.uploads if is_wanted(upload.name)]
    if checkpoint.modified:
        names = [f"the folder as it was saved on {datetime.fromtimestamp(checkpoint.modified):%Y-%m-%d at %H:%M:%S}"]
    return tag("p.which-row", f"Made from {', '.join(names)}.") if names else Markup()


def _adoption(checkpoint: Checkpoint) -> Markup:
    """A button for the checkpoint of this result, whatever the controls say by now. It needs a tokenizer."""
    try:
        holding.tokenizer_of(checkpoint)
    except PackingError:
        return Markup()
    uploads = [asdict(upload) for upload in checkpoint.uploads]
    own: dict[str, Any] = {"own_checkpoint": "" if uploads else checkpoint.name, "own_uploads": uploads}
    own |= {"own_saved": checkpoint.modified}
    return tag("p", setter("Use this checkpoint in the other views", "button", model=OWN, view="leak", **own))


def _lead(reports: Reports, model: str) -> Markup:
    if len(reports) == 1:
        [(name, report)] = reports.items()
        return lead(f"“{RECIPES[name].title}” on {model}: ", verdict(report.verdict), ". ", VERDICTS[report.verdict])
    safe = sum(report.verdict == "exact" for report in reports.values())
    return lead(
        f"On {model}, ", tag("b", f"{safe} of {len(reports)} recipes"), " give each example what it gets alone."
    )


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
    lines = [*map(str, report.findings), *details(report)]
    heading = tag("summary", RECIPES[name].title, " ", verdict(report.verdict))
    return tag(
        "details",
        heading,
        measured_mask(report),
        side_by_side(*plots),
        tag("ul", *(tag("li", line) for line in lines)),
        open=opened,
    )


def _body(hosting: Hosting) -> Markup:
    controls = Controls(Options)
    invitation = "Does your checkpoint keep packed examples apart? Test each recipe against the examples run alone."
    kinds = "a public Hub id" if hosting.public else "a Hub id or a folder"
    name_box = controls.box("checkpoint", kinds, placeholder=hosting.model, spellcheck="false")
    uploads = tag(
        "div",
        file_picker("uploads", "Add files", multiple=True),
        tag("small", "config.json, safetensors and tokenizer.json, or a LoRA adapter's files"),
        tag("ul", id="upload-list"),
        data_if_checked="uploaded",
    )
    sources = controls.chips("checked"), tag("div", name_box, data_if_checked="named"), uploads
    recipes = tag("details", tag("summary", "Choose recipes"), controls.chips("recipes", "checkbox"))
    check = [SECTION.buttons("Check", *sources), recipes, SECTION.place(invitation)]
    return join([brought.body(), *check, architectures.html()])


SECTION = Section("detector", show, SOURCE, Options, on_demand=True)
VIEW = View("detector", "Detector", _body, (SECTION, brought.SECTION), script="measured")
