import os

import pytest
from playwright.sync_api import expect

everywhere = pytest.mark.parametrize("place", ["direct", pytest.param("hosted", marks=pytest.mark.slow)])


def keep_screenshot(page, name):
    if folder := os.environ.get("PACKING_SCREENSHOTS"):
        page.wait_for_function("[...document.querySelectorAll('.plot')].every((p) => p.hasCursor || !p.isNear)")
        page.screenshot(path=f"{folder}/{name}.png", animations="disabled")


def ready(page):
    """The app's frame, once it takes input."""
    app = page.frames[-1]
    app.wait_for_selector("#lab:not([inert])")
    return app


def reloaded(app):
    page = app.page
    page.reload()
    return ready(page)


def current(app, panel):
    """A panel, once it shows the finished result of the present settings."""
    return app.locator(f"[data-panel={panel}][aria-busy=false]:not(.stale)")


def lead(app, panel):
    return current(app, panel).locator(".lead")


def open_view(app, name):
    app.get_by_role("tab", name=name, exact=True).click()


def press(app, name):
    app.get_by_role("button", name=name).first.click()


def chosen_source(app):
    return app.locator("#source option:checked")


def upload(app, name, content):
    app.set_input_files("#set-file", {"name": name, "mimeType": "text/plain", "buffer": content.encode()})
    expect(app.locator("#file-in-use")).to_contain_text(f"{name}, {len(content.encode()):,} bytes")


def link_of(app):
    app.click("#share")
    return "?" + app.input_value("#link input").partition("?")[2]


def downloaded(app, name):
    with app.page.expect_download() as event:
        press(app, f"Download {name}")
    return event.value.path().read_text()


def drawn(app, plot):
    found = app.locator(f"[data-plot={plot}]")
    found.scroll_into_view_if_needed()
    app.wait_for_function("plot => plot.hasCursor", arg=found.element_handle())
    return found


def place_in(app, plot, x, y):
    """Data coordinates -> the page's."""
    found = drawn(app, plot)
    script = "(p, [x, y]) => [p._fullLayout.xaxis, p._fullLayout.yaxis].map((a, i) => a._offset + a.l2p([x, y][i]))"
    (left, top), box = found.evaluate(script, [x, y]), found.bounding_box()
    return box["x"] + left, box["y"] + top
