"""Reports as files: JSON, and one self-contained HTML page. Each takes a dict of reports by recipe name."""

import json
from collections.abc import Mapping
from html import escape
from typing import Any

from ..recipes import RECIPES
from .report import SCOPE, VERSION, Report, summary

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
pre { padding: .8rem; background: #8882; overflow-x: auto } small { opacity: .75 }
"""


def as_json(reports: Mapping[str, Report]) -> str:
    return json.dumps(next(iter(reports.values())).to_dict() if len(reports) == 1 else as_survey(reports), indent=1)


def as_survey(reports: Mapping[str, Report]) -> dict[str, Any]:
    by_recipe = {name: report.to_dict() for name, report in reports.items()}
    return {"format": "packing-lab/survey", "version": VERSION, "reports": by_recipe}


def as_html(reports: Mapping[str, Report]) -> str:
    model = escape(next(iter(reports.values())).environment.get("model", ""))
    titles = {name: recipe.title for name, recipe in RECIPES.items()}
    parts = [f"<h1>Packing check: {model}</h1><p>{escape(summary(reports, titles))}</p>"]
    for name, report in reports.items():
        title = titles.get(name, name or "Verdict")
        parts.append(f"<h2>{escape(title)}</h2>")
        parts += [f"<pre>{escape(RECIPES[name].code)}</pre>"] if name in RECIPES else []
        parts.append(report._repr_html_())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta name="packing-lab-report" content="{VERSION}"><title>Packing check</title><style>{_STYLE}</style>'
        f"<body>{''.join(parts)}<hr><p>{escape(SCOPE)}</p></body></html>"
    )
