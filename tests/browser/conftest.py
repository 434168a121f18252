import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.proxy import ROOT_PATH, proxying
from tests.browser.support import keep_screenshot, ready
from tests.harness.serving import free_port, serving

OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
WAIT_MS = 300_000  # a Speed run on a busy machine
expect.set_options(timeout=WAIT_MS)


class Server(ExitStack):
    def __init__(self, uploads, **environment):
        super().__init__()
        self.uploads, self.port = uploads, free_port()
        self.environment = {"GRADIO_TEMP_DIR": str(uploads), "GRADIO_SERVER_PORT": str(self.port), **environment}
        self.start()

    def start(self):
        self.address, _ = self.enter_context(serving(OMP_NUM_THREADS="1", **self.environment))


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("uploads")) as found:
        yield found


@pytest.fixture(scope="package")
def hosted(tmp_path_factory):
    """In public mode, behind a proxy with a root path, and inside a frame on a page of another origin."""
    with (
        Server(tmp_path_factory.mktemp("uploads"), GRADIO_ROOT_PATH=ROOT_PATH) as found,
        proxying(found.port) as proxy,
        proxying(None, proxy + ROOT_PATH) as found.outer_address,
    ):
        yield found


@pytest.fixture(scope="package")
def browser():
    installed = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=installed, args=OFFLINE.split())


@pytest.fixture
def place():
    """Where `visit` goes. A test marked `everywhere` runs in both places."""
    return "direct"


@pytest.fixture
def visit(browser, place, request):
    """Opens the app as a new visitor, and gives its frame. A script error, or a request to another host, fails."""
    is_hosted = place == "hosted"
    address = (
        request.getfixturevalue("hosted").outer_address if is_hosted else request.getfixturevalue("server").address
    )
    pages, faults = [], []

    def open_page(link="", width=1366, height=768, **options):
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.set_default_timeout(WAIT_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(("http://127.0.0.1:", "data:", "blob:")) or faults.append(r.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"{address}/{link}")
        pages.append(page)
        return ready(page)

    yield open_page
    for page in pages:
        keep_screenshot(page, request.node.name)
        page.close()
    assert not faults
