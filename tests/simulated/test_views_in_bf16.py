"""Every view and lesson on a device that has bf16, with a stand-in for the variable-length kernel."""

import json

import pytest

from demos.checkpoints import holding, worker
from demos.lessons.course import course
from demos.views import SECTIONS, speed
from packing import PackingError
from packing.lab import model
from packing.models.random_models import tiny_model
from tests.demos.space.scheduler import DAILY_SECONDS
from tests.demos.support import assert_holds, settings_of, shown, words
from tests.stand_ins import pretend_gpu

pytestmark = pytest.mark.xdist_group("views")
DURATION_FACTOR = 1.5  # by which `spaces` multiplies what a job asks for


@pytest.fixture(autouse=True)
def gpu(sim, monkeypatch, quick_bf16):
    sim.has_bf16 = True
    monkeypatch.setattr(holding, "_held", {})
    monkeypatch.setitem(speed.SECONDS["accelerator"], "quick", 3)
    monkeypatch.setattr(model, "_LONGEST_SECONDS", float("inf"))  # the stand-in kernel is slow
    pretend_gpu(monkeypatch, (9, 0), "flash_attention_2")


@pytest.mark.slow
def test_every_lesson_holds_and_the_whole_course_fits_a_days_quota(monkeypatch):
    leases, run = [], worker.Job.run

    def recorded(job, *args, **options):
        leases.append(job._gpu_seconds(*args))
        return run(job, *args, **options)

    monkeypatch.setattr(worker.Job, "run", recorded)
    panels = {}  # as the browser keeps them
    for step in (step for lesson in course() for step in lesson.steps):
        inputs = {name: value for name, value in settings_of(step).items() if name in SECTIONS[step.section].reads}
        key = step.section, json.dumps(inputs, sort_keys=True)
        if key not in panels:
            panels[key] = shown(step.section, **inputs)
        assert not panels[key]["failed"], (step.title, words(panels[key]))
        assert_holds(step, panels[key]["facts"])
    assert 0 < DURATION_FACTOR * sum(leases) <= DAILY_SECONDS
    said = {section: words(panel) for (section, _), panel in panels.items()}
    assert "bfloat16" in said["speed"] and "flash_attention_2" in said["speed"] and "float32" in said["leak"]


@pytest.mark.slow
def test_the_detector_and_stats(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    panel = shown("detector", model=str(tmp_path), recipes=["isolate"])
    assert panel["facts"]["isolate_verdict"] == "exact" and "bfloat16" in words(panel)
    assert shown("stats")["facts"]["rows"] == "2"


@pytest.mark.slow
def test_a_model_too_large_for_fp32_is_compared_in_bf16_where_cannot_tell_is_never_same(monkeypatch):
    def load_model(source, device, dtype):
        if dtype == "float32":
            raise PackingError("It is too large.")
        return real_load_model(source, device=device, dtype=dtype)

    real_load_model = model.load_model
    monkeypatch.setattr(model, "load_model", load_model)
    panel = shown("leak", model="EleutherAI/pythia-70m")
    runs = panel["data"]["runs"]
    assert "bfloat16" in words(panel) and "flash_attention_2" in words(panel)
    assert max(runs["naive"]["gap"]) >= 8 and not runs["naive"]["matches_alone"]
    assert runs["naive"]["answer"] == "different" or not runs["naive"]["can_tell"]
    assert "no difference" not in words(panel).partition("Row 1")[0]
    block = "_".join(f"{query}.{key}" for query in range(13, 23) for key in range(13))
    assert shown("editor", model="EleutherAI/pythia-70m", flips=block)["facts"]["verdict"] in ("leaks", "inconclusive")
