import json
from pathlib import Path

import packing
from packing.detector.findings import CAUSES
from packing.detector.report import as_html, as_json
from packing.recipes import RECIPES
from tests.packing.detector.support import check, llama, naive

STORED = json.loads((Path(__file__).parent / "stored/survey_v1.json").read_text())  # written by the first release
RELEASED_CODES = """no_boundaries mask_2d cache segment_ids_as_mask mask_not_additive mask_open recurrent_state
positions_ignored boundaries_dropped flash_rows leak future_tokens positions_not_reset window_lost
length_dependent_rope row_index logits_differ offsets boundary_target prompt_mask_lost eos_masked targets_lost
extra_targets double_shift no_shift tokens_lost example_split no_targets loss_weighting accumulation uneven_ranks
cannot_run blind"""


def fields(value, path=""):
    """Each field at every depth, with the kind of its value."""
    yield path, type(value).__name__
    if isinstance(value, dict):
        for name, item in value.items():
            yield from fields(item, f"{path}.{name}")
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")


def test_a_report_keeps_every_field_of_a_stored_version_1_report():
    features = [{"input_ids": list(range(20, 30))}, {"input_ids": list(range(40, 47))}]
    reports = packing.survey(llama(num_hidden_layers=4), recipes=["naive", "isolate"], features=features, max_length=64)
    now = json.loads(as_json(reports))
    assert not set(fields(STORED)) - set(fields(now))
    for name, stored in STORED["reports"].items():
        assert all(now["reports"][name][key] == stored[key] for key in ("format", "version", "verdict", "fix"))
        assert [found.code for found in reports[name].findings] == [found["code"] for found in stored["findings"]]
    assert set(RELEASED_CODES.split()) <= set(CAUSES)


def test_a_report_survives_json_and_its_html_is_inert():
    model = llama()
    model.name_or_path = "<script>alert(1)</script>"
    report = check(model, naive)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()
    page = as_html({"": report})
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page


def test_the_html_report_calls_recipes_what_the_app_calls_them():
    names = ["naive", "positions_no_cache"]
    page = as_html(packing.survey(llama(), recipes=names, max_length=64))
    assert all(f"<h2>{RECIPES[name].title}</h2>" in page for name in names)
    assert "positions_no_cache" not in page
