"""The page gives one figure for a job. Its archive, scripts and commands, run as a visitor would, give the same."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import datasets
import peft
import pytest
import transformers
from markupsafe import Markup

import packing
from demos.home.archive import REQUIREMENTS
from demos.server.hosting import Hosting
from demos.state.samples import samples
from packing.cli import main
from packing.models.random_models import tiny_model
from tests.demos.support import NASTY, in_browser, problem, shown, unpacked, uploaded, words
from tests.harness.serving import ROOT
from tests.packing.detector.support import check, llama, naive

NAME = "-a'b\"$(c) {x}.csv"
TABLE = 'Frage "1",Antwort\n' + "".join(
    f"Bitte antworte kurz und klar auf Frage {n}:,{'Ja. ' * n}\n" for n in range(1, 9)
)
OWN = {"file": in_browser(NAME, TABLE), "columns": {"question": 'Frage "1"', "answer": "Antwort"}}
SOURCES = {
    "table": OWN,
    **{name: {"text": samples()[name].text} for name in ("secret", "chat", "system", "pairs", "questions")},
}
GPT2 = {"model": "distilbert/distilgpt2"}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Goes to the folder of the page's archive. There, any model's name gives a tiny one."""

    def go(**settings):
        monkeypatch.chdir(unpacked(tmp_path, **settings))
        load = lambda *_, **__: tiny_model("llama", vocab_size=50304, num_hidden_layers=1)  # noqa: E731
        monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)

    return go


def commands_of(panel):
    blocks = re.findall(r"data-command.*?<pre[^>]*>(.*?)</pre>", panel["html"], re.DOTALL)
    return [Markup(line).striptags() for block in blocks for line in block.splitlines()]


def run_the_command_of(panel, capsys, *more):
    assert main([*shlex.split(commands_of(panel)[0])[1:], *more]) == 0
    return capsys.readouterr()


@pytest.mark.sample("table-loop-2", "system-sft-1", "pairs-dpo-1", "questions-grpo-1")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("source", "trainer"),
    [(source, trainer) for source in SOURCES for trainer in ("sft", "loop")]
    + [("pairs", "dpo"), ("questions", "grpo")],
)
def test_every_view_the_command_and_the_script_give_one_figure(home, capsys, source, trainer, size):
    settings = SOURCES[source] | {"trainer": trainer, "batch_size": size, "accumulation": 4, "capacity": 64}
    panels = {view: shown(view, **settings) for view in ("gain", "stats", "forecast", "home")}
    [figure] = {re.search(r'<b class="gain">(.*?)</b>', panel["html"])[1] for panel in panels.values()}
    home(**settings)
    printed = " ".join(run_the_command_of(panels["stats"], capsys).out.split())
    assert f"Your job computes {figure.replace('×', 'x')}" in printed and figure in Path("README.txt").read_text()
    totals = packing.explain(runpy.run_path("train.py")["model"]).totals
    if trainer == "grpo":  # its answers are generated, so only the kind of gain is known ahead
        assert totals.computed_tokens < totals.real_tokens and figure.startswith("about")
    else:
        assert f"The model computed {panels['home']['facts']['computed']} tokens." in capsys.readouterr().out


@pytest.mark.parametrize("source", ["chat", "pairs"])
def test_the_table_of_rows_pads_the_very_batches_of_the_job(source):
    stored = shown("stats", **SOURCES[source], batch_size=2, capacity=128)["data"]
    assert stored["capacities"][0]["gain_over_longest"] == stored["job"]["padded"] / stored["job"]["packed"]


def test_an_example_over_a_rows_capacity_stays_and_one_over_the_context_leaves_both_sides(home, capsys):
    short = "".join(f"{'word ' * n}\n" for n in range(1, 9))
    alone = shown("stats", text=short, **GPT2)["data"]["job"]
    assert shown("stats", text=short, capacity=6, **GPT2)["data"]["job"] == alone
    settings = {"text": short + "long " * 1100, "trainer": "loop", **GPT2}
    panel = shown("stats", **settings)
    assert (panel["data"]["job"]["gain"], panel["data"]["job"]["left_out"]) == (alone["gain"], 1)
    assert "Neither count holds the 1 left out for the limit of 1,024" in words(panel)
    home(**settings)
    runpy.run_path("train.py")
    assert f"The model computed {alone['computed']} tokens." in capsys.readouterr().out


def test_the_page_says_where_nothing_is_gained_or_a_trainer_does_not_fit():
    said = words(shown("home", text="One fish.\nTwo fish.", batch_size=1, accumulation=2))
    assert "1.00× fewer" in said and "little padding" in said
    assert "DPO needs" in problem("home", trainer="dpo") and "GRPO needs a prompt" in problem("home", trainer="grpo")


def cases():
    yield OWN | {"capacity": 36, "overflow": "truncate"}
    yield {"file": in_browser("pairs.jsonl", samples()["pairs"].text), "capacity": None, "share_prefixes": True}
    yield {"file": in_browser("chat.jsonl", samples()["chat"].text), "capacity": 96, **GPT2}
    real = {
        "sft/dolly_100.jsonl": {"capacity": 32, "overflow": "truncate"},
        "preference/orca_pairs.jsonl": {"capacity": 1024},
    }
    for name, settings in real.items() if (folder := os.environ.get("PACKING_TEST_DATA")) else ():
        yield {"file": in_browser(Path(name).name, Path(folder, name).read_bytes()), **settings}


@pytest.mark.parametrize("settings", list(cases()), ids=lambda settings: settings["file"]["name"][-11:])
def test_the_commands_on_the_page_give_its_figures_and_warnings_one_after_the_other(home, capsys, settings):
    home(**settings)
    stats = shown("stats", **settings, batch_size=2, accumulation=2)
    printed, names = json.loads(run_the_command_of(stats, capsys, "--json").out), {"read": "", "tokenizer": ""}
    assert printed | names == stats["data"] | names

    for each in (settings, settings | {"capacity": 2048}):
        plan, panel = json.loads(shown("plan", **each)["files"]["pack.json"]), shown("pack", **each)
        said = run_the_command_of(panel, capsys).err
        rows = datasets.load_from_disk(commands_of(panel)[0].rpartition("=")[2])
        assert list(rows["seq_lengths"]) == [row["lengths"] for row in plan["plan"]]
        assert all(note in said for note in plan["notes"] if note.startswith("Of "))


def test_the_archives_library_needs_what_the_project_needs_without_the_app():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert needed[: len(REQUIREMENTS)] == REQUIREMENTS and needed[len(REQUIREMENTS)].startswith("gradio")


@pytest.fixture
def models(tmp_path, tokenizer):
    """Each kind of model that the page takes."""
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(folder := tmp_path / "own")
    tokenizer.save_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "adapter")
    return {
        "smollm2": {},
        "gpt2": GPT2,
        "pythia": {"model": "https://huggingface.co/EleutherAI/pythia-70m"},
        "folder": {"model": str(folder)},
        "uploads": uploaded(folder),
        "tokenizer": uploaded(folder, "tokenizer.json", "tokenizer_config.json") | {"model": str(folder)},
        "adapter": uploaded(tmp_path / "adapter"),
    }


@pytest.mark.system
@pytest.mark.sample("gpt2-chat-loop", "adapter-pairs-dpo")
@pytest.mark.parametrize(
    ("source", "trainer"), [("chat", "sft"), ("chat", "loop"), ("pairs", "dpo"), ("questions", "grpo")]
)
@pytest.mark.parametrize("model", ["smollm2", "gpt2", "pythia", "folder", "uploads", "tokenizer", "adapter"])
def test_in_an_empty_folder_every_command_runs_and_the_script_is_exact(tmp_path, models, model, source, trainer):
    """The archive's own library is installed. What it needs is there already."""
    settings = models[model] | SOURCES[source] | {"trainer": trainer, "batch_size": 2, "accumulation": 2}
    folder, site = unpacked(tmp_path / "empty", Hosting(), **settings), tmp_path / "site"
    environment = os.environ | {"PYTHONPATH": str(site)}
    environment["PATH"] = os.pathsep.join([str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    panel = shown("home", **settings)
    install, *commands = dict.fromkeys(line.partition(" #")[0].strip() for line in commands_of(panel))
    printed = []
    for command in [f"{install} --no-deps --target {site}", *commands]:
        done = subprocess.run(shlex.split(command), cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, (command, done.stdout[-3000:], done.stderr[-3000:])
        printed.append(done.stdout)
    assert all("EXACT" in said for command, said in zip(commands, printed[1:], strict=True) if " check" in command)
    assert (site / "packing/lab").is_dir() and (folder / "out/chat_template.jinja").exists()
    assert trainer == "grpo" or f"The model computed {panel['facts']['computed']} tokens." in printed[2]


def test_a_report_of_any_release_opens_and_another_file_is_refused():
    report = check(llama(), naive).to_dict()
    report["measurements"]["mask"]["tokens"][0][0] = report["environment"]["command"] = NASTY
    page = shown("report", report=in_browser("report.json", json.dumps(report)))["html"]
    assert "As measured" in page and 'class="leak"' in page and "<script" not in page and "<img" not in page
    stored = (Path(__file__).parents[1] / "packing/detector/stored/survey_v1.json").read_text()
    assert "Nothing tells the model" in words(shown("report", report=in_browser("old.json", stored)))
    for content in (
        "[1]",
        "no json",
        '{"format": "packing-lab/stats", "version": 1}',
        json.dumps(report | {"verdict": 3}),
    ):
        assert "is no report of the detector" in problem("report", report=in_browser("a.json", content))
