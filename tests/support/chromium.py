"""Pages in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. The test fails if one logs anything, opens a dialog, or asks for a file."""
    context = browser.new_context(viewport={"width": 1100, "height": 760}, offline=True)
    context.set_default_timeout(20_000)
    address, faults = (tmp_path / "page.html").as_uri(), []
    context.on("request", lambda sent: sent.url == address or faults.append(sent.url))

    def open_page(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page = context.new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert not faults
