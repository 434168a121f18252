"""`autopack` in other people's programs, at their default settings. It needs `pip install '.[integrations]'`.

python -m benchmarks.integrations DATA

DATA is the folder of public datasets that docs/contributing.md describes. Each job takes `prepare`, which it applies
to its model, and returns that model and its result. The tests run the same jobs on tiny models.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

import packing
from packing.cli.arguments import DEFAULT_TOKENIZER
from packing.core.display import text_table
from packing.models.random_models import small_llama
from tests.harness.programs import (
    Prepare,
    Result,
    accelerate_job,
    harness_job,
    lightning_job,
    sentence_transformers_job,
)

from .sharing import records


def main() -> None:
    problems = records(Path(sys.argv[1], "sft/gsm8k_test.jsonl"), 256)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_TOKENIZER)
    texts = [f"{problem['question']}\n{problem['answer']}" for problem in problems[:96]]
    features = [{"input_ids": [token % 2048 for token in ids]} for ids in tokenizer(texts)["input_ids"]]
    smollm = partial(transformers.AutoModelForCausalLM.from_pretrained, DEFAULT_TOKENIZER, dtype=torch.float32)
    jobs: dict[str, Callable[[Prepare], Result]] = {
        "sentence-transformers": lambda prepare: sentence_transformers_job(
            prepare, "sentence-transformers/all-MiniLM-L6-v2", problems
        ),
        "lm-evaluation-harness": lambda prepare: harness_job(prepare, smollm(), tokenizer, problems[:51]),
        "Lightning": lambda prepare: lightning_job(prepare, small_llama(), features),
        "Accelerate": lambda prepare: accelerate_job(prepare, small_llama(), features),
    }
    import lightning  # noqa: F401  # so that no arm pays for an import
    import lm_eval.evaluator  # noqa: F401
    import sentence_transformers  # noqa: F401

    rows = [["program", "slots", "computed", "speed of the whole job"]]
    for name, job in jobs.items():
        seconds = []
        for prepare in (lambda model: model, packing.autopack):
            start = time.perf_counter()
            model, _ = job(prepare)
            seconds.append(time.perf_counter() - start)
        totals = packing.explain(model).totals
        rows.append([name, f"{totals.slots:,}", f"{totals.computed_tokens:,}", f"{seconds[0] / seconds[1]:.2f}x"])
    print(text_table(rows))


if __name__ == "__main__":
    main()
