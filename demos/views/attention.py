"""Leak, where it comes through: the heads that carry another example into one prediction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from packing.lab import Attention, Feature

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..checkpoints.worker import model_work
from ..data.rows import Row, row_of
from ..figures import divergence
from ..server.hosting import Hosting
from ..state.settings import ROW, Settings, setting
from ..ui.controls import Controls
from ..ui.markup import figure, join, lead, notes, origin, plot, setter, side_by_side, table, tag
from ..ui.panels import Panel, Section, View
from .leak import MOST_TOKENS
from .model_runs import gpu_seconds, lead_up_to, most_telling, quoted, shortened
from .notes import on_lone_example, on_row

_MASKS = {"naive": "Naive", "positions_4d_mask": "Block-diagonal mask"}
_RULE = (
    "Heads are ranked by how much their reading of other examples raises this prediction: attention times its "
    "gradient, an estimate in log-odds. A head that only parks its attention somewhere scores little."
)


@dataclass(frozen=True)
class Options(Settings):
    attention: str = setting("naive", "Attention under", choices=_MASKS)
    layer: Any = setting(None, "Layer", between=(0, 9999), is_tied_to_the_row=True)  # None for the strongest
    head: Any = setting(None, "Head", between=(0, 9999), is_tied_to_the_row=True)


@model_work(gpu_seconds)
def _trace(
    checkpoint: Checkpoint, features: list[Feature], row_tokens: int, recipe: str, choice: dict[str, Any]
) -> Iterator[tuple[Attention, str]]:
    live = holding.for_comparing(checkpoint)
    live.require_runnable(features, row_tokens)
    if choice["token"] is None:
        choice["token"] = most_telling(features, live.run(features, "naive"), live.run(features, "alone"))
    yield live.attention(features, recipe, **choice), live.made_on("eager")


def show(settings: Options, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Tracing the prediction back through the attention heads")
    whole_row, checkpoint = row_of(settings, hosting), chosen(settings, hosting)
    row, said = shortened(whole_row, MOST_TOKENS)
    choice = {name: settings.number_or_none(name) for name in ("token", "layer", "head")}
    choice["token"] = row.index_of(choice["token"])
    recipe, row_tokens = settings.choice("attention"), whole_row.segments.total
    found, made_on = _trace.result(checkpoint, row.features, row_tokens, recipe, choice, notes=said)

    facts = _facts(row, found)
    html = [
        _lead(row, found),
        on_row(row, MOST_TOKENS),
        on_lone_example(whole_row),
        notes(said),
        figure(
            "attention",
            "Which heads carry it",
            f"Choose the token whose prediction to trace through the {facts['heads']} heads. {_RULE}",
            tag("div.tokens", data_tokens="choose", data_selected=found.token),
            tag("p.only-in-lessons", tag("b", _prediction(row, found))),
            side_by_side(
                plot("weights", "Attention weights", f"Layer {found.layer}, head {found.head}: red crosses a boundary"),
                tag("div.cell", tag("h4", "The heads that raise it most"), _ranking(row, found)),
            ),
        ),
        figure(
            "heads",
            "Every head",
            "Red raises the prediction, and blue lowers it. Choose a cell to open its head. "
            f"Over all heads, {facts['mean_share']} of the later examples' attention crosses a boundary.",
            plot("effects", "The effect of each head on the prediction"),
        ),
        origin(f"{checkpoint.name} · {made_on}."),
    ]
    figures = {"weights": divergence.weights(found, row.segments, row.examples), "effects": divergence.effects(found)}
    data = {
        "format": "packing-lab/attention",
        "version": 1,
        "row": row.to_dict(),
        "token": found.token,
        "shares": found.shares.astype(float).round(3).tolist(),
        "effects": found.effects.astype(float).round(3).tolist(),
    }
    yield Panel(join(html), figures, data, facts)


def _facts(row: Row, found: Attention) -> dict[str, str]:
    head = found.layer, found.head
    return {
        "layer": str(found.layer),
        "head": str(found.head),
        "heads": f"{found.effects.size:,}",
        "predicted": row.data.table.decode([found.predicted]).strip(),
        "source": row.data.table.decode([row.ids[found.sources[head]]]).strip(),
        "weight": f"{found.source_weights[head]:.0%}",
        "mean_share": f"{found.shares.mean():.0%}",
    }


def _prediction(row: Row, found: Attention) -> Markup:
    lead_up = tag("bdi", lead_up_to(row, found.token))
    return join(["After “", lead_up, "” the model says ", quoted(row, found.predicted), ". "])


def _lead(row: Row, found: Attention) -> Markup:
    prediction = _prediction(row, found)
    if not found.ranking(1):
        return lead(prediction, "No head brings that in from another example.")
    layer, head = found.ranking(1)[0]
    own_choice = f" The map shows your choice, layer {found.layer}, head {found.head}. "
    back = join([own_choice, setter("Show the strongest", layer=None, head=None)])
    return lead(
        prediction,
        f"Layer {layer}, head {head} does most for it, giving {found.source_weights[layer, head]:.0%} to ",
        tag("b.leaks", _source(row, found.sources[layer, head])),
        ".",
        None if (layer, head) == (found.layer, found.head) else back,
    )


def _ranking(row: Row, found: Attention) -> Markup:
    lines = [
        [
            setter(f"Layer {layer}, head {head}", "link", layer=layer, head=head),
            _source(row, found.sources[layer, head]),
            f"{found.source_weights[layer, head]:.0%}",
            f"+{found.effects[layer, head]:.2f}",
        ]
        for layer, head in found.ranking(6)
    ]
    return table(["", "Source token", "Attention", "Effect"], lines) if lines else tag("p", "None has an effect.")


def _source(row: Row, token: int) -> Markup:
    caption = row.data.table.captions(row.ids)[token].strip()
    name = f"“{caption}”" if caption else quoted(row, row.ids[token])
    return join([tag("bdi", name), f" in example {row.examples[row.segments.segment_ids[token]]}"])


def _body(_: Hosting) -> Markup:
    controls = Controls(Options)
    boxes = (controls.box(name, placeholder="strongest") for name in ("layer", "head"))
    return join([tag("div.actions", controls.chips("attention"), *boxes), SECTION.place()])


SECTION = Section("attention", show, (*ROW, "token"), Options, at_once=4, needs_weights=True)
VIEW = View("attention", "Where it comes through", _body, (SECTION,), inside="leak")
