"""A made-up week of nightly runs, and the command line in this process."""

import html
import re
from unittest import mock

from click.testing import CliRunner

from benchmarks.made_up_runs import measurement, row, write_run
from quantcheck.harness.cli.main import main
from quantcheck.harness.results.codec import encode_row

NASTY = '=cmd|<img src=x onerror="document.title=1"></script>[a](http://b) &amp; \x1b[31m\ud800'
CELLS = {
    name: f"mine/linear/{recipe}/{mode}/static/none/base"
    for name, recipe, mode in [
        ("steady", "fp8_current", "eager"),
        ("breaks", "fp8_current", "default"),
        ("broke", "fp8_rowwise", "eager"),
        ("flaky", "fp8_rowwise", "default"),
        ("mended", "fp8_block", "eager"),
        ("dropped", "fp8_block", "default"),
        ("waived", "mxfp8", "eager"),
        ("emulated", "mxfp8", "default"),
        ("nowhere", "nvfp4", "eager"),
    ]
}
BENCHED = "mine/linear/fp8_current/eager/static/none/custom@256x64x128.train"


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_of(folder, *rows, planned=None, **options):
    cells = planned or [each.cell.id for each in rows]
    return write_run(
        folder, cells, [encode_row(r) for r in rows if r.outcome != "missing"], **options
    )


def timed(median, *, cell=BENCHED, **figures):
    return row(cell, bench=measurement(median, **figures), timing=None)


def agreed(runs, new, *flags):
    """The count of `compare`, which must be the page's, with the words of both."""
    result, site = cli("compare", runs, new, *flags), runs.with_name("site")
    with mock.patch("quantcheck.harness.report.dashboard.site.save_plots", return_value=[]):
        assert cli("report", runs, "--out", site, *flags).exit_code == 0
    page = (site / "index.html").read_text()
    said = result.output.splitlines()[-1], re.search("<h1>quantcheck: (.*)</h1>", page)[1]
    count, headline = (int(re.sub(r"\D", "", each) or 0) for each in said)
    assert (headline, result.exit_code) == (count, int(bool(count))), result.output
    return count, result.output, " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


def write_week(folder):
    for night in range(7):
        states = {
            "breaks": "failed" if night == 6 else "passed",
            "broke": "failed" if night >= 4 else "passed",
            "flaky": "failed" if night == 1 else "passed",
            "mended": "passed" if night == 6 else "xfailed",
            "dropped": "missing" if night == 6 else "passed",
            "waived": "xfailed" if night >= 2 else "passed",
            "nowhere": "skipped",
        }
        changes = {"emulated": {"path": "emulated"}}
        changes |= {"breaks": {"reason": NASTY, "log": NASTY}} if night == 6 else {}
        rows = [row(c, states.get(n, "passed"), **changes.get(n, {})) for n, c in CELLS.items()]
        options = {"night": night, "versions": {"mylib": "1.1" if night >= 4 else "1.0"}}
        run_of(folder / f"{night}/sm90", *rows, **options)
        plain = timed(120.0, cell=BENCHED.replace("fp8_current", "bf16"))
        run_of(
            folder / f"{night}/bench",
            timed(150.0 if night >= 5 else 100.0),
            plain,
            kind="bench",
            **options,
        )
        if night < 3:
            run_of(folder / f"{night}/sm89", *rows[:2], generation="sm89", **options)
        kinds = {"nowhere": "offline"}
        on_cpu = [row(cell, evidence=kinds.get(name, "cpu")) for name, cell in CELLS.items()]
        for shard in (1, 2) if night < 6 else (1,):
            own = on_cpu[shard - 1 :: 2]
            run_of(
                folder / f"{night}/cpu-{shard}", *own, generation="cpu", shard=[shard, 2], **options
            )
    return folder
