"""The address, the browser's history, old links and the keyboard."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.made_up_runs import row
from suites.unit.nights import cli, run_of

CELLS = [f"mine/linear/recipe{n % 3}/eager/static/none/v{n}" for n in range(150)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("navigation")
    for night, torch in enumerate(("2.13.0", "2.14.0")):
        for generation in ("sm90", "sm100"):
            rows = [row(c, "failed" if night and n < 19 else "passed") for n, c in enumerate(CELLS)]
            made = {"night": night, "generation": generation, "versions": {"torch": torch}}
            run_of(folder / f"runs/{night}/{generation}", *rows, **made)
    assert cli("report", folder / "runs", "--out", folder / "site").exit_code == 0
    return folder / "site"


@pytest.fixture
def visit(blank, folder):
    def visit(address=""):
        blank.goto(f"{(folder / 'index.html').as_uri()}#{address}")
        return blank

    return visit


def open_and_close(page, link):
    link.click()
    expect(page.get_by_role("button", name="Close")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(re.compile("cell="))


def test_a_closed_cell_stays_closed_and_leaves_no_step_in_the_history(visit):
    page = visit()
    page.get_by_role("link", name="Cells", exact=True).click()
    for index in (0, 3):
        open_and_close(page, page.locator("#table a").nth(index))
    page.locator("#table a").first.click()
    page.get_by_role("dialog").get_by_role("link", name="sm100").click()
    expect(page).to_have_url(re.compile("on=sm100"))
    page.get_by_role("button", name="Close").click()
    expect(page).not_to_have_url(re.compile("cell="))
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#count")).to_contain_text("page 2 of 2")
    for _ in range(2):
        expect(page.locator("dialog[open]")).to_have_count(0)
        page.go_back()
    expect(page.locator(".health")).to_be_visible()


def test_filters_live_in_the_address_and_back_undoes_each(visit):
    page = visit("cells")
    page.select_option("[name=recipe]", "recipe1")
    page.select_option("[name=show]", "unexpected")
    page.locator("[name=text]").press_sequentially("v16")
    page.reload()
    for count in (1, 6, 50):
        expect(page.locator("#count")).to_have_text(f"{count} of 150 cells")
        page.go_back()
    page.go_forward()
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#count")).to_contain_text("150 of 150 cells")


def test_a_cause_is_one_line_and_its_cells_filter_nothing(visit):
    page = visit()
    (cause,) = page.locator(".cause").all()
    cause.locator("summary").click()
    open_and_close(page, cause.locator("[data-cell]").first)
    expect(cause).to_be_in_viewport()
    expect(page).not_to_have_url(re.compile("column|on="))
    cause.get_by_role("link", name="All 38 cells").click()
    expect(page.locator("#table .state.bad")).to_have_count(38)
    expect(page.locator("#table tbody th").first).to_be_in_viewport()


def test_a_shared_cell_closes_onto_its_list(visit):
    page = visit(f"show=failed&cell={CELLS[0]}&on=sm100, torch 2.13")  # before the upgrade
    expect(page.locator("dialog [aria-current]")).to_have_text("sm100, torch 2.14")
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#table tbody th").first).to_be_in_viewport()
    expect(page).to_have_url(re.compile("#show=failed$"))


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("show=slower+still", 'matches show "slower still"'),
        ("column=sm89,+torch+2.13", 'matches column "sm89, torch 2.13"'),
        (f"cell={CELLS[0]}&on=sm89,+torch+2.13", "no result for this cell on sm89"),
        ("cell=gone/a/b/c/d/e/f", "have no such cell"),
    ],
)
def test_an_old_link_says_what_is_gone_and_shows_nothing_else(visit, address, words):
    page = visit(address)
    expect(page.get_by_text(words)).to_be_visible()
    expect(page.locator("#table tbody tr, dialog table")).to_have_count(0)


def test_data_that_fails_to_load_can_be_tried_again(visit, folder):
    hidden = (chunk := folder / "cells/0.js").rename(folder / "hidden")
    try:
        page = visit(f"cell={CELLS[0]}")
        expect(page.get_by_role("alert")).to_contain_text("cells/0.js did not load")
    finally:
        hidden.rename(chunk)
    page.problems.clear()
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("group", name="Checks")).to_be_visible()


def test_the_header_and_the_names_stay_in_view(visit):
    page = visit("cells")
    page.set_viewport_size({"width": 360, "height": 900})
    page.locator(".grid").evaluate("grid => { grid.scrollIntoView(); grid.scrollTo(1e4, 1e5); }")
    expect(page.locator("#table thead th").last).to_be_in_viewport()
    expect(page.locator("#table tbody th").last).to_be_in_viewport(ratio=0.9)


def tab_to(page, selector):
    for _ in range(80):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    raise AssertionError(f"the keyboard never reaches {selector}")


def test_by_keyboard_alone(visit):
    page = visit()
    tab_to(page, "[data-tab=cells]")
    page.keyboard.press("Enter")
    tab_to(page, "[name=text]")
    page.keyboard.type("v149")
    tab_to(page, "#table a")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Close")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page).to_have_url(re.compile(r"#(?!.*cell=).*text=v149"))
    expect(page.locator("#table a").first).to_be_focused()
