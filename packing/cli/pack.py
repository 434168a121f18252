"""`packing pack`. All is written to a hidden folder beside the output, which is renamed once it is complete."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from .. import __version__
from ..dataset.rows import Packer
from ..errors import PackingError, count
from .inputs import examples_of, features_of, progress

MANIFEST, FORMAT, VERSION = "packing.json", "packing-lab/dataset", 1
_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32())})


def run(args: Namespace) -> int:
    output = Path(args.output).expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise PackingError(f"{args.output} exists already, and nothing is overwritten. Name a new folder.")
    counts: dict[str, int] = {}
    packer = Packer(args.capacity, args.strategy, args.seed, args.overflow, counts.update)
    examples = examples_of(args)
    datasets.disable_progress_bars()
    nearest = next(folder for folder in output.parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-partial-", dir=nearest) as folder:
        scratch = Path(folder)
        tokenised = _spilled(features_of(examples, args, args.tokenizer), scratch / "examples.arrow")
        with progress(desc="Packing", unit=" rows") as bar:

            def advance(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            rows = packer.whole(tokenised, scratch, advance)
        if not len(rows):
            raise PackingError("No example is left to pack: all were empty or dropped. Raise the capacity.")
        rows.save_to_disk(scratch / "rows")
        tokenizer = None if all("input_ids" in example for example in examples) else args.tokenizer
        settings = {name: getattr(args, name) for name in ("capacity", "strategy", "seed", "overflow", "chat")}
        manifest = {"format": FORMAT, "version": VERSION, "packing": __version__, "source": Path(args.data).name}
        manifest |= {"read": examples.description, "tokenizer": tokenizer, **settings, "counts": counts}
        (scratch / "rows" / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        output.parent.mkdir(parents=True, exist_ok=True)
        (scratch / "rows").rename(output)  # fails if files have appeared there meanwhile
    full = counts["packed_tokens"] / (counts["rows"] * args.capacity)
    print(
        f"Packed {count(counts['examples'], 'example')} into {count(counts['rows'], 'row')} "
        f"of {args.capacity:,} tokens, {full:.2%} full; no plan has fewer than {counts['lower_bound']:,}.\n"
        f"Load them with datasets.load_from_disk({args.output!r})."
    )
    return 0


def _spilled(features: Iterator[Any], path: Path) -> Any:
    """On disk, as Python's lists would take ten times the memory."""
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        while chunk := list(islice(features, 4096)):
            try:
                writer.write_batch(pa.RecordBatch.from_pylist(chunk, _SCHEMA))
            except pa.ArrowInvalid as error:
                raise PackingError(f"A token id or label is too large ({error}). Check the data.") from None
    return datasets.Dataset.from_file(str(path))
