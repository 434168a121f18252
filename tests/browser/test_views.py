import json

import pytest
from playwright.sync_api import expect

from tests.browser.proxy import FRAME
from tests.browser.support import (
    current,
    downloaded,
    drawn,
    everywhere,
    lead,
    link_of,
    open_view,
    place_in,
    press,
    ready,
    upload,
)
from tests.demos.support import NASTY

pytestmark = pytest.mark.xdist_group("browser")


@everywhere
def test_the_first_screen_has_the_row_and_both_masks_linked_without_the_server(visit):
    app = visit()
    for part in ("[data-tokens=row]", "[data-plot=naive]", "[data-plot=block]"):
        expect(app.locator(part)).to_be_in_viewport(ratio=1)
    tops = app.locator("[data-tokens=row] .token").evaluate_all("all => all.map((t) => t.getBoundingClientRect().top)")
    assert len(tops) == 32 and max(tops) - min(tops) < 1
    cell = place_in(app, "naive", 4, 16)
    drawn(app, "block")
    app.page.context.set_offline(True)
    app.page.mouse.move(*cell)
    expect(app.locator(".lab-tooltip")).to_have_text("“·is” (example 2) can read “·banana” (example 1): a leak")
    expect(app.locator("[data-tokens=row] [data-reach=lit]")).to_have_text("is")
    app.locator("[data-tokens=row] .token").nth(25).hover()
    expect(app.locator(".reach").first).to_contain_text("3 tokens, itself included. A naive row shows it 23 more")
    expect(app.locator("[data-figure=masks] .mark")).to_have_count(2)


@everywhere
def test_pack_follows_edits_and_keeps_broken_text(visit):
    app = visit()
    app.click("#row-2")
    expect(app.locator("[data-figure=masks] h3")).to_contain_text("Row 2 of 2")
    app.fill("#set-text", '{"text": "one"}\n{"text": ')
    expect(app.locator("[data-panel=pack] .problem")).to_contain_text("ine 2")
    expect(app.locator("#set-text")).to_have_value('{"text": "one"}\n{"text": ')
    app.fill("#set-text", "word " * 40)
    press(app, "Use 64")
    expect(lead(app, "pack")).to_contain_text("one example")
    app.fill("#set-text", "one two\nthree")
    expect(current(app, "pack").locator(".offsets")).to_have_text("cu_seqlens = [0, 3, 5]")
    assert json.loads(downloaded(app, "pack.json"))["plan"] == [
        {"examples": [1, 2], "starts": [0, 0], "lengths": [3, 2]}
    ]


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(("motion", "slides"), [("no-preference", True), ("reduce", False)])
def test_padded_rows_slide_into_packed_ones_unless_motion_is_reduced(visit, motion, slides):
    app = visit(reduced_motion=motion)
    script = "button => (button.click(), button.closest('figure').getAnimations({ subtree: true }).length)"
    assert bool(app.locator("[data-slide]").evaluate(script)) == slides


@pytest.mark.slow
@everywhere
def test_a_token_leads_to_its_predictions_and_to_the_head_behind_them(visit):
    app = visit()
    app.locator("[data-tokens=row] .token").nth(15).click()
    press(app, "See its predictions")
    expect(lead(app, "leak")).to_contain_text("“banana”")
    expect(app.locator(".predictions > p")).to_contain_text("“·password” (example 2)")
    app.press("#leak-choose", "ArrowRight")
    open_view(app, "Where it comes through")
    expect(lead(app, "attention")).to_contain_text("to “banana” in example 1")
    app.fill("#set-layer", "3")
    expect(current(app, "attention").locator("h4").first).to_contain_text("Layer 3")
    open_view(app, "Five ways to pack")
    press(app, "Hold them all: capacity 64")
    expect(current(app, "leak").locator(".which-row").last).to_have_text("Row 1 of 1, with examples 1 to 8.")


@pytest.mark.slow
@everywhere
def test_the_mask_is_edited_and_the_edit_travels_in_a_link(visit):
    app = visit("?view=leak&part=editor")
    outcome = current(app, "editor").locator(".outcome")
    press(app, "Make it say “banana”")
    app.click('[data-cell="16.4"]')
    expect(outcome).to_contain_text("through 1 cell")
    app.click('[data-cell="13.5"]')
    expect(current(app, "editor").locator(".challenge")).to_contain_text("Solved")
    other = visit(link_of(app))
    expect(other.locator("[data-part=edited] .guess").first).to_contain_text("banana")
    expect(other.locator("#mask-grid [data-state=leaking]")).to_have_count(2)
    press(app, "Leave")
    for tool, cells in (("column", 19), ("block", 139)):
        app.check(f"#tool-{tool}")
        app.click('[data-cell="16.4"]' if tool == "column" else '[data-cell="16.5"]')
        expect(outcome).to_contain_text(f"through {cells} cells")


@pytest.mark.system
def test_the_broken_mask_can_be_mended(visit):
    app = visit("?view=leak&part=editor")
    press(app, "Mend a broken mask")
    app.click('[data-cell="27.4"][data-state=leaking]')
    app.click("#move-1-later")
    expect(current(app, "editor").locator(".outcome")).to_contain_text("2 wrong labels")
    app.check("#set-boundary_labels")
    expect(app.locator(".challenge")).to_contain_text("Solved")


@pytest.mark.slow
def test_a_row_of_16000_tokens_keeps_few_of_them_on_the_page(visit):
    """The work of a hover is in proportion to the tokens on the page."""
    app = visit()
    upload(app, "long.txt", "one two three four five six seven\n" * 2000)
    app.fill("#set-capacity", "16384")
    expect(app.locator(".window span").first).to_have_text("Tokens 1 to 256 of 16,000")
    assert app.locator(".token").count() == 512
    app.page.mouse.click(*place_in(app, "naive", 100, 15_000))
    expect(app.locator("[data-tokens=row] [data-reach=lit]")).to_be_in_viewport()
    assert app.locator(".token").count() == 512


@pytest.mark.system
def test_users_text_stays_text_through_a_link_and_every_view(visit):
    app = visit("?capacity=256&view=leak&model=distilbert/distilgpt2")
    app.fill("#set-text", f"{NASTY}\n{NASTY}")
    other = visit(link_of(app).replace("optimal", "<img src=x onerror=window.hacked=1>"))
    expect(other.locator("#set-text")).to_have_value(f"{NASTY}\n{NASTY}")
    expect(other.locator("#notices")).to_contain_text("Unknown strategy '<img")
    expect(other.locator("#leak-choose")).to_contain_text("<script>window.hacked=1</script>·${1+1}·</b>·=1+1")
    open_view(other, "Break it yourself")
    expect(other.locator("#mask-grid")).to_contain_text("<script>")
    upload(app, "<img src=x onerror=window.hacked=1>.csv", "text,${1+1}<i>\nfrom a file,b\nand more,c\n")
    open_view(app, "Stats")
    expect(app.locator("[data-panel=stats] .origin")).to_contain_text("Columns not used: ${1+1}<i>")
    assert app.evaluate("window.hacked") is other.evaluate("window.hacked") is None


@pytest.mark.system
def test_in_a_space_requests_carry_what_the_outer_page_says_of_the_quota(browser, server):
    """Gradio's client knows the Hub by its address. So both addresses are answered here, and no request leaves."""
    space, page = "https://lab.hf.space", browser.new_page()

    def from_the_app(route):
        headers = route.request.headers | {"x-forwarded-host": "lab.hf.space", "x-forwarded-proto": "https"}
        route.fulfill(response=route.fetch(url=route.request.url.replace(space, server.address), headers=headers))

    page.route("**", lambda route: route.abort())
    page.route(f"{space}/**", from_the_app)
    page.route(
        "https://huggingface.co/",
        lambda route: route.fulfill(body=FRAME.replace("APP", space), content_type="text/html"),
    )
    page.goto("https://huggingface.co/")
    app = ready(page)
    with page.expect_request("**/queue/join*") as event:
        open_view(app, "Stats")
    assert event.value.headers["x-ip-token"] == "framed"
    expect(current(app, "stats")).to_contain_text("2 rows")
    page.unroute_all(behavior="ignoreErrors")
    page.close()
