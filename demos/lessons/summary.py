"""The page that ends the course, to print or keep."""

from markupsafe import Markup

from ..server.hosting import Hosting
from ..ui.markup import code, join, tag
from ..ui.panels import View
from .course import glossary, summary_text
from .prose import inline, prose


def _body(_: Hosting) -> Markup:
    text = summary_text()
    answers = map(_with_gradient, text["questions"])
    terms = (join([tag("dt", term), tag("dd", meaning)]) for term, meaning in sorted(glossary().items(), key=_by_term))
    page = tag(
        "article",
        tag("h2", text["title"]),
        prose(text["rule"]),
        tag("h3", "The checklist"),
        tag("ol", *(tag("li", inline(item)) for item in text["checklist"])),
        *answers,
        tag("h3", "In code"),
        code(text["code"].strip()),
        tag("details", tag("summary", "Glossary"), tag("dl", *terms)),
        id="summary",
    )
    keep = tag("div.downloads", tag("button.small", "Download summary.html", id="keep-summary"))
    return join([page, keep])


def _with_gradient(entry: dict[str, str]) -> Markup:
    link = tag("a", "See it live", href=f"?step={entry['step']}", data_step=entry["step"])
    return join([tag("h3", entry["question"]), prose(entry["answer"]), tag("p", link)])


def _by_term(entry: tuple[str, str]) -> str:
    return entry[0].lower()


VIEW = View("summary", "Summary", _body)
