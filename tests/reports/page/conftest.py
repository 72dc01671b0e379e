import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from pipeline.reports.views.html import render_page
from pipeline.reports.views.page_data import Surroundings
from tests.support.system import require

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    require(path, "Chromium is not on PATH: install it, or name it in $CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    """The test fails if the page logs an error, or fetches anything by itself."""
    page, trouble = browser.new_page(), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: "favicon" in message.location["url"] or trouble.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    yield page
    page.close()
    assert trouble == []


@pytest.fixture
def show(page, tmp_path):
    """Opens a report's page."""

    def open_page(report, diff=None, **around):
        file = tmp_path / "report.html"
        file.write_bytes(render_page(report, Surroundings(diff=diff, **around)))
        page.goto(file.as_uri())
        return page

    return open_page
