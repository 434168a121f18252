"""What Speed says of its timings, and timings that were made elsewhere."""

import json
from dataclasses import replace

import plotly.graph_objects as go
import pytest

from demos.views import speed, speed_results
from packing.measure.arms import ARMS
from packing.measure.throughput import Race, Timing
from tests.demos.support import NASTY, in_browser, problem, shown, words


def race_of(arm="isolate", seconds=1.2, slots=200, kernel="torch_varlen", launch_seconds=0.0):
    """Padding takes a second for 100 tokens."""
    padded = Timing("padded_to_longest", "Padded", 100, slots, "sdpa", 0.0, True, 9, seconds=[1.0], round_tokens=[100])
    packed = replace(padded, arm=arm, title=ARMS[arm].title, slots=100, kernel=kernel, seconds=[seconds])
    return Race("A card", "bfloat16", "peak memory", 4, 100, [padded, packed], launch_seconds=launch_seconds)


@pytest.mark.parametrize(
    ("race", "why"),
    [
        (race_of(slots=101), "next to no padding"),
        (race_of(launch_seconds=0.9), "leave the device idle"),
        (race_of("dense_mask"), "works on the whole row"),
        (race_of(kernel="own layers"), "once for each example"),
        (race_of(kernel="sdpa by segment"), "no fused kernel"),
    ],
)
def test_where_packing_loses_it_says_so_and_why(race, why):
    said = speed_results.race_figure(race, "", "", {}).striptags()
    assert f"Packing does not win in “{race.timings[1].title}” (0.83×)" in said and why in said


@pytest.mark.parametrize(
    ("seconds", "is_clear"), [([0.5, 0.6, 0.55], True), ([0.8, 0.9, 1.05], False), ([0.97, 0.97, 0.97], False)]
)
def test_no_winner_is_named_within_the_noise_and_the_columns_agree(seconds, is_clear):
    race = race_of()
    for timing, own in zip(race.timings, ([1.0, 1.1, 0.99], seconds), strict=True):
        timing.seconds, timing.round_tokens = own, [100] * 3
    said = speed_results.race_lead(race).striptags()
    assert ("fastest correct way is “Packed, isolate”" in said, "too close to call" in said) == (is_clear, not is_clear)
    assert race.measured_gain(race.timings[1]) == race.timings[1].rate / race.timings[0].rate


def test_where_packing_wins_nothing_is_said_of_losing():
    assert "does not win" not in speed_results.race_figure(race_of(seconds=0.6), "", "", {})


def test_the_curve_on_a_cpu_shows_the_dense_masks_square_and_opens_again(monkeypatch):
    monkeypatch.setitem(speed.SECONDS["cpu"], "quick", 1)
    panel = shown("speed", raced="curve", effort="quick")
    by_arm = {line["arm"]: line["points"] for line in panel["data"]["lines"]}
    assert [point["row_length"] for point in by_arm["isolate"][:2]] == [128, 256]
    for arm, is_linear in {"isolate": True, "dense_mask": False}.items():
        first, second = (point["peak_bytes"] / point["tokens"] for point in by_arm[arm][:2])
        assert (second < 1.005 * first) == is_linear
    assert "CPU · float32 · Padding: sdpa" in words(panel) and all(map(go.Figure, panel["figures"].values()))
    opened = shown("timings", timings=in_browser("speed.json", json.dumps(panel["data"])))
    assert opened["figures"] == panel["figures"]


def test_timings_of_each_version_open_and_their_text_stays_text():
    stored = race_of(seconds=0.5).to_dict() | {"model": NASTY, "device": NASTY}
    stored["arms"][1] |= {"title": NASTY, "kernel": NASTY}
    panel = shown("timings", timings=in_browser("bench.json", json.dumps(stored).encode("utf-16")))
    assert "at 2.00× the speed" in words(panel) and "<script" not in json.dumps(panel) and "<img" not in panel["html"]

    first = {name: value for name, value in stored.items() if name != "launch_seconds"} | {"version": 1}
    newer = ("round_tokens", "computed", "batches")
    first["arms"] = [{name: value for name, value in arm.items() if name not in newer} for arm in stored["arms"]]
    assert "at 2.00× the speed" in words(shown("timings", timings=in_browser("old.json", json.dumps(first))))


def test_a_file_that_holds_no_timings_is_refused():
    stored = race_of().to_dict()
    faulty = [[1], {"format": "packing-lab/stats", "version": 1}, stored | {"arms": []}, stored | {"capacity": "x"}]
    faulty += [stored | {"arms": [stored["arms"][0] | {"seconds": [value]}]} for value in (0, float("nan"))]
    for content in ["no json", *map(json.dumps, faulty)]:
        assert "holds no timings" in problem("timings", timings=in_browser("a.json", content))
    assert "newer version" in problem("timings", timings=in_browser("a.json", json.dumps(stored | {"version": 3})))
