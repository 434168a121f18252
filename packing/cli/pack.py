"""`packing pack`. Everything is written to a hidden folder, and moved to the output once it is complete."""

import glob
import json
import shutil
import tempfile
import uuid
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import datasets
import pyarrow as pa
from filelock import FileLock

from ..core.errors import PackingError, count
from ..dataset.packer import report_counts, write_batches
from ..dataset.rows import PackSettings, Rows, Tally
from ..dataset.source import Spill
from ..version import __version__
from .inputs import progress, say, tokenize_into

MANIFEST, FORMAT, VERSION = "packing.json", "packing-lab/dataset", 1
_TOKENISING_FLAGS = ("chat", "chat_template", "chat_template_kwargs", "per_turn", "answers", "keep", "control_tokens")


def run(args: Namespace) -> int:
    output = Path(args.output).expanduser().resolve()
    if "::" in str(output):
        raise PackingError(f"datasets cannot open a path with :: in it, as {output} has. Name another folder.")
    _require_empty(output)
    settings = PackSettings(
        args.capacity, args.strategy, args.seed, args.overflow, args.share_prefixes, args.max_row_tokens
    )
    tally = Tally()
    counts: dict[str, int] = {}
    with _scratch_for(output) as scratch, Spill(scratch) as spill:
        read = tokenize_into(spill, args)
        rows = Rows(spill.source(), settings, tally)
        _save(rows, scratch / "rows")
        report_counts(tally, rows, counts.update)
        if not tally.rows:
            raise PackingError("No row is left: every example was empty, dropped, left out or without a target.")
        manifest = {"format": FORMAT, "version": VERSION, "packing": __version__, "source": Path(args.data).name}
        manifest |= {"read": read.description, "tokenizer": read.tokenizer, **asdict(settings)}
        manifest |= {name: getattr(args, name) for name in _TOKENISING_FLAGS}
        (scratch / "rows" / MANIFEST).write_text(json.dumps({**manifest, "counts": counts}, indent=1) + "\n")
        _move(scratch / "rows", output)

    full = tally.distinct_tokens / (tally.rows * args.capacity)
    tokens = "distinct tokens" if args.share_prefixes else "tokens"
    print(
        f"Packed {count(tally.examples, 'example')} into {count(tally.rows, 'row')} "
        f"of {args.capacity:,} {tokens}, {full:.2%} full; no plan has fewer than {counts['lower_bound']:,}."
    )
    if args.share_prefixes:
        print(
            f"They hold {tally.packed_tokens / tally.distinct_tokens:.2f} tokens for each distinct one. "
            "Train with packing.autopack(model), which computes a shared prefix once."
        )
    print(f"Load them with datasets.load_from_disk({args.output!r}).")
    return 0


def _require_empty(output: Path) -> None:
    """A new volume holds lost+found, and a run has its hidden folder there."""
    ignored = ("lost+found", _prefix_for(output))
    if output.exists() and not (output.is_dir() and all(each.name.startswith(ignored) for each in output.iterdir())):
        raise PackingError(f"{output} exists already, and nothing is overwritten. Name a new folder.")


def _prefix_for(output: Path) -> str:
    return f".{output.name[:100]}-partial-"


def _move(rows: Path, output: Path) -> None:
    """A folder that exists is filled and not replaced, as it may be a volume, or private."""
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        rows.rename(output)
        return
    _require_empty(output)  # files may have appeared there meanwhile
    for file in sorted(rows.iterdir(), key=lambda file: file.name == "state.json"):  # which makes it a dataset
        file.rename(output / file.name)


@contextmanager
def _scratch_for(output: Path) -> Iterator[Path]:
    """A hidden folder, locked while it is in use. One that is not locked was left by a killed run, and is removed."""
    nearest = next(folder for folder in (output, *output.parents) if folder.exists())
    prefix = _prefix_for(output)
    for left in nearest.glob(glob.escape(prefix) + "?" * 8):
        with suppress(OSError):  # also the lock's Timeout: that run is still going
            if left.is_dir() and not left.is_symlink():
                with FileLock(left / "lock", timeout=0):
                    pass
                shutil.rmtree(left)
                say(f"Removed {left}, which a killed run left behind.")
    with tempfile.TemporaryDirectory(prefix=prefix, dir=nearest) as folder, FileLock(Path(folder, "lock")):
        yield Path(folder)


def _save(rows: Rows, folder: Path) -> None:
    """`save_to_disk` would copy all rows once more. So it saves a dataset of one blank row, whose data we replace."""
    datasets.disable_progress_bars()
    features = datasets.Features.from_arrow_schema(rows.schema)
    schema = features.arrow_schema
    blank = pa.Table.from_pylist([{name: [] for name in schema.names}], schema)
    datasets.Dataset(blank, datasets.DatasetInfo(features=features), fingerprint=uuid.uuid4().hex[:16]).save_to_disk(
        folder
    )
    [data_file] = folder.glob("*.arrow")

    def batches() -> Iterator[pa.RecordBatch]:
        with progress(desc="Packing", total=len(rows.plan), unit=" rows") as bar:
            for batch in rows.batches():
                yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)
                bar.update(len(batch))

    write_batches(batches(), schema, data_file)
