"""How `quantcheck report` grows with the number of nights, on made-up runs.

    python -m benchmarks.dashboard_scale --nights 7 --nights 70

Each night has 4 generations of 5,000 cells, and takes 45 MB on disk. With Playwright and Chromium,
it also times the page until its grid is drawn.
"""

import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks.made_up_runs import row, write_run
from quantcheck.harness.results.codec import encode_row

_ROOT = Path(__file__).parents[1]
GENERATIONS = ("sm89", "sm90", "sm100", "gfx942")
_OUTCOMES = {"passed": 90.0, "skipped": 7.0, "xfailed": 3.0}
_FAILURES_IN_A_RUN = 10


def make_nights(folder: Path, nights: range, cells: int) -> None:
    axes = (
        "mine",
        [f"op{i}" for i in range(10)],
        [f"recipe{i}" for i in range(10)],
        ["eager", "default"],
    )
    combinations = itertools.product(
        [axes[0]], *axes[1:], ["static"], ["none"], map("variant{}".format, range(cells // 200 + 1))
    )
    ids = ["/".join(parts) for parts in itertools.islice(combinations, cells)]
    lines = {name: encode_row(row("/" * 6, name)) for name in (*_OUTCOMES, "failed")}
    for generation, night in itertools.product(GENERATIONS, nights):
        outcomes = random.Random(generation).choices(
            list(_OUTCOMES), list(_OUTCOMES.values()), k=cells
        )
        for index in random.Random(f"{generation}{night}").sample(range(cells), _FAILURES_IN_A_RUN):
            outcomes[index] = "failed"
        own = (
            lines[outcome].replace("/" * 6, cell, 1)
            for cell, outcome in zip(ids, outcomes, strict=True)
        )
        write_run(folder / f"{night}-{generation}", ids, own, night=night, generation=generation)


def seconds_to_open(page: Path) -> float | None:
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        return None
    if not (chromium := shutil.which("chromium")):
        return None
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        started = time.perf_counter()
        tab.goto(f"{page.as_uri()}#cells")
        tab.wait_for_selector("#table tbody tr")
        return time.perf_counter() - started


@click.command(help=__doc__)
@click.option("--nights", multiple=True, default=[7, 70], type=click.IntRange(min=1))
@click.option("--cells", default=5000, type=click.IntRange(min=_FAILURES_IN_A_RUN))
def main(nights: list[int], cells: int) -> None:
    print("nights  report (s)  for each night (s)  peak memory (MB)  page (s)")
    with tempfile.TemporaryDirectory() as scratch:
        runs, site = Path(scratch, "runs"), Path(scratch, "site")
        for made, count in itertools.pairwise([0, *sorted(nights)]):
            make_nights(runs, range(made, count), cells)
            started, command = time.perf_counter(), [sys.executable, "-m", "quantcheck", "report"]
            process = subprocess.Popen(
                [*command, runs, "--out", site], stdout=subprocess.DEVNULL, cwd=_ROOT
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
            if status:
                raise SystemExit("the report failed")
            opened = seconds_to_open(site / "index.html")
            page = "no browser" if opened is None else f"{opened:.2f}"
            figures = count, seconds, seconds / count, usage.ru_maxrss / 1024, page
            print("{:6}  {:10.1f}  {:18.2f}  {:16.0f}  {:>8}".format(*figures), flush=True)


if __name__ == "__main__":
    main()
