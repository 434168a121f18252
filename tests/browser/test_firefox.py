"""One journey in Firefox. Playwright drives only its own build of it, so this uses Mozilla's driver."""

import shutil

import pytest
from marionette_driver import By, Wait
from marionette_driver.marionette import Marionette

from tests.harness.serving import free_port

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.skipif(not FIREFOX, reason="needs Firefox")]


@pytest.fixture
def firefox(tmp_path):
    offline = {"network.dns.disabled": True}  # so that it reaches only the app
    browser = Marionette(prefs=offline, bin=FIREFOX, port=free_port(), headless=True, gecko_log=str(tmp_path / "log"))
    browser.start_session()
    browser.timeout.implicit = 300
    browser.set_window_rect(width=1366, height=900)
    yield browser
    browser.quit()
    browser.cleanup()


@pytest.mark.system
def test_a_journey_through_edits_files_lessons_the_mask_and_a_link(firefox, server, tmp_path):
    def find(selector):
        return firefox.find_element(By.CSS_SELECTOR, f"#lab:not([inert]) {selector}")

    def expect(selector, text):
        script = "return document.querySelector(arguments[0])?.textContent ?? ''"
        Wait(firefox, 300).until(
            lambda _: text in firefox.execute_script(script, [selector]), message=f"{selector}: {text}"
        )

    firefox.navigate(server.address)
    assert find("[data-plot=naive] .heatmaplayer image").rect["width"] > 200
    find("#set-text").send_keys("\nOne more.")
    expect("[data-panel=pack] .lead", "9 padded rows")
    firefox.refresh()
    expect("[data-panel=pack] .lead", "9 padded rows")
    (tmp_path / "a.txt").write_text("a\nb\nc")
    find("#set-file").send_keys(str(tmp_path / "a.txt"))
    expect("[data-panel=pack] .lead", "3 padded rows")

    firefox.navigate(f"{server.address}/?lesson=4&step=2")
    expect(".card[data-ready]", "banana")
    find(".card .next").click()
    find('[data-cell="16.4"]').click()
    expect(".outcome", "through 1 cell")
    find("#share").click()
    link = find("#link input").get_property("value")
    firefox.go_back()
    expect(".card h2", "The secret is safe")
    firefox.navigate(link)
    expect(".outcome", "through 1 cell")
    find(".card .close").click()
    expect("#file-in-use", "a.txt")
