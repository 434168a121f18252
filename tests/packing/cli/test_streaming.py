"""`packing pack` and `packing stats` on files that are read in parts."""

import json
import subprocess
import sys
import time
import tracemalloc

import datasets
import psutil
import pytest

import packing
from packing.cli import main
from packing.cli.pack import _scratch_for
from tests.conftest import INSTRUCT

PACK = f"pack data.jsonl --tokenizer {INSTRUCT}"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # the command sets it, and this puts it back afterwards
    monkeypatch.setattr("packing.cli.inputs._PART_BYTES", 500)

    def command(line, records=None):
        if records is not None:
            (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        code = main(line.split())
        return code, *capsys.readouterr()

    return command


def questions(number):
    return [{"id": n, "question": "Count " + "one " * (n % 20), "answer": str(n % 20)} for n in range(number)]


def test_workers_give_the_rows_of_the_library(run, tokenizer):
    records = questions(200)
    records[150]["hint"] = records[190]["hint"] = "Use your fingers."
    records[199]["source"] = "a book"
    code, _, err = run(f"{PACK} -o out --capacity 64 --seed 3 --workers 2 --keep id --keep source", records)
    assert code == 0 and "'hint' is not used, and does not reach the model: 2 examples, first at line 151" in err
    with pytest.warns(packing.PackingWarning, match="hint"):
        features = packing.tokenize(records, tokenizer, keep=["id", "source"])
    wanted = packing.pack_dataset(datasets.Dataset.from_list(features), 64, seed=3)
    assert datasets.load_from_disk("out").to_list() == wanted.to_list()


def test_a_workers_error_names_its_line_and_leaves_nothing(run, tmp_path):
    code, _, err = run(f"{PACK} -o out --workers 2", [*questions(200), {"question": "Why?"}, *questions(50)])
    assert code == 2 and "Line 201" in err and "needs 'answer'" in err and "Traceback" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(run, monkeypatch):
    monkeypatch.setattr("packing.cli.inputs._PART_BYTES", 20_000)
    monkeypatch.setattr("packing.dataset.rows._TOKENS_PER_BATCH", 10_000)
    for name in ("formats._HEAD", "json_records._BLOCK", "binary._BLOCK"):
        monkeypatch.setattr(f"packing.examples.{name}", 20_000)
    peaks = []
    for number in (20, 100, 500):  # the first run only loads modules
        run("stats data.jsonl --workers 1", [{"input_ids": list(range(1000, 2000))}] * number)
        tracemalloc.start()
        assert run(f"{PACK} -o out{number} --workers 1")[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.system
def test_a_rerun_clears_what_a_killed_run_left_but_not_a_running_ones_folder(run, tmp_path):
    (tmp_path / "big.jsonl").write_text((json.dumps({"input_ids": [5] * 100}) + "\n") * 200_000)
    command = [sys.executable, "-m", "packing", "pack", "big.jsonl", "-o", "out", "--workers", "2"]
    command += ["--tokenizer", INSTRUCT]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as killed:
        while len(workers := killed.children()) < 2:
            assert killed.poll() is None
            time.sleep(0.02)
        killed.kill()
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        time.sleep(0.02)
    assert len(list(tmp_path.glob(".out-partial-*"))) == 1
    with _scratch_for(tmp_path / "out") as running:
        assert list(tmp_path.glob(".out-partial-*")) == [running]
        assert run(f"{PACK} -o out", [{"input_ids": [1, 2]}])[0] == 0
        assert list(tmp_path.glob(".out-partial-*")) == [running]


PAIRS = [
    {"prompt": f"{n} is " + "very " * 30 + "nice.\n", "chosen": "Yes.", "rejected": "No, not at all."} for n in range(8)
]


def test_stats_shows_both_sides_and_the_gain_from_sharing(run):
    result = json.loads(run("stats data.jsonl --capacity 64 --json", PAIRS)[1])
    chosen, rejected = result["sides"]["chosen"], result["sides"]["rejected"]
    assert chosen["examples"] == rejected["examples"] == 8 and chosen["tokens"] < rejected["tokens"]
    assert (result["capacities"][0]["rows"], result["sharing"][0]["rows"]) == (16, 8)
    out = run("stats data.jsonl")[1]
    assert "rejected: 8 examples" in out and "Pack with --share-prefixes" in out
    assert "next to nothing" in run("stats data.jsonl", [{"input_ids": [n] * 9} for n in range(9)])[1]


def test_pack_takes_rejected_answers_only_when_asked_and_shares_their_prompts(run, tokenizer):
    code, _, err = run(f"{PACK} -o chosen", PAIRS)
    assert code == 0 and "left out: 8 examples" in err
    assert "No" not in tokenizer.decode(datasets.load_from_disk("chosen")[0]["input_ids"])
    code, out, _ = run(f"{PACK} -o both --answers both --share-prefixes --capacity 64")
    assert code == 0 and "8 rows of 64 distinct tokens" in out
    assert [sorted(row["chosen"]) for row in datasets.load_from_disk("both")] == [[False, True]] * 8


def test_the_format_the_template_and_per_turn_are_flags(run, tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho", "reasoning_content": "Hm"}]
    (tmp_path / "last.jinja").write_text(
        "{% for m in messages %}{{ m.reasoning_content if loop.last and think }}{{ m.content }}<|im_end|>{% endfor %}"
    )
    line = 'stats data.jsonl --json --chat-template last.jinja --chat-template-kwargs {"think":true}'
    _, out, err = run(line + " --no-per-turn", [{"messages": turns * 3}])
    assert json.loads(out)["examples"] == 1 and "--per-turn" in err
    _, out, err = run(line)
    assert json.loads(out)["examples"] == 3 and "warning" not in err
    assert "1 example: text, one example per line" in run("stats data.jsonl --format text")[2]
