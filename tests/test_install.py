"""An install from a wheel and from a git URL, used from outside the checkout.

The new environment borrows this one's dependencies, which would take minutes to install again.
"""

import shutil
import site
import subprocess
import venv
from pathlib import Path

import httpx
import pytest

from tests.harness.serving import ROOT, serving


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.system
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_serves_the_app_and_runs_the_commands(tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    copy, binaries = tmp_path / "copy", tmp_path / "env/bin"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "node_modules")
    )
    venv.create(tmp_path / "env", with_pip=True)
    if source == "wheel":
        run(binaries / "pip", "wheel", "--no-deps", copy, cwd=tmp_path)
    else:
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m copy"):
            run("git", *arguments.split(), cwd=copy)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    before = set(packages.iterdir())
    run(binaries / "pip", "install", "--no-deps", next(tmp_path.glob("*.whl"), f"git+{copy.as_uri()}"), cwd=tmp_path)
    assert {path.name.partition("-")[0] for path in set(packages.iterdir()) - before} == {"packing", "packing_lab"}
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(copy)

    assert "4 examples" in run(
        binaries / "packing", "stats", packages / "packing_lab/assets/samples/chat.jsonl", cwd=tmp_path
    )
    with serving([str(binaries / "packing-lab")], tmp_path) as (address, _), httpx.Client(base_url=address) as client:
        page = client.get("/", timeout=60).text
        assert all(words in page for words in ("The wrong gradient", "qwen3_next", "--example-0", "padded rows into"))
        scripts = ["plotly.js", *(f"scripts/{path.name}" for path in Path(ROOT, "assets/scripts").iterdir())]
        assert all(client.get(f"/lab/{name}", timeout=60).status_code == 200 for name in scripts)
