"""examples/puzzles.ipynb, in a real kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.harness.serving import ROOT

pytestmark = pytest.mark.system


def notebook():
    return nbformat.read(ROOT / "examples/puzzles.ipynb", 4)


def tagged(book, tag):
    return [cell for cell in book.cells if tag in cell.metadata.get("tags", [])]


def solve(book):
    for puzzle in tagged(book, "puzzle"):
        solution = re.search(r"```python\n(.*)```", book.cells[book.cells.index(puzzle) + 1].source, re.DOTALL)[1]
        puzzle.source = solution + puzzle.source.splitlines()[-1]


def test_it_runs_with_its_solutions_and_the_library_draws_in_it():
    book = notebook()
    pictures = [cell.outputs[0].data["image/svg+xml"] for cell in tagged(book, "picture")]
    solve(book)
    book.cells.append(
        nbformat.v4.new_code_cell("import packing; packing.show(collate(EXAMPLES)); packing.plan_rows([2], 4)")
    )
    NotebookClient(book, resources={"metadata": {"path": ROOT}}).execute()
    assert [cell.outputs[-1].text for cell in tagged(book, "puzzle")] == ["✓ Right.\n"] * 8
    assert [cell.outputs[0].data["image/svg+xml"] for cell in tagged(book, "picture")] == pictures
    shown, plan = (output.data["text/html"] for output in book.cells[-1].outputs if "data" in output)
    assert "3 examples in 9 slots" in shown and "50.000%" in plan


def test_unsolved_puzzles_fail_and_wrong_answers_are_told_what_is_wrong():
    book, solved = notebook(), notebook()
    solve(solved)
    mistakes = {
        "def positions(lengths): return torch.arange(lengths.sum())\ncheck(positions)": "first wrong at [3]: it has 3",
        "def offsets(lengths): return torch.tensor([0, 3, 5, 9])\ncheck(offsets)": "lengths [1, 6, 2, 3]",
        "def step(m, rows): sum(m(**collate(row)).loss for row in rows).backward()\ncheck(step)": "times as long",
    }
    book.cells += [*(nbformat.v4.new_code_cell(cell.source) for cell in tagged(solved, "puzzle"))]
    book.cells += map(nbformat.v4.new_code_cell, reversed(mistakes))
    NotebookClient(book, allow_errors=True).execute()
    assert [cell.outputs[-1].ename for cell in tagged(book, "puzzle")] == ["NotYet"] * 8
    assert all(said in cell.outputs[-1].evalue for said, cell in zip(mistakes.values(), book.cells[::-1], strict=False))
