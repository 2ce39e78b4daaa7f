"""Pages are opened from files. Screenshots go to $QUANTCHECK_SCREENSHOTS, if that is set."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def blank(browser, request):
    page, problems = browser.new_page(offline=True), []
    page.set_default_timeout(20_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda sent: sent.url.startswith("file:") or problems.append(sent.url))
    page.problems = problems
    yield page
    if folder := os.environ.get("QUANTCHECK_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"))
    page.close()
    assert problems == []
