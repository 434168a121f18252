"""Write it: the rules' language, the exercises, and the code that they give back."""

import html
import re

import numpy as np
import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention

import packing
from demos.rules import export
from demos.rules.exercises import EXERCISES, INDICES, another_case
from demos.rules.language import parse
from demos.ui.formulas import typeset
from packing import PackingError
from packing.models.random_models import tiny_model
from tests.demos.support import NASTY, shown, words
from tests.support import error

CASE = another_case(EXERCISES["prefix"])
NUMBERS = st.deferred(
    lambda: (
        st.sampled_from(["q", "k", "prefix", "0", "3", "example[q]", "cu_seqlens[example[k]]", "token[k - 1]"])
        | st.builds(
            "({} {} {})".format, NUMBERS | CONDITIONS, st.sampled_from(["+", "-", "*", "//", "%"]), NUMBERS | CONDITIONS
        )
        | st.builds("({} if {} else {})".format, NUMBERS, NUMBERS | CONDITIONS, NUMBERS | CONDITIONS)
        | st.builds("(-{})".format, NUMBERS | CONDITIONS)
    )
)
CONDITIONS = st.deferred(
    lambda: (
        st.builds("({} {} {})".format, NUMBERS, st.sampled_from(["<", ">=", "==", "!=", "<= q <"]), NUMBERS)
        | st.sampled_from(["True", "False"])
        | st.builds("({} {} {})".format, CONDITIONS, st.sampled_from(["and", "or", "&", "|"]), CONDITIONS)
        | st.builds("(not {})".format, NUMBERS | CONDITIONS)
    )
)


def solution(name, **changes):
    return {"exercise": name, **dict(zip(INDICES, EXERCISES[name].solution, strict=True)), **changes}


def code_of(panel):
    names = {}
    for block in re.findall(r"<pre[^>]*>(.*?)</pre>", panel["html"], re.DOTALL):
        exec(html.unescape(re.sub("<[^>]*>", "", block)), names)
    return names


@given(NUMBERS | CONDITIONS)
def test_a_rule_means_what_it_means_in_python_and_so_does_its_export(text):
    try:
        rule = parse(text, ["q", "k"]).as_condition()
        mask = CASE.result_of("may_read", rule)
    except PackingError:  # too long, or it divides by 0
        reject()
    lists, size = {name: np.asarray(value).tolist() for name, value in CASE.given.items()}, len(mask)
    in_python = compile(text, "rule", "eval")
    assert mask.tolist() == [
        [bool(eval(in_python, lists | {"q": q, "k": k})) for k in range(size)] for q in range(size)
    ]
    exec(
        export.collator({"may_read": rule, "position": parse("0", []), "label": parse("token[i]", ["i"])}, CASE.given),
        names := {},
    )
    features = [{"input_ids": CASE.right.tokens[own]} for own in CASE.stored.slices]
    batch = names["collate"](features)
    assert (batch["attention_mask"][0, 0].numpy() == 0).tolist() == mask.tolist() and batch["position_ids"].shape == (
        1,
        size,
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("__import__('os')", "not allowed"),
        ("q.real", "not allowed"),
        ("9 ** 9 ** 9", "not allowed"),
        ("1 << 999999", "not allowed"),
        ("[q for q in token]", "not allowed"),
        ("(lambda: 1)()", "not allowed"),
        ("'a' * 9", "not allowed"),
        ("token[0:2]", "not allowed"),
        ("q / 2", "not allowed"),
        ("(" * 99 + "q" + ")" * 98, "not a whole expression"),
        ("q = k", "== to compare"),
        ("k <= q && q > 0", "as words"),
        ("k <= q & example[q] == example[k]", "Add brackets"),
        ("q" + " + q" * 60, "at most 200 characters"),
        ("q < 10000000", "at most 1,000,000"),
        ("i < 2", "no “i”"),
        ("example == 1", "is a list"),
        ("cu_seqlens[q] > 0", "only the places 0 to 1"),
        ("q % k", "can be 0"),
        ("\0", "not a whole expression"),
        (" ", "empty"),
        (NASTY, "not a whole expression"),
    ],
)
def test_what_is_no_rule_is_explained_and_never_run(text, said):
    panel = shown("rules", may_read=text)
    assert said in html.unescape(words(panel)) and "def collate" not in words(panel) and "<script" not in panel["html"]


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({"may_read": "True"}, "q = 0 reads k = 1, which comes later"),
        ({"may_read": "k <= q"}, "q = 6 reads k = 0, but they are in examples 1 and 0"),
        ({"may_read": "k < q"}, "q = 0 cannot read k = 0, which is itself"),
        ({"position": "i"}, "At i = 6 the position is 6"),
        ({"position": "i % 6"}, "Right on this row, but not on one with cu_seqlens = [0, 2, 11, 12, 16]"),
        ({"label": "token[i]"}, "At i = 6 the label"),
    ],
)
def test_a_wrong_rule_gets_a_hint_on_its_first_wrong_cell(changes, hint):
    panel = shown("rules", **solution("block", **changes))
    assert hint in words(panel) and panel["facts"]["solved"] == "no"


def test_signs_that_were_copied_from_a_formula_are_read():
    typed = {
        "may_read": " k ≤ q and example[q] == example[k] ",
        "label": "−100 if i == cu_seqlens[example[i]] else token[i]",
    }
    assert shown("rules", **solution("block", **typed))["facts"]["solved"] == "yes"


@pytest.mark.xdist_group("views")
@pytest.mark.parametrize("name", EXERCISES)
def test_the_model_finds_each_solution_exact_and_the_one_before_it_not(name):
    assert shown("rules", **solution(name))["facts"]["solved"] == "yes"
    assert shown("verdict", **solution(name))["facts"]["verdict"] == "exact"
    before = list(EXERCISES)[list(EXERCISES).index(name) - 1]
    earlier = {"exercise": name} if name == "causal" else solution(before, exercise=name)
    assert shown("verdict", **earlier)["facts"]["verdict"] == ("differs" if name in ("window", "prefix") else "leaks")


@pytest.mark.parametrize(("changes", "verdict"), [({}, "exact"), ({"may_read": "k <= q"}, "leaks")])
def test_the_detector_judges_the_exported_collator(changes, verdict):
    collate = code_of(shown("rules", **solution("block", **changes)))["collate"]
    assert packing.check(tiny_model("gpt2"), collate, max_length=64).verdict == verdict


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", EXERCISES)
def test_the_exported_mask_mod_runs_in_flex_attention(name):
    case = another_case(EXERCISES[name])
    constants = {key: case.given[key] for key in ("window", "prefix") if key in EXERCISES[name].solution[0]}
    token, offsets = torch.tensor(case.right.tokens), torch.tensor(case.stored.offsets)
    block_mask = code_of(shown("rules", **solution(name)))["block_mask"](token, offsets, **constants)
    q, k, v = torch.randn(3, 1, 2, len(token), 8)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.tensor(case.right.mask))
    assert error(flex_attention(q, k, v, block_mask=block_mask), wanted) < 1e-5


def test_a_formula_takes_numbers_and_no_text():
    assert "2,048" in typeset("$n", n=np.int64(2048))
    with pytest.raises(TypeError, match="only numbers"):
        typeset("$n", n=NASTY)
    maths = "".join(re.findall("<math.*?</math>", shown("pack", text=f"{NASTY}\n\\frac $x", capacity=256)["html"]))
    assert maths.count("<math") >= 14 and "hacked" not in maths
