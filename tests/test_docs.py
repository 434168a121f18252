"""The code in the manual runs. A page's Python blocks run in order, as one script."""

import re
import runpy
import shlex
import shutil
import sys

import pytest
import torch
import transformers

from packing.cli.arguments import parse
from packing.models.random_models import tiny_model
from tests.harness.serving import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with data.jsonl, where any model's name gives a tiny one."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "assets/samples/chat.jsonl", "data.jsonl")
    load = lambda *_, **__: tiny_model("llama", vocab_size=49152)  # noqa: E731
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)


@pytest.mark.sample("README", "concepts", "autopack", "trainers", "data-formats")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p.stem != "deploying"], ids=lambda p: p.stem
)
def test_python_blocks(page, workplace):
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert "packing" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("packing "):
            assert parse(shlex.split(line, comments=True)[1:]).command
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert all((page.parent / target).exists() for target in targets)


@pytest.mark.slow
def test_the_fine_tuning_example(workplace, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["finetune.py", "data.jsonl", "tuned", "--capacity", "96"])
    runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    tuned, start = transformers.LlamaForCausalLM.from_pretrained("tuned"), tiny_model("llama", vocab_size=49152)
    assert not torch.equal(tuned.lm_head.weight, start.lm_head.weight)
