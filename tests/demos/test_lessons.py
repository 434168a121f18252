"""What can be checked of the lessons without a browser."""

import re

import pytest

from demos.lessons.course import course, glossary, summary_text
from demos.lessons.prose import terms_in
from tests.demos.support import assert_holds, settings_of, shown

STEPS = [step for lesson in course() for step in lesson.steps]


@pytest.mark.sample("What padding costs", "Packing rows", "cu_seqlens", "Shared prefixes")
@pytest.mark.parametrize("lesson", course(), ids=lambda lesson: lesson.title)
def test_a_lessons_closing_code_prints_what_its_card_shows(lesson, capsys):
    step = lesson.steps[-1]
    exec(step.code, {})
    assert capsys.readouterr().out.strip() == step.prints.strip() != ""


@pytest.mark.slow
def test_the_summarys_code_runs():
    names = {}
    exec(summary_text()["code"], names)
    assert names["model"].lm_head.weight.grad.any()


def test_each_term_is_explained_where_the_course_first_uses_it():
    explained = set()
    for step in STEPS:
        text = " ".join([step.text, step.question, *(choice["text"] for choice in step.choices), step.reveal])
        text = re.sub(r"\{\w+\}", "", text)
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
        quoted = set(re.findall(r"\{(\w+)\}", step.text + step.reveal)) - {"autopack_gain"}
        assert {name for name in quoted if not name.endswith(("_rate", "_cause"))} <= step.holds.keys(), step.title


@pytest.mark.parametrize("step", [step for step in STEPS if step.section in ("pack", "stats")], ids=lambda s: s.title)
def test_what_a_step_says_of_rows_and_tokens_holds(step):
    """The steps that run a model are checked in the browser."""
    assert_holds(step, shown(step.section, **settings_of(step))["facts"])
