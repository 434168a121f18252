import gzip
import json
import re
from contextlib import closing

import plotly.graph_objects as go
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from demos.checkpoints import holding
from demos.state.settings import Settings
from demos.views import SECTIONS, experiment, leak
from packing import PackingError
from tests.demos.support import LOCAL, NASTY, PUBLIC, problem, shown

pytestmark = pytest.mark.xdist_group("views")  # they share the loaded model


def test_pack_counts_what_a_reader_would_count_by_hand():
    data = shown("pack", text="one two\nthree\nfour five six", capacity=5, strategy="sequential")["data"]
    assert data["waste"] == pytest.approx({"padded_to_capacity": 0.4, "padded_to_longest": 0.25, "packed": 0.1})
    row = data["row"]
    assert (row["examples"], row["cu_seqlens"], row["position_ids"]) == ([1, 2], [0, 3, 5], [0, 1, 2, 0, 1])
    assert row["leaking_pairs"] == 6 and [label < 0 for label in row["labels"]] == [True, False, False, True, False]


def test_a_long_row_makes_a_small_panel():
    panel = shown("pack", text="one two three four five six seven\n" * 1024, capacity=8192)
    assert panel["facts"]["row_tokens"] == "8,192" and len(json.dumps(panel)) < 1_000_000


def test_leak_reads_the_password_and_only_the_masked_runs_match():
    panel = shown("leak")
    assert panel["facts"]["naive_word"] == "banana" != panel["facts"]["isolate_word"]
    runs = panel["data"]["runs"]
    assert [name for name in runs if runs[name]["matches_alone"]] == ["alone", "mask_only", "isolate"]
    assert max(runs["naive"]["gap"][:13]) < 1e-3 < min(runs["naive"]["gap"][13:])
    assert "CPU · float32" in panel["html"] or torch.cuda.is_available()
    assert shown("attention", attention="positions_4d_mask")["facts"]["mean_share"] == "0%"


def test_leak_says_when_it_shortens_a_row(monkeypatch):
    monkeypatch.setattr(leak, "MOST_TOKENS", 18)
    data = shown("leak")["data"]
    assert data["row"]["cu_seqlens"] == [0, 6, 12, 18] and "up to 6 from the start" in data["notes"][0]


@pytest.mark.parametrize("section", ["pack", "stats", "leak", "attention"])
def test_users_text_stays_text_and_figures_are_valid(section):
    panel = shown(section, text=f"{NASTY}\n{NASTY}", capacity=256)
    assert panel["figures"] and not any(markup in panel["html"] for markup in ("<script", "<img", "1 </b"))
    assert "hacked" not in json.dumps(panel["figures"])
    assert all(go.Figure(figure).data for figure in panel["figures"].values())


@pytest.mark.parametrize(
    ("section", "given", "message"),
    [
        ("pack", {"text": "  \n"}, "There are no examples"),
        ("pack", {"text": '{"text": "a"}\n{"text": '}, "ine 2"),
        ("pack", {"capacity": 12}, "Example 1 has 13 tokens.*Raise the capacity to 13"),
        ("pack", {"capacity": None}, "whole number"),
        ("pack", {"capacity": 2.5}, "whole number"),
        ("pack", {"text": "a" * 1_000_001}, "Upload a file"),
        ("pack", {"model": "/etc"}, "Unknown model"),
        ("pack", {"text": '{"messages": [' + ",".join(['{"role":"user","content":"a"}'] * 501) + "]}"}, "500 turns"),
        ("leak", {"text": '{"input_ids": [1, 999999]}'}, "Tokenise for this model"),
        ("leak", {"text": "a b c\n" * 400, "capacity": 2048, "model": "distilbert/distilgpt2"}, "context of 1,024"),
        ("attention", {"layer": "99"}, "from 0 to 29"),
        ("speed", {"capacity": 2048, "model": "distilbert/distilgpt2", "timed": "chosen"}, "past the model"),
        ("detector", {"recipes": ()}, "at least one recipe"),
        ("detector", {"checkpoint": "./nowhere"}, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_plain_message(section, given, message):
    assert re.search(message, problem(section, **given))


def test_an_upload_is_read_and_bounded_after_decompression(tmp_path):
    (tmp_path / "a.csv").write_text("q;r\nWhy?;Because.\nWho?;You.\n")
    data = shown("pack", file=str(tmp_path / "a.csv"), columns="prompt=q, completion=r")["data"]
    assert data["examples"] == 2 and "a.csv" in data["read"]
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"a\n" * (20 << 20)))
    assert "25 MB" in problem("pack", PUBLIC, file=str(tmp_path / "bomb.gz"))


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*'{}[]",:\n\t\\ a1', '"text"', '"input_ids"', '"messages"', "null", "\ud800", "-1e999"]))
)
def test_any_paste_gives_a_result_or_a_clear_message(pieces):
    panel = shown("pack", text="".join(pieces), capacity=512)
    assert panel["data"] or "server&#39;s log" not in panel["html"]


def test_the_next_request_works_after_a_failed_download_no_memory_or_a_cancel(monkeypatch):
    def failing(error):
        def load(*_):
            raise error

        return load

    with monkeypatch.context() as patch:
        patch.setattr(holding, "loaded", failing(PackingError("It could not be downloaded.")))
        assert "could not be downloaded" in problem("leak")
        patch.setattr(holding, "loaded", failing(MemoryError()))
        assert "ran out of memory" in problem("leak")
    with closing(SECTIONS["train"].panels(Settings(), LOCAL)) as panels:
        next(panels), next(panels)
    assert shown("leak")["facts"]["isolate_matches"] == "matches"


@pytest.mark.parametrize("seed", [1, 2])
def test_the_experiments_effect_holds_for_other_seeds(seed):
    *_, curves = experiment.train(related=True, seed=seed)
    assert curves.losses["correct"] == pytest.approx(curves.losses["padded"], abs=1e-2)
    assert curves.accuracy["naive"] < 0.9 < 0.99 < curves.accuracy["correct"] and curves.losses["naive"][-1] < 0.1


def test_pack_and_stats_agree_and_an_unfilled_row_is_no_loss():
    given = {"text": "\n".join("word " * (1 + n * n % 37) for n in range(30)), "capacity": 4096}
    *_, stats = shown("stats", **given)["data"]["capacities"]
    assert shown("pack", **given)["data"]["waste"]["padded_to_longest"] == stats["waste_padded_to_longest"]
    assert stats["gain_over_longest"] > 1
