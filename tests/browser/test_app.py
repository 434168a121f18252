import json
import re

import pytest
from playwright.sync_api import expect

from packing.models.tiny import tiny_model
from tests.demos.support import NASTY

pytestmark = pytest.mark.xdist_group("browser")


def lead(page, panel):
    return page.locator(f"[data-panel={panel}][aria-busy=false] .lead")


def open_view(page, name):
    page.get_by_role("tab", name=name).click()


def downloaded(page, name):
    with page.expect_download() as event:
        page.get_by_role("button", name=f"Download {name}").click()
    return event.value.path().read_text()


def point_at(page, plot, x, y):
    """At data coordinates."""
    found = page.locator(f"[data-plot={plot}]")
    found.scroll_into_view_if_needed()
    page.wait_for_function("plot => plot.listening", arg=found.element_handle())
    script = "(p, [x, y]) => [p._fullLayout.xaxis, p._fullLayout.yaxis].map((a, i) => a._offset + a.l2p([x, y][i]))"
    (left, top), box = found.evaluate(script, [x, y]), found.bounding_box()
    page.mouse.move(box["x"] + left, box["y"] + top)


def test_pack_follows_edits_and_keeps_broken_text(visit):
    page = visit()
    expect(lead(page, "pack")).to_contain_text("8 padded rows into 2 rows")
    point_at(page, "naive", 4, 16)
    expect(page.locator(".lab-tooltip")).to_have_text("“·is” (example 2) can read “·banana” (example 1): a leak")
    point_at(page, "packed", 4, 2)
    page.mouse.down(), page.mouse.up()
    expect(page.locator("[data-figure=tokens] h3")).to_contain_text("Row 2 of 2")
    box = page.locator("#set-text textarea")
    box.fill('{"text": "one"}\n{"text": ')
    expect(page.locator("[data-panel=pack] .problem")).to_contain_text("ine 2")
    expect(box).to_have_value('{"text": "one"}\n{"text": ')
    box.fill("word " * 40)
    page.get_by_role("button", name="Use 64").click()
    expect(lead(page, "pack")).to_contain_text("one example")
    expect(page.locator("#sample input")).to_have_value("")
    box.fill("one two\nthree")
    expect(page.locator(".offsets")).to_have_text("cu_seqlens = [0, 3, 5]")
    assert json.loads(downloaded(page, "pack.json"))["tokens"] == 5
    page.locator("#sample input").click()
    page.get_by_role("option", name="Chat messages").click()
    expect(page.locator("[data-panel=pack] .origin")).to_contain_text("4 examples")


def test_hover_asks_no_server_and_a_token_opens_its_predictions(visit):
    page = visit()
    point_at(page, "block", 0, 0)
    page.context.set_offline(True)
    page.locator("[data-panel=pack] .token").nth(16).hover()
    expect(page.locator("[data-panel=pack] .reach")).to_contain_text(
        "should see 4 tokens, itself included. A naive row shows it 13 more"
    )
    expect(page.locator("[data-plot=naive] .mark")).to_be_visible()
    page.context.set_offline(False)
    page = visit()
    page.locator("[data-panel=pack] .token").nth(25).click()
    expect(lead(page, "leak")).to_contain_text("“banana”")
    expect(page.locator(".predictions > p")).to_contain_text("“·fox” (example 3)")
    page.locator("[data-panel=leak] .tokens").press("ArrowRight")
    expect(page.locator(".predictions > p")).to_contain_text("“·jumps”")
    page.locator("#set-layer input").fill("3")
    expect(page.locator("[data-figure=attention] h4").first).to_contain_text("Layer 3")


def test_speed_can_be_cancelled_and_run_again(visit):
    page = visit("?view=speed&effort=quick")
    page.click("#run-speed")
    expect(page.locator("[data-panel=speed] .status")).to_contain_text("pass")
    page.click("#cancel-speed")
    expect(page.locator("[data-panel=speed] .status")).to_contain_text("Cancelled")
    page.click("#run-speed")
    expect(page.locator("[data-panel=speed] .downloads")).to_be_visible()
    assert page.locator("[data-figure=speed] .verdict").all_inner_texts() == ["✓ yes"] * 3 + ["✕ no"] + ["✓ yes"] * 2
    page.locator("#set-capacity input").fill("64")
    expect(page.locator("[data-panel=speed] .status")).to_contain_text("Run it again")


def test_users_text_stays_text_through_a_link_and_every_view(visit, tmp_path):
    page = visit()
    page.locator("#set-text textarea").fill(f"{NASTY}\n{NASTY}")
    page.locator("#set-capacity input").fill("256")
    open_view(page, "Leak")
    expect(page.locator("[data-panel=leak] .segment")).to_have_count(2)
    page.click("#share")
    expect(page.locator("#link input")).to_have_value(re.compile("^http"))
    other = visit(
        "?"
        + page.locator("#link input").input_value().partition("?")[2]
        + "&strategy=<img src=x onerror=window.hacked=1>"
    )
    expect(other.locator("#set-text textarea")).to_have_value(f"{NASTY}\n{NASTY}")
    expect(other.locator("[data-panel=leak] .segment").first).to_contain_text(
        "<script>window.hacked=1</script>·${1+1}·</b>·=1+1"
    )
    (tmp_path / "a.csv").write_text("text,${1+1}<i>\nfrom a file,b\nand more,c\n")
    page.click("#more > button")
    page.locator("#set-file input[type=file]").set_input_files(tmp_path / "a.csv")
    expect(page.locator("#set-text textarea")).to_be_disabled()
    open_view(page, "Stats")
    expect(page.locator("[data-panel=stats] .origin")).to_contain_text("Columns not used: ${1+1}<i>")
    assert page.evaluate("window.hacked") is other.evaluate("window.hacked") is None


def test_an_uploaded_checkpoint_is_checked_and_drives_the_other_views_of_its_visitor(visit, tokenizer, tmp_path):
    tiny_model("mpt", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    page = visit("?view=detector&recipes=positions_no_cache,isolate")
    page.locator("[data-filter]").fill("Qwen3 next")
    expect(page.locator("[data-figure=architectures] tbody tr:visible")).to_have_count(1)
    page.get_by_role("button", name="Upload a checkpoint").click()
    page.locator("#set-uploads input[type=file]").set_input_files(sorted(tmp_path.iterdir()))
    expect(page.locator("#set-uploads .file-preview")).to_contain_text("safetensors")
    page.click("#run-detector")
    expect(lead(page, "detector")).to_contain_text("1 of 2 recipes")
    assert "does not read boundaries from position ids" in downloaded(page, "report.html")
    page.click("#adopt")
    expect(page.locator("[data-panel=leak] .origin")).to_contain_text("your uploaded checkpoint")
    assert "uploaded checkpoint" not in visit().content()


def test_phone_width_and_the_dark_theme(visit):
    page = visit(width=390, color_scheme="dark")
    point_at(page, "padded", 1, 1)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    paper = "document.querySelector('[data-plot=padded]').layout.template.layout.paper_bgcolor"
    assert page.evaluate(paper) == "#141b2b"
    page.evaluate("document.querySelector('[data-theme]').click()")
    page.wait_for_function(f"{paper} == '#ffffff'")
