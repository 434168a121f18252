"""Reports as files: JSON, and one self-contained HTML page. Each takes a dict of reports by recipe name."""

import json
from collections.abc import Mapping
from html import escape
from typing import Any

from ..recipes import RECIPES
from .report import SCOPE, VERSION, Report, details, summary

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin: .5rem 0 }
td, th { padding: .3rem .7rem; border: 1px solid #8885; text-align: left }
pre { padding: .8rem; background: #8882; overflow-x: auto } small { opacity: .75 }
.exact { color: #08875d } .leaks { color: #d1400a } .differs { color: #a87400 } .hit { background: #d1400a44 }
"""


def as_json(reports: Mapping[str, Report]) -> str:
    return json.dumps(next(iter(reports.values())).to_dict() if len(reports) == 1 else as_survey(reports), indent=1)


def as_survey(reports: Mapping[str, Report]) -> dict[str, Any]:
    by_recipe = {name: report.to_dict() for name, report in reports.items()}
    return {"format": "packing-lab/survey", "version": VERSION, "reports": by_recipe}


def as_html(reports: Mapping[str, Report]) -> str:
    model = escape(next(iter(reports.values())).environment.get("model", ""))
    parts = [f"<h1>Packing check: {model}</h1><p>{escape(summary(reports, titles=True))}</p>"]
    for name, report in reports.items():
        title = RECIPES[name].title if name in RECIPES else name or "Verdict"
        parts.append(f'<h2>{escape(title)}: <span class="{report.verdict}">{report.verdict}</span></h2>')
        parts += [f"<pre>{escape(RECIPES[name].code)}</pre>"] if name in RECIPES else []
        parts += [f"<p>{escape(str(found))}</p>" for found in report.findings]
        if report.verdict == "leaks" and (influence := report.measurements.get("influence")):
            head = "".join(f"<th>{target + 1}</th>" for target in range(len(influence)))
            rows = "".join(
                f"<tr><th>example {source + 1}</th>"
                + "".join(f'<td class="hit">{gap:.2g}</td>' if gap else "<td>0</td>" for gap in row)
                + "</tr>"
                for source, row in enumerate(influence)
            )
            parts.append(f"<table><tr><th>swapping ↓ moves the logits of →</th>{head}</tr>{rows}</table>")
        parts += [f"<p>Fix, applied and checked again:</p><pre>{escape(report.fix)}</pre>"] if report.fix else []
        parts.append("<ul>" + "".join(f"<li>{escape(line)}</li>" for line in details(report)) + "</ul>")
        parts.append(f"<p><small>{escape(', '.join(f'{k} {v}' for k, v in report.environment.items()))}</small></p>")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta name="packing-lab-report" content="{VERSION}"><title>Packing check</title><style>{_STYLE}</style>'
        f"<body>{''.join(parts)}<hr><p>{escape(SCOPE)}</p></body></html>"
    )
