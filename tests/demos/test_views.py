import gzip
import json
import re
from contextlib import closing

import numpy as np
import plotly.graph_objects as go
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from demos.checkpoints import holding
from demos.views import SECTIONS, challenges, leak, speed_results
from packing import PackingError
from packing.core.segments import Segments
from packing.lab import LiveModel, Memorising, Stopwatch
from packing.measure.throughput import Race, Timing
from packing.models.random_models import tiny_model
from tests.demos.support import LOCAL, NASTY, PUBLIC, in_browser, on_server, problem, shown, words

pytestmark = pytest.mark.xdist_group("views")  # they share the loaded model
UNEVEN = "\n".join("word " * (1 + n * n % 37) for n in range(30))


def downloaded(**settings):
    return json.loads(shown("plan", **settings)["files"]["pack.json"])


def test_pack_counts_what_a_reader_would_count_by_hand():
    data = downloaded(text="one two\nthree\nfour five six", capacity=5, strategy="sequential")
    assert [row["examples"] for row in data["plan"]] == [[1, 2], [3]]
    assert data["waste"] == pytest.approx({"padded_to_capacity": 0.4, "padded_to_longest": 0.25, "packed": 0.1})
    row = data["row"]
    assert (row["examples"], row["cu_seqlens"], row["position_ids"]) == ([1, 2], [0, 3, 5], [0, 1, 2, 0, 1])
    assert row["leaking_pairs"] == 6 and [label < 0 for label in row["labels"]] == [True, False, False, True, False]


def test_a_blank_capacity_is_not_set_by_one_giant_example():
    panel = shown("pack", text="a few words\n" * 200 + "word " * 5000, capacity=None)
    assert panel["facts"]["capacity"] == "16" and "example 201" in words(panel) and "Use 8,192" in words(panel)


def test_leak_says_how_it_chose_its_token_and_keeps_its_internals_behind_details():
    html = shown("leak")["html"]
    assert "See the largest change" in html and "One pass over" in html.partition("<summary>Details")[2]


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


@pytest.mark.slow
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
        ("pack", {"capacity": 2}, "Example 1 has 13 tokens.*Raise the capacity to 13"),
        ("pack", {"file": {"name": "a.csv", "size": 1, "id": "gone/a.csv"}}, "^The server no longer has a.csv[^/]*$"),
        ("pack", {"file": {"name": "a", "size": 1, "id": "../passwd"}}, "no longer has"),
        ("pack", {"text": 5}, "settings cannot be read"),
        ("editor", {"flips": "3.3"}, "diagonal"),
        ("editor", {"flips": "a"}, "cannot be read"),
        ("editor", {"shifts": [10]}, "onto or past"),
        ("pack", {"capacity": "many"}, "whole number"),
        ("pack", {"capacity": 2.5}, "whole number"),
        ("pack", {"text": "a" * 1_000_001}, "Upload a file"),
        ("pack", {"model": "/etc"}, "has no config.json"),
        ("pack", {"text": '{"messages": [' + ",".join(['{"role":"user","content":"a"}'] * 501) + "]}"}, "500 turns"),
        ("leak", {"text": '{"input_ids": [1, 999999]}'}, "Tokenise for it"),
        ("leak", {"text": "a b c\n" * 400, "capacity": 2048, "model": "distilbert/distilgpt2"}, "context of 1,024"),
        ("attention", {"layer": 99}, "from 0 to 29"),
        (
            "speed",
            {"capacity": 2048, "model": "distilbert/distilgpt2", "timed": "chosen", "raced": "rows"},
            "past the model",
        ),
        ("detector", {"recipes": ()}, "at least one recipe"),
        ("detector", {"model": "./nowhere"}, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_plain_message(section, given, message):
    assert re.search(message, problem(section, **given))


def test_an_upload_is_read_and_bounded_after_decompression(tmp_path):
    (tmp_path / "a.csv").write_text("q;r\nWhy?;Because.\nWho?;You.\n")
    data = downloaded(file=on_server(tmp_path / "a.csv"), columns={"question": "q", "answer": "r"})
    assert data["examples"] == 2 and "a.csv" in data["read"]
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"a\n" * (20 << 20)))
    assert "25 MB" in problem("pack", PUBLIC, file=on_server(tmp_path / "bomb.gz"))


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*'{}[]",:\n\t\\ a1', '"text"', '"input_ids"', '"messages"', "null", "\ud800", "-1e999"]))
)
def test_any_paste_gives_a_result_or_a_clear_message(pieces):
    panel = shown("pack", text="".join(pieces), capacity=512)
    assert panel["data"] or "server's log" not in words(panel)


@pytest.mark.system
def test_the_next_request_works_after_a_failed_download_no_memory_or_a_cancel(monkeypatch):
    def failing(error):
        def load(*_):
            raise error

        return load

    with monkeypatch.context() as patch:
        patch.setattr(holding, "for_comparing", failing(PackingError("It could not be downloaded.")))
        assert "could not be downloaded" in problem("leak")
        patch.setattr(holding, "for_comparing", failing(MemoryError()))
        assert "ran out of memory" in problem("leak")
    with closing(SECTIONS["train"].panels("{}", LOCAL)) as panels:
        next(panels), next(panels)
    assert shown("leak")["facts"]["isolate_answer"] == "same"


@pytest.mark.slow
def test_the_experiments_effect_holds_for_another_seed_than_the_lessons():
    *_, curves = Memorising.run(related=True, seed=2)
    assert curves.losses["correct"] == pytest.approx(curves.losses["padded"], abs=1e-2)
    assert curves.accuracy["naive"] < 0.9 < 0.99 < curves.accuracy["correct"] and curves.losses["naive"][-1] < 0.1


@pytest.mark.parametrize("overflow", ["drop", "truncate", "split"])
def test_stats_answers_for_the_plan_that_pack_shows(overflow):
    rows = set()
    for strategy in ("optimal", "sequential"):
        given = {"text": UNEVEN, "capacity": 32, "strategy": strategy, "overflow": overflow}
        pack, stats = downloaded(**given), shown("stats", **given)
        chosen = stats["data"]["capacities"][0]
        assert (chosen["capacity"], chosen["rows"]) == (32, pack["rows"]) and chosen["over_capacity"] > 0
        assert chosen["waste_padded_to_longest"] == pack["waste"]["padded_to_longest"]
        assert "At a capacity of 32," in words(stats) and pack["notes"][0] in words(stats)
        rows.add(pack["rows"])
    assert len(rows) == 2


@pytest.mark.parametrize(
    ("overflow", "kept", "said"),
    [
        ("drop", [(2, 0, 2)], "dropped 1 example"),
        ("truncate", [(1, 0, 4), (2, 0, 2)], "truncated 1 example"),
        ("split", [(1, 0, 4), (1, 4, 2), (2, 0, 2)], "split 1 example"),
    ],
)
def test_what_is_too_long_is_handled_as_chosen_and_named(overflow, kept, said):
    given = {"text": "one two three four five\nsix", "capacity": 4, "overflow": overflow}
    rows = downloaded(**given)["plan"]
    assert sorted(each for row in rows for each in zip(*row.values(), strict=True)) == kept
    assert "Over the capacity of 4: example 1." in (text := words(shown("pack", **given))) and said in text


def test_pickers_come_from_the_files_columns_and_the_preview_glues_nothing():
    file = in_browser("a.csv", "english,german\nthe house,das Haus\n")
    assert "How they are read" in problem("pack", file=file)
    for columns in ({}, {"question": "english"}):
        assert '<option value="german">' in shown("reading", file=file, columns=columns)["html"]
    html = shown("reading", file=file, columns={"question": "english", "answer": "german"})["html"]
    assert "<span>the house\n</span><mark>das Haus" in html


def test_both_sides_of_a_pair_are_shown_and_what_is_not_used_is_named():
    panel = shown("pack", text='{"prompt": "Hi?", "chosen": " Yes", "rejected": " No", "remark": "odd"}')
    assert panel["data"]["row"]["titles"] == ["Example 1, chosen", "Example 1, rejected"]
    assert "'remark' is not used" in words(panel)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('{"prompt": "the house", "completion": "das Haus"}', "switch on the chat template under"),
        ('{"prompt": "a ", "completion": "b", "label": false}\n{"text": "c"}', "was left out"),
        ('{"question": "a", "reply": "b"}', "name the columns under"),
        ('{"text": broken', "set the format to text under"),
    ],
)
def test_the_librarys_advice_is_put_in_the_pages_terms(text, advice):
    said = words(shown("pack", text=text)).partition("The same figures on the command line")[0]
    assert advice in said and not re.search(r"--[a-z]|\w=\S", said), said


def test_pack_and_stats_agree_on_what_sharing_saves_and_the_tree_is_drawn():
    given = {"text": "one two three\none two four\none five\none five", "capacity": 12}
    panel = shown("pack", share_prefixes=True, **given)
    assert [panel["facts"][name] for name in ("row_tokens", "row_distinct", "gain")] == ["14", "8", "1.8×"]
    assert "one1 token of examples 1 to 4" in words(panel) and "two1 token of examples 1, 2" in words(panel)
    assert go.Figure(panel["figures"]["tree"]).data
    assert "shared, they take 1 row" in words(shown("stats", **given))
    assert "next to nothing" in words(shown("stats", text="one\ntwo"))
    assert "Choose another strategy" in problem("pack", share_prefixes=True, strategy="sequential")


def test_speed_times_the_prefixes_that_the_examples_share_and_no_more():
    features = Stopwatch(LiveModel(tiny_model("llama")), 1)._fill(
        [np.array([1, 2, 3]), np.array([1, 2, 4])], capacity=12, rows=2
    )
    tree = Segments.sharing([feature["input_ids"] for feature in features])
    assert (tree.total, tree.distinct) == (24, 16)


def test_a_row_with_one_example_offers_a_fuller_one():
    assert "Open row 2, which holds 2" in words(
        shown("pack", text="a b c d e\na\nb", capacity=6, strategy="sequential")
    )


@pytest.mark.parametrize(("naive_passes", "said"), [(False, "correct way is “isolate”"), (True, "none is named")])
def test_speed_names_no_winner_if_its_check_lets_the_naive_arm_pass(naive_passes, said):
    arms = {"padded_to_longest": (3.0, True), "naive": (1.0, naive_passes), "isolate": (2.0, True)}
    timings = [Timing(arm, arm, 10, 10, correct=ok, seconds=[s], round_tokens=[10]) for arm, (s, ok) in arms.items()]
    race = Race("CPU", "bfloat16", "", 2, 10, timings)
    race.doubt_a_blind_check()
    assert said in speed_results.race_lead(race).striptags()


def test_a_stated_format_is_obeyed():
    assert downloaded(text='{"text": "a"}', format="text")["row"]["tokens"][0] == '{"'


def test_leak_names_its_row_and_writes_other_scripts_as_text():
    text = "合言葉はバナナです。\n合言葉はリンゴです。\n" + "other " * 50
    panel = shown("leak", text=text, capacity=60, strategy="sequential")
    headline = words(panel).partition("Row 1")[0]
    assert re.search("after “[合言葉はリンゴです。]+”", headline) and not re.search("#\\d|\ufffd", headline)
    assert "Row 1 of 2, with examples 1, 2. In other rows, out of its reach: example 3." in words(panel)
    assert "Hold them all: capacity 128" in words(panel) and "葉¹" in panel["data"]["row"]["captions"]


def test_the_head_is_chosen_by_the_prediction_and_its_source_is_named():
    text = "My cat is called  Pickle and she sleeps.\nMy cat is called Tom."
    facts = shown("attention", text=text)["facts"]
    assert facts["source"] == facts["predicted"] != ""
    assert "No head brings that in" in words(shown("attention", token=3))


@pytest.mark.parametrize(
    ("edit", "verdict", "said"),
    [
        ({}, "exact", "gets alone"),
        ({"flips": "16.4"}, "leaks", "through 1 cell"),
        ({"flips": "4.16"}, "leaks", "through 1 cell"),
        ({"flips": "16.14"}, "differs", "lack 1 cell"),
        ({"shifts": [1]}, "leaks", "through 13 cells"),
        ({"boundary_labels": False}, "differs", "2 wrong labels"),
        ({"reset_positions": False}, "exact", "gets alone"),
        ({"reset_positions": False, "model": "distilbert/distilgpt2"}, "differs", "position ids"),
    ],
)
def test_each_edit_of_the_mask_gets_its_verdict(edit, verdict, said):
    panel = shown("editor", **edit)
    assert panel["facts"]["verdict"] == verdict and said in words(panel)


def test_the_challenges_start_unsolved_and_can_be_solved():
    solutions = {"banana": "_".join(f"{query}.{key}" for query, key in challenges.BEST_KNOWN), "mend": ""}
    for name, flips in solutions.items():
        assert shown("editor", challenge=name, **challenges.STARTS[name])["facts"]["solved"] == "no"
        assert shown("editor", challenge=name, flips=flips)["facts"]["solved"] == "yes"
    assert shown("editor", challenge="banana", flips="16.4")["facts"]["solved"] == "no"


def test_the_whole_block_says_banana_only_once_the_positions_count_on_and_the_page_says_so():
    block = "_".join(f"{query}.{key}" for query in range(13, 23) for key in range(13))
    assert "Let them count on" in words(shown("editor", challenge="banana", flips=block))
    assert shown("editor", challenge="banana", flips=block, reset_positions=False)["facts"]["solved"] == "yes"
