"""From a user's own file and report to their own run, with nothing lost on the way."""

import zipfile

import pytest
from playwright.sync_api import expect

from tests.browser.support import current, drawn, lead, open_view, press, ready, reloaded, upload
from tests.demos.support import leaking_report

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.system]
LONG = "".join(f'{{"question": "{"Of all the rivers, " * 20}which is {n}?", "answer": "That."}}\n' for n in range(16))


def test_an_upload_opens_on_a_result_and_ends_in_a_script(visit):
    app = visit()
    upload(app, "rivers.jsonl", LONG)
    expect(lead(app, "pack")).to_contain_text("16 padded rows")
    expect(app.locator("#reading")).not_to_have_attribute("open", "")
    press(app, "Take it to your training run")
    app.fill("#home-batch_size", "1")
    expect(lead(app, "home")).to_contain_text("1.00× fewer")
    app.fill("#home-accumulation", "8")
    expect(current(app, "home").locator(".which-row")).to_contain_text("an accumulation of 8")
    expect(current(app, "gain").locator(".gain")).to_have_text(lead(app, "home").locator(".gain").inner_text())
    with app.page.expect_download() as event:
        press(app, "Download the archive")
    assert zipfile.ZipFile(event.value.path()).read("packing-job/rivers.jsonl").decode() == LONG


def test_a_report_opens_and_its_tokens_are_linked_to_its_mask(visit):
    app = visit("?view=detector")
    app.set_input_files("#set-report", {"name": "notes.json", "mimeType": "text/plain", "buffer": b"[1, 2]"})
    expect(app.locator("[data-panel=report] .problem")).to_contain_text("notes.json")
    app.set_input_files("#set-report", {"name": "job.json", "mimeType": "text/plain", "buffer": leaking_report()})
    report = current(reloaded(app), "report")
    report.locator(".token").last.hover()
    expect(report.locator(".reach")).to_contain_text("also depends on example 1")
    report.locator(".token").first.hover()
    expect(report.locator(".reach")).to_contain_text("only on its own example")


def test_a_second_tab_a_sample_and_a_namesake_lose_nothing(browser, server):
    context = browser.new_context()
    first, second = context.new_page(), context.new_page()
    first.goto(server.address)
    ready(first).fill("#set-text", "one")
    first.fill("#set-capacity", "40")
    second.goto(server.address)
    ready(second).click("#reading summary")
    first.fill("#set-text", "one and two")
    expect(second.locator("#drafts option")).to_have_text(["Your text: one and two", "Your text: one"])
    expect(second.locator("#set-text")).to_have_value("one")
    second.check("#set-paragraphs")
    app = reloaded(first.main_frame)
    expect(app.locator("#set-text")).to_have_value("one and two")
    app.select_option("#source", "logs")
    app.select_option("#source", label="Your text: one and two")
    expect(app.locator("#set-capacity")).to_have_value("40")
    upload(app, "train.txt", "a\nb")
    upload(app, "train.txt", "c\nd\ne")
    expect(app.locator("#drafts option", has_text="train.txt")).to_have_count(2)
    context.close()


def test_the_chosen_token_is_the_same_in_a_view_that_shortens_the_row(visit):
    app = visit("?capacity=128")
    app.fill("#set-text", "word " * 50 + "\nThe otter swims " + "far " * 40)
    current(app, "pack").locator("[data-tokens=row] .token", has_text="swim").click()
    press(app, "See its predictions")
    open_view(app, "Break it yourself")
    expect(current(app, "editor").locator(".predictions > p")).to_have_text("After “·swim” (example 2):")


def test_an_edit_of_the_mask_is_undone_and_on_a_phone_its_result_is_in_sight(visit):
    app = visit("?lesson=4&step=3", width=390, height=720)
    expect(app.locator(".card[data-ready]")).to_be_visible()
    press(app, "See the picture")
    for cell in ("16.4", "13.5"):
        app.locator(f'[data-cell="{cell}"]').dispatch_event("click")
    expect(current(app, "editor").locator(".challenge.solved")).to_be_in_viewport(ratio=1)
    app.click(".tools [data-history=undo]")
    expect(app.locator("#mask-grid [data-state=leaking]")).to_have_count(1)


def test_a_skipped_question_is_named_and_the_figure_is_one_key_from_the_card(visit):
    app = visit("?lesson=2")
    for _ in range(3):
        app.click(".card .next")
    expect(app.locator(".skipped button")).to_have_text(["Step 2"])
    app.focus(".to-figure")
    app.page.keyboard.press("Enter")
    expect(app.locator("[data-figure=rows]")).to_be_focused()


def test_a_downloaded_figure_has_its_title(visit):
    app = visit("?view=stats")
    plot = drawn(app, "waste")
    app.evaluate(
        "() => { const save = Plotly.downloadImage; Plotly.downloadImage = (...a) => save(...(window.saved = a)) }"
    )
    plot.hover()
    with app.page.expect_download() as event:
        plot.locator(".modebar-btn").click()
    assert event.value.path().read_bytes().startswith(b"\x89PNG")
    assert app.evaluate("saved[0].layout.title.text") == "If you pack the dataset into rows"
