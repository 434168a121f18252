"""`packing pack` on a file of JSON Lines, beside `datasets.map` with the tokenizer and then TRL's packer.

Each runs as a command on all cores, from the file to a saved dataset. Memory is the peak of all its processes
together, mapped files included, with a page that they share counted once.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from argparse import SUPPRESS, ArgumentParser
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from packing.cli.arguments import DEFAULT_TOKENIZER
from packing.core.display import text_table

CAPACITY = 2048
_TEXT = Path(__file__).parent.parent / "docs"


def write_file(path: Path, megabytes: int, kind: str, exchanges: int = 1) -> None:
    """Questions and answers of some 200 tokens together, whose words are drawn from this project's manual."""
    words = " ".join(page.read_text() for page in sorted(_TEXT.glob("*.md"))).split()
    words = [word for word in words if word.isalpha()]
    chance = random.Random(0)

    def text(most: int) -> str:
        return " ".join(chance.choices(words, k=chance.randint(10, most))) + "."

    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            if kind == "chat":
                turns = [("user", 100), ("assistant", 250)] * exchanges
                record: dict[str, Any] = {"messages": [{"role": role, "content": text(most)} for role, most in turns]}
            else:
                record = {"question": text(100), "answer": text(250)}
            file.write(json.dumps(record) + "\n")


def with_trl(path: str, output: str) -> None:
    """In batches, which is faster than TRL's own way. It makes no labels, which `packing pack` does."""
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_TOKENIZER)

    def tokenize(batch: dict[str, list]) -> dict[str, list]:
        if "messages" in batch:
            return {"input_ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]}
        pairs = zip(batch["question"], batch["answer"], strict=True)
        return {"input_ids": tokenizer([f"{q}\n{a}{tokenizer.eos_token}" for q, a in pairs])["input_ids"]}

    cores = os.cpu_count()
    examples = datasets.Dataset.from_json(path, cache_dir=f"{output}-cache")
    examples = examples.map(tokenize, batched=True, num_proc=cores, remove_columns=examples.column_names)
    trl.pack_dataset(examples, CAPACITY, map_kwargs={"num_proc": cores}).save_to_disk(output)


def measured(*arguments: str) -> list[str]:
    """The seconds, the CPU seconds and the peak MB of a Python command."""
    start, before, peak = time.perf_counter(), os.times(), 0
    quiet = subprocess.DEVNULL
    with psutil.Popen([sys.executable, "-m", *arguments], stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                usages = [each.memory_full_info() for each in (process, *process.children(recursive=True))]
                peak = max(peak, sum(getattr(usage, "pss", usage.rss) for usage in usages))
            time.sleep(0.25)
    if process.returncode:
        raise RuntimeError(f"python -m {' '.join(arguments)} failed. Run it to see why.")
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return [f"{time.perf_counter() - start:.1f}", f"{cpu:.1f}", f"{peak / 2**20:,.0f}"]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[100], help="1000 needs 6 GB of disk")
    parser.add_argument("--kind", choices=["questions", "chat"], default="questions")
    parser.add_argument("--exchanges", type=int, default=1, help="questions and answers in one chat")
    parser.add_argument("--no-trl", action="store_true", help="measure only `packing pack`")
    parser.add_argument("--run-trl", nargs=2, help=SUPPRESS)
    args = parser.parse_args()
    if args.run_trl:
        with_trl(*args.run_trl)
        return
    rows = [["file, MB", "way", "seconds", "CPU seconds", "MB"]]
    for size in args.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/data.jsonl"
            write_file(Path(path), size, args.kind, args.exchanges)
            options = ["--tokenizer", DEFAULT_TOKENIZER, "--capacity", str(CAPACITY), "--overflow", "split"]
            ours = measured("packing", "pack", path, "-o", f"{folder}/ours", *options)
            rows.append([f"{size:,}", "packing pack", *ours])
            if not args.no_trl:
                theirs = measured("benchmarks.files", "--run-trl", path, f"{folder}/theirs")
                rows.append([f"{size:,}", "map and TRL", *theirs])
    print(text_table(rows))


if __name__ == "__main__":
    main()
