"""The data and the model that a command's flags name. Progress and notes go to standard error."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import transformers
from tqdm import tqdm

from ..core.errors import Notes, PackingError, brief, printable, warn
from ..core.labels import Feature
from ..dataset.source import TOKEN_COLUMNS, Origins, Spill
from ..examples.formats import ReadOptions
from ..examples.reading import Examples, Inventory, open_records, read_path
from ..examples.recognising import parse_columns
from ..examples.tokenizing import BATCH, Tokenizing
from ..models.checkpoints import load_model, load_tokenizer


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def progress(*args: Any, **options: Any) -> tqdm:
    """A live bar on a terminal; in a log, a line now and then."""
    return tqdm(*args, mininterval=0.1 if sys.stderr.isatty() else 30, **options)


def options_of(args: Namespace) -> ReadOptions:
    return ReadOptions(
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


# Tokenising a file of any size on all cores. This process parses records and hands them out in small parts. Workers
# tokenise them into Arrow batches, which go to disk in the file's order. Few parts are under way, so memory stays flat.


_PART_BYTES = 1 << 18
_PARTS_WITHOUT_WORKERS = 8  # a file of no more is done before workers would have started
_PARTS_AHEAD = 3  # for each worker


@dataclass
class Read:
    """How a file was read."""

    description: str
    tokenizer: str | None  # None if every example was tokenised already


@dataclass
class _TokenisedPart:
    batches: list[pa.RecordBatch]
    inventory: Inventory
    notes: Notes
    used_tokenizer: bool = False
    origins: list[Origins] = field(default_factory=list)  # for each batch


def tokenize_into(spill: Spill, args: Namespace) -> Read:
    """Read and tokenise the data that `args` names. What was recognised, and every warning, is printed at the end."""
    tokenizing = _PartTokenizing(args)
    total = _TokenisedPart([], Inventory(tokenizing.options), Notes())
    is_pipe = Path(args.data).expanduser().is_fifo()  # which can be read only once, and so is checked afterwards
    if args.keep and not is_pipe:
        with open_records(args.data, args.split, tokenizing.options) as records:
            Inventory(tokenizing.options).require_kept(records.items)
    with (
        open_records(args.data, args.split, tokenizing.options) as records,
        progress(
            desc="Tokenising", total=records.size, unit="B" if records.position else " rows", unit_scale=True
        ) as bar,
        closing(_results(tokenizing, _parts(records.items), args.workers or _cores())) as results,
    ):
        for result in results:
            for batch, origins in zip(result.batches, result.origins, strict=True):
                spill.add(batch, origins)
            total.inventory.merge(result.inventory)
            tokenizing.without_tokenizer.require_one_format(total.inventory)
            if total.inventory.left_out.has_seen_enough:
                total.inventory.left_out.require_none_is_an_input()
            total.notes.merge(result.notes)
            total.used_tokenizer |= result.used_tokenizer
            done = records.position() if records.position else total.inventory.schemas.total()
            bar.update(max(done - bar.n, 0))
    description = total.inventory.describe(records)
    say(description)
    total.inventory.require_kept()
    for sentence in records.notes + total.inventory.notes.sentences() + total.notes.sentences():
        warn(sentence)
    return Read(description, args.tokenizer if total.used_tokenizer else None)


class _PartTokenizing:
    """What a worker does. The tokenizer is loaded only when an example needs it."""

    def __init__(self, args: Namespace) -> None:
        self.options = options_of(args)
        self.without_tokenizer = tokenizing_of(args, None)
        self._args = args
        self._with_tokenizer: Tokenizing | None = None

    def __call__(self, part: list[bytes]) -> _TokenisedPart:
        result = _TokenisedPart([], Inventory(self.options), Notes())
        records = map(pickle.loads, part)
        examples = (each for place, record in records for each in result.inventory.examples(place, record))
        while some := list(islice(examples, BATCH)):
            if not all("input_ids" in example for example in some):
                self._with_tokenizer = self._with_tokenizer or tokenizing_of(self._args, self._args.tokenizer)
                result.used_tokenizer = True
            made = list((self._with_tokenizer or self.without_tokenizer).features(some, result.notes))
            if made:
                result.batches.append(_as_batch([feature for _, feature in made]))
                result.origins.append(Origins.of([some[index] for index, _ in made]))
        return result


def _as_batch(features: list[Feature]) -> pa.RecordBatch:
    columns = {}
    for name in features[0]:
        is_tokens = name in TOKEN_COLUMNS
        try:
            columns[name] = pa.array([each[name] for each in features], pa.list_(pa.int32()) if is_tokens else None)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            cause = "A token id or label is too large" if is_tokens else f"The column {name!r} cannot be kept"
            raise PackingError(f"{cause} ({brief(error)}). Check the data.") from None
    return pa.record_batch(columns)


def _parts(records: Iterable[tuple[str, Any]]) -> Iterator[list[bytes]]:
    """Records are pickled for the workers one by one, which also tells their size."""
    part: list[bytes] = []
    size = 0
    for record in records:
        part.append(pickle.dumps(record))
        size += len(part[-1])
        if size >= _PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part


def _results(
    tokenizing: _PartTokenizing, parts: Iterator[list[bytes]], workers: int
) -> Generator[_TokenisedPart, None, None]:
    """Each part's result, in order."""
    first = list(islice(parts, _PARTS_WITHOUT_WORKERS + 1))
    if workers == 1 or len(first) <= _PARTS_WITHOUT_WORKERS:
        yield from map(tokenizing, chain(first, parts))
        return
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers fill the cores already
    can_fork = sys.platform == "linux"
    if can_fork:  # what this loads, the workers share
        yield tokenizing(first.pop(0))
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (tokenizing,))
    waiting: deque[Future[_TokenisedPart]] = deque()
    try:
        for part in chain(first, parts):
            waiting.append(pool.submit(_work, part))
            if len(waiting) >= _PARTS_AHEAD * workers:
                yield waiting.popleft().result()
        for future in waiting:
            yield future.result()
    except BrokenProcessPool:
        raise PackingError("A worker process was killed, perhaps for lack of memory. Use fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_in_worker: list[_PartTokenizing] = []


def _start_worker(tokenizing: _PartTokenizing) -> None:
    _in_worker.append(tokenizing)
    gc.freeze()  # a collection would write to every inherited object, and so copy the memory that they lie in
    gc.set_threshold(100_000)  # a part makes many small lists, and frees them without a collection
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which stops its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(part: list[bytes]) -> _TokenisedPart:
    return _in_worker[0](part)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
