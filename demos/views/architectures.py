"""The lower part of Detector: the stored table of architectures, which needs no download."""

import csv

from packing.recipes import RECIPES

from .. import ASSETS
from ..checkpoints.holding import TINY
from ..ui.markup import figure, table, tag, verdict
from ..ui.panels import Panel


def panel() -> Panel:
    method, *lines = (ASSETS / "architectures.tsv").read_text(encoding="utf-8").splitlines()
    records = list(csv.DictReader(lines, delimiter="\t"))
    names = [
        name
        for name in RECIPES
        if name in ("positions_no_cache", "positions_4d_mask", "flattening_collator", "isolate")
    ]
    rows = (
        [
            tag(
                "button.link",
                record["architecture"],
                data_checkpoint=TINY + record["architecture"],
                title="Put it in the box above",
            ),
            *(verdict(record[name]) for name in names),
        ]
        for record in records
    )
    search = tag("label.search", "Search by model_type, as in config.json", tag("input", type="search", data_filter=""))
    html = figure(
        "architectures",
        "Is my model affected?",
        f"{len(records)} architectures under the recipes that can work. {method.lstrip('# ')}",
        search,
        table(["Architecture", *(RECIPES[name].title for name in names)], rows),
        tag("p.note", "No architecture matches. Check your checkpoint above instead.", data_no_match="", hidden=""),
    )
    return Panel(html)
