"""Whole runs of TRL's SFTTrainer at a batch of 1 x 16, with and without `autopack(trainer)`.

The examples are random tokens in the shape of the tool-calling conversations that `benchmarks.trainers` times: one
prefix of 238 tokens, and up to 84 more. A target for speed is reported as met or missed, and fails nothing.
"""

from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from packing.measure.throughput import made_up_features
from packing.models.tiny import tiny_model

from ..llama import llama_1b
from .running import Checks, Outcome, Skipped

_TARGETS = {4096: 2.5, None: 1.8}  # by capacity


def checks(device: torch.device) -> Checks:
    yield "SFT at 1 x 16, capacity 4,096", partial(_check, device, 4096)
    yield "the same, with the room of its longest example", partial(_check, device, None)


def _check(device: torch.device, capacity: int | None) -> Outcome:
    if find_spec("trl") is None:
        raise Skipped("TRL is not installed")
    figures = _figures(device)[capacity]
    is_met = figures["speed"] >= _TARGETS[capacity] if device.type == "cuda" else None
    verdict = {True: "met", False: "MISSED", None: "for a GPU"}[is_met]
    summary = f"{figures['speed']:.2f}x the plain job ({figures['memory']:.0%} memory)"
    summary += f"; target {_TARGETS[capacity]}x {verdict}"
    return figures["computed_tokens"] < figures["real_tokens"], summary, figures | {"target_met": is_met}


@cache
def _figures(device: torch.device) -> dict[int | None, dict[str, Any]]:
    from .. import trainers  # it needs TRL

    on_gpu = device.type == "cuda"
    model = llama_1b(device) if on_gpu else tiny_model("llama", num_hidden_layers=2)
    features = made_up_features(model, "uniform:25,84", 1 << 16, rows=1, prefix=238, group=1 << 16)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    build = partial(trainers.sft, model, tokenizer, [each["input_ids"].tolist() for each in features])
    arms = [trainers.plain, *map(trainers.whole_steps, _TARGETS)]
    before, *runs = trainers.compare(build, arms, steps=10 if on_gpu else 1, rounds=1)
    return {
        capacity: {"speed": trainers.speed(run, before), "memory": run.peak_bytes / before.peak_bytes, **vars(run)}
        | {"plain_seconds": before.seconds}
        for capacity, run in zip(_TARGETS, runs, strict=True)
    }
