import json
import re

import pytest
from playwright.sync_api import expect

from demos.lessons.course import all_steps, course, summary_text
from demos.lessons.prose import facts_in
from demos.rules.exercises import EXERCISES, INDICES
from tests.browser.support import current, downloaded, keep_screenshot, press, reloaded
from tests.demos.support import assert_holds

pytestmark = pytest.mark.xdist_group("browser")
FACTS = "async (name) => (await import('./lab/scripts/panels.js')).panels.get(name).shown.facts"
# The text of a figure that can be read without scrolling.
ON_SCREEN = """(figure) => {
  const texts = [], walker = document.createTreeWalker(figure, NodeFilter.SHOW_TEXT), range = document.createRange();
  while (walker.nextNode()) {
    const { currentNode: node } = walker;
    range.selectNode(node);
    const box = range.getClientRects()[0] ?? new DOMRect();
    const there = document.elementsFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    const isShown = node.parentElement.checkVisibility({ visibilityProperty: true });
    const isWhole = range.getBoundingClientRect().bottom <= innerHeight;
    if (isShown && isWhole && there.includes(node.parentElement)) texts.push(node.data);
  }
  return texts.join(" ");
}"""


def printed(app, facts, names):
    """How often each of these facts stands in the figure on screen."""
    text = app.locator("figure:visible").evaluate(ON_SCREEN)
    return {name: len(re.findall(rf"(?<![\d.,]){re.escape(facts[name])}(?![.,]?\d)", text)) for name in names}


def solve(app, step):
    if exercise := EXERCISES.get(step.set.get("exercise")):
        for name, rule in zip(INDICES, exercise.solution, strict=True):
            app.fill(f"#set-{name}", rule)
    else:
        for control in ('[data-cell="27.4"]', "#move-1-later", "#set-boundary_labels"):
            current(app, "editor")
            app.click(control)
    expect(current(app, step.section).locator(".challenge.solved")).to_be_visible()


@pytest.mark.sample("1", "3")
@pytest.mark.parametrize("number", range(1, len(course()) + 1))
def test_a_lesson_to_its_end(visit, number):
    steps = course()[number - 1].steps
    app = visit(f"?step={steps[0].id}", width=1280, height=800, reduced_motion="reduce")
    done, figure = app.locator(f"nav [data-lesson='{number}'].done"), app.locator("figure:visible")
    for step in steps:
        expect(app.locator(".card[data-ready] h2")).to_have_text(step.title)
        expect(app.locator(".card h2")).to_be_in_viewport(ratio=1)
        facts = app.evaluate(FACTS, step.section)
        assert_holds(step, facts)
        expect(figure).to_have_attribute("data-figure", step.figure)
        quoted = {name for name in facts_in(f"{step.text}\n\n{step.reveal}") if re.search(r"^\W?\d", facts[name])}
        if step.question:
            keep_screenshot(app.page, f"lesson-{number}.{steps.index(step) + 1}-asking")
            assert len(figure.evaluate(ON_SCREEN)) > 50, "the picture is in sight"
            assert all(app.locator(f"[data-part={part}]").count() for part in step.conceal)
            while_asking = printed(app, facts, quoted)
            expect(done).to_have_count(0)
            for index, choice in enumerate(step.choices):
                app.locator(".choice").nth(index).click()
                right = choice["when"] == facts[step.answer] if "when" in choice else index + 1 == step.answer
                expect(app.locator(".judgement")).to_contain_text("Right" if right else "Not quite")
                assert right or len(app.locator("[data-why]:visible").inner_text()) > 20
            assert not step.conceal or not quoted or printed(app, facts, quoted) != while_asking, "it was given away"
        keep_screenshot(app.page, f"lesson-{number}.{steps.index(step) + 1}")
        assert all(printed(app, facts, quoted).values()), step.id
        for name in step.formulas:
            expect(app.locator(f"[data-formula={name}] .maths")).to_be_in_viewport(ratio=0.99, timeout=5000)
        for part in step.hide:
            assert app.locator(f"[data-part={part}]").count() > 0 == app.locator(f"[data-part={part}]:visible").count()
        if step.is_task:
            expect(done).to_have_count(0)
            solve(app, step)
        app.click(".card .close" if step is steps[-1] else ".card .next")
    expect(reloaded(app).locator("nav .done")).to_have_attribute("data-lesson", str(number))


def test_links_and_progress_that_count_positions_open_at_the_same_content(visit, server):
    titles = {"?lesson=3&step=4": "Caught in the act", "?lesson=8": "When not to pack", "?lesson=5&step=4": "no wall"}
    for link, title in titles.items():
        expect(visit(link).locator(".card h2")).to_contain_text(title)
    stored = {"step/2.2": {"done": True, "choice": "1"}, "step/2.1": {"done": True}, "place/2": 2, "place/9": 3}
    items = [{"name": f"packing-lab/1/{key}", "value": json.dumps(value)} for key, value in stored.items()]
    app = reloaded(visit(storage_state={"origins": [{"origin": server.address, "localStorage": items}]}))
    app.get_by_role("link", name="Packing rows").click()
    expect(app.locator(".card h2")).to_have_text("Big things first")
    expect(app.locator(".judgement")).to_contain_text("Not quite")
    app.get_by_role("link", name="Shared prefixes").click()
    expect(app.locator(".card h2")).to_have_text("Two answers to one prompt")


def test_the_quick_path_skips_the_other_steps_and_outlives_a_reload(visit):
    app, quick = visit(), [step for step in all_steps() if step.quick]
    app.get_by_role("link", name="In ten minutes").click()
    for number, step in enumerate(quick[:3], 1):
        expect(app.locator(".card h2")).to_have_text(step.title)
        expect(app.locator(".card .count")).to_have_text(f"Step {number} of {len(quick)}")
        app = reloaded(app) if number == 2 else app
        if number < 3:
            app.click(".card .next")
    app.focus("#pack-row")
    app.page.keyboard.press("Escape")
    expect(app.locator(".card .next")).to_be_focused()


@pytest.mark.slow
def test_an_early_answer_waits_for_the_run_and_a_cancel_is_said(visit):
    app = visit("?step=shuffled-neighbours")
    app.click(".choice >> nth=1")
    expect(app.locator(".waiting-for")).to_contain_text("when the run has ended")
    expect(app.locator("[data-reveal]")).to_be_hidden()
    app.click("#cancel-train")
    expect(app.locator(".waiting-for")).to_contain_text("did not finish")
    press(app, "Run it again")
    expect(app.locator("[data-reveal]")).to_contain_text("%")
    app.fill("#set-seed", "5")
    expect(app.locator(".card .changed")).to_be_visible()
    expect(app.locator("[data-panel=train].stale .outdated")).to_contain_text("Seed was 0")
    press(app, "Set the step up again")
    expect(app.locator(".outdated")).to_have_count(0)


@pytest.mark.slow
def test_a_term_has_its_definition_at_hand_and_the_course_ends_in_a_summary(visit):
    app = visit(f"?step={all_steps()[-1].id}")
    app.locator(".card .term").first.click()
    expect(app.locator(".definition")).to_be_visible()
    app.click(".card .next")
    expect(app.locator("#summary")).to_be_in_viewport()
    kept = downloaded(app, "summary.html")
    assert "Why does the loss hide a leak?" in kept and re.search(r'href="http[^"]*\?step=wrong-gradient"', kept)
    app.get_by_role("link", name="See it live").last.click()
    assert app.url.endswith(f"?step={summary_text()['questions'][-1]['step']}")
