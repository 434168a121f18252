"""The worked example, and Write it."""

import pytest
from playwright.sync_api import expect

from tests.browser.support import current, lead, link_of, press, reloaded

pytestmark = pytest.mark.xdist_group("browser")


def cell(app, grid, place):
    return app.locator(f"#{grid}-grid [data-cell='{place}']")


def test_a_number_is_changed_and_terms_and_cells_light_each_other(visit):
    app = visit("?view=by_hand")
    expect(cell(app, "output", "3.0")).to_have_text("2.94")
    app.evaluate("document.body.offsetHeight && document.fonts.ready")  # the formula moves when its font arrives
    app.hover("math .term-k")
    expect(app.locator("[data-cell].lit")).to_have_count(8)
    expect(app.locator("#k-grid .lit")).to_have_count(8)
    cell(app, "scores", "3.1").hover()
    expect(app.locator(".working")).to_contain_text("(1 × 0 + 2 × 2) / √2 = 2.83")
    expect(app.locator("math .term-scores.lit, #q-grid .lit, #k-grid .lit")).to_have_count(5)

    cell(app, "v", "1.0").click()
    app.page.keyboard.type("-4")
    expect(cell(app, "output", "3.0")).to_have_text("−2.94")
    expect(cell(app, "v", "1.0")).to_be_focused()
    cell(app, "q", "0.0").fill("77")
    expect(app.locator(".working")).to_contain_text("from −9 to 9")
    app = visit(link_of(reloaded(app)))
    expect(cell(app, "output", "3.0")).to_have_text("−2.94")
    app.get_by_label("Block-diagonal", exact=True).check()
    expect(lead(app, "head")).to_contain_text("as alone")
    expect(cell(app, "output", "3.0")).to_have_text("0.00")


def test_rules_are_drawn_as_they_are_typed_and_outlast_a_lesson(visit):
    app = visit("?step=write-causal")
    expect(app.locator("#your-mask-grid [data-state=leaking]")).to_have_count(21)
    app.fill("#set-may_read", "k <=")
    expect(app.locator("[data-rule=may_read]")).to_contain_text("not a whole expression")
    app.page.keyboard.type(" q")
    expect(app.locator("#your-mask-grid [data-state=open]")).to_have_count(28)
    expect(current(app, "verdict")).to_contain_text("exact")
    app.click(".card .next")
    expect(app.locator("[data-rule=may_read]")).to_contain_text("q = 6 reads k = 0")
    app.click(".card .close")
    app.get_by_role("tab", name="Write it").click()
    press(app, "Next exercise")
    expect(reloaded(app).locator("#set-may_read")).to_have_value("k <= q")
