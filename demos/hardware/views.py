"""The app's views that run a model, called as the page calls them, and the script that it writes."""

import io
import json
import runpy
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from packing.lab import Device, Memorising, Setup, explain

from ..home.archive import NAME, Archive
from ..server.hosting import Hosting
from ..state.samples import samples
from ..state.settings import Settings
from ..views import SECTIONS, speed

Facts = dict[str, str]
Outcome = tuple[bool, str, dict[str, Any]]  # whether it passed, its summary, and its figures


def checks(setup: Setup) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    hosting, device = Hosting(model=setup.checkpoint, device=str(setup.device)), setup.device.type
    view = partial(_check, hosting)
    timed = {"raced": "rows", "timed": "chosen", "effort": "quick", "text": samples()["skewed"].text, "capacity": 512}
    recipes = {"recipes": ["naive", "isolate"]} if setup.is_rehearsal else {}
    with ExitStack() as stack:
        if setup.is_rehearsal:  # it needs neither steady figures nor a trained model
            stack.enter_context(patch.dict(speed.SECONDS["cpu"], quick=1))
            stack.enter_context(patch.object(Memorising, "steps", 20))
        yield "Leak", partial(view, "leak", {}, device, _judge_leak)
        yield "Speed", partial(view, "speed", timed, device, _judge_speed)
        yield "Train", partial(view, "train", {}, "cpu", _judge_train)  # its model is too small to gain from a GPU
        yield "Detector", partial(view, "detector", recipes, device, _judge_detector)
        yield "Take it home", partial(_check_script, hosting)


def _check_script(hosting: Hosting) -> Outcome:
    """Fine-tune on a sample file, with the script that the page writes. It picks its own device."""
    settings = Settings(text=samples()["questions"].text, trainer="loop", batch_size=1, accumulation=4)
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(Archive.of(settings, hosting).zipped())).extractall(folder)
        with chdir(Path(folder, NAME)), redirect_stdout(io.StringIO()):
            names = runpy.run_path("train.py")
    model, how = names["model"], explain(names["model"])
    is_right = model.device.type == Device().place.type and all(each.isfinite().all() for each in model.parameters())
    summary = f"on {model.device.type}, in {'bf16' if names['bf16'] else 'fp32'}, with {' + '.join(how.kernels)}"
    return is_right and how.totals.packed_calls > 0, summary, {"explain": str(how)}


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
