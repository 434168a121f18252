"""Settings <-> a link's query. A stored format: add parameters freely, and never change or remove one."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from packing import PackingError
from packing.errors import require_choice

from ..checkpoints.holding import OFFERED
from ..server.hosting import CAPACITY, Hosting
from .samples import sample_named, samples
from .settings import CHOICES, Settings, whole

VERSION = 1
LONGEST = 7000  # characters; servers and proxies commonly stop at 8 KB
_TEXTS = ("text", "columns", "layer", "head", "checkpoint")
_FLAGS = ("paragraphs", "chat")
_NUMBERS = {"capacity": CAPACITY, "row": 10**9, "seed": 2**31}


def encode(settings: Settings, hosting: Hosting) -> tuple[str, list[str]]:
    """The query, and what it leaves out. It spells out defaults too, as a later release may change them."""
    query = {name: getattr(settings, name) for name in (*CHOICES, *_NUMBERS, *_TEXTS)}
    query |= {name: int(bool(getattr(settings, name))) for name in _FLAGS}
    query |= {"v": VERSION, "recipes": ",".join(settings.recipes or ()), "model": settings.chosen(hosting).name}
    left_out = ["uploaded files"] if settings.file or settings.uploads else []
    if query["model"] not in (hosting.model, *OFFERED):
        left_out.append("your checkpoint as the chosen model")
        del query["model"]
    query = {name: value for name, value in query.items() if value not in (None, "")}
    if len(urlencode(query, errors="replace")) > LONGEST:
        text = query.pop("text", None)
        if sample := sample_named(text):
            query["sample"] = sample
        else:
            left_out.append("the examples, which are too long for a link")
    return urlencode(query, errors="replace"), left_out


def decode(query: Mapping[str, str], hosting: Hosting) -> tuple[dict[str, Any], list[str]]:
    """The settings that a link names, and what in it could not be used."""
    found: dict[str, Any] = {}
    problems = []
    for name, text in query.items():
        try:
            found |= _decoded(name, text, hosting)
        except PackingError as error:
            problems.append(str(error))
    return found, problems


def _decoded(name: str, text: str, hosting: Hosting) -> dict[str, Any]:
    if name == "v" and text != str(VERSION):
        raise PackingError("The link is from a newer version of Packing Lab, so some of it may be missing.")
    if name == "sample":
        require_choice(name, text, samples())
        return {"text": samples()[text].text}
    if name in _NUMBERS:
        return {name: whole(name, text, int(name != "seed"), _NUMBERS[name])}
    if name in _FLAGS:
        return {name: text == "1"}
    if choices := [hosting.model, *OFFERED] if name == "model" else CHOICES.get(name):
        values = text.split(",") if name == "recipes" else [text]
        for value in values:
            require_choice(name, value, choices)
        return {name: values if name == "recipes" else text}
    return {name: text} if name in _TEXTS else {}
