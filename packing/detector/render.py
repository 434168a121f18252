"""Reports as files: JSON, and one self-contained HTML page. Each takes a dict of reports by recipe name."""

import json
from collections.abc import Mapping
from html import escape
from typing import Any

from ..recipes import RECIPES
from .masks import MeasuredMask
from .report import SCOPE, VERSION, Report, details, summary

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
figure { margin: 1rem 0 } .masks { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem; max-width: 40rem }
svg { display: block; width: 100%; background: #8882 } .own { fill: #3b82c4 } .leak { fill: #d1400a }
pre { padding: .8rem; background: #8882; overflow-x: auto } small { opacity: .75 }
.exact { color: #08875d } .leaks { color: #d1400a } .differs { color: #a87400 }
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
        parts.append(f'<h2>{escape(title)}: <span class="{report.verdict}">{report.verdict}</span></h2>')
        parts += [f"<pre>{escape(RECIPES[name].code)}</pre>"] if name in RECIPES else []
        parts += [f"<p>{escape(str(found))}</p>" for found in report.findings]
        parts += [_masks(MeasuredMask(**report.measurements["mask"]))] if "mask" in report.measurements else []
        parts += [f"<p>Fix, applied and checked again:</p><pre>{escape(report.fix)}</pre>"] if report.fix else []
        parts.append("<ul>" + "".join(f"<li>{escape(line)}</li>" for line in details(report)) + "</ul>")
        parts.append(f"<p><small>{escape(', '.join(f'{k} {v}' for k, v in report.environment.items()))}</small></p>")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta name="packing-lab-report" content="{VERSION}"><title>Packing check</title><style>{_STYLE}</style>'
        f"<body>{''.join(parts)}<hr><p>{escape(SCOPE)}</p></body></html>"
    )


def _masks(mask: MeasuredMask) -> str:
    sides = {"As measured": mask_svg(mask, True), "As it should be": mask_svg(mask, False)}
    both = "".join(f"<div><strong>{title}</strong>{svg}</div>" for title, svg in sides.items())
    caption = f"<figcaption><small>{escape(mask.caption)} Red is a leak.</small></figcaption>"
    return f'<figure><div class="masks">{both}</div>{caption}</figure>'


def mask_svg(mask: MeasuredMask, as_measured: bool) -> str:
    shapes, size = [], sum(map(len, mask.tokens))
    for readers, read, is_leak in mask.blocks(as_measured):
        corners = [(read.start, readers.start), (read.start, readers.stop), (read.stop, readers.stop)]
        corners += [(read.stop, readers.start)] if is_leak or not mask.is_causal else []
        points = " ".join(f"{x},{y}" for x, y in corners)
        shapes.append(f'<polygon class="{"leak" if is_leak else "own"}" points="{points}"/>')
    label = "The mask as measured" if as_measured else "The mask as it should be"
    return f'<svg viewBox="0 0 {size} {size}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'
