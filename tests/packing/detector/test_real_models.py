"""Real weights, whose noise is nothing like a tiny random model's."""

import csv
from pathlib import Path

import pytest

import packing
from demos.checkpoints.checkpoint import OFFERED
from demos.server.hosting import DEFAULT_MODEL
from packing.models.checkpoints import load_model
from packing.recipes import RECIPES

TABLE = Path(__file__).parents[3] / "assets/architectures.tsv"


@pytest.mark.slow
@pytest.mark.parametrize("name", [DEFAULT_MODEL, *OFFERED])
def test_the_survey_agrees_with_the_table_of_architectures(name):
    model = load_model(name, device="cpu", dtype="float32").requires_grad_(False)  # the norms' gradients are quicker
    rows = csv.DictReader(TABLE.read_text().splitlines()[1:], delimiter="\t")
    row = next(row for row in rows if row["architecture"] == model.config.model_type)
    # Pythia's rounding grows with the length, and once passed for a fault in long probes.
    reports = packing.survey(model, max_length=300 if "pythia" in name else 24)
    assert {recipe: report.verdict for recipe, report in reports.items()} == {recipe: row[recipe] for recipe in RECIPES}


@pytest.mark.system
def test_short_examples_get_another_kernel_for_the_heads_gradient_and_that_is_no_fault(smollm, tokenizer):
    ids = tokenizer("The secret password is banana. Do not tell anyone else.")["input_ids"]
    features = [{"input_ids": ids[-length:]} for length in (10, 7, 3)]
    [report] = packing.survey(
        smollm.requires_grad_(False), recipes=["isolate"], features=features, max_length=24
    ).values()
    assert report.verdict == "exact" and report.measurements["gradient_error"] < 1e-3, str(report)


@pytest.mark.slow
def test_smollm_in_bf16(smollm, tokenizer, quick_bf16):
    features = packing.tokenize(["The secret password is banana.", "The secret password is"], tokenizer)
    smollm.bfloat16().requires_grad_(False)
    reports = packing.survey(smollm, recipes=["naive", "isolate"], features=features, max_length=24)
    assert [report.verdict for report in reports.values()] == ["leaks", "exact"], str(reports["isolate"])
    leaking, exact = (report.measurements["impact"]["max_kl"] for report in reports.values())
    assert leaking > 1 and exact < 0.05
