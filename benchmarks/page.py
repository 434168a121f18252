"""The page in Chromium: from an edit, a click or a hover to its result on screen. It needs the test extra."""

import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Page, sync_playwright

from tests.harness.serving import serving

_OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
# One event, as from a real paste. Playwright's `fill` sends one for each line.
_PASTE = "(box, text) => { box.value = text; box.dispatchEvent(new Event('input', { bubbles: true })); }"
_NEXT_FRAME = "new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)))"


def report(label: str, action: Callable[[int], Any], times: int, settle: Callable[[], Any] = lambda: None) -> None:
    seconds = []
    for turn in range(times):
        settle()
        start = time.perf_counter()
        action(turn)
        seconds.append(time.perf_counter() - start)
    print(f"{label}: median {statistics.median(seconds):.3f} s, worst {max(seconds):.3f} s, of {times}", flush=True)


def finished(page: Page, panel: str, polling: Any = "raf") -> None:
    selector = f"[data-panel={panel}][aria-busy=false]:not(.stale) figure"
    page.wait_for_function(
        "selector => document.querySelector(selector)", arg=selector, polling=polling, timeout=600_000
    )


def time_edits(page: Page) -> None:
    def edit(panel: str, turn: int) -> None:
        page.fill("#set-text", f"The {panel} password is {turn}. Do not tell anyone.\nThe password is never written.")
        finished(page, panel)

    def switch_cell(turn: int) -> None:
        page.click(f'[data-cell="16.{turn}"]')
        finished(page, "editor")

    report("Pack follows an edit", lambda turn: edit("pack", turn), 10)
    page.click("#tab-view-leak")
    finished(page, "leak")
    report("Leak follows an edit", lambda turn: edit("leak", turn), 3)
    page.select_option("#source", "secret")
    page.click("#tab-part-editor")
    finished(page, "editor")
    report("The verdict follows an edit of the mask", switch_cell, 10)


def time_gradient(page: Page) -> None:
    """On a row of 128 tokens."""

    def first_result(turn: int) -> None:
        page.fill("#set-text", "".join(f"Day {turn}.{n}: the van took the pears to the mill\n" for n in range(8)))
        page.wait_for_selector("[data-panel=gradient]:not(.stale) figure", timeout=600_000)

    page.fill("#set-capacity", "128")
    page.click("#tab-part-gradient")
    report("The first gradient follows an edit", first_result, 3, lambda: finished(page, "gradient", polling=200))
    finished(page, "gradient", polling=200)
    page.select_option("#source", "secret")


def time_detector(page: Page) -> None:
    def check(_: int) -> None:
        page.click("#run-detector")
        finished(page, "detector", polling=200)  # a look in every frame would take a core from the model

    page.click("#tab-view-detector")
    report("Detector gives every verdict", check, 1)


def time_hovers(page: Page, tokens: int) -> None:
    page.click("#tab-view-pack")
    page.fill("#set-capacity", str(tokens))
    page.locator("#set-text").evaluate(_PASTE, "one two three four five six seven\n" * (tokens // 8))
    finished(page, "pack")
    page.wait_for_function("document.querySelector('[data-plot=naive]').hasCursor")
    page.wait_for_timeout(2000)  # the plots are drawn anew
    for name, selector in (("token", "#pack-row"), ("mask", "[data-plot=naive]")):
        box: Any = page.locator(selector).bounding_box()

        def hover(turn: int, box: Any = box) -> None:
            page.mouse.move(box["x"] + 60 + 12 * turn, box["y"] + 28 + turn % 2)
            page.evaluate(_NEXT_FRAME)

        report(f"A hover on a {name}, in a row of {tokens:,}", hover, 20)


@contextmanager
def opened_app(width: int = 1366, height: int = 768) -> Iterator[Page]:
    with serving() as (address, _), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE.split())
        page = browser.new_page(viewport={"width": width, "height": height})
        page.goto(address)
        finished(page, "pack")
        yield page


def main() -> None:
    with opened_app() as page:
        time_edits(page)
        time_gradient(page)
        time_detector(page)
        for tokens in (16_000, 32_768):
            time_hovers(page, tokens)


if __name__ == "__main__":
    main()
