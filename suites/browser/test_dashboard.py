"""The site, opened from files. Screenshots go to $QUANTCHECK_SCREENSHOTS, if that is set."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from suites.unit.nights import CELLS, cli, write_week

SM90 = "sm90, torch 2.13"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    assert cli("report", write_week(folder / "runs"), "--out", folder / "site").exit_code == 0
    return (folder / "site" / "index.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, site, request):
    page, problems = browser.new_page(offline=True), []
    page.set_default_timeout(20_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda sent: sent.url.startswith("file:") or problems.append(sent.url))
    page.goto(site)
    yield page
    if folder := os.environ.get("QUANTCHECK_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"))
    page.close()
    assert problems == []


def listed(page):
    return page.locator("#table tbody th").all_inner_texts()


def test_what_broke_where_and_since_when_comes_first(page):
    first = page.locator(".card").first
    expect(first.locator("h3")).to_have_text(SM90)
    for words in ("1 new failure", "mylib 1.0 → 1.1", "1 slower"):
        expect(first.get_by_text(words)).to_be_in_viewport()
    assert page.locator("h2").all_inner_texts()[:2] == ["What changed", "Grid"]


def test_filters_live_in_the_address(page):
    page.select_option("[name=recipe]", "fp8_rowwise")
    page.select_option("[name=view]", "cells")
    page.select_option("[name=show]", "flaky")
    assert listed(page) == [CELLS["flaky"]]
    page.get_by_role("link", name="Trends").click()
    page.reload()
    assert listed(page) == [CELLS["flaky"]]
    expect(page.locator("[name=recipe]")).to_have_value("fp8_rowwise")
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#count")).to_have_text("11 of 11 cells")


def test_the_lists_lead_to_their_cells(page):
    page.get_by_text("cells have run on no GPU").click()
    page.get_by_role("link", name="1 of mine/linear").click()
    expect(page.locator("#table tbody th")).to_have_text([CELLS["nowhere"]])
    page.get_by_text(f"{SM90}: 1 xfailed").click()
    page.get_by_role("row", name="xfailed 4 numerics").get_by_role("link").click()
    expect(page.locator("#table tbody th")).to_have_text([CELLS["waived"]])
    page.go_back()
    expect(page.locator("#table tbody th")).to_have_text([CELLS["nowhere"]])


def test_a_cell_shows_its_checks_log_history_and_command_as_text(page):
    page.get_by_role("link", name=CELLS["breaks"]).first.click()
    details = page.get_by_role("dialog")
    expect(details.get_by_role("row", name="numerics output failed gpu 1 0.1")).to_be_visible()
    expect(details.get_by_text("quantcheck run --subject mine.py --op linear")).to_be_visible()
    expect(details.locator("pre").last).to_contain_text('<img src=x onerror="document.title=1">')
    expect(details.get_by_role("group", name="History").locator("tbody tr")).to_have_count(7)
    assert page.locator("img[src=x]").count() == 0
    assert page.title().startswith("quantcheck")
    details.get_by_role("link", name="sm89").click()
    expect(details.get_by_role("group", name="History").locator("tbody tr")).to_have_count(3)


def tab_to(page, selector):
    for _ in range(80):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    raise AssertionError(f"the keyboard never reaches {selector}")


def test_by_keyboard_alone(page):
    tab_to(page, "[name=text]")
    page.keyboard.type("rowwise/eager")
    tab_to(page, "#table a")
    page.keyboard.press("Enter")
    expect(page.locator("#table tbody th")).to_have_text([CELLS["broke"]])
    tab_to(page, "#table a")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Close")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#table a").first).to_be_focused()
    expect(page).to_have_url(re.compile(r"#(?!.*cell=).*text=rowwise"))


@pytest.mark.parametrize(
    "view", ["", "#view=cells", f"#cell={CELLS['breaks']}&on={SM90}"], ids=["top", "cells", "cell"]
)
def test_at_phone_width_only_tables_and_plots_scroll_sideways(page, site, view):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(site + view)
    expect(page.locator("dialog[open]")).to_have_count(int("cell=" in view))
    overflow = "nodes => Math.max(...nodes.map(node => node.scrollWidth - node.clientWidth))"
    assert page.locator("html, dialog").evaluate_all(overflow) <= 0


def test_no_state_is_told_by_colour_alone_and_only_a_gpu_pass_is_filled_green(page, site):
    page.goto(site + "#view=cells")
    expect(page.locator("#table tbody th")).to_have_count(11)
    look = "nodes => nodes.map(node => [node.innerText, getComputedStyle(node).backgroundColor])"
    fills = dict(page.locator("#table .state").evaluate_all(look))
    assert {"✓ GPU pass", "≈ emulated on GPU", "○ CPU only", "◌ offline only", "✗ failed"} <= set(
        fills
    )
    assert [words for words, fill in fills.items() if fill == fills["✓ GPU pass"]] == ["✓ GPU pass"]


def test_every_plot_loads(page):
    images = page.locator("img").all()
    assert len(images) == 6
    for image in images:
        image.scroll_into_view_if_needed()
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 500
