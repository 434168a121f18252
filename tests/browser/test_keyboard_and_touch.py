import pytest
from playwright.sync_api import expect

from tests.browser.support import current, drawn, lead, open_view, place_in

pytestmark = pytest.mark.xdist_group("browser")
PHONE = {"width": 390, "height": 800, "has_touch": True, "is_mobile": True}


def keys(locator, *names):
    for name in names:
        locator.press(name)


@pytest.mark.slow
def test_the_keyboard_reaches_what_the_pointer_does(visit):
    app = visit()
    keys(app.locator("#pack-row"), "ArrowRight", "ArrowRight")
    expect(app.locator(".reach").first).to_contain_text("“·secret” (example 1) should see 2 tokens")
    keys(drawn(app, "naive"), *["ArrowDown"] * 13, "ArrowRight")
    expect(app.locator(".lab-tooltip")).to_have_text("“The” (example 2) can read “·secret” (example 1): a leak")
    keys(drawn(app, "memory"), "ArrowRight")
    expect(app.locator("[data-plot=memory] .hoverlayer")).to_contain_text("512 tokens: 524,288 bytes")
    keys(app.locator("#row-2"), "Enter")
    expect(app.locator("#row-2[aria-pressed=true]")).to_be_focused()
    keys(app.locator("#source"), "ArrowDown")
    expect(lead(app, "pack")).to_contain_text("5 padded rows")
    keys(app.locator("#source"), "ArrowUp")
    keys(app.locator("#tab-view-pack"), "ArrowRight")
    open_view(app, "Break it yourself")
    keys(app.locator("#mask-grid"), "ArrowRight", "Space")
    expect(current(app, "editor").locator(".outcome")).to_contain_text("through 1 cell")
    expect(app.locator("#mask-grid")).to_be_focused()
    open_view(app, "Where it comes through")
    keys(drawn(app, "effects"), "ArrowRight", "ArrowRight", "ArrowUp")
    expect(app.locator("[data-plot=effects] .hoverlayer")).to_contain_text("Layer 1, head 1")
    keys(app.locator("[data-plot=effects]"), "Enter")
    expect(current(app, "attention").locator("h4").first).to_contain_text("Layer 1, head 1")


def test_on_a_phone_the_result_comes_first_and_a_tap_shows_what_hover_does(visit):
    app = visit(**PHONE, color_scheme="dark")
    expect(app.locator("[data-tokens=row]")).to_be_in_viewport()
    expect(app.locator("#controls")).not_to_be_in_viewport()
    app.locator("[data-tokens=row] .token").nth(16).tap()
    expect(app.locator(".reach").first).to_contain_text("A naive row shows it 13 more")
    app.page.touchscreen.tap(*place_in(app, "naive", 4, 25))
    expect(app.locator(".lab-tooltip")).to_contain_text("“·fox” (example 3) can read “·banana”")
    expect(app.locator(".lab-tooltip")).to_be_visible()
    paper = "document.querySelector('[data-plot=naive]').layout.template.layout.paper_bgcolor"
    assert app.evaluate(paper) == "#141b2b"
    app.tap("#theme")
    app.wait_for_function(f"{paper} == '#ffffff'")


@pytest.mark.slow
def test_on_a_phone_no_verdict_is_off_screen(visit):
    app = visit("?view=detector&checkpoint=tiny:gpt2&recipes=naive", **PHONE)
    app.tap("#run-detector")
    expect(lead(app, "detector")).to_contain_text("leaks")
    for view in ("Detector", "Leak"):
        open_view(app, view)
        expect(current(app, view.lower()).locator("td .verdict").first).to_be_visible()
        edges = app.locator("td:visible").evaluate_all(
            "cells => cells.map((cell) => cell.getBoundingClientRect().right)"
        )
        assert max(edges) <= app.evaluate("document.documentElement.scrollWidth") == 390


def test_on_a_phone_the_card_covers_nothing_and_folds(visit):
    app = visit("?lesson=1&step=4", **PHONE)
    card, figure = app.locator(".card[data-ready]"), app.locator("[data-figure=rows]")
    expect(card.locator("h2")).to_be_in_viewport()
    assert card.bounding_box()["y"] + card.bounding_box()["height"] <= figure.bounding_box()["y"]
    app.tap(".card .fold")
    expect(card.locator(".words")).to_be_hidden()
    expect(figure).to_be_in_viewport(ratio=0.4)


@pytest.mark.system
@pytest.mark.parametrize("step", ["break-it", "write-block"])
def test_on_a_phone_nothing_fixed_covers_over_a_quarter_of_the_screen(visit, step):
    app = visit(f"?step={step}", **PHONE | {"height": 667})
    app.tap(".card[data-ready] .to-figure")
    heights = app.evaluate(
        """() => [...document.querySelectorAll("#lab *")]
            .filter((each) => ["fixed", "sticky"].includes(getComputedStyle(each).position))
            .map((each) => each.getBoundingClientRect().height)"""
    )
    assert 0 < max(heights) <= 667 / 4 and app.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.slow
def test_on_a_phone_a_long_card_leads_to_its_picture(visit):
    app = visit("?lesson=3&step=4", **PHONE)
    expect(app.locator("nav [aria-current]")).to_be_in_viewport(ratio=1)
    app.tap(".card[data-ready] .to-figure")
    expect(app.locator("[data-plot=weights]")).to_be_in_viewport(ratio=0.5)
    expect(app.locator(".card .next")).to_be_in_viewport(ratio=1)
