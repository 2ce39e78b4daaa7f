"""What the site says of a made-up week."""

import datetime
import re

import pytest
from playwright.sync_api import expect

from suites.unit.nights import BENCHED, CELLS, cli, write_week

SM90 = "sm90, torch 2.13"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    assert cli("report", write_week(folder / "runs"), "--out", folder / "site").exit_code == 0
    return (folder / "site" / "index.html").as_uri()


@pytest.fixture
def page(blank, site):
    blank.goto(site)
    return blank


def listed(page):
    return page.locator("#table tbody th")


def test_the_first_screen_says_what_is_broken_slower_and_silent_and_since_when(page):
    expect(page.locator("header")).to_contain_text("Not reported: sm89")
    for machine, question, words in (
        (SM90, "Broken", r"2\s+since Jan\s5"),
        (SM90, "Slower", r"1\s+since Jan\s6"),
        ("sm89", "Silent", r"1 job\s+since Jan\s3"),
        ("cpu", "Less checked", r"4\s+since Jan\s7"),
    ):
        answer = page.locator(".health tr", has_text=machine).locator(f"[data-title='{question}']")
        expect(answer).to_have_text(re.compile(words))
        expect(answer).to_be_in_viewport()
    expect(page.locator(".versions", has_text="mylib 1.0 → 1.1")).to_be_in_viewport()


def test_a_box_of_the_heat_map_leads_to_its_skips_and_xfails_by_reason(page):
    page.get_by_role("link", name="sm90 linear mxfp8: 1 xfailed, 1 emulated on GPU").click()
    expect(listed(page)).to_have_text([CELLS["waived"], CELLS["emulated"]])
    expect(page.locator("#reasons li")).to_contain_text(["1 xfailed numerics (output): expected"])


def test_the_lists_lead_to_their_cells(page):
    page.get_by_role("link", name="Gaps").click()
    page.get_by_role("link", name="1 of mine/linear").click()
    expect(listed(page)).to_have_text([CELLS["nowhere"]])
    page.get_by_role("link", name="Skips and xfails").click()
    page.get_by_role("row", name="5 nights").get_by_role("link").click()
    expect(listed(page)).to_have_text([CELLS["waived"]])


def test_a_slower_cell_says_on_which_machine_and_an_old_result_says_its_day(page, site):
    page.goto(site + "#show=slower")
    expect(page.locator("#table tbody td")).to_have_text(["", re.compile("slower"), ""])
    page.select_option("[name=show]", "old")
    old = page.locator("#table tbody td").first
    expect(old).to_contain_text("from Jan 3")
    expect(old.locator(".state")).not_to_have_css("background-color", "rgb(20, 104, 47)")


def test_a_cell_shows_its_checks_log_history_and_command_as_text(page):
    page.locator(".cause", has_text="new failure").locator("summary").click()
    page.get_by_role("link", name=CELLS["breaks"]).first.click()
    details = page.get_by_role("dialog")
    expect(details.get_by_role("row", name="numerics output failed gpu 1 0.1")).to_be_visible()
    expect(details.locator(".command")).to_have_text(
        re.compile("mine.py .* --require-device sm90$")
    )
    expect(details.locator(".log")).to_contain_text('<img src=x onerror="document.title=1">')
    expect(details.get_by_role("group", name="History").locator("tbody tr")).to_have_count(7)
    assert page.locator("img[src=x]").count() == 0
    assert page.title().startswith("quantcheck")
    details.get_by_role("link", name="sm89").click()
    expect(details.get_by_role("group", name="History").locator("tbody tr")).to_have_count(3)


def test_a_plot_shows_the_cell_and_the_versions_under_the_pointer(page):
    page.get_by_role("link", name="Speed").click()
    for title in ("Latency (µs)", "Throughput (TFLOP/s)"):
        plot = page.get_by_role("img", name=title, exact=True).locator(".u-over")
        box = plot.bounding_box()
        # The fifth night of seven, on the fastest line.
        place = {"x": box["width"] * 4.5 / 7, "y": box["height"] * (0.8 if "µ" in title else 0.2)}
        plot.hover(position=place)
        for words in (BENCHED, "2030-01-05", "That night: mylib 1.0 → 1.1"):
            expect(page.locator(".tip:visible")).to_contain_text(words)
    plot.click(position=place)
    expect(page.locator("#details-title")).to_have_text(BENCHED)


def test_every_image_has_its_height_before_it_loads(page):
    page.get_by_role("link", name="Speed").click()
    page.locator("#speed summary").click()
    images = page.locator("img").all()
    assert len(images) == 5
    for image in images:
        before = image.bounding_box()["height"]
        image.scroll_into_view_if_needed()
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 500
        assert image.bounding_box()["height"] == pytest.approx(before, abs=3)


@pytest.mark.parametrize("hours", [25, 36])
def test_an_old_newest_run_gets_a_notice(blank, site, hours):
    newest = datetime.datetime(2030, 1, 7, 2, tzinfo=datetime.UTC)
    blank.clock.set_fixed_time(newest + datetime.timedelta(hours=hours))
    blank.goto(site)
    expect(blank.get_by_text(f"is {hours} hours old")).to_be_visible(visible=hours == 36)


@pytest.mark.parametrize(
    "view", ["overview", "cells", "speed", "waivers", f"cell={CELLS['breaks']}"]
)
def test_at_phone_width_only_tables_scroll_sideways(page, site, view):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{site}#{view}")
    expect(page.locator("dialog[open]")).to_have_count(int("cell=" in view))
    overflow = "nodes => Math.max(...nodes.map(node => node.scrollWidth - node.clientWidth))"
    assert page.locator("html, dialog").evaluate_all(overflow) <= 0
    if view == "cells":
        assert listed(page).first.bounding_box()["width"] < 160


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_no_state_is_told_by_colour_alone_and_only_a_gpu_pass_is_filled_green(page, site, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto(site + "#cells")
    expect(listed(page)).to_have_count(11)
    look = "nodes => nodes.map(node => [node.innerText, getComputedStyle(node).backgroundColor])"
    fills = dict(page.locator("#table .state:not(.old)").evaluate_all(look))
    assert {"✓ GPU pass", "≈ emulated on GPU", "○ CPU only", "◌ offline only", "✗ failed"} <= {
        *fills
    }
    assert [words for words, fill in fills.items() if fill == fills["✓ GPU pass"]] == ["✓ GPU pass"]
