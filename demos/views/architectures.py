"""The lower part of Detector: the stored table of architectures, which needs no download."""

import csv

from markupsafe import Markup

from packing.lab import RECIPES

from .. import ASSETS
from ..ui.markup import figure, setter, table, tag, verdict

_SHOWN = ("positions_4d_mask", "positions_no_cache", "flattening_collator", "isolate")


def html() -> Markup:
    method, *lines = (ASSETS / "architectures.tsv").read_text(encoding="utf-8").splitlines()
    records = list(csv.DictReader(lines, delimiter="\t"))

    def line(record: dict[str, str]) -> list[Markup]:
        name = setter(record["architecture"], "link", architecture=record["architecture"])
        return [name, *(verdict(record[recipe]) for recipe in _SHOWN)]

    return figure(
        "architectures",
        "Is my model affected?",
        f"{len(records)} architectures under the recipes that can work. Choose a name to check it live. "
        + method.lstrip("# "),
        tag("label.field", "Search by model_type, as in config.json", tag("input", type="search", data_filter="")),
        table(["Architecture", *(RECIPES[name].title for name in _SHOWN)], map(line, records)),
        tag("p.note", "No architecture matches. Check your model's config above instead.", data_no_match="", hidden=""),
    )
