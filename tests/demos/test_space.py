"""A rehearsal of a ZeroGPU Space: public mode, the real `spaces` package, and a stand-in for its scheduler."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

from packing.models.random_models import tiny_model
from tests.demos.space.scheduler import scheduling
from tests.harness.serving import ROOT, serving
from tests.harness.visitor import Visitor
from tests.test_docs import blocks

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("space")]
TEXT = "The secret password is banana. Do not tell anyone else.\nThe secret password is never written down."
LONG_ROW = {"text": "one two three " * 25 + "\n" + "four five " * 30, "capacity": 256, "model": "distilbert/distilgpt2"}
RELEASED = json.loads((Path(__file__).parent / "released_endpoints.json").read_text())


@pytest.fixture(scope="module")
def scheduler():
    with scheduling() as found:
        yield found


@pytest.fixture(scope="module")
def address(scheduler, tmp_path_factory):
    folder = tmp_path_factory.mktemp("space")
    (folder / "cgroup").write_text("1:devices:/space\n")
    space = {
        "SPACE_ID": "owner/packing-lab",
        "SYSTEM": "spaces",
        "SPACES_ZERO_GPU": "true",
        "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{scheduler.server_port}",
        "ZEROGPU_PROC_SELF_CGROUP_PATH": str(folder / "cgroup"),
        "ZEROGPU_OFFLOAD_DIR": str(folder / "offload"),
        "GRADIO_TEMP_DIR": str(folder / "uploads"),
    }
    command = [sys.executable, str(Path(__file__).parent / "space/start.py")]
    with serving(command, PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1", **space) as (found, _):
        yield found


@pytest.fixture
def client(address):
    return Client(address, verbose=False, analytics_enabled=False)


def uploaded(visitor, file):
    [path] = visitor.client.post("/gradio_api/upload", files={"files": (file.name, file.read_bytes())}).json()
    return {"name": file.name, "size": file.stat().st_size, "id": "/".join(Path(path).parts[-2:])}


def assert_keeps(released, found, place=""):
    """All that a released result held is still there. A float may move a little, and "..." stands for any value."""
    if isinstance(released, dict):
        for name, value in released.items():
            assert_keeps(value, found[name], f"{place}.{name}")
    elif isinstance(released, list):
        assert len(found) == len(released), place
        for old, new in zip(released, found, strict=True):
            assert_keeps(old, new, place)
    elif isinstance(released, float):
        assert found == pytest.approx(released, rel=0.01, abs=0.01), place
    else:
        assert released in (found, "..."), place


def test_the_endpoints_take_and_give_what_the_first_release_did(client):
    endpoints = client.view_api(return_format="dict")["named_endpoints"]
    assert endpoints.keys() == RELEASED.keys()
    for name, released in RELEASED.items():
        parameters = [[each["parameter_name"], each["parameter_default"]] for each in endpoints[name]["parameters"]]
        assert parameters == released["parameters"]
        assert_keeps(released["result"], client.predict(*released["arguments"], api_name=name), name)


def test_the_endpoints_raise_clear_errors(client):
    with pytest.raises(AppError, match="over the capacity of 12"):
        client.predict(TEXT, capacity=12, api_name="/pack")
    with pytest.raises(AppError, match="Tokenise for it"):
        client.predict('{"input_ids": [1, 999999]}', api_name="/leak")
    with pytest.raises(AppError, match="takes a public model"):
        client.predict("/etc", api_name="/check")


@pytest.mark.slow
def test_small_work_costs_no_quota_and_training_runs(address, scheduler):
    visitor = Visitor(address, {"x-ip-token": "thrifty"})
    assert visitor.panel("attention")["facts"]["source"] == "banana"
    assert visitor.panel("editor", flips="16.4")["facts"]["verdict"] == "leaks"
    assert visitor.panel("train")["facts"]["correct_accuracy"] == "100%"
    assert "thrifty" not in dict(scheduler.leases)


@pytest.mark.slow
def test_large_work_runs_in_a_lease_that_an_anonymous_visitor_can_get(address, scheduler, tmp_path):
    visitor = Visitor(address, {"x-ip-token": "anonymous"})
    tiny_model("llama").save_pretrained(tmp_path)
    uploads = [uploaded(visitor, file) for file in tmp_path.iterdir()]
    panels = [
        visitor.panel("leak", **LONG_ROW),
        visitor.panel("speed", effort="quick"),
        visitor.panel("detector", model_files=uploads, recipes=["positions_no_cache"]),
    ]
    assert all(panel["facts"] and "no GPU" not in panel["html"] for panel in panels)
    assert [token for token, _ in scheduler.leases].count("anonymous") == len(panels)
    assert (
        "Lower the capacity"
        in visitor.panel("speed", **LONG_ROW | {"capacity": 2048, "timed": "chosen", "raced": "rows"})["html"]
    )


def test_a_queued_visitor_stalls_nobody_and_without_quota_gets_the_cpu(address, scheduler):
    with ThreadPoolExecutor(1) as pool:
        queued = pool.submit(Visitor(address, {"x-ip-token": "queued"}).panel, "leak", **LONG_ROW)
        assert scheduler.has_queued.wait(120)
        assert Visitor(address).panel("leak")["facts"]["naive_word"] == "banana" and not queued.done()
        scheduler.may_go_on.set()
    assert queued.result()["facts"]["isolate_answer"] == "same" and "ran on the CPU" in queued.result()["html"]


def test_requests_are_bounded_files_stay_private_and_links_lead_to_the_hub(address):
    with httpx.Client(base_url=address) as client:
        assert client.post("/gradio_api/queue/join", content=b" " * (17 << 20)).status_code == 413
        remote = {"data": [{"path": f"{address}/config"}], "fn_index": 0}
        assert client.post("/gradio_api/queue/join", json=remote).status_code == 400
        assert client.get(f"/gradio_api/file={Path(__file__)}").status_code == 403
        assert client.post("/gradio_api/process_recording").status_code == 404
        assert "default-src 'self'" in client.get("/").headers["content-security-policy"]
        page_data = json.loads(client.get("/config").json()["components"][0]["props"]["value"])
        assert page_data["address"].endswith("/spaces/owner/packing-lab")


@pytest.mark.slow
def test_the_manuals_client_code(address, capsys):
    [code] = blocks(ROOT / "docs/deploying.md", "python")
    exec(code.replace("http://127.0.0.1:7860", address), {})
    assert "leaks" in capsys.readouterr().out
