import json
import subprocess
import sys

import pytest
import torch

from packing import PackingError
from packing.measure import machine_checks
from packing.measure.machine import Check, MachineReport, Setup, run_parts
from tests import stand_ins
from tests.demos.support import in_browser, shown, words
from tests.harness.serving import ROOT

CPU = torch.device("cpu")


def statuses(folder):
    parts = json.loads((folder / "report.json").read_text())["parts"]
    return {name: (part["status"], [check["status"] for check in part["checks"]]) for name, part in parts.items()}


@pytest.mark.system
def test_a_rehearsal(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    command = [sys.executable, "app.py", "gpu", "--device", "cpu", "-o", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "REHEARSAL" in done.stdout, done.stdout + done.stderr
    assert statuses(tmp_path) == {
        "kernels": ("passed", ["skipped"] * 8 + ["passed"] * 2 + ["skipped"] * 4),
        "step": ("passed", ["passed"] * 4),
        "trainer": ("passed", ["passed"] * 2),
        "views": ("passed", ["passed"] * 5),
    }
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["machine"]["rehearsal"] and report["parts"]["step"]["checks"][-1]["figures"]["top_on_host"]
    assert all(check["figures"]["devices"] == ["cpu"] for check in report["parts"]["views"]["checks"][:4])
    opened = shown("timings", timings=in_browser("report.json", json.dumps(report)))
    assert "13 of the checks passed and 0 failed" in words(opened) and "REHEARSAL" in words(opened)


@pytest.mark.system
def test_a_part_that_fails_or_crashes_keeps_its_results_and_stops_no_other(tmp_path):
    parts = {"first": "tests.demos.faulty_parts:checks", "second": "no.such.module:checks", "third": "unused"}
    report = run_parts(parts, ["first", "second"], tmp_path, Setup(CPU, "", "none"))
    assert report.has_failed and "ended with code 9" in str(report) and "there is no such kernel" in str(report)
    assert statuses(tmp_path) == {
        "first": ("failed", ["passed", "failed", "failed", "skipped", "failed"]),
        "second": ("failed", ["failed"]),
        "third": ("not run", []),
    }


def test_a_report_keeps_a_cut_off_part_and_earlier_ones_and_never_passes_what_was_skipped(tmp_path):
    first = MachineReport(tmp_path, {"device": "one"}, ["a", "b"])
    first.start("a")
    first.add("a", Check("x", "passed", ""))
    second = MachineReport(tmp_path, {"device": "one"}, ["a", "b"])
    second.start("b")
    second.add("b", Check("y", "skipped", "why"))
    second.finish("b", 1)
    assert statuses(tmp_path) == {"a": ("unfinished", ["passed"]), "b": ("skipped", ["skipped"])}
    MachineReport(tmp_path, {"device": "another"}, ["a", "b"]).start("b")
    assert statuses(tmp_path)["a"] == ("not run", []) and (tmp_path / "report.earlier.json").exists()


@pytest.mark.parametrize("window_error", [0, 1])
def test_the_kernel_check_passes_a_right_kernel_and_fails_one_whose_window_is_off_by_one(monkeypatch, window_error):
    def kernel(*args, window_size_left, **options):
        left = window_size_left + window_error * (window_size_left > 0)
        return stand_ins.torch_flash(*args, window_size_left=left, **options)

    stand_ins.pretend_gpu(monkeypatch, (9, 0), "torch_varlen")
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    if window_error:
        with pytest.raises(PackingError, match="differs from that of plain attention"):
            machine_checks.check_kernel("torch_varlen", torch.bfloat16, CPU)
        monkeypatch.setattr(machine_checks.choose, "fault_of", lambda *_: None)  # the check has a measure of its own
    passed, _, _ = machine_checks.check_kernel("torch_varlen", torch.bfloat16, CPU)
    assert passed == (window_error == 0)
