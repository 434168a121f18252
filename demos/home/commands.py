"""The options that the page has set, as the commands take them. They run in the archive's folder."""

import hashlib
import os
import shlex
from typing import Any

from ..checkpoints.checkpoint import chosen
from ..data.examples import Data, reader_of
from ..server.hosting import Hosting
from ..state.settings import Settings

TOKENIZER, MODEL, LIBRARY, SCRIPT = "tokenizer", "model", "packing-library", "train.py"  # in the archive
_TAKEN = (TOKENIZER, MODEL, LIBRARY, SCRIPT, "out", "readme.txt")


def file_name(settings: Settings, data: Data) -> str:
    """Pasted text gets a name under which a file reads in the same way."""
    if settings.file is None:
        return "examples.tsv" if data.format == "TSV" else "examples.txt"
    name = settings.file.name.replace("\\", "/").rpartition("/")[2]
    is_awkward = not name or name.startswith(("-", "~", ".")) or name.lower() in _TAKEN
    return f"examples{name}" if is_awkward else name


def whole_path(name: str) -> str:
    """So that a folder is found from any other. A Hub id stays as it is."""
    return os.path.abspath(name) if os.path.isdir(name) else name


def command(name: str, settings: Settings, data: Data, hosting: Hosting, **more: Any) -> str:
    """The `packing` command that gives the page's figures."""
    checkpoint = chosen(settings, hosting)
    tokenizer = checkpoint.name if hosting.public else whole_path(checkpoint.name)
    tokenizer = f"./{TOKENIZER}" if checkpoint.uploads or data.has_plain_template else tokenizer
    options = {"tokenizer": tokenizer, **reader_of(settings, hosting).arguments, **data.options, **more}
    options.setdefault("answers", "chosen" if data.has_bad_answers else None)
    words = ["packing", name, file_name(settings, data)]
    for option, value in options.items():
        flag = "--" + option.replace("_", "-")
        if isinstance(value, dict):
            words += [f"{flag}={field}={column}" for field, column in value.items()]
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    if name == "pack":  # it overwrites nothing, so other rows go to another folder
        words.append(f"--output=rows-{hashlib.sha256(ascii(words).encode()).hexdigest()[:4]}")
    return shlex.join(words)
