"""The options that the page has set, as the commands and the Python functions take them."""

import shlex
from typing import Any

from packing.examples.formats import Options

from ..checkpoints.checkpoint import Checkpoint
from .examples import Data, reading_options
from .settings import Settings

_READING = ("columns", "paragraphs", "encoding", "format", "sheet", "header_line")


def file_name(settings: Settings, data: Data) -> str:
    """Pasted text gets a name under which a file reads in the same way."""
    if settings.file is None:
        return "examples.tsv" if ", TSV." in data.description else "examples.txt"
    return f"./{settings.file.name}" if settings.file.name.startswith(("-", "~")) else settings.file.name


def model_name(checkpoint: Checkpoint) -> str:
    return "./your-checkpoint" if checkpoint.uploads else checkpoint.name


def reading_arguments(settings: Settings) -> dict[str, Any]:
    """Of `read_examples`, where they are not its defaults."""
    options, defaults = reading_options(settings), Options()
    return {name: getattr(options, name) for name in _READING if getattr(options, name) != getattr(defaults, name)}


def tokenizing_arguments(data: Data) -> dict[str, Any]:
    return {name: value for name, value in data.options.items() if value}


def command(name: str, settings: Settings, data: Data, checkpoint: Checkpoint, **more: Any) -> str:
    """The `packing` command that gives the page's figures."""
    options = {"tokenizer": model_name(checkpoint), **reading_arguments(settings), **tokenizing_arguments(data), **more}
    options.setdefault("answers", "chosen" if "Labelled as bad" in data.description else None)
    if "chat_template" in options:
        options["chat_template"] = "plain.jinja" if data.has_conversations else None
    words = ["packing", name, file_name(settings, data)]
    for option, value in options.items():
        flag = "--" + option.replace("_", "-")
        if isinstance(value, dict):
            words += [f"{flag}={field}={column}" for field, column in value.items()]
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    return shlex.join(words)
