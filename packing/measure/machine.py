"""`packing-lab gpu`: running checks on this machine, and their report.

Each part runs in a process of its own, because a faulty kernel spoils the device for the rest of its process.
"""

import json
import multiprocessing
import platform
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from ..core.errors import brief
from ..models.checkpoints import load_config, load_model
from ..models.devices import device_name, dtype_name, is_accelerator, is_out_of_memory, pick_device, pick_dtype
from ..version import __version__

_AS_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49_152}
_AS_SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Setup:
    device: torch.device
    checkpoint: str  # a Hub id or a folder
    model_name: str

    @property
    def is_rehearsal(self) -> bool:
        return not is_accelerator(self.device)

    def load(self, dtype: str = "auto") -> Any:
        return load_model(self.checkpoint, device=str(self.device), dtype=dtype)

    def describe(self) -> dict[str, Any]:
        return {
            "device": device_name(self.device),
            "rehearsal": self.is_rehearsal,
            "dtype": dtype_name(pick_dtype("auto", self.device)),
            "model": self.model_name,
            "system": platform.platform(terse=True),
            "python": platform.python_version(),
            "packing": __version__,
            "torch": str(torch.__version__),
            "transformers": version("transformers"),
        }

    @classmethod
    @contextmanager
    def of(cls, device_name: str, model: str | None, texts: list[str]) -> Iterator["Setup"]:
        """Without a model, it makes a random one with a tokenizer for `texts`."""
        device = pick_device(device_name)
        if model is not None:
            load_config(model)  # a wrong name is one error now, and not a failure of every check
            yield cls(device, model, model)
            return
        sizes, name = (_AS_SMOLLM2, "of SmolLM2-135M's shape") if is_accelerator(device) else (_TINY, "that is tiny")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save_random_checkpoint(folder, texts, sizes)
            yield cls(device, folder, f"A random Llama {name}")


def save_random_checkpoint(folder: str, texts: list[str], sizes: dict[str, int] = _TINY) -> None:
    """With a tokenizer that is trained on `texts`."""
    transformers.logging.disable_progress_bar()
    tokens = ByteLevelBPETokenizer()
    tokens.train_from_iterator(texts, _TINY["vocab_size"], 1, show_progress=False, special_tokens=["<eos>"])
    tokens.save(file := f"{folder}/tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<eos>").save_pretrained(folder)
    shared = {"max_position_embeddings": 8192, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **shared)).save_pretrained(folder)


FORMAT, VERSION = "packing-lab/gpu", 1
REHEARSAL = "REHEARSAL at a small size on the CPU. It says nothing about a GPU."
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
NOT_RUN, UNFINISHED = "not run", "unfinished"


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # passed, failed or skipped
    summary: str  # one line: the main figures, or why it failed or was skipped
    figures: dict[str, Any] = field(default_factory=dict)


class MachineReport:
    """It keeps the parts of an earlier report in the same folder, if that was made on the same set-up."""

    format, version, rehearsal = FORMAT, VERSION, REHEARSAL

    @staticmethod
    def checks_in(part: dict[str, Any]) -> list[Check]:
        """Of a stored part: those that ran, and then one for each reason why others were skipped."""
        checks, skipped = [Check(**check) for check in part["checks"]], defaultdict(list)
        for check in checks:
            if check.status == SKIPPED:
                skipped[check.summary].append(check.name)
        titles = {why: names[0] if len(names) == 1 else f"{len(names)} checks" for why, names in skipped.items()}
        ran = [check for check in checks if check.status != SKIPPED]
        return ran + [Check(title, SKIPPED, why) for why, title in titles.items()]

    def __init__(self, folder: Path, machine: dict[str, Any], names: Iterable[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.machine = folder / "report.json", machine
        self.parts: dict[str, Any] = {name: {"status": NOT_RUN, "seconds": 0, "checks": []} for name in names}
        if self.path.exists():
            earlier = json.loads(self.path.read_bytes())
            if earlier.get("machine") == machine:
                self.parts.update(earlier["parts"])
            else:
                self.path.replace(folder / "report.earlier.json")
        self._run_now: list[str] = []

    def start(self, part: str) -> None:
        self._run_now.append(part)
        self.parts[part] = {"status": UNFINISHED, "seconds": 0, "checks": []}
        self._save()

    def add(self, part: str, check: Check) -> None:
        self.parts[part]["checks"].append(asdict(check))
        self._save()

    def finish(self, part: str, seconds: float) -> None:
        statuses = {check["status"] for check in self.parts[part]["checks"]}
        status = next((status for status in (FAILED, PASSED) if status in statuses), SKIPPED)
        self.parts[part].update(status=status, seconds=round(seconds))
        self._save()

    @property
    def has_failed(self) -> bool:
        return any(self.parts[part]["status"] == FAILED for part in self._run_now)

    def _save(self) -> None:
        content = {"format": FORMAT, "version": VERSION, "machine": self.machine, "parts": self.parts}
        draft = self.path.with_suffix(".tmp")
        draft.write_text(json.dumps(content, indent=1), "utf-8")
        draft.replace(self.path)  # in one step, so a run that is cut off leaves a whole file

    def __str__(self) -> str:
        machine = self.machine
        lines = [f"{machine['device']}, torch {machine['torch']}, transformers {machine['transformers']}"]
        if machine["rehearsal"]:
            lines.append(REHEARSAL)
        for name, part in self.parts.items():
            tally = Counter(check["status"] for check in part["checks"])
            counts = "".join(f", {number} {status}" for status, number in tally.items())
            lines.append(f"\n{name}: {part['status']} ({part['seconds']} s{counts})")
            lines += map(line_of, self.checks_in(part))
        return "\n".join([*lines, f"\nAll figures are in {self.path}, which the app's Speed view opens."])


def line_of(check: Check) -> str:
    return f"  {check.status:<8} {check.name:<30} {check.summary}"


Outcome = tuple[bool, str, dict[str, Any]]  # whether it passed, its summary, and its figures
Checks = Iterator[tuple[str, Callable[[], Outcome]]]

SILENT_SECONDS = 300  # a part that reports nothing for this long has hung


class Skipped(Exception):
    """The check cannot run on this machine. The message says why."""


def against_target(gain: float, target: float, setup: Setup) -> str:
    verdict = "for an accelerator" if setup.is_rehearsal else "met" if gain >= target else "MISSED"
    return f"target {target}x {verdict}"


def run_parts(parts: dict[str, str], chosen: list[str], folder: Path, setup: Setup) -> MachineReport:
    """`parts` gives the function that lists each part's checks, as "module:name"."""
    report = MachineReport(folder, setup.describe(), parts)
    for name in chosen:
        report.start(name)
        began = time.monotonic()
        for check in _in_another_process(parts[name], setup):
            report.add(name, check)
            print(line_of(check), file=sys.stderr)
        report.finish(name, time.monotonic() - began)
    return report


def _in_another_process(function: str, setup: Setup) -> Iterator[Check]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_checks, args=(function, setup, sender))
    process.start()
    sender.close()  # so that the pipe ends when the process does
    try:
        while receiver.poll(SILENT_SECONDS):
            yield receiver.recv()
        yield Check("the whole part", FAILED, f"it reported nothing for {SILENT_SECONDS} s, and was stopped")
    except EOFError:
        process.join(SILENT_SECONDS)
        if process.exitcode != 0:
            yield Check("the whole part", FAILED, f"its process ended with code {process.exitcode}")
    finally:
        process.kill()
        process.join()


def _send_checks(function: str, setup: Setup, sender: Connection) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        for name, check in resolve_name(function)(setup):
            sender.send(_run(name, check))
    except Exception as error:  # in the part's set-up
        sender.send(_stopped("the whole part", error))


def _run(name: str, check: Callable[[], Outcome]) -> Check:
    try:
        passed, summary, figures = check()
    except Exception as error:
        return _stopped(name, error)
    return Check(name, PASSED if passed else FAILED, summary, figures)


def _stopped(name: str, error: Exception) -> Check:
    if isinstance(error, Skipped):
        return Check(name, SKIPPED, str(error))
    if is_out_of_memory(error):
        return Check(name, SKIPPED, "this device has too little memory")
    return Check(name, FAILED, brief(error), {"traceback": "".join(traceback.format_exception(error))})
