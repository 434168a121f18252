"""Whole `trainer.train()` runs of TRL's trainers at small batch sizes, with and without `autopack(trainer)`.

python -m benchmarks.trainers DATA                                   # on the small Llama
python -m benchmarks.trainers DATA sft --model HuggingFaceTB/SmolLM2-135M --steps 2 --rounds 1

DATA is the folder of public datasets that docs/contributing.md describes. The trainers keep their defaults, gradient
checkpointing included, but a CPU trains in fp32. A short run is mostly start-up, so its speed is given
with the self-checks and without them. A run of 1,000 steps comes within 1% of the second.
"""

import contextlib
import io
import statistics
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

import packing
from packing.cli.arguments import DEFAULT_TOKENIZER
from packing.core.display import text_table
from packing.core.segments import Segments
from packing.models.checkpoints import load_model
from packing.models.devices import pick_device
from packing.models.random_models import small_llama
from packing.steps.trainer import models_of
from tests.harness.memory import peak_bytes

from .self_check import timing_self_checks
from .sharing import records

Build = Callable[[int], Any]  # a number of steps -> a new trainer
Prepare = Callable[[Any], Any]


def plain(trainer: Any) -> None:
    pass


def each_model(trainer: Any) -> None:
    for model in models_of(trainer):
        packing.autopack(model)


def whole_steps(capacity: int | None = None) -> Prepare:
    return partial(packing.autopack, capacity=capacity)


@dataclass
class Run:
    seconds: list[float] = field(default_factory=list)
    seconds_without_checks: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    real_tokens: int = 0
    computed_tokens: int = 0


def train(trainer: Any) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        trainer.train()
        return time.perf_counter() - start


def compare(build: Build, arms: list[Prepare], steps: int, rounds: int) -> list[Run]:
    """The arms take turns. Memory has a run of its own, of two steps, which is also the warm-up."""
    runs = [Run() for _ in arms]
    for run, prepare in zip(runs, arms, strict=True):
        prepare(trainer := build(min(steps, 2)))
        with peak_bytes(trainer.model.device) as peak:
            train(trainer)
        run.peak_bytes = peak()
    for _ in range(rounds):
        for run, prepare in zip(runs, arms, strict=True):
            prepare(trainer := build(steps))
            with timing_self_checks() as checks:
                run.seconds.append(train(trainer))
            run.seconds_without_checks.append(run.seconds[-1] - sum(checks))
            if prepare is not plain:
                totals = packing.explain(trainer).totals
                run.real_tokens, run.computed_tokens = totals.real_tokens, totals.computed_tokens
    return runs


def speed(own: list[float], other: list[float]) -> str:
    return f"{statistics.median(theirs / ours for ours, theirs in zip(own, other, strict=True)):.2f}x"


def options_for(model: Any, steps: int, batch_size: int, accumulation: int) -> dict[str, Any]:
    sizes = {"max_steps": steps, "per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    on_gpu = model.device.type == "cuda"
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
    return {"output_dir": tempfile.mkdtemp(), "use_cpu": not on_gpu, "bf16": on_gpu, **sizes, **quiet}


def sft(model: Any, tokenizer: Any, examples: list[list[int]], steps: int) -> Any:
    """At 1 x 16. The tokens are folded into the model's vocabulary, which keeps their prefixes."""
    rows = [{"input_ids": [token % model.config.vocab_size for token in ids]} for ids in examples]
    config = trl.SFTConfig(**options_for(model, steps, 1, 16))
    return trl.SFTTrainer(deepcopy(model), config, None, datasets.Dataset.from_list(rows), processing_class=tokenizer)


class Jobs:
    """Each method yields rows of the table."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.tokenizer = args, transformers.AutoTokenizer.from_pretrained(DEFAULT_TOKENIZER)
        self.problems = records(args.data / "sft/gsm8k_test.jsonl", 16 * args.steps)
        self.model = load_model(args.model, dtype="float32") if args.model else small_llama(pick_device())
        if not args.model:  # text needs a tokenizer whose ids the small model has
            texts = [problem["question"] + problem["answer"] for problem in self.problems]
            texts += [str(pair) for pair in records(args.data / "preference/orca_pairs.jsonl", 200)]
            self.own_tokenizer = self.tokenizer.train_new_from_iterator(texts, self.model.config.vocab_size)
        else:
            self.own_tokenizer = self.tokenizer

    def sft(self) -> Iterator[list[str]]:
        conversations = packing.read_examples(self.args.data / "sft/openai_toolcall_stock.jsonl")
        examples = [feature["input_ids"] for feature in packing.tokenize(conversations, self.tokenizer)]
        longest = max(map(len, examples))
        build = partial(sft, self.model, self.own_tokenizer, examples)
        before, *runs = self._compare(build, [plain, whole_steps(4096), whole_steps()])
        yield self._row("SFT on tool calls, 1 x 16, capacity 4,096", runs[0], "the plain job", before)
        yield self._row(f"the same, with the default capacity of {longest}", runs[1], "the plain job", before)

    def nothing_shared(self) -> Iterator[list[str]]:
        examples = self.tokenizer([f"{each['question']}\n{each['answer']}" for each in self.problems])["input_ids"]
        before, run = self._compare(partial(sft, self.model, self.own_tokenizer, examples), [each_model, whole_steps()])
        yield self._row("SFT on GSM8K, 1 x 16", run, "autopack(model)", before)

    def dpo(self) -> Iterator[list[str]]:
        pairs = records(self.args.data / "preference/orca_pairs.jsonl", 4 * self.args.steps)
        names = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
        rows = [
            {"prompt": pair["input"]["messages"]} | {new: pair[old] for new, old in names.items()} for pair in pairs
        ]

        def build(steps: int) -> Any:
            models, config = (
                (deepcopy(self.model), deepcopy(self.model)),
                trl.DPOConfig(**options_for(self.model, steps, 1, 4)),
            )
            data = datasets.Dataset.from_list(rows)
            return trl.DPOTrainer(*models, config, train_dataset=data, processing_class=self.own_tokenizer)

        untouched, before, run = self._compare(build, [plain, each_model, whole_steps()])
        yield self._row("DPO on Orca pairs, 1 x 4", run, "autopack(model)", before)
        yield self._row("the same", run, "the plain job", untouched)

    def grpo(self) -> Iterator[list[str]]:
        """Its time is mostly that of generating, so the target is on the tokens."""
        prompts = datasets.Dataset.from_list([{"prompt": problem["question"]} for problem in self.problems])
        for size in (1, 2, 8):
            least: list[int] = []

            def reward(prompts: list[str], completion_ids: list[list[int]], least: list[int] = least, **_: Any) -> Any:
                starts = self.own_tokenizer(prompts)["input_ids"]
                least.append(Segments.sharing([a + b for a, b in zip(starts, completion_ids, strict=True)]).distinct)
                return [float(sum(ids) % 7) for ids in completion_ids]

            def build(steps: int, size: int = size, reward: Any = reward) -> Any:
                least.clear()  # noqa: B023
                config = trl.GRPOConfig(max_completion_length=24, **options_for(self.model, steps, size, 8))
                return trl.GRPOTrainer(
                    deepcopy(self.model), reward, config, prompts, processing_class=self.own_tokenizer
                )

            before, run = compare(build, [plain, whole_steps()], steps=2, rounds=1)
            saved = (run.real_tokens - run.computed_tokens) / (run.real_tokens - sum(least))
            yield self._row(f"GRPO, {size} x 8: {saved:.1%} of the possible saving", run, "the plain job", before)

    def _compare(self, build: Build, arms: list[Prepare]) -> list[Run]:
        return compare(build, arms, self.args.steps, self.args.rounds)

    def _row(self, name: str, run: Run, against: str, other: Run) -> list[str]:
        memory = f"{run.peak_bytes / 2**20:,.0f} MB, {run.peak_bytes / other.peak_bytes:.0%}"
        speeds = speed(run.seconds, other.seconds), speed(run.seconds_without_checks, other.seconds_without_checks)
        row = [name, f"{run.real_tokens:,}", f"{run.computed_tokens:,}", against, *speeds, memory]
        print(*row, sep="  ", flush=True)
        return row


def main() -> None:
    names = ["sft", "grpo", "dpo", "nothing_shared"]
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--model", help="a checkpoint with SmolLM2's tokenizer; default: the small Llama")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    torch.manual_seed(0)
    jobs = Jobs(args)
    rows = [row for name in args.jobs or names for row in getattr(jobs, name)()]
    print(text_table([["job", "real", "computed", "against", "speed", "without checks", "peak memory"], *rows]))


if __name__ == "__main__":
    main()
