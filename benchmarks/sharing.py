"""What `autopack` gains on four kinds of work, as ratios within one run.

python -m benchmarks.sharing DATA                               # on the small Llama
python -m benchmarks.sharing DATA --model HuggingFaceTB/SmolLM2-135M --scale 0.5 --checkpointing

DATA is the folder of public datasets that docs/contributing.md describes.
"""

import json
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import packing
from packing.cli.arguments import DEFAULT_TOKENIZER
from packing.core.batch import require_contents
from packing.core.collate import pad
from packing.core.display import text_table
from packing.core.segments import Segments
from packing.isolation.call import Layout
from packing.measure.throughput import race
from packing.models.checkpoints import load_model
from packing.models.devices import pick_device, pick_dtype
from packing.models.experiments import copy_sharing_weights
from packing.models.random_models import small_llama

Tokens = list[int]


def records(path: Path, number: int) -> list[dict[str, Any]]:
    with path.open() as lines:
        return [json.loads(line) for line in islice(lines, number)]


def workloads(data: Path, tokenizer: Any, scale: float) -> Iterator[tuple[str, list[Tokens]]]:
    conversations = packing.read_examples(data / "sft/openai_toolcall_stock.jsonl")
    features = packing.tokenize(list(islice(conversations, round(16 * scale))), tokenizer)
    yield f"{len(features)} tool-calling conversations", [feature["input_ids"] for feature in features]

    problems = records(data / "sft/gsm8k_test.jsonl", 16)
    texts = [f"Question: {problem['question']}\nAnswer: {problem['answer']}\n\n" for problem in problems]
    prompt = "".join(texts[:3]) + f"Question: {problems[3]['question']}\nAnswer:"
    answers = [f"{prompt} {problem['answer']}" for problem in problems[3 : 3 + max(round(8 * scale), 4)]]
    yield f"{len(answers)} answers to one three-shot prompt", tokenizer(answers)["input_ids"]

    unrelated = [f"{problem['question']}\n{problem['answer']}" for problem in problems[: round(16 * scale)]]
    yield f"{len(unrelated)} GSM8K examples, nothing shared", tokenizer(unrelated)["input_ids"]


def against_isolate(model: Any, examples: list[Tokens], rounds: int) -> list[str]:
    features = [{"input_ids": np.array(ids) % model.config.vocab_size} for ids in examples]
    *_, result = race(model, features, sum(map(len, examples)), arms=["isolate", "autopack"], rounds=rounds)
    timing = result.timings[1]
    if timing.skipped or not timing.correct:
        raise SystemExit(f"autopack failed: {timing}")
    memory = (timing.peak_bytes or 0) / (result.timings[0].peak_bytes or 1)
    finding = seconds_to_find_prefixes(pad(features)) / statistics.median(timing.seconds)
    counts = [f"{number:,}" for number in (timing.slots, timing.tokens, timing.computed)]
    return [*counts, "isolate", f"{result.measured_gain(timing):.2f}x", f"{memory:.0%}", f"{finding:.2%}"]


def seconds_to_find_prefixes(batch: dict[str, Any]) -> float:
    """The host's work: from the padded batch to the indices that lead to its distinct tokens and back."""
    start = time.perf_counter()
    contents = require_contents(batch)
    tokens = batch["input_ids"].numpy().ravel()[contents.slots]
    Layout(contents, Segments.sharing([tokens[place] for place in contents.segments.slices]))
    return time.perf_counter() - start


def with_dpo(model: Any, tokenizer: Any, args: Namespace) -> tuple[str, list[str]]:
    """TRL's own training step, with its reference model, on batches of four pairs."""
    import datasets
    import trl

    pairs = records(args.data / "preference/orca_pairs.jsonl", round(16 * args.scale))
    rows = [
        {
            "prompt": pair["input"]["messages"],
            "chosen": pair["preferred_output"],
            "rejected": pair["non_preferred_output"],
        }
        for pair in pairs
    ]
    on_gpu = model.device.type == "cuda"
    sizes = {"per_device_train_batch_size": 4, "max_length": None, "gradient_checkpointing": args.checkpointing}
    options = trl.DPOConfig(tempfile.mkdtemp(), report_to=[], use_cpu=not on_gpu, bf16=on_gpu, **sizes)
    trainers = []
    for prepare in (copy_sharing_weights, lambda model: packing.autopack(copy_sharing_weights(model))):
        data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
        trainers.append(trl.DPOTrainer(prepare(model), prepare(model), options, **data))
    batches = list(trainers[0].get_train_dataloader())
    for batch in batches:
        batch["input_ids"] %= model.config.vocab_size

    def seconds(trainer: Any, batches: list[Any]) -> float:
        trainer.current_gradient_accumulation_steps = 1
        start = time.perf_counter()
        for batch in batches:
            float(trainer.training_step(trainer.model, dict(batch)))  # reading the loss waits for the device
        return time.perf_counter() - start

    for trainer in trainers:
        if args.checkpointing:  # `train` would switch it on
            trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
        seconds(trainer, batches if on_gpu else batches[:1])  # on a GPU, each shape costs something the first time
    ratios = [seconds(trainers[0], batches) / seconds(trainers[1], batches) for _ in range(args.rounds)]
    examples = [[ids.cpu() for ids in packing.unpack(batch["input_ids"], batch)] for batch in batches]
    trees = [Segments.sharing(group) for group in examples]
    slots = sum(batch["input_ids"].numel() for batch in batches)
    counts = [f"{number:,}" for number in (slots, sum(t.total for t in trees), sum(t.distinct for t in trees))]
    return f"DPOTrainer, {len(pairs)} Orca pairs", [*counts, "padded", f"{statistics.median(ratios):.2f}x", "", ""]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="a checkpoint, or a config.json for random weights; default: the small Llama")
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER)
    parser.add_argument("--scale", type=float, default=1.0, help="take this share of the examples")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--checkpointing", action="store_true", help="in DPO, where padding takes the most memory")
    args = parser.parse_args()
    device = pick_device()
    model = small_llama(device, pick_dtype("auto", device))
    if args.model:
        model = load_model(args.model, random_weights=args.model.endswith(".json"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)

    rows = [["work", "slots", "real", "distinct", "against", "speed", "memory", "finding prefixes"]]
    for name, examples in workloads(args.data, tokenizer, args.scale):
        rows.append([name, *against_isolate(model, examples, args.rounds)])
        print(*rows[-1], sep="  ", file=sys.stderr)  # a later work may run out of memory
    name, figures = with_dpo(model, tokenizer, args)
    print(text_table([*rows, [name, *figures]]))


if __name__ == "__main__":
    main()
