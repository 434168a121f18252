"""What a notebook shows."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import packing
from packing.models.random_models import tiny_model
from packing.recipes import RECIPES
from tests.support import make_features, padded

FEATURES = [{"input_ids": [5, 6]}, {"input_ids": [7, 8]}]


def masks(capsys):
    return [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]


def test_show_draws_the_mask_of_the_boundaries_or_the_batchs_own(capsys):
    packing.show(packing.collate(FEATURES))
    assert masks(capsys) == ["#...", "##..", "..#.", "..##"]
    packing.show(RECIPES["mask_only"].collate(FEATURES))
    assert masks(capsys) == ["#...", "##..", "..#.", "..##"]
    packing.show(packing.collate(FEATURES) | {"attention_mask": torch.ones(1, 1, 4, 4).tril().bool()})
    assert masks(capsys) == ["#...", "##..", "!!#.", "!!##"]
    packing.show(padded(make_features([2, 1]), "left"))
    assert masks(capsys) == ["#.", "##", "..", ".#"]
    mask = torch.tensor([[[1, 0], [1, 1]], [[0, 0], [0, 1]]]).bool()[:, None]
    packing.show(padded(make_features([2, 1]), "left") | {"attention_mask": mask})
    assert masks(capsys) == ["#.", "##", "..", ".#"]
    with pytest.raises(packing.PackingError, match=r"packing\.collate"):
        packing.show(FEATURES)


def test_in_a_notebook_it_is_a_picture_of_bounded_size_in_which_text_stays_text(monkeypatch):
    shown = []
    display = SimpleNamespace(display_html=lambda html, raw: shown.append(html))
    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1), display=display)
    )
    packing.show(packing.collate(make_features([900] * 30)), SimpleNamespace(decode=lambda _: "<img src=x> $1$"))
    [picture] = shown
    assert "<svg" in picture and "<img" not in picture and "$1$" not in picture and len(picture) < 400_000


def test_a_report_a_survey_and_an_explanation_are_pictures_and_tables():
    model = tiny_model("llama")
    reports = packing.survey(model, recipes=["naive", "isolate"], max_length=32)
    assert reports._repr_html_().count("<tr>") == 2 and reports["naive"]._repr_html_().count("<svg") == 2
    packing.autopack(model)(**padded(make_features([3, 9])))
    assert all(f">{tokens}</td>" in packing.explain(model)._repr_html_() for tokens in (18, 12))


def test_a_plan_draws_its_first_rows_without_torch_gradio_or_plotly():
    script = """import packing, sys
html = packing.plan_rows([6, 4] * 50, 10)._repr_html_()
assert html.count("60.000%") == 16 and "34 more rows" in html
assert not {"torch", "gradio", "plotly"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
