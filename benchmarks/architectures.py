"""Rebuild the table of architecture by recipe, for the app and the docs: the detector on tiny random models."""

import multiprocessing
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers
from tqdm import tqdm

import packing
from packing.models.random_models import decoder_architectures, tiny_model
from packing.recipes import RECIPES

ROOT = Path(__file__).parent.parent
MARK = "<!-- The rest of this page is written by `python -m benchmarks.architectures`. -->"
VERDICTS = ("exact", "leaks", "differs", "inconclusive")


def quiet_and_on_one_core() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)


def measure(architecture: str) -> list[str]:
    model = tiny_model(architecture)
    # One recipe at a time, because a survey of several runs fewer probes.
    verdicts = [packing.survey(model, recipes=[name], max_length=96)[name].verdict for name in RECIPES]
    examples = [{"input_ids": list(range(20, 20 + length))} for length in (13, 40)]
    with torch.no_grad():
        packing.isolate(model)(**packing.collate(examples))
    how = packing.explain(model)
    cut = "one pass, some layers per segment" if how.per_segment else "one pass"
    return [architecture, *verdicts, cut if how.one_pass else "per example"]


def markdown(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def main() -> None:
    names = decoder_architectures()
    with ProcessPoolExecutor(psutil.cpu_count(), multiprocessing.get_context("spawn"), quiet_and_on_one_core) as pool:
        rows = list(tqdm(pool.map(measure, names), total=len(names), mininterval=30))
    head = ["architecture", *RECIPES, "how"]
    method = (
        f"Measured with the detector on tiny random fp32 models on a CPU, with transformers {transformers.__version__} "
        f"and torch {torch.__version__.split('+')[0]}."
    )
    (ROOT / "assets/architectures.tsv").write_text("\n".join([f"# {method}", *map("\t".join, [head, *rows])]) + "\n")
    columns = {name: Counter(row[index] for row in rows) for index, name in enumerate(head)}
    totals = [[f"`{name}`", *(str(columns[name][verdict]) for verdict in VERDICTS)] for name in RECIPES]
    ways = "; ".join(f"{way}: {number}" for way, number in columns["how"].most_common())
    parts = [MARK, "## Totals", method, markdown([["recipe", *VERDICTS], *totals]), f"How `isolate` runs them. {ways}."]
    page = ROOT / "docs/architectures.md"
    parts += ["## Every architecture", markdown([head, *rows])]
    page.write_text(page.read_text().partition(MARK)[0] + "\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
