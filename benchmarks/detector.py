"""Measure the detector.

python -m benchmarks.detector mutations    faults caught, false alarms and time, on generated set-ups
python -m benchmarks.detector time         one check of SmolLM2-135M
python -m benchmarks.detector memory       peak memory on a random model of 1B parameters, beside a training step
"""

import argparse
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers
from tqdm import tqdm

import packing
from packing.core.batch import to_device
from packing.models.checkpoints import load_model
from packing.models.devices import device_name, pick_device, pick_dtype
from tests.harness.outcomes import Outcome, outcome

from .measuring import apart

ONE_BILLION = {
    "vocab_size": 150_000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "max_position_embeddings": 32_768,
}


def _start_worker() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()


def mutations(args: argparse.Namespace) -> None:
    outcomes: list[Outcome] = []
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn"), _start_worker) as pool:
        for kind in ("faulty", "correct"):
            results = pool.map(partial(outcome, kind, args.seed), range(args.count))
            for each in tqdm(results, kind, args.count, mininterval=60):
                outcomes.append(each)
                if not each.is_right:
                    print(f"{each.verdict}: {each.description}", flush=True)

    print("\n| set-ups | precision | number | leaks | differs | exact | inconclusive |\n" + "|---" * 7 + "|")
    for family in dict.fromkeys(each.family for each in outcomes):
        for label, is_half in (("fp32", False), ("bf16 or autocast", True)):
            group = [each for each in outcomes if each.family == family and (each.precision != "fp32") == is_half]
            verdicts = Counter(each.verdict for each in group)
            cells = [verdicts[verdict] for verdict in ("leaks", "differs", "exact", "inconclusive")]
            print(f"| {family} | {label} | {len(group)} | {' | '.join(map(str, cells))} |")
    caught = sum(each.is_right for each in outcomes if each.family != "correct")
    alarms = sum(each.verdict in ("leaks", "differs") for each in outcomes if each.family == "correct")
    seconds = [each.seconds for each in outcomes]
    print(f"\nCaught {caught} of {args.count} faults. False alarms: {alarms} of {args.count}.")
    print(f"Seconds to a verdict, on one thread: median {statistics.median(seconds):.1f}, most {max(seconds):.1f}.")


def one_check(args: argparse.Namespace) -> None:
    model = packing.isolate(load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device=args.device))
    start = time.perf_counter()
    report = packing.check(model)
    where = f"{device_name(model.device)}, {report.environment['dtype']}, {torch.get_num_threads()} threads"
    print(f"SmolLM2-135M ({where}): {report.verdict} in {time.perf_counter() - start:.1f} s. Reach: {report.reach}")


def _prepare(work: str, device: str, dtype: torch.dtype, tokens: int) -> Callable[[], Any]:
    """What `apart` measures. It gives the outcome, and the peak of CUDA memory beyond the weights in MB."""
    transformers.logging.set_verbosity_error()
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**ONE_BILLION), dtype=dtype)
    packing.isolate(model.train())

    def step() -> str:
        features = [{"input_ids": torch.randint(20_000, 100_000, (tokens // 4,))} for _ in range(4)]
        model(**to_device(packing.collate(features), device)).loss.backward()
        return f"{model.num_parameters() / 1e9:.2f}B parameters, {tokens:,} tokens"

    def check() -> str:
        report = packing.check(model, max_length=tokens)
        return f"{report.verdict}, gradients on rows of up to {report.reach.get('gradient_row_tokens', 0):,} tokens"

    def run() -> tuple[str, float | None]:
        if model.device.type != "cuda":
            return {"step": step, "check": check}[work](), None
        weights = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return {"step": step, "check": check}[work](), (torch.cuda.max_memory_allocated(device) - weights) / 2**20

    return run


def memory(args: argparse.Namespace) -> None:
    device = pick_device(args.device)
    dtype = pick_dtype("auto", device)
    tokens = args.tokens or (4096 if device.type == "cuda" else 512)
    print(f"Peak memory beyond the weights, in {dtype} on {device_name(device)}. The step has no optimiser state.")
    for work, title in (("step", "one forward and backward pass"), ("check", "packing.check")):
        (result, on_gpu), seconds, on_host = apart(_prepare, work, str(device), dtype, tokens)
        print(f"{title}: {on_host if on_gpu is None else on_gpu:,.0f} MB in {seconds:.0f} s ({result})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["mutations", "time", "memory"])
    parser.add_argument("--count", type=int, default=210, help="faulty set-ups, and as many correct ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--device", default="auto", help="for time and memory")
    parser.add_argument("--tokens", type=int, help="for memory: the row (default: 4,096 on a GPU, else 512)")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    {"mutations": mutations, "time": one_check, "memory": memory}[args.what](args)


if __name__ == "__main__":
    main()
