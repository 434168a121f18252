"""Undo, two tabs, two visitors, and forgetting."""

import json
import random
import time

import httpx
import pytest
from playwright.sync_api import expect

from tests.browser.support import current, lead, link_of, press, ready, reloaded, upload
from tests.harness.serving import ROOT

pytestmark = pytest.mark.xdist_group("browser")
LARGE = "a line of text\n" * 8000
STORED = "() => JSON.stringify([{ ...localStorage }, { ...sessionStorage }])"
# All that a tab can bring back: each draft of its list, and each state of its history.
RECOVERABLE = """() => {
  const found = new Set(), source = document.getElementById("source");
  const [file, box] = ["file-in-use", "set-text"].map((id) => document.getElementById(id));
  const note = () => found.add(file.textContent || box.value);
  const [undo, redo] = document.querySelectorAll("header [data-history]");
  for (const button of [undo, redo]) for (note(); !button.disabled; note()) button.click();
  for (const { value } of [...document.querySelectorAll("#drafts option")]) {
    source.value = value;
    source.dispatchEvent(new Event("change", { bubbles: true }));
    note();
  }
  return [...found];
}"""


def undo(app, way="undo"):
    app.click(f"header [data-history={way}]")


def forget(app):
    with app.expect_navigation():
        app.click("#forget")
    return ready(app.page)


def tab_of(context, server, link=""):
    page = context.new_page()
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"{server.address}/{link}")
    return ready(page)


def test_text_settings_and_masks_share_one_history_that_outlives_a_reload(visit):
    app = visit("?view=leak&part=editor")
    leaking = app.locator("#mask-grid [data-state=leaking]")
    for cell in ("16.4", "16.5", "16.6"):
        current(app, "editor").locator(f'[data-cell="{cell}"]').click()
    press(app, "Clear all edits")
    expect(leaking).to_have_count(0)
    undo(app)
    expect(leaking).to_have_count(3)
    for capacity, cells in (("64", 0), ("32", 3)):  # the edits wait while another row is on show
        app.fill("#set-capacity", capacity)
        expect(current(app, "editor").locator(".outcome")).to_contain_text("3 cells" if cells else "exact")
    app.click("#move-1-later")
    app.uncheck("#set-reset_positions")
    app.fill("#set-text", "Something else.\nAnd more.")
    app = reloaded(app)
    app.page.keyboard.press("Control+z")
    expect(app.locator("#source")).to_have_value("secret")
    undo(app)
    expect(app.locator("#set-reset_positions")).to_be_checked()
    expect(current(app, "editor").locator(".boundaries code")).to_contain_text("[0, 14,")
    undo(app, "redo")
    undo(app, "redo")
    expect(app.locator("#set-text")).to_have_value("Something else.\nAnd more.")


def test_closing_a_lesson_brings_back_my_examples_and_undo_what_i_typed_in_it(visit):
    app = visit()
    app.fill("#set-text", "mine\nalone")
    app.fill("#set-capacity", "77")
    app.get_by_role("link", name="Padding").click()
    app.press("#set-text", "x")
    app.click("#reading summary")
    app.check("#set-paragraphs")
    app.click(".card .close")
    expect(app.locator("#set-text")).to_have_value("mine\nalone")
    expect(app.locator("#set-capacity")).to_have_value("77")
    expect(lead(app, "pack")).to_contain_text("2 padded rows")
    undo(app)
    expect(app.locator(".card h2")).to_be_visible()
    assert "x" in app.input_value("#set-text").replace("boxes", "") and not app.is_checked("#set-paragraphs")


def test_a_link_to_the_examples_on_show_keeps_their_name(visit):
    expect(visit("?v=1&sample=secret").locator("#source")).to_have_value("secret")


def test_the_file_that_a_link_asks_for_gets_the_links_capacity(visit):
    app = visit()
    upload(app, "large.txt", LARGE)
    app.fill("#set-capacity", "96")
    other = visit(link_of(app))
    upload(other, "large.txt", LARGE)
    expect(other.locator("#set-capacity")).to_have_value("96")


def test_what_the_release_with_two_models_stored_opens(visit, server):
    """A draft at its capacity, a model taken over from the Detector, and a finished check."""
    stored = json.loads((ROOT / "tests/released/3a05b6a/browser_storage.json").read_text())["localStorage"]
    items = [{"name": name, "value": value} for name, value in stored.items()]
    app = visit(storage_state={"origins": [{"origin": server.address, "localStorage": items}]})
    expect(app.locator("#set-text")).to_have_value("My own first line.\nAnd my second.")
    expect(app.locator("#set-capacity")).to_have_value("48")
    expect(app.locator("#set-model")).to_have_value("EleutherAI/pythia-70m")
    expect(lead(app, "detector")).to_contain_text("tiny:mamba: ✕ leaks")


@pytest.mark.system
def test_forgetting_says_when_the_server_was_not_reached_and_tries_again(visit, server):
    app, before = visit(), set(server.uploads.glob("*/*"))
    upload(app, "private.txt", LARGE)
    [file] = set(server.uploads.glob("*/*")) - before
    app.page.context.set_offline(True)
    app.click("#forget")
    expect(app.locator("#lab > .problem")).to_contain_text("could not be reached")
    assert file.exists() and "private.txt" not in app.evaluate(STORED) + app.inner_text("body")
    app.page.context.set_offline(False)
    with app.expect_navigation():
        press(app, "Try again")
    assert not file.exists()


def test_forgetting_spares_an_answer_that_is_about_to_be_fetched(server):
    def join(session):
        request = {"data": ["[]"], "session_hash": session}
        return httpx.post(f"{api}/queue/join", json=request | {"fn_index": number}).raise_for_status()

    api, events = f"{server.address}/gradio_api", httpx.get(f"{server.address}/config").json()
    number = next(each["id"] for each in events["dependencies"] if each["api_name"] == "page_forget")
    join("warm-up")  # the first takes long, as it starts the model's worker
    httpx.get(f"{api}/queue/data", params={"session_hash": "warm-up"}, timeout=60)
    for session in ("first", "second"):
        join(session)
        time.sleep(1)
    for session in ("first", "second"):
        assert "process_completed" in httpx.get(f"{api}/queue/data", params={"session_hash": session}, timeout=60).text


class Visitor:
    def __init__(self, browser, server, tabs):
        self.context, self.server = browser.new_context(), server
        self.tabs = [tab_of(self.context, server) for _ in range(tabs)]
        self.kept, self.forgotten, self.uploads = set(), set(), set()

    def act(self, draw, word):
        index = draw.randrange(len(self.tabs))
        app = self.tabs[index]
        actions = {"paste": 4, "type": 4, "small": 1, "large": 2, "setting": 2, "sample": 1, "draft": 1}
        actions |= {"undo": 3, "redo": 1, "reload": 1, "lesson": 2, "forget": 0.5}
        [action] = draw.choices(list(actions), list(actions.values()))
        if action in ("paste", "type") and app.is_visible("#set-text"):
            app.fill("#set-text", word if action == "paste" else f"{app.input_value('#set-text')}\n{word}")
            self.kept.add(word)
        elif action in ("small", "large"):
            before = set(self.server.uploads.glob("*/*"))
            upload(app, f"{word}.txt", LARGE if action == "large" else "a\nb")  # all visitors have the same content
            self.kept.add(word)
            self.uploads |= set(self.server.uploads.glob("*/*")) - before
        elif action == "setting":
            app.fill("#set-capacity", str(draw.randrange(500, 900)))
        elif action in ("sample", "draft"):
            values = [each.get_attribute("value") for each in app.locator("#drafts option").all()]
            app.select_option("#source", draw.choice(values) if values and action == "draft" else "chat")
        elif action in ("undo", "redo") and app.is_enabled(f"header [data-history={action}]"):
            undo(app, action)
        elif action == "reload":
            self.tabs[index] = reloaded(app)
        elif action == "lesson":
            app.click(".card .close" if app.is_visible(".card") else "nav [data-lesson='1']")
        elif action == "forget":
            self.forget(index)

    def forget(self, index):
        for app in self.tabs:
            app.evaluate("window.isFromBefore = true")
        self.tabs[index].click("#forget")
        for app in self.tabs:
            app.page.wait_for_function("!window.isFromBefore")
            ready(app.page)
        assert not any(file.exists() for file in self.uploads)
        self.kept, self.forgotten, self.uploads = set(), self.forgotten | self.kept, set()


@pytest.mark.system
@pytest.mark.sample("0")
@pytest.mark.parametrize("seed", range(6))
def test_after_a_random_walk_all_that_was_typed_and_not_forgotten_is_there_and_nothing_else(browser, server, seed):
    draw, visitors = random.Random(seed), [Visitor(browser, server, tabs) for tabs in (2, 1)]
    words = [draw.randbytes(6).hex() for _ in range(70)]
    for number, word in enumerate(words):
        visitor = visitors[draw.random() < 0.3]
        shown = {app: app.input_value("#set-text") for app in visitor.tabs}
        visitor.act(draw, word)
        changed = [app for app, text in shown.items() if app.input_value("#set-text") != text]
        assert len(changed) < 2 or not visitor.kept, "one tab has changed the other"
        if number == 25:
            visitors[seed % 2].forget(0)
    for visitor in visitors:
        stored = "".join(app.evaluate(STORED) for app in visitor.tabs)
        recovered = str([reloaded(app).evaluate(RECOVERABLE) for app in visitor.tabs])
        assert {word for word in words if word in recovered} == visitor.kept and visitor.kept
        assert not any(word in stored for word in visitor.forgotten) and all(file.exists() for file in visitor.uploads)
        visitor.context.close()
