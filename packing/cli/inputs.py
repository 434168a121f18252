"""The data and the model that a command's flags name. Progress and notes go to standard error."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import transformers
from tqdm import tqdm

from ..errors import warn
from ..examples.labels import Feature
from ..examples.reading import Examples, parse_columns, read_examples
from ..examples.tokenizing import Tokenizing
from ..models.checkpoints import load_model, load_tokenizer


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def progress(*args: Any, **options: Any) -> tqdm:
    """A live bar on a terminal; in a log, a line now and then."""
    return tqdm(*args, mininterval=0.1 if sys.stderr.isatty() else 30, **options)


def examples_of(args: Namespace) -> Examples:
    options = {"split": args.split, "paragraphs": args.paragraphs, "encoding": args.encoding}
    examples = read_examples(args.data, columns=parse_columns(args.columns), **options)
    say(examples.description)
    return examples


def features_of(examples: list[Any], args: Namespace, tokenizer: str) -> Iterator[Feature]:
    if all("input_ids" in example for example in examples):
        yield from examples
        return
    tokenizing = Tokenizing(load_tokenizer(tokenizer, trust_remote_code=args.trust_remote_code), chat=args.chat)
    yield from tokenizing.run(progress(examples, desc="Tokenising", unit=" examples"), warn)


def model_of(args: Namespace, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    say(f"Loading {args.checkpoint}")
    chosen = {name: getattr(args, name) for name in ("device", "dtype", "attention", "trust_remote_code")}
    return load_model(args.checkpoint, **chosen, **options)
