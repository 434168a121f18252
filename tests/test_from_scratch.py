"""examples/from_scratch.py, held equal to the library."""

import ast
import runpy
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import packing
from examples import from_scratch
from packing.core.segments import Segments
from packing.models.random_models import tiny_model
from tests.support import error, make_features

FILE = Path(from_scratch.__file__)
LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=30)


def test_it_is_short_and_needs_only_torch():
    source = FILE.read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    packages = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports}
    assert len(source.splitlines()) <= 200 and packages - sys.stdlib_module_names == {"torch", "flash_attn"}


def test_it_prints_the_naive_failure_and_the_correct_passes(capsys):
    runpy.run_path(str(FILE), run_name="__main__")
    verdicts = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert verdicts == [["FAIL", "naive"], ["PASS", "mask"], ["PASS", "cu_seqlens"]]


@given(LENGTHS)
def test_its_rows_and_its_batch_are_the_librarys(lengths):
    rows, plan = from_scratch.best_fit(lengths, 40), packing.plan_rows(lengths, 40, "bfd")
    assert sorted(sum(lengths[i] for i in row) for row in rows) == sorted(sum(lengths[i] for i in row) for row in plan)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert from_scratch.waste(lengths, len(rows), 40) == pytest.approx(1 - plan.efficiency)
    examples = [torch.arange(length) + 7 for length in lengths]
    own, wanted = from_scratch.collate(examples), packing.collate([{"input_ids": ids} for ids in examples])
    assert all(torch.equal(own[name], wanted[name][0]) for name in ("input_ids", "position_ids", "labels"))
    assert (
        torch.equal(own["cu_seqlens"], wanted["cu_seq_lens_q"])
        and (own["mask"].numpy() == Segments(lengths).mask()).all()
    )


def test_its_batch_and_its_loss_are_right_on_a_transformers_model():
    model, features = tiny_model("gpt2"), [{"input_ids": each["input_ids"]} for each in make_features([5, 9, 3])]
    batch = from_scratch.collate([torch.tensor(each["input_ids"]) for each in features])
    inputs = {name: batch[name][None] for name in ("input_ids", "position_ids")}
    logits = model(**inputs, attention_mask=batch["mask"][None, None]).logits[0]
    wanted = packing.isolate(tiny_model("gpt2"))(**packing.collate(features))
    assert (
        error(logits, wanted.logits[0]) < 1e-5
        and error(from_scratch.summed_loss(logits, batch["labels"]) / 14, wanted.loss) < 1e-5
    )


@pytest.mark.parametrize("broken", ["positions", "labels", "block_diagonal_mask"])
def test_its_test_fails_when_one_rule_is_wrong(monkeypatch, broken):
    right_positions = from_scratch.positions
    wrong = {
        "positions": lambda lengths: 2 * right_positions(lengths),
        "labels": lambda tokens, lengths: tokens,
        "block_diagonal_mask": lambda lengths: from_scratch.causal_mask(int(lengths.sum())),
    }
    torch.manual_seed(0)
    model, rows = from_scratch.TinyModel(), [[torch.randint(100, (size,)) for size in (4, 7, 3)]]
    assert max(from_scratch.errors(model, rows, "mask")) < 1e-5
    monkeypatch.setattr(from_scratch, broken, wrong[broken])
    assert from_scratch.errors(model, rows, "mask")[-1] > 0.05


def test_it_calls_flash_attn_as_that_wants_to_be_called(monkeypatch):
    def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal=False):
        assert q.dtype == torch.float16 and cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q[-1] == len(q)
        assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
        pieces = ([each[a:b].transpose(0, 1).float() for each in (q, k, v)] for a, b in pairwise(cu_seqlens_q.tolist()))
        outputs = [torch.nn.functional.scaled_dot_product_attention(*piece, is_causal=causal) for piece in pieces]
        return torch.cat(outputs, 1).transpose(0, 1).half()

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))
    monkeypatch.setattr(from_scratch, "USE_FLASH", True)
    torch.manual_seed(0)
    rows = [[torch.randint(100, (size,)) for size in (4, 7, 3)]]
    assert 1e-6 < max(from_scratch.errors(from_scratch.TinyModel(), rows, "cu_seqlens")) < 1e-2
