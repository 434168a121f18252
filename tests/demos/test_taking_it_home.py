"""The page's scripts and commands, run as a visitor would, give the page's figures."""

import json
import os
import re
import shlex
from pathlib import Path

import datasets
import pytest
import transformers
from markupsafe import Markup

import packing
from demos.state.samples import samples
from packing.cli import main
from packing.models.tiny import tiny_model
from tests.demos.support import NASTY, in_browser, problem, shown, words
from tests.packing.detector.support import check, llama, naive

NAME = "-a'b\"$(c) {x}.csv"
TABLE = 'Frage "1",Antwort\n' + "".join(
    f"Bitte antworte kurz und klar auf Frage {n}:,{'Ja. ' * n}\n" for n in range(1, 9)
)
OWN = {"file": in_browser(NAME, TABLE), "columns": {"question": 'Frage "1"', "answer": "Antwort"}}
SOURCES = {
    "table": OWN,
    **{name: {"text": samples()[name].text} for name in ("secret", "system", "pairs", "questions")},
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder with the visitor's files, where any model's name gives a tiny one."""
    monkeypatch.chdir(tmp_path)
    Path(NAME).write_text(TABLE)
    load = lambda *_, **__: tiny_model("llama", vocab_size=49152, num_hidden_layers=1)  # noqa: E731
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)


@pytest.mark.sample("table-loop-2", "system-sft-1", "pairs-dpo-1", "questions-grpo-1")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("source", "trainer"),
    [(source, trainer) for source in SOURCES for trainer in ("sft", "loop")]
    + [("pairs", "dpo"), ("questions", "grpo")],
)
def test_a_script_runs_and_computes_the_tokens_that_the_page_predicted(home, source, trainer, size):
    panel = shown("home", **SOURCES[source], trainer=trainer, batch_size=size, accumulation=4)
    for name, content in panel["files"].items():
        Path(name).write_text(content)
    exec(panel["files"]["train.py"], names := {})
    totals = packing.explain(names.get("trainer", names["model"])).totals
    if trainer == "grpo":  # its answers are generated, so only the kind of gain is known ahead
        assert totals.computed_tokens < totals.real_tokens
    else:
        assert totals.computed_tokens == int(panel["facts"]["computed"])


def test_the_page_says_where_nothing_is_gained_or_a_trainer_does_not_fit():
    assert "would gain nothing" in words(shown("home", text="One fish.\nTwo fish.", batch_size=1, accumulation=2))
    assert "DPO needs" in problem("home", trainer="dpo") and "GRPO needs a prompt" in problem("home", trainer="grpo")


def run_the_command_of(panel, capsys, *more):
    line = Markup(re.search(r"data-command.*?<pre[^>]*>(.*?)</pre>", panel["html"], re.DOTALL)[1]).striptags()
    assert main([*shlex.split(line)[1:], *more]) == 0
    return capsys.readouterr()


def cases():
    yield OWN | {"capacity": 36, "overflow": "truncate"}
    yield {"file": in_browser("pairs.jsonl", samples()["pairs"].text), "capacity": None, "share_prefixes": True}
    real = {
        "sft/dolly_100.jsonl": {"capacity": 32, "overflow": "truncate"},
        "preference/orca_pairs.jsonl": {"capacity": 1024},
    }
    for name, settings in real.items() if (folder := os.environ.get("PACKING_TEST_DATA")) else ():
        yield {"file": in_browser(Path(name).name, Path(folder, name).read_bytes()), **settings}


@pytest.mark.parametrize("settings", list(cases()), ids=lambda settings: settings["file"]["name"][-11:])
def test_the_command_on_the_page_gives_the_pages_figures_and_warnings(home, capsys, settings):
    from demos.state.uploads import Upload

    Path(settings["file"]["name"]).write_bytes(Upload(**settings["file"]).read())
    stats = shown("stats", **settings, batch_size=2, accumulation=2)
    printed = json.loads(run_the_command_of(stats, capsys, "--json").out)
    assert printed | {"read": ""} == stats["data"] | {"read": ""}

    plan = json.loads(shown("plan", **settings)["files"]["pack.json"])
    said = run_the_command_of(shown("pack", **settings), capsys).err
    assert list(datasets.load_from_disk("rows")["seq_lengths"]) == [row["lengths"] for row in plan["plan"]]
    assert all(note in said for note in plan["notes"] if note.startswith("Of "))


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
