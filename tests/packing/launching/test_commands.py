"""`packing check -- COMMAND` and `packing run -- COMMAND`, on a script that knows nothing of them."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest
import torch

from packing.cli import main

JOB = Path(__file__).with_name("job.py")
PACKING = [sys.executable, "-m", "packing"]
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Of another environment, which has our torch and transformers, but neither this library nor its app."""
    folder = tmp_path_factory.mktemp("theirs")
    venv.create(folder, symlinks=True)
    [theirs] = folder.glob("lib/*/site-packages")
    left_out = ("packing", "__editable__", "gradio", "plotly", "datasets", "pyarrow", "highspy", "peft", "deepspeed")
    left_out += ("openpyxl",)
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(left_out):
            (theirs / path.name).symlink_to(path)
    python = str(folder / "bin/python")
    assert subprocess.run([python, "-c", "import packing"], cwd=folder, capture_output=True).returncode
    return python


def nothing_is_left(folder):
    pids = [int(path.read_text()) for path in folder.glob("pid-*")]
    return pids and not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids)


@pytest.fixture
def check(python, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(style, launcher=()):
        code = main(["check", "--json", "--max-length", "128", "--", python, *launcher, str(JOB), str(tmp_path), style])
        assert nothing_is_left(tmp_path) and not [*tmp_path.rglob("*.pt"), *tmp_path.rglob("*.safetensors")]
        report = json.loads(capfd.readouterr().out)
        return code, [found["code"] for found in report["findings"]], report

    return run


@pytest.mark.sample("trainer,joined", "loop,outside,slots", "fails")
@pytest.mark.parametrize(
    ("style", "code", "found", "words"),
    [
        pytest.param(style, *rest, id=style)
        for style, *rest in [
            ("trainer", 0, [], ""),
            ("trainer,joined", 1, ["no_boundaries"], ""),
            ("loop", 0, [], ""),
            ("loop,joined", 1, ["no_boundaries"], ""),
            ("loop,outside", 0, [], ""),
            ("loop,outside,slots", 1, ["loss_weighting"], "more than its targets"),
            ("fails", 2, ["cannot_run"], "FileNotFoundError: no such data file"),
            ("idle", 2, ["cannot_run"], "ended without training a model"),
        ]
    ],
)
def test_check_judges_a_job_and_stops_it(check, style, code, found, words):
    *outcome, report = check(style)
    assert outcome == [code, found] and words in json.dumps(report), report


@pytest.mark.sample("loop,fsdp")
@pytest.mark.parametrize("style", ["trainer", "trainer,joined", "loop,fsdp", "loop,fsdp,joined"])
def test_check_on_two_ranks(check, style):
    code, _, report = check(style, TWO_RANKS)
    assert code == ("joined" in style) and "2 ranks" in report["notes"][-1], report


@pytest.mark.sample("trainer-1")
@pytest.mark.parametrize(("style", "ranks"), [("trainer", 1), ("loop", 1), ("trainer", 2)])
def test_run_keeps_the_weights_and_passes_on_the_output_and_the_exit_code(python, tmp_path, style, ranks):
    weights = []
    for prefix in ([], [*PACKING, "run", "--"]):
        command = [python, *(TWO_RANKS if ranks == 2 else []), JOB, tmp_path, f"{style},exits" if ranks == 1 else style]
        done = subprocess.run([*prefix, *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == (7 if ranks == 1 else 0) and "the job has ended" in done.stdout, done.stderr
        weights.append(torch.cat([each.flatten() for each in torch.load(tmp_path / "weights-0.pt").values()]))
    assert (weights[0] - weights[1]).abs().max() < 1e-5 and not torch.equal(*weights)
    assert style == "loop" or "packing: computed" in done.stdout
    assert nothing_is_left(tmp_path)


def test_run_passes_on_a_signal(tmp_path):
    script = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
    with subprocess.Popen([*PACKING, "run", "--", sys.executable, "-c", script], stdout=subprocess.PIPE) as ours:
        ours.stdout.readline()
        ours.send_signal(signal.SIGTERM)
    assert ours.returncode == 9


@pytest.mark.parametrize("command", ["check", "run"])
def test_a_version_that_is_too_old_is_refused_and_the_jobs_own_start_up_still_runs(
    tmp_path, monkeypatch, capfd, command
):
    (tmp_path / "transformers.py").write_text("__version__ = '4.45.2'")
    (tmp_path / "sitecustomize.py").write_text("print('their start-up', flush=True)")
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path))
    assert main([command, "--", sys.executable, "-c", "import transformers; print('trained')"]) == 2
    said = "".join(capfd.readouterr())
    assert "transformers 4.45.2, and this needs 5.6" in said and "their start-up" in said and "trained" not in said


def test_mistakes_on_the_command_line(capfd):
    mistakes = {"check": "Name a checkpoint", "run": "after --", "run -- no-such-program x": "cannot be started"}
    for line, words in (mistakes | {"check --recipe naive -- python x.py": "--recipe does not apply"}).items():
        assert main(line.split()) == 2 and words in capfd.readouterr().err
