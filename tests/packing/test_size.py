"""How much of the library a reader must open to follow a step or a check."""

import sys
from pathlib import Path

import pytest

import packing
from packing.models.random_models import tiny_model
from tests.support import make_family, padded

ROOT = Path(packing.__file__).parent


def files_called_by(function):
    """In its third run, when all that is done only once has been done."""
    function(), function()
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
    return {Path(file).relative_to(ROOT).as_posix() for file in files if Path(file).is_relative_to(ROOT)}


@pytest.mark.parametrize("size", [1, 2])
def test_a_step_goes_through_at_most_20_files(size):
    model, family, step = tiny_model("llama", num_hidden_layers=1).train(), make_family(3), packing.step
    batches = [padded(family[start : start + size]) for start in range(0, len(family), size)]

    def run():
        with step(model, batches):
            for batch in batches:
                model(**batch).loss.backward()

    files = files_called_by(run)
    assert "steps/passes.py" in files and len(files) <= 20, sorted(files)


def test_a_check_of_an_isolated_model_goes_through_at_most_35_files():
    model, check = packing.isolate(tiny_model("llama", num_hidden_layers=1)), packing.check
    files = files_called_by(lambda: check(model, max_length=32))
    assert "isolation/forward.py" in files and len(files) <= 35, sorted(files)
