"""The code in the manual runs. A page's Python blocks run in order, as one script."""

import re
import runpy
import shlex
import shutil
import sys
import warnings

import pytest
import torch
import transformers

import packing
from packing.cli.arguments import parse
from packing.models.random_models import tiny_model
from tests.harness.serving import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with data.jsonl, where any model's name gives a tiny one."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "assets/samples/chat.jsonl", "data.jsonl")
    load = lambda *_, **__: tiny_model("llama", vocab_size=49152)  # noqa: E731
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)


@pytest.mark.sample("README", "concepts", "autopack", "trainers", "data-formats", "reading-the-code", "app")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p.stem != "deploying"], ids=lambda p: p.stem
)
def test_python_blocks(page, workplace):
    """Each page asserts what it claims, and none may need a fallback or lose data."""
    code = "\n".join(blocks(page, "python"))
    assert re.search(r"^assert ", code, re.MULTILINE)
    with warnings.catch_warnings(action="error", category=packing.PackingWarning):
        exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("packing "):
            assert parse(shlex.split(line, comments=True)[1:]).command
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not heading or heading in anchors(target)), (path, heading)


def test_the_manual_is_short_and_the_tour_of_the_code_has_twelve_files():
    texts = {page.stem: page.read_text() for page in PAGES}
    texts["architectures"] = re.sub(r"^\|.*", "", texts["architectures"], flags=re.MULTILINE)
    assert sum(len(text.split()) for text in texts.values()) <= 14_000
    stops = re.findall(
        r"^\d+\. \[`(.*?)`\]\((.*?)\)(.*?)(?=^\d|^#)", texts["reading-the-code"], re.MULTILINE | re.DOTALL
    )
    assert len(stops) == 12
    for _, path, text in stops:
        source = (ROOT / "docs" / path).read_text()
        assert all(name.split(".")[-1] in source for name in re.findall(r"`([\w.]+)(?:\(\))?`", text)), path


@pytest.mark.slow
def test_the_fine_tuning_example(workplace, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["finetune.py", "data.jsonl", "tuned", "--capacity", "96"])
    runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    tuned, start = transformers.LlamaForCausalLM.from_pretrained("tuned"), tiny_model("llama", vocab_size=49152)
    assert not torch.equal(tuned.lm_head.weight, start.lm_head.weight)
