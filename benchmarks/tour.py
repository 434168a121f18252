"""Records the README's animation, docs/tour.gif, from the running app. It needs the test extra."""

import io
from collections.abc import Iterator

from PIL import Image
from playwright.sync_api import Page

from tests.harness.serving import ROOT

from .page import finished, opened_app

_RULE = "k <= q and example[q] == example[k]"


def scenes(page: Page) -> Iterator[int]:
    """Sets up each frame, and yields the milliseconds for which it stays."""
    yield 2000
    for token in (14, 18, 22):
        page.locator("#pack-row .token").nth(token).hover()
        yield 600
    page.click("#tab-view-leak")
    finished(page, "leak")
    yield 3500
    page.click("#tab-part-gradient")
    finished(page, "gradient")
    yield 3500
    page.click("#tab-view-by_hand")
    finished(page, "head")
    yield 3000
    page.click("#tab-view-write")
    page.get_by_text("2. Block-diagonal").click()
    for rule in ("k <= q", _RULE):
        page.fill("#set-may_read", rule)
        finished(page, "rules")
        yield 2000


def main() -> None:
    frames, durations = [], []
    with opened_app(width=1280, height=760) as page:
        for duration in scenes(page):
            page.wait_for_timeout(1500)  # the plots are drawn
            frames.append(Image.open(io.BytesIO(page.screenshot())).convert("RGB").quantize(128))
            durations.append(duration)
    frames[0].save(ROOT / "docs/tour.gif", save_all=True, append_images=frames[1:], duration=durations, loop=0)


if __name__ == "__main__":
    main()
