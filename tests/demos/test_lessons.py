"""What can be checked of the lessons without a browser."""

import re

import pytest

from demos.lessons.course import all_steps, course, glossary, released_positions, summary_text
from demos.lessons.prose import facts_in, prose, terms_in
from tests.demos.support import assert_holds, settings_of, shown

STEPS = all_steps()


@pytest.mark.parametrize("step", [step for step in STEPS if step.code], ids=lambda step: step.id)
def test_a_steps_code_prints_what_its_card_shows(step, capsys):
    exec(step.code, {})
    assert capsys.readouterr().out.strip() == step.prints.strip() != ""


def test_each_lesson_quotes_the_file_until_the_last_two_turn_to_the_library():
    for lesson in course()[:-2]:
        quoted = "".join(step.quoted_code for step in lesson.steps)
        assert quoted.startswith("def ") and "packing" not in quoted + "".join(step.code for step in lesson.steps)


def test_ids_are_unique_and_all_that_are_named_exist():
    ids = [step.id for step in STEPS]
    named = [
        *(each for lesson in released_positions() for each in lesson),
        *(q["step"] for q in summary_text()["questions"]),
    ]
    assert len(set(ids)) == len(ids) and set(named) <= set(ids)
    assert list(map(len, released_positions())) == [4, 4, 4, 5, 4, 4, 6, 7, 7]


def test_the_quick_path_can_be_read_in_ten_minutes():
    """At 200 words a minute, with 15 seconds for each picture and two minutes to write the rules."""
    quick = [step for step in STEPS if step.quick]
    words = sum(len(f"{step.text} {step.question} {step.reveal}".split()) for step in quick)
    assert 5 < words / 200 + len(quick) / 4 + 2 <= 10.5


def test_markdown_keeps_facts_and_the_braces_of_a_formula_apart():
    text = r"{rows} <b>rows</b> of $\frac{a}{b}$, and `{code}`"
    assert facts_in(text) == {"rows"} and "<mfrac>" in prose(text) and "&lt;b&gt;" in prose(text)


@pytest.mark.slow
def test_the_summarys_code_runs():
    names = {}
    exec(summary_text()["code"], names)
    assert names["model"].lm_head.weight.grad.any()


def test_each_term_is_explained_where_the_course_first_uses_it():
    explained = set()
    for step in STEPS:
        text = " ".join([step.text, step.question, *(choice["text"] for choice in step.choices), step.reveal])
        text = re.sub(r"\{\w+\}|\$[^$]+\$", "", text)
        explained |= set(terms_in(" , ".join(re.findall(r"\*\*([^*]+)\*\*", text))))
        assert set(terms_in(text)) <= explained, step.title
    assert explained == glossary().keys()


def test_each_wrong_choice_has_a_reason():
    for step in (step for step in STEPS if step.question):
        right = step.holds[step.answer] if isinstance(step.answer, str) else step.answer
        wrong = [choice for number, choice in enumerate(step.choices, 1) if choice.get("when", number) != right]
        assert len(wrong) == len(step.choices) - 1 and all(choice["why"] for choice in wrong), step.title


def test_each_number_that_a_card_quotes_has_a_holds():
    """But for timings, which belong to the machine, and the detector's causes, which are words."""
    for step in STEPS:
        quoted = facts_in(f"{step.text}\n\n{step.reveal}") - {"autopack_gain"}
        assert {name for name in quoted if not name.endswith(("_rate", "_cause"))} <= step.holds.keys(), step.title


@pytest.mark.parametrize(
    "step", [step for step in STEPS if step.section in ("pack", "stats", "head")], ids=lambda s: s.title
)
def test_what_a_step_says_of_rows_and_tokens_holds(step):
    """The steps that run a model are checked in the browser."""
    assert_holds(step, shown(step.section, **settings_of(step))["facts"])
