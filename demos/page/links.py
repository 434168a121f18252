"""Settings <-> a link. A stored format: add parameters freely, and never change or remove one.

The query holds the settings. The fragment holds what the visitor wrote, such as examples, as compressed JSON. A browser
sends no fragment with its request for the page, so no proxy limits its length or logs it.
"""

import base64
import json
import os
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlencode

from packing.lab import ModelFiles, PackingError, Reader, require_choice

from ..checkpoints.checkpoint import OFFERED, TINY
from ..server.hosting import LINK_BYTES, Hosting
from ..state.samples import sample_named, samples
from ..state.settings import whole_number
from .tabs import AllSettings

VERSION = 1
_DEFAULTS = asdict(AllSettings())
_IN_QUERY = {name: about for name, about in AllSettings.declared().items() if about.in_link == "query"}
_IN_FRAGMENT = [name for name, about in AllSettings.declared().items() if about.in_link == "fragment"]
_MOST_UNPACKED = 8 * LINK_BYTES  # JSON may write a byte as six
_MISSING = {
    "examples": f"the examples, which are over {LINK_BYTES // 1024} KB",
    "checkpoint": "the uploaded checkpoint",
    "model": "the model, which is a folder or was uploaded",
}


@dataclass
class Opened:
    settings: dict[str, Any] = field(default_factory=dict)  # only those that the link names
    offered: str | None = None  # a model that it names. Opening a link must not load one of the sender's choosing
    problems: list[str] = field(default_factory=list)


def encode(settings: Any, hosting: Hosting) -> tuple[str, list[str]]:
    """What follows the page's address, and what it leaves out. Defaults are spelled out, as they may change."""
    values = asdict(settings)
    query = {"v": VERSION} | {name: _as_text(values[name]) for name in _IN_QUERY if name != "model"}
    query["capacity"] = query["capacity"] or "fit"
    written = (name for name in _IN_FRAGMENT if name not in ("text", "file"))
    fragment = {name: values[name] for name in written if values[name] != _DEFAULTS[name]}
    missing = []

    if settings.file and settings.file.content and len(settings.file.read()) <= LINK_BYTES:
        fragment["file"] = values["file"]
    elif settings.file or len(settings.text.encode(errors="replace")) > LINK_BYTES:
        missing.append("examples")
    elif sample := sample_named(settings.text):
        query["sample"] = sample
    else:
        fragment["text"] = settings.text
    if settings.model_files or (
        settings.model and not hosting.public and os.path.exists(ModelFiles(settings.model).source)
    ):
        missing.append("model")
    else:
        query["model"] = settings.model.strip() or hosting.model
    query["missing"] = ",".join(missing)

    link = "?" + urlencode({name: value for name, value in query.items() if value not in (None, "")}, errors="replace")
    if fragment:
        link += "#with=" + base64.urlsafe_b64encode(zlib.compress(json.dumps(fragment).encode(), 9)).decode().strip("=")
    return link, [_MISSING[name] for name in missing]


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def decode(link: str, hosting: Hosting) -> Opened:
    query, _, fragment = link.removeprefix("?").partition("#")
    opened = Opened()
    for name, text in [*parse_qsl(query), *parse_qsl(fragment)]:
        try:
            opened.settings |= _decoded(name, text, hosting)
        except PackingError as error:
            opened.problems.append(str(error))
    opened.offered = opened.settings.pop("offered", None)
    if "v" in dict(parse_qsl(query)) and not {"text", "file"} & opened.settings.keys():
        opened.settings |= {"text": ""}  # never the sample in place of the sender's examples
        opened.problems = opened.problems or ["The link holds no examples. Ask its sender for them."]
    return opened


def _decoded(name: str, text: str, hosting: Hosting) -> dict[str, Any]:
    if name == "v" and text != str(VERSION):
        raise PackingError("The link is from a newer version of Packing Lab, so some of it may be missing.")
    if name == "missing":
        things = "; ".join(_MISSING[each] for each in text.split(",") if each in _MISSING)
        raise PackingError(f"Missing from this link: {things}. Ask its sender for what you need.")
    if name == "with":
        return _unpacked(text)
    if name == "sample":
        require_choice(name, text, samples())
        return {"text": samples()[text].text}
    if name == "columns":
        return {name: Reader.parse_columns([text]) or {}}
    if name == "checkpoint" and text.startswith(TINY):  # the Detector's own, in links of earlier releases
        return _decoded("architecture", text.removeprefix(TINY), hosting)
    if name == "model" and text in (hosting.model, *OFFERED):
        return {name: "" if text == hosting.model else text}
    if name in ("model", "checkpoint"):
        return {"offered": text[:300]}
    if (name, text) == ("capacity", "fit"):
        return {name: None}
    if name in _IN_QUERY:
        return {name: _value_of(name, text)}
    return {name: text} if name == "text" else {}


def _value_of(name: str, text: str) -> Any:
    about, default = _IN_QUERY[name], _DEFAULTS[name]
    if about.between:
        return whole_number(text, about)
    if isinstance(default, bool):
        return text == "1"
    values = text.split(",") if isinstance(default, tuple) else [text]
    for value in values if about.choices else []:
        require_choice(name, value, about.choices)
    return values if isinstance(default, tuple) else text


def _unpacked(text: str) -> dict[str, Any]:
    try:
        compressed = base64.urlsafe_b64decode(text + "==")
        given = json.loads(zlib.decompressobj().decompress(compressed, _MOST_UNPACKED))
        checked = asdict(AllSettings.from_json(json.dumps(given)))
    except (ValueError, zlib.error, RecursionError):
        raise PackingError("The link is cut short or damaged, so its examples are missing. Ask for it again.") from None
    if checked["file"]:
        checked["file"]["id"] = ""  # a link names no file on the server
    return {name: checked[name] for name in _IN_FRAGMENT if name in given}
