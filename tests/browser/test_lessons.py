import pytest
from playwright.sync_api import expect

from demos.lessons.course import course
from tests.browser.support import downloaded, keep_screenshot, press, reloaded
from tests.demos.support import assert_holds

pytestmark = pytest.mark.xdist_group("browser")
FACTS = "async (name) => (await import('./lab/scripts/panels.js')).panels.get(name).shown.facts"


@pytest.mark.sample("3")
@pytest.mark.parametrize("number", range(1, len(course()) + 1))
def test_a_lesson_to_its_end(visit, number):
    app, steps = visit(f"?lesson={number}"), course()[number - 1].steps
    done = app.locator(f"nav [data-lesson='{number}'].done")
    for step in steps:
        expect(app.locator(".card[data-ready] h2")).to_have_text(step.title)
        expect(app.locator(".card h2")).to_be_in_viewport(ratio=1)
        facts = app.evaluate(FACTS, step.section)
        assert_holds(step, facts)
        if step.question:
            expect(app.locator(".veiled")).to_have_count(1)
            expect(done).to_have_count(0)
            for index, choice in enumerate(step.choices):
                app.locator(".choice").nth(index).click()
                right = choice["when"] == facts[step.answer] if "when" in choice else index + 1 == step.answer
                expect(app.locator(".judgement")).to_contain_text("Right" if right else "Not quite")
                assert right or len(app.locator("[data-why]:visible").inner_text()) > 20
        expect(app.locator("figure:visible")).to_have_attribute("data-figure", step.figure)
        expect(app.locator("figure:visible")).to_be_in_viewport(ratio=0.75)
        for part in step.hide:
            assert app.locator(f"[data-part={part}]").count() > 0 == app.locator(f"[data-part={part}]:visible").count()
        keep_screenshot(app.page, f"lesson-{number}.{steps.index(step) + 1}")
        app.click(".card .close" if step is steps[-1] else ".card .next")
    expect(reloaded(app).locator("nav .done")).to_have_attribute("data-lesson", str(number))


@pytest.mark.slow
def test_an_early_answer_waits_for_the_run_and_a_cancel_is_said(visit):
    app = visit("?lesson=7&step=3")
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
    app = visit(f"?lesson={len(course())}&step={len(course()[-1].steps)}")
    app.locator(".card .term").first.click()
    expect(app.locator(".definition")).to_be_visible()
    app.click(".card .next")
    expect(app.locator("#summary")).to_be_in_viewport()
    assert "Why does the loss hide a leak?" in downloaded(app, "summary.html")
