"""The data and the model that a command's flags name. Progress and notes go to standard error."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tqdm import tqdm

from ..core.errors import printable, warn
from ..core.labels import Feature
from ..examples.formats import Options
from ..examples.reading import Examples, read_path
from ..examples.tokenizing import Tokenizing
from ..models.checkpoints import load_model, load_tokenizer
from .column_names import parse_columns


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def progress(*args: Any, **options: Any) -> tqdm:
    """A live bar on a terminal; in a log, a line now and then."""
    return tqdm(*args, mininterval=0.1 if sys.stderr.isatty() else 30, **options)


def options_of(args: Namespace) -> Options:
    return Options(
        parse_columns(args.columns),
        args.paragraphs,
        args.encoding,
        None,
        args.data_format,
        args.keep,
        args.sheet,
        args.header_line,
    )


def tokenizing_of(args: Namespace, tokenizer: str | None) -> Tokenizing:
    """Without a tokenizer, it takes only examples that are tokenised already."""
    return Tokenizing(
        load_tokenizer(tokenizer, trust_remote_code=args.trust_remote_code) if tokenizer else None,
        chat=args.chat,
        chat_template=Path(args.chat_template).expanduser().read_text("utf-8") if args.chat_template else None,
        chat_template_kwargs=args.chat_template_kwargs,
        per_turn=args.per_turn,
        answers=args.answers,
        keep=args.keep,
        control_tokens=args.control_tokens,
    )


def examples_of(args: Namespace) -> Examples:
    """All in memory. `stats` and `pack` stream instead."""
    examples = read_path(args.data, args.split, options_of(args))
    say(examples.description)
    return examples


def features_of(examples: list[Any], args: Namespace, tokenizer: str) -> Iterator[Feature]:
    needed = not all("input_ids" in example for example in examples)
    tokenizing = tokenizing_of(args, tokenizer if needed else None)
    for _, feature in tokenizing.numbered(progress(examples, desc="Tokenising", unit=" examples"), warn):
        yield feature


def model_of(args: Namespace, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    say(f"Loading {args.checkpoint}")
    chosen = {name: getattr(args, name) for name in ("device", "dtype", "attention", "trust_remote_code")}
    return load_model(args.checkpoint, **chosen, **options)
