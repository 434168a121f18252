"""The app on the simulated accelerator, with SmolLM2-135M in the browser. It must show what it shows on a CPU."""

import json
import runpy

import pytest
import torch
import transformers
from playwright.sync_api import expect

from demos.checkpoints import holding
from demos.launch import main
from demos.server.hosting import Hosting
from demos.state.samples import samples
from demos.views import speed
from packing.measure.machine import save_random_checkpoint
from packing.models.random_models import tiny_model
from tests.browser import test_lessons
from tests.browser.conftest import Server, browser, place, visit  # noqa: F401
from tests.browser.support import current, lead
from tests.demos.support import in_browser, problem, shown, unpacked, words
from tests.packing.steps.runs import weights

in_the_browser = pytest.mark.xdist_group("browser")
DEVICE = "Simulated accelerator"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    faults = tmp_path_factory.mktemp("device") / "faults"
    with Server(tmp_path_factory.mktemp("uploads"), SIM_FAULTS=str(faults)) as found:
        yield found
    assert not faults.exists(), faults.read_text()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    save_random_checkpoint(
        folder := str(tmp_path_factory.mktemp("checkpoint")), [each.text for each in samples().values()]
    )
    return folder


@pytest.fixture(autouse=True)
def quick_and_with_no_model_held(monkeypatch):
    monkeypatch.setitem(speed.SECONDS["accelerator"], "quick", 1)
    monkeypatch.setattr(holding, "_held", {})


@in_the_browser
def test_leak(visit):  # noqa: F811
    app = visit("?view=leak")
    expect(current(app, "leak").locator(".origin")).to_contain_text(f"{DEVICE} · float32 · sdpa attention")
    on_cpu, facts = shown("leak", Hosting(device="cpu"))["facts"], app.evaluate(test_lessons.FACTS, "leak")
    names = [name for name in on_cpu if not name.endswith("_gap")]  # a correct run's gap is rounding
    assert [facts[name] for name in names] == [on_cpu[name] for name in names] and facts["naive_word"] == "banana"


@in_the_browser
def test_speed(visit):  # noqa: F811
    app = visit("?view=speed&effort=quick&timed=small&raced=masks")
    app.click("#run-speed")
    expect(lead(app, "speed")).to_contain_text("Timed, ")
    expect(current(app, "speed").locator(".origin")).to_contain_text(f"{DEVICE} · float32")
    expect(app.locator("[data-figure=speed] tr:has(.leaks) th")).to_contain_text("Packed, naive")
    expect(app.locator("[data-figure=speed] tr:has(.exact)")).to_have_count(3)


@in_the_browser
def test_detector(visit):  # noqa: F811
    app = visit("?view=detector&checkpoint=tiny:gpt2&recipes=naive,isolate")
    app.click("#run-detector")
    expect(current(app, "detector").locator(".origin")).to_contain_text(f"device {DEVICE} · dtype float32 · kernel")
    facts = app.evaluate(test_lessons.FACTS, "detector")
    assert (facts["naive_verdict"], facts["isolate_verdict"]) == ("leaks", "exact")


@in_the_browser
def test_a_lesson_that_uses_the_model(visit):  # noqa: F811
    test_lessons.test_a_lesson_to_its_end(visit, 3)


@pytest.mark.parametrize("raced", ["job", "curve"])
def test_speed_for_a_job_and_for_ever_longer_rows(sim, either_kind, checkpoint, raced):
    sim.limit = sim.allocated + (128 << 20)
    given = {"text": samples()["questions"].text, "capacity": 256, "batch_size": 1, "accumulation": 4}
    data = shown("speed", Hosting(model=checkpoint), timed="chosen", effort="quick", raced=raced, **given)["data"]
    if raced == "job":
        assert all(arm["correct"] and arm["seconds"] and arm["peak_bytes"] for arm in data["arms"])
    else:
        assert all(len(line["points"]) > 1 and line["kernel"] for line in data["lines"])


def test_speed_grows_its_steps_until_the_device_is_busy_and_stops_short_of_its_memory(sim, checkpoint, monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: sim.done * 1e-4)  # a device that is never the limit
    tokens = []
    for megabytes in (64, 256):
        sim.limit = sim.allocated + (megabytes << 20)
        arms = shown("speed", Hosting(model=checkpoint), timed="chosen", effort="quick", raced="masks")["data"]["arms"]
        assert not any(arm["skipped"] for arm in arms)
        tokens.append(arms[-1]["tokens"] / arms[-1]["batches"])
    assert tokens[1] > 2 * tokens[0] and tokens[1] > 1024


@pytest.mark.parametrize("view", ["leak", "editor", "attention", "speed", "detector"])
def test_running_out_of_memory_is_a_message_with_a_way_on_and_the_next_run_works(sim, either_kind, checkpoint, view):
    hosting = Hosting(model=checkpoint)
    settings = {"timed": "chosen", "effort": "quick", "raced": "masks", "recipes": ["naive"]}
    holding.for_comparing(holding.named("", hosting)).model.model.norm.register_forward_hook(
        lambda *_: setattr(sim, "limit", 0)
    )
    panel = shown(view, hosting, **settings)
    assert "ran out of memory" in words(panel) and "data-set" in panel["html"]
    sim.limit = sim.allocated + (32 << 20)
    assert not shown(view, hosting, **settings)["failed"]


def test_a_model_that_does_not_fit_says_so(sim):
    sim.limit = sim.allocated + (100 << 20)
    assert "is too large" in problem("leak")


@pytest.mark.parametrize("has_bf16", [False, True])
@pytest.mark.parametrize("trainer", ["loop", "sft"])
def test_the_take_home_script_picks_the_device_and_a_native_dtype(
    sim, tmp_path, monkeypatch, fresh_accelerate, trainer, has_bf16
):
    def load(*_, **__):
        return tiny_model("llama", vocab_size=49152, num_hidden_layers=1)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)
    monkeypatch.setattr(transformers.training_args, "is_torch_bf16_gpu_available", lambda: True)  # as on a T4
    job = {"text": samples()["system"].text, "trainer": trainer, "batch_size": 1, "accumulation": 3}
    monkeypatch.chdir(unpacked(tmp_path, **job))
    sim.has_bf16 = has_bf16
    names = runpy.run_path("train.py")
    assert names["model"].device.type == "sim" and names["bf16"] == has_bf16
    assert trainer == "loop" or names["trainer"].args.bf16 == has_bf16

    if trainer == "loop" and not has_bf16:
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
        on_cpu, start = weights(runpy.run_path("train.py")["model"]), weights(load())
        assert on_cpu.is_cpu and (weights(names["model"]).cpu() - on_cpu).norm() < 0.01 * (on_cpu - start).norm()


def test_the_gpu_command_writes_a_report_that_speed_opens(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_MEMORY", str(200 << 20))
    with pytest.raises(SystemExit, match="0"):
        main(["gpu", "kernels", "step", "--model", checkpoint, "-o", str(tmp_path)])
    stored = (tmp_path / "report.json").read_bytes()
    assert json.loads(stored)["machine"]["rehearsal"] is False
    panel = shown("timings", timings=in_browser("report.json", stored))
    assert f"On {DEVICE}, 5 of the checks passed and 0 failed" in words(panel) and len(panel["figures"]) == 4
