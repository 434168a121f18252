"""The detector's verdicts on other people's programs, each installed as it comes in an environment of its own.

python -m benchmarks.programs FOLDER [llamafactory trl ms-swift]

The truth of a row owes nothing to the detector. The program takes one step of SGD over all the examples, once with the
row's settings and once with each example alone, and the weights are compared. `packing run` is held against both.
"""

import json
import subprocess
import sys
import venv
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from packing.cli.arguments import DEFAULT_TOKENIZER
from packing.models.random_models import tiny_model

Settings = dict[str, Any]
_SAME = 1e-3  # of the step's own size
_ONE_STEP: Settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
_ONE_STEP |= {"max_grad_norm": 0, "weight_decay": 0, "gradient_accumulation_steps": 16, "save_steps": 1}
_ONE_STEP |= {"per_device_train_batch_size": 1, "report_to": "none", "use_cpu": "true", "bf16": "false"}


def flags(settings: Settings) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def llamafactory(folder: Path, settings: Settings) -> list[str]:
    columns = {"prompt": "question", "response": "answer"}
    (folder / "dataset_info.json").write_text(json.dumps({"ours": {"file_name": "pairs.jsonl", "columns": columns}}))
    own = {"stage": "sft", "do_train": "true", "finetuning_type": "full", "template": "smollm2", "cutoff_len": 160}
    paths = {"model_name_or_path": folder / "model", "dataset_dir": folder, "dataset": "ours"}
    return ["llamafactory-cli", "train", *flags(own | paths | settings)]


def trl(folder: Path, settings: Settings) -> list[str]:
    paths = {"model_name_or_path": folder / "model", "dataset_name": folder / "texts", "max_length": 64}
    return ["trl", "sft", *flags(paths | settings)]


def swift(folder: Path, settings: Settings) -> list[str]:
    own = {"model_type": "llama", "template": "chatml", "tuner_type": "full", "torch_dtype": "float32", "fp16": "false"}
    paths = {"model": folder / "model", "dataset": folder / "chats.jsonl", "use_hf": "true", "add_version": "false"}
    return ["swift", "sft", *flags(own | paths | settings)]


@dataclass(frozen=True)
class Program:
    requirements: list[str]  # the first is the program itself
    command: Callable[[Path, Settings], list[str]]
    rows: list[Settings]


PROGRAMS = {
    "llamafactory": Program(["llamafactory==0.9.5"], llamafactory, [{"packing": "true"}, {"neat_packing": "true"}]),
    "trl": Program(
        ["trl==1.20.0", "torch==2.13.0"],
        trl,
        [{"packing": "true", "packing_strategy": strategy} for strategy in ("bfd", "bfd_split", "wrapped")],
    ),
    "ms-swift": Program(["ms-swift==4.6.0", "torch==2.13.0"], swift, [{"per_device_train_batch_size": 4}]),
}


def prepare(folder: Path) -> None:
    """A small Llama with a real tokenizer, and eight model-written examples in each program's own format."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_TOKENIZER)
    tokenizer.save_pretrained(folder / "model")
    model = tiny_model("llama", num_hidden_layers=2, vocab_size=len(tokenizer), max_position_embeddings=2048)
    model.save_pretrained(folder / "model")
    starts = ("Count", "List the numbers", "Go", "Now count", "Please count", "Say them all", "Recite", "Up you go")
    pairs = [(f"{start} up to {n}.", " ".join(map(str, range(1, n + 1))) + ".") for n, start in enumerate(starts, 2)]
    files: dict[str, list[Any]] = {
        "pairs.jsonl": [{"question": question, "answer": answer} for question, answer in pairs],
        "texts/train.jsonl": [{"text": f"{question} {answer}"} for question, answer in pairs],
        "chats.jsonl": [{"query": question, "response": answer} for question, answer in pairs],
    }
    (folder / "texts").mkdir(exist_ok=True)
    for name, records in files.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))


class Installed:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.program, self.bin = folder, PROGRAMS[name], folder / name / "bin"
        if not self.bin.exists():
            venv.create(folder / name, with_pip=True)
            subprocess.run([self.bin / "pip", "install", "-q", *self.program.requirements], check=True)

    def start(self, prefix: list[str], settings: Settings) -> subprocess.CompletedProcess:
        output = self.folder / "out" / self.bin.parent.name
        subprocess.run(["rm", "-rf", output], check=True)
        program, *words = self.program.command(self.folder, _ONE_STEP | {"output_dir": output} | settings)
        ours = [sys.executable, "-m", "packing", *prefix, "--"] if prefix else []
        return subprocess.run([*ours, self.bin / program, *words], cwd=self.folder, capture_output=True, text=True)

    def step(self, prefix: list[str], settings: Settings) -> torch.Tensor:
        """What one step does to the weights."""
        done = self.start(prefix, settings)
        if done.returncode:
            raise RuntimeError(done.stderr[-3000:])
        before = load_file(self.folder / "model/model.safetensors")
        after = load_file(self.folder / "out" / self.bin.parent.name / "checkpoint-1/model.safetensors")
        return torch.cat([(after[name] - before[name]).flatten() for name in before])


def distance(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the environments, which are kept for the next run")
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    args = parser.parse_args()
    folder = args.folder.resolve()
    prepare(folder)
    print(
        "| program | transformers | settings | one step, against alone | `check --` | `run --` |\n" + "|---" * 6 + "|"
    )
    for name in args.programs:
        installed = Installed(folder, name)
        alone = installed.step([], {})
        for settings in installed.program.rows:
            own, packed = installed.step([], settings), installed.step(["run"], settings)
            report = json.loads(installed.start(["check", "--json"], settings).stdout)
            truth = f"{'same' if distance(own, alone) < _SAME else 'other'} weights ({distance(own, alone):.0e})"
            kept = {"the job's weights": distance(packed, own), "the weights of alone": distance(packed, alone)}
            ran = next((f"{what} ({gap:.0e})" for what, gap in kept.items() if gap < _SAME), "other weights")
            verdict = " ".join([f"`{report['verdict']}`", ", ".join(found["code"] for found in report["findings"])])
            cells = [
                installed.program.requirements[0],
                report["environment"].get("transformers"),
                " ".join(flags(settings)),
            ]
            print("|", " | ".join(map(str, [*cells, truth, verdict, ran])), "|", flush=True)


if __name__ == "__main__":
    main()
