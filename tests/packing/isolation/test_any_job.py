"""Whatever a job does, its result is right, refused or warned of."""

import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from tests.packing.isolation.jobs import Job, outcome

ROOT = Path(__file__).parents[3]
PACKED = dict(zip(range(0, 600, 60), [32, 28, 32, 30, 32, 29, 35, 22, 24, 28], strict=True))  # jobs of each 60
FINE = ("right", "refused", "warned")


@pytest.mark.xdist_group("jobs")
@pytest.mark.sample("0")
@pytest.mark.parametrize("first_seed", PACKED)
def test_random_jobs(first_seed):
    outcomes = {job: outcome(job) for job in map(Job.drawn, range(first_seed, first_seed + 60))}
    assert {job: result for job, result in outcomes.items() if result not in FINE} == {}
    assert Counter(outcomes.values())["right"] >= PACKED[first_seed]  # running everything unpacked would be "fine" too


@pytest.mark.slow
def test_the_same_jobs_find_faults_in_an_earlier_release(tmp_path):
    archive = subprocess.run(["git", "archive", "-o", tmp_path / "old.tar", "7cff2c5", "packing"], cwd=ROOT)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(tmp_path / "old.tar") as old:
        old.extractall(tmp_path, filter="data")
    jobs = Path(__file__).with_name("jobs.py").read_text()
    (tmp_path / "jobs.py").write_text(jobs.replace("random_models", "tiny").replace("ran unpacked", "ran as it came"))
    code = f"from jobs import *; print(sum(outcome(Job.drawn(seed)) not in {FINE} for seed in range(60)))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert int(done.stdout.split()[-1]) >= 10
