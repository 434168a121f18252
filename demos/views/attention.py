"""The lower part of Leak: the model's real attention on the chosen row."""

from collections.abc import Iterator

from packing.errors import require_choice
from packing.measure.attention_maps import Attention, attention
from packing.recipes import RECIPES

from ..checkpoints import holding
from ..figures import divergence
from ..server.hosting import Hosting
from ..server.worker import last, model_work
from ..state.rows import Feature, row_of
from ..state.settings import CHOICES, ROW, Settings, whole
from ..ui.markup import figure, join, plot, side_by_side, tag
from ..ui.panels import Panel, Section
from .leak import require_runnable, shortened


@model_work(gpu_seconds=15)
def _measure(
    checkpoint: holding.Checkpoint, features: list[Feature], row_tokens: int, recipe: str, choice: list[int | None]
) -> Iterator[tuple[Attention, str]]:
    loaded = holding.loaded(checkpoint)
    require_runnable(loaded.model, features, row_tokens)
    yield attention(loaded.model, features, RECIPES[recipe], *choice), loaded.made_on


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Reading the attention weights")
    require_choice("mask", settings.attention, CHOICES["attention"])
    given = {"layer": settings.layer, "head": settings.head}
    choice = [whole(what, text, 0, 9999) if (text or "").strip() else None for what, text in given.items()]
    full = row_of(settings, hosting)
    row, checkpoint = shortened(full)[0], settings.chosen(hosting)
    found, made_on = last(_measure(checkpoint, row.features, full.segments.total, settings.attention, choice))
    facts = {
        "share": f"{found.shares[found.layer, found.head]:.0%}",
        "mean_share": f"{found.shares.mean():.0%}",
    }
    parked = (
        f" Of that, {100 * found.first_token_shares.mean():.0f} points go to the row's very first token, "
        "where heads park attention that they have no use for."
    )
    html = figure(
        "attention",
        "The model's real attention",
        f"Over all heads, {facts['mean_share']} of the later examples' attention crosses a boundary."
        + (parked if found.shares.any() else ""),
        side_by_side(
            plot(
                "weights",
                "Attention weights",
                f"Layer {found.layer}, head {found.head}: {facts['share']} crosses, in red",
            ),
            plot(
                "shares",
                "Share that crosses a boundary, by layer and head",
                "Every head's share. Click one to open it.",
            ),
        ),
    )
    figures = {"weights": divergence.weights(found, row.segments, row.examples), "shares": divergence.shares(found)}
    data = {
        "format": "packing-lab/attention",
        "version": 1,
        "row": row.to_dict(),
        "shares": figures["shares"]["data"][0]["z"],
    }
    yield Panel(
        join([html, tag("p.origin", f"{checkpoint.name} · {made_on} · eager attention.")]), figures, data, facts
    )


SECTION = Section("attention", "leak", show, (*ROW, "attention", "layer", "head"), at_once=4)
