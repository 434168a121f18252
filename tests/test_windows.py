"""The library, the commands and the app start without what only POSIX has, and with Windows' default encoding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from packing.models.random_models import tiny_model
from tests.conftest import INSTRUCT
from tests.demos.test_space import uploaded
from tests.harness.serving import ROOT, serving
from tests.harness.visitor import Visitor

pytestmark = pytest.mark.system
WINDOWS = {"PYTHONPATH": str(Path(__file__).with_name("as_on_windows")), "PYTHONIOENCODING": "cp1252"}
CHATS = ROOT / "assets/samples/chat.jsonl"
TRAINING = """
import packing, torch
from packing.models.random_models import tiny_model
model = tiny_model("llama", num_hidden_layers=1).train()
model(input_ids=(ids := torch.tensor([[5, 6, 7], [5, 6, 8]])), labels=ids).loss.backward()
print("computed", packing.explain(model).computed_tokens)
"""


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | WINDOWS, capture_output=True, encoding="cp1252")


def test_posix_is_really_hidden():
    assert "No module named 'resource'" in run("-c", "import resource").stderr
    assert "Windows has no killpg" in run("-c", "import os; os.killpg").stderr


def test_the_commands(tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    commands = {
        "4 examples": ["stats", CHATS],
        "Packed 4 examples": ["pack", CHATS, "-o", tmp_path / "rows", "--tokenizer", INSTRUCT],
        "EXACT": ["check", tmp_path / "model", "--recipe", "isolate", "--max-length", "48"],
        "computed 4": ["run", "--", sys.executable, "-c", TRAINING],
    }
    for said, arguments in commands.items():
        done = run("-m", "packing", *arguments)
        assert done.returncode == 0 and said in done.stdout, done.stderr
    done = run("app.py", "gpu", "kernels", "-o", tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["parts"]["kernels"]["status"] == "passed", done.stderr


def test_the_app_serves_its_owner_and_checks_their_upload(tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    with serving(GRADIO_TEMP_DIR=str(tmp_path / "uploads"), **WINDOWS) as (address, _):
        visitor = Visitor(address)
        uploads = [uploaded(visitor, file) for file in (tmp_path / "model").iterdir()]
        panel = visitor.panel("detector", model_files=uploads, recipes=["naive"])
    assert panel["facts"]["naive_verdict"] == "leaks" and "your uploaded model" in panel["html"]


def test_public_hosting_is_refused():
    done = run("app.py", "--public")
    assert done.returncode == 2 and "Host it on Linux" in done.stderr
