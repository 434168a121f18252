"""The app's views that run a model, called as the page calls them, on a random checkpoint."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from .running import Checks, Outcome, Skipped

try:
    from demos.server.hosting import Hosting
    from demos.state.samples import samples
    from demos.views import SECTIONS, experiment, speed
except ModuleNotFoundError as missing:
    raise Skipped(f"the app needs {missing.name}, which is not installed") from None

Facts = dict[str, str]

_AS_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49_152}
_AS_SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}


def checks(device: torch.device) -> Checks:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if device.type == "cpu":  # a rehearsal needs neither steady figures nor a trained model
            stack.enter_context(patch.dict(speed.SECONDS["cpu"], quick=1))
            stack.enter_context(patch.object(experiment, "STEPS", 20))
        _save_checkpoint(folder, _AS_SMOLLM2 if device.type == "cuda" else _TINY)
        view = partial(_check, Hosting(model=folder))
        timed = {"timed": "chosen", "effort": "quick", "capacity": 2048 if device.type == "cuda" else 128}
        recipes = {} if device.type == "cuda" else {"recipes": ["naive", "isolate"]}
        yield "Leak", partial(view, "leak", {}, device.type, _judge_leak)
        yield "Speed", partial(view, "speed", timed, device.type, _judge_speed)
        yield "Train", partial(view, "train", {}, "cpu", _judge_train)  # its model is too small to gain from a GPU
        yield "Detector", partial(view, "detector", recipes, device.type, _judge_detector)


def _save_checkpoint(folder: str, sizes: dict[str, int]) -> None:
    tokens = ByteLevelBPETokenizer()
    texts = [sample.text for sample in samples().values()]
    tokens.train_from_iterator(texts, _TINY["vocab_size"], 1, show_progress=False, special_tokens=["<eos>"])
    tokens.save(f"{folder}/tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)


def _check(
    hosting: Hosting, view: str, settings: dict[str, Any], device: str, judge: Callable[[Facts], tuple[bool, str]]
) -> Outcome:
    start = time.perf_counter()
    with _devices_used() as used:
        *_, encoded = SECTIONS[view].panels(json.dumps(settings), hosting)
    seconds = time.perf_counter() - start
    panel = json.loads(encoded)
    if panel["failed"]:
        return False, panel["html"], {}
    is_right, result = judge(panel["facts"])
    figures = {"devices": sorted(used), "seconds": seconds, "facts": panel["facts"]}
    return is_right and used == {device}, f"on {' and '.join(sorted(used))} in {seconds:.0f} s: {result}", figures


@contextmanager
def _devices_used() -> Iterator[set[str]]:
    """Where token embeddings were looked up, on any thread. It does not rely on what the view says of itself."""
    used, look_up = set(), torch.nn.Embedding.forward

    def noting(module: torch.nn.Embedding, input_ids: torch.Tensor) -> torch.Tensor:
        used.add(module.weight.device.type)
        return look_up(module, input_ids)

    with patch.object(torch.nn.Embedding, "forward", noting):
        yield used


def _judge_leak(facts: Facts) -> tuple[bool, str]:
    naive, isolate = facts["naive_answer"], facts["isolate_answer"]
    return (naive, isolate) == ("different", "same"), f"naive {naive}, isolate {isolate}"


def _judge_speed(facts: Facts) -> tuple[bool, str]:
    is_right = facts["isolate_correct"] == facts["autopack_correct"] == "yes"
    return is_right, f"isolate {facts['isolate_gain']} padding, correct: {facts['isolate_correct']}"


def _judge_train(facts: Facts) -> tuple[bool, str]:
    padded, naive, correct = (facts[f"{way}_final"] for way in ("padded", "naive", "correct"))
    return padded == correct != naive, f"loss {padded} padded, {correct} packed correctly, {naive} naively"


def _judge_detector(facts: Facts) -> tuple[bool, str]:
    naive, isolate = facts["naive_verdict"], facts["isolate_verdict"]
    return (naive, isolate) == ("leaks", "exact"), f"naive {naive}, isolate {isolate}"
