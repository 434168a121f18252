"""An exception -> what to tell a visitor: no path of the server, and no remedy that the page does not offer."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from markupsafe import Markup

from packing.lab import Device, Message, PackingError, brief, causes_of

from ..checkpoints.checkpoint import SMALLEST
from ..checkpoints.holding import free_memory
from ..checkpoints.worker import OutOfMemory
from ..data.rows import OverCapacity, capacity_for
from ..server.hosting import CAPACITY, Hosting
from ..state.settings import Settings
from ..state.uploads import Expired
from .markup import setter, tag

_TITLES = {name: about.title for name, about in Settings.declared().items()}
# How to apply each of the library's options on the page. A remedy with any other option is not shown.
_UNDER = "under “How they are read”"
_ON_THE_PAGE = {
    "columns": f"name the columns {_UNDER}",
    "format": f"set the format{{to_value}} {_UNDER}",
    "chat": f"switch on the chat template {_UNDER}",
    "per_turn": f"switch on “{_TITLES['per_turn']}” {_UNDER}",
    "encoding": f"name its encoding {_UNDER}",
    "sheet": f"name the sheet {_UNDER}",
    "header_line": f"set the header's line{{to_value}} {_UNDER}",
    "control_tokens": f"set “{_TITLES['control_tokens']}”{{to_value}} {_UNDER}",
    "answers": f"set “{_TITLES['answers']}”{{to_value}} {_UNDER}",
    "strategy": "choose another strategy",
    "tokenizer": "choose another model",
    "trust_remote_code": "check it with `packing check`, as the app never runs such code",
}
_FILES_OF_A_GATED_MODEL = (
    "Download tokenizer.json, tokenizer_config.json, config.json and any chat_template.jinja from its page, and upload "
    "them under “Your model”. They are small, and no weights are needed."
)
_COPY = r"\S*packing-lab-\w+/\w{64}-\w+(/base)?"
_FOLDERS = "|".join(re.escape(str(folder)) for folder in (tempfile.gettempdir(), Path.home(), Path(torch.__path__[0])))


def problem(error: Exception, hosting: Hosting, settings: dict[str, Any]) -> Markup:
    """The message, with a button for each remedy that takes one click. `settings` are those that the view reads."""
    remedies = []
    if isinstance(error, OverCapacity):
        if (enough := capacity_for(error.longest)) <= CAPACITY:
            remedies.append(setter(f"Use {enough:,}", capacity=enough))
        remedies += [setter("Truncate", overflow="truncate"), setter("Split", overflow="split")]
    if isinstance(error, Expired):
        remedies.append(tag("button.small", "Upload it again", data_upload_again=error.upload.id))
    if isinstance(error, OutOfMemory):
        remedies += _ways_to_need_less(settings)
    return tag("p.problem", explanation(error, hosting), *remedies, role="alert")


def stand_in_note(name: str, why: PackingError, hosting: Hosting) -> Markup:
    said = f"The weights of {name} are not used. {explanation(why, hosting)} "
    said += f"So {hosting.model} stands in here, with its own tokenizer."
    changes = json.dumps({"view": "detector", "architecture": ""})
    return tag("p.note", said, tag("button.small", "Check its architecture", data_set=changes, data_run="detector"))


def _ways_to_need_less(settings: dict[str, Any]) -> Iterator[Markup]:
    name = "batch_size" if settings.get("raced") == "job" else "capacity"
    if isinstance(size := settings.get(name), int) and size > 1:
        yield setter(f"Halve the {_TITLES[name].lower()}", **{name: size // 2})
    if settings.get("timed") == "chosen":
        yield setter("Time the small Llama", timed="small")
    elif "config_only" in settings:
        yield setter("Check only its config", config_only=True)
    elif "timed" not in settings and settings.get("model", SMALLEST) != SMALLEST:
        yield setter("Use the smallest model", model=SMALLEST, model_files=[])


def explanation(error: Exception, hosting: Hosting) -> str:
    if isinstance(error, OutOfMemory) or Device.is_out_of_memory(error):
        free_memory.start(None)
        return str(error if isinstance(error, OutOfMemory) else OutOfMemory())
    if isinstance(error, PackingError):
        return _hub_refusal(error, hosting) or for_the_page(error.message, hosting)
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    cause = type(error).__name__ if hosting.public else for_the_page(brief(error), hosting)
    return f"This could not be run ({cause}). Try other examples or another model; the server's log has the details."


def for_the_page(message: str, hosting: Hosting) -> str:
    message = re.sub(_COPY, "your model", Message(message).worded(_as_control))
    if hosting.public:  # the owner's own paths are theirs to see
        message = re.sub(rf"({_FOLDERS})/([\w.@-]+/)*", "", message)
    return message


def _as_control(remedy: Any) -> str | None:
    if remedy.value is False:  # a box that is not ticked leaves the choice to the library
        return None
    to_value = "" if remedy.value is None else f" to {remedy.value}"
    return _ON_THE_PAGE.get(remedy.option, "").format(to_value=to_value) or None


def _hub_refusal(error: BaseException, hosting: Hosting) -> str | None:
    """The library advises a login or a local folder. A public server takes neither, and every server takes files."""
    causes = causes_of(error)
    instead = "or upload the model's files"
    if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
        way_in = (
            "This server fetches only open ones." if hosting.public else "Log in with `hf auth login`, or do without."
        )
        return f"This model is gated. {way_in} {_FILES_OF_A_GATED_MODEL}"
    for cause in causes if hosting.public else ():
        if isinstance(cause, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
            return f"There is no public model of this name on the Hub. Check the name, {instead}."
        if type(cause).__module__.startswith(("httpx", "huggingface_hub")):
            return f"The Hub did not deliver this model. Try again later, {instead}."
    return None
