import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.browser.support import (
    chosen_source,
    current,
    everywhere,
    lead,
    link_of,
    open_view,
    press,
    ready,
    reloaded,
    upload,
)
from tests.demos.test_links import RELEASED_LINK
from tests.harness.serving import ROOT

pytestmark = pytest.mark.xdist_group("browser")
MINE = "mine\nalone"
CHAT = '{"messages": [{"role": "user", "content": "%s"}, {"role": "assistant", "content": "Yes."}]}'


@everywhere
def test_examples_settings_and_theme_survive_a_reload_until_they_are_forgotten(visit):
    app = visit()
    app.fill("#set-text", MINE)
    app.fill("#set-capacity", "77")
    app.click("#theme")
    open_view(app, "Stats")
    app = reloaded(app)
    expect(current(app, "stats")).to_contain_text("capacity of 77")
    expect(app.locator("#set-text")).to_have_value(MINE)
    expect(app.locator("body.dark")).to_have_count(1)
    with app.expect_navigation(wait_until="load", url=re.compile(r"/$")):
        app.click("#forget")
    expect(app.locator("#set-capacity")).to_have_value("32")
    expect(app.locator("#drafts option, body.dark")).to_have_count(0)


def test_what_the_released_page_stored_in_the_browser_opens(visit, server):
    """Two drafts, a capacity, the dark theme, and a lesson that was left open after its first answer."""
    stored = json.loads((ROOT / "tests/released/7cff2c5/browser_storage.json").read_text())["localStorage"]
    items = [{"name": name, "value": value} for name, value in stored.items()]
    app = visit(storage_state={"origins": [{"origin": server.address, "localStorage": items}]})
    expect(app.locator(".card .judgement")).to_be_visible()
    expect(app.locator(".card .steps")).to_contain_text("Step 1")
    expect(app.locator("body.dark")).to_have_count(1)
    app.click(".card .close")
    expect(app.locator("#set-text")).to_have_value("My first draft.\nIt has two lines, and <b>markup</b>.")
    expect(app.locator("#set-capacity")).to_have_value("48")
    app.select_option("#source", app.locator("#drafts option", has_text="mine.csv").get_attribute("value"))
    expect(app.locator("#file-in-use")).to_contain_text("mine.csv, 46 bytes")


def test_leaving_a_challenge_brings_back_my_examples(visit):
    app = visit("?view=leak&part=editor&capacity=40")
    app.fill("#set-text", "One small step.\nOne giant leap.")
    current(app, "editor")
    press(app, "Mend a broken mask")
    expect(app.locator("#source")).to_have_value("secret")
    press(reloaded(app), "Leave")
    expect(app.locator("#set-text")).to_have_value("One small step.\nOne giant leap.")
    expect(app.locator("#set-capacity")).to_have_value("40")


def test_a_column_of_another_header_is_let_go(visit):
    app = visit()
    upload(app, "a.csv", "left,right\nquestion,answer\nWho?,Me.\n")
    app.fill("#set-header_line", "1")
    current(app, "reading").locator("#column-text").select_option("left")
    expect(lead(app, "pack")).to_contain_text("2 padded rows")
    app.fill("#set-header_line", "2")
    expect(current(app, "reading").locator(".preview mark")).to_contain_text("Me.")


def test_an_edit_without_a_network_is_marked_and_then_answered(visit):
    app = visit()
    app.page.context.set_offline(True)
    app.fill("#set-text", MINE)
    expect(app.locator("[data-panel=pack].stale .status")).to_contain_text("cannot be reached")
    app.page.context.set_offline(False)
    expect(lead(app, "pack")).to_contain_text("2 padded rows")
    expect(app.locator("#set-text")).to_have_value(MINE)


@pytest.mark.system
@pytest.mark.parametrize("place", ["hosted"])
def test_after_a_restart_text_and_small_files_go_on_and_a_large_file_asks_for_itself(visit, hosted, tmp_path):
    app, with_small, with_large = visit(), visit(), visit()
    (tmp_path / "large.txt").write_text("a line of text\n" * 8000)
    upload(with_small, "small.txt", "a\nb\nc")
    with_large.set_input_files("#set-file", tmp_path / "large.txt")
    expect(lead(with_large, "pack")).to_contain_text("8,000 padded rows")
    hosted.close()
    shutil.rmtree(hosted.uploads)
    app.fill("#set-text", MINE)
    expect(app.locator("[data-panel=pack] .status")).to_contain_text("cannot be reached")
    hosted.start()
    expect(lead(app, "pack")).to_contain_text("2 padded rows")
    expect(lead(reloaded(with_small), "pack")).to_contain_text("3 padded rows")
    with_large.fill("#set-capacity", "64")
    expect(with_large.locator("[data-panel=pack] .problem")).to_have_text(re.compile("no longer has large.txt[^/]*$"))
    with with_large.page.expect_file_chooser() as chooser:
        press(with_large, "Upload it again")
    chooser.value.set_files(tmp_path / "large.txt")
    expect(lead(with_large, "pack")).to_contain_text("8,000 padded rows")


@pytest.mark.slow
@everywhere
def test_a_lesson_gives_the_examples_back_after_a_reload_and_back_goes_back_a_step(visit):
    app = visit()
    app.fill("#set-text", MINE)
    app.get_by_role("link", name="Packing rows").click()
    expect(app.locator("#set-text")).to_have_value(re.compile("^Day 1"))
    app.click(".card .next")
    app.click(".card .next")
    app.evaluate("history.back()")
    expect(app.locator(".card .steps")).to_contain_text("Step 2")
    expect(app.locator("#set-strategy")).to_have_value("bfd")
    app = reloaded(app)
    expect(app.locator(".card .steps")).to_contain_text("Step 2")
    app.click(".card .close")
    expect(app.locator("#set-text")).to_have_value(MINE)
    expect(app.locator("#set-capacity")).to_have_value("32")


@pytest.mark.system
def test_no_text_is_lost_to_a_lesson_a_sample_or_a_link(visit):
    app = visit()
    app.fill("#set-text", "before")
    app.get_by_role("link", name="Padding").click()
    app.fill("#set-text", "during")
    app.click(".card .next")
    app.click(".card .close")
    expect(app.locator("#set-text")).to_have_value("before")
    app.select_option("#source", "chat")
    app.page.goto(app.url.partition("?")[0] + "?v=1&text=sent")
    app = ready(app.page)
    expect(app.locator("#drafts option")).to_have_text(["Your text: before", "Your text: during", "Your text: sent"])
    app.select_option("#source", label="Your text: before")
    expect(app.locator("#set-text")).to_have_value("before")


@pytest.mark.slow
@everywhere
def test_a_link_carries_long_pastes_small_uploads_and_the_step(visit):
    app = visit("?capacity=2048")
    chats = "\n".join(CHAT % (f"Question {number}? " * 100) for number in range(10))
    app.fill("#set-text", chats)
    expect(visit(link_of(app)).locator("#set-text")).to_have_value(chats)
    upload(app, "small.csv", "english,german\nthe house,das Haus\nthe dog,der Hund\n")
    expect(app.locator("#link")).to_be_empty()
    app.select_option("#column-question", "english")
    app.select_option("#column-answer", "german")
    other = visit(link_of(app))
    expect(lead(other, "pack")).to_contain_text("2 padded rows")
    expect(chosen_source(other)).to_have_text("Your file: small.csv")
    app = visit("?lesson=2&step=3")
    app.fill("#set-capacity", "999")
    other = visit(link_of(app))
    expect(other.locator(".card .steps")).to_contain_text("Step 3")
    expect(other.locator("#set-capacity")).to_have_value("999")


@pytest.mark.slow
def test_a_link_without_its_examples_says_so_at_both_ends(visit):
    app = visit()
    upload(app, "large.txt", "a line of text\n" * 8000)
    other = visit(link_of(app))
    expect(app.locator("#link")).to_contain_text("leaves out the examples")
    expect(other.locator("#notices")).to_contain_text("Missing from this link: the examples")
    expect(other.locator("#set-text")).to_have_value("")


def test_a_link_of_the_first_release_opens(visit):
    app = visit(RELEASED_LINK)
    expect(app.locator("#view-speed")).to_be_visible()
    open_view(app, "Pack")
    expect(app.locator("[data-panel=pack] .origin")).to_contain_text(re.compile("prompt/completion.*distilgpt2"))
    expect(app.locator("#notices")).to_be_empty()
