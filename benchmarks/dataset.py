"""`pack_dataset` beside TRL's, on memory-mapped examples of GSM8K-like lengths."""

import shutil
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

import packing
from packing.core.display import text_table
from packing.core.segments import ramps
from packing.measure.arms import draw_lengths

from .measuring import apart

CAPACITY = 2048


def write_examples(path: Path, size: int) -> None:
    schema, random = pa.schema({"input_ids": pa.list_(pa.int32())}), np.random.default_rng(0)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for lengths in np.array_split(draw_lengths("gsm8k", size, CAPACITY), -(-size // 1000)):  # as `map` writes them
            offsets = np.append(0, lengths.cumsum()).astype(np.int32)
            ids = random.integers(50_000, size=offsets[-1], dtype=np.int32)
            # The first half of each example is one of many prompts, with about eight examples to each.
            positions = ramps(lengths)
            in_prompt = positions < np.repeat(lengths // 2, lengths)
            prompts = np.repeat(random.integers(size // 8 + 1, size=len(lengths)), lengths)
            ids[in_prompt] = ((prompts // (positions + 1) + prompts * positions) % 50_000)[in_prompt]
            writer.write_batch(pa.record_batch([pa.ListArray.from_arrays(offsets, ids)], schema=schema))


def prepare(packer: str, path: str, output: str) -> Callable[[], Any]:
    import trl

    datasets.disable_progress_bars()
    examples, ours = datasets.Dataset.from_file(path), packing.pack_dataset
    if packer == "TRL":
        theirs = trl.pack_dataset
        return lambda: len(theirs(examples, CAPACITY, map_kwargs={"cache_file_name": f"{output}/rows.arrow"}))
    return lambda: len(ours(examples, CAPACITY, share_prefixes=packer == "packing, sharing", cache_dir=output))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1_000_000, 10_000_000], help="10M needs 16 GB of disk")
    rows = [["examples", "packer", "rows", "seconds", "MB"]]
    for size in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder:
            path, output = Path(folder, "examples.arrow"), Path(folder, "packed")
            write_examples(path, size)
            for packer in ("packing", "packing, sharing", "TRL") if size <= 1_000_000 else ("packing", "TRL"):
                output.mkdir()
                found, seconds, memory = apart(prepare, packer, str(path), str(output))
                rows.append([f"{size:,}", packer, f"{found:,}", f"{seconds:.1f}", f"{memory:.0f}"])
                shutil.rmtree(output)
    print(text_table(rows))


if __name__ == "__main__":
    main()
