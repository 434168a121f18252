from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from demos.page import tabs
from tests.browser.support import current, keep_screenshot
from tests.demos.support import leaking_report
from tests.harness.serving import ROOT

pytestmark = pytest.mark.xdist_group("browser")
AXE = (ROOT / "node_modules/axe-core/axe.min.js").read_text()
QUICK = "&effort=quick&raced=job&batch_size=1&accumulation=4&checkpoint=tiny:llama&recipes=naive,isolate"
VIEWS = {  # a link, and the panel to wait for
    **{
        view.name: (f"?{urlencode(view.opened_by)}{QUICK}", view.sections and view.sections[0].name)
        for view in tabs.VIEWS
    },
    "tree": ("?view=pack&sample=pairs&share_prefixes=1&capacity=fit", "pack"),
    "lesson": ("?step=many-in-a-row", "pack"),
    "question": ("?step=one-parcel", "pack"),
}


def serious_findings(app):
    app.evaluate(AXE)
    found = app.evaluate("axe.run({ resultTypes: ['violations'] })")["violations"]
    serious = (each for each in found if each["impact"] in ("serious", "critical"))
    return [(each["id"], node["html"][:150], node["failureSummary"]) for each in serious for node in each["nodes"]]


@pytest.mark.system
@pytest.mark.sample("pack", "editor", "by_hand", "write", "stats", "detector", "home", "lesson")
@pytest.mark.parametrize("view", VIEWS)
def test_axe_finds_nothing_serious_in_light_or_dark(visit, view):
    link, panel = VIEWS[view]
    app = visit(link, reduced_motion="reduce")
    if view == "detector":
        app.set_input_files("#set-report", {"name": "r.json", "mimeType": "text/plain", "buffer": leaking_report()})
        expect(current(app, "report").locator(".measured")).to_be_visible()
    if panel and app.locator(f"#run-{panel}").count():
        app.click(f"#run-{panel}")
    if panel:
        expect(current(app, panel).locator(".origin")).to_be_attached()
    app.click("#reading summary")
    findings = []
    for theme in ("light", "dark"):
        keep_screenshot(app.page, f"{view}-{theme}")
        findings += serious_findings(app)
        app.click("#theme")
    assert not findings, "\n".join(map(str, findings))


@pytest.mark.system
def test_axe_can_fail(visit):
    app = visit()
    app.evaluate("document.querySelector('#share').textContent = ''")
    assert "button-name" in [name for name, *_ in serious_findings(app)]
