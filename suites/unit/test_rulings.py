"""Accepting a regression and retiring a machine, in an expectations file."""

import os
import re
import subprocess
from dataclasses import replace

import pytest
import yaml

from benchmarks.made_up_runs import row
from quantcheck import Subject, UsageError
from quantcheck.harness.results.codec import encode_manifest
from quantcheck.harness.results.expectations import load_rulings
from quantcheck.harness.results.records import Request
from quantcheck.harness.results.store import load_manifest
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.session import new_manifest
from suites.unit.helpers import ROOT, write
from suites.unit.nights import CELLS, agreed, run_of, timed

A, B = CELLS["steady"], CELLS["breaks"]


def pasted(page, folder):
    """The entries that the page offers, with a reason."""
    entries = re.findall(r"\[\[(?:accept|retire)\]\].*?reason = ..", page)
    text = re.sub(r" (?=\w+ = )", "\n", "\n".join(entries)).replace('""', '"agreed on"')
    return write(folder / "known.toml", text)


@pytest.mark.parametrize(
    ("good", "bad", "worse"),
    [
        ([row(A)], [row(A, "failed")], [row(A, "missing")]),
        ([row(A)], [row(A, "missing")], [row(A, "failed")]),
        ([row(A), row(B)], [row(B)], [row(B, "failed")]),
        ([row(A)], [row(A, "skipped")], [row(A, "failed")]),
        ([row(A)], [row(A, path="emulated")], [row(A, evidence="offline")]),
        ([timed(100)], [timed(150)], [timed(200)]),
    ],
    ids=["failure", "missing", "unplanned", "skip", "weaker", "slower"],
)
def test_the_page_s_entry_accepts_a_regression_and_not_the_next(good, bad, worse, tmp_path):
    runs = tmp_path / "runs"
    for night in range(6):
        run_of(runs / str(night), *(good if night < 3 else bad), night=night)
    count, _, page = agreed(runs, runs / "5")
    flags = "--expect", pasted(page, tmp_path)
    assert (count, agreed(runs, runs / "5", *flags)[0]) == (1, 0)
    run_of(runs / "6", *bad, night=6)
    assert agreed(runs, runs / "6", *flags)[0] == 0
    run_of(runs / "7", *worse, night=7)
    count, said, _ = agreed(runs, runs / "7", *flags)
    assert (count, "first bad 2030-01-08" in said) == (1, True)


def test_the_page_s_entry_names_no_cell_of_another_cause(tmp_path):
    runs, names = tmp_path / "runs", ("steady", "flaky", "breaks")  # of two recipes and two modes
    run_of(runs / "0", *(row(CELLS[name]) for name in names))
    failed = [row(CELLS[n], "failed", reason="other" if n == "breaks" else "one") for n in names]
    page = agreed(runs, run_of(runs / "1", *failed, night=1))[2]
    known = pasted(page.partition("new failure other")[0], tmp_path)
    assert agreed(runs, runs / "1", "--expect", known)[0] == 1


def test_the_page_s_entry_outlasts_an_upgrade_and_spares_another_line_of_torch(tmp_path):
    runs = tmp_path / "runs"
    for night, line in enumerate(["2.13", "2.13", "2.14"]):
        for name, torch, reason in (("a", line, "one"), ("b", "2.16.0.dev1", "other")):
            made = row(A, "failed", reason=reason) if night else row(A)
            run_of(runs / f"{night}/{name}", made, night=night, versions={"torch": torch})
        if night == 1:
            known = pasted(agreed(runs, runs / "1")[2].partition("new failure other")[0], tmp_path)
    count, said, _ = agreed(runs, runs / "2", "--expect", known)
    assert (count, "broken earlier: 1\n  sm90, torch 2.16 nightly" in said) == (1, True)


def test_the_workflow_keeps_the_nights_that_a_verdict_needs(tmp_path):
    steps = yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())["jobs"]["publish"]
    (step,) = (each for each in steps["steps"] if each.get("working-directory") == "history")
    runs, known = tmp_path / "runs", '[[accept]]\nmode = "eager"\ndate = 2030-01-15\nreason = "x"'
    for night in range(1, 91):
        outcome = "failed" if night >= 13 else "passed"
        run = run_of(runs / str(night), row(A, outcome), row(B, outcome), night=night)
    carried = replace(load_manifest(run), rulings=load_rulings(write(tmp_path / "k.toml", known)))
    (run / "run.json").write_text(encode_manifest(carried))
    given = os.environ | {"GITHUB_RUN_NUMBER": "90", "RUNNER_TEMP": str(tmp_path)}
    script = step["run"].partition("git add")[0]
    subprocess.run(["bash", "-ec", script], cwd=runs, env=given, check=True)
    assert sorted(int(each.name) for each in runs.iterdir())[:6] == [1, 10, 14, 20, 30, 31]
    assert agreed(runs, run)[0] == 1


def test_an_entry_that_names_nothing_is_a_warning(tmp_path):
    known = write(tmp_path / "k.toml", '[[accept]]\nop = "liner"\ndate = 2030-01-02\nreason = "x"')
    run = run_of(tmp_path / "runs/0", row(A))
    assert "no result matches the accept" in agreed(run.parent, run, "--expect", known)[1]


def test_an_acceptance_does_not_reach_a_later_failure_of_the_same_cell(tmp_path):
    known = write(tmp_path / "known.toml", '[[accept]]\ndate = 2030-01-02\nreason = "then"')
    for night, outcome in enumerate(["passed", "failed", "passed", "failed"]):
        run = run_of(tmp_path / f"runs/{night}", row(A, outcome), night=night)
        assert agreed(tmp_path / "runs", run, "--expect", known)[0] == (night == 3)


def test_retiring_ends_a_silent_machine_s_regressions_and_hides_no_machine_that_reports(tmp_path):
    runs = tmp_path / "runs"
    for night in range(5):
        outcome = "failed" if night >= 2 else "passed"
        run_of(runs / f"{night}/new", row(A, outcome), night=night)
        if night < 3:
            run_of(runs / f"{night}/old", row(A, outcome), night=night, generation="sm89")
    count, _, page = agreed(runs, runs / "4")
    offered = pasted(re.search(r"\[\[retire.*?reason = ..", page)[0], tmp_path)
    everything = write(tmp_path / "all.toml", '[[retire]]\ndate = "2031-01-01"\nreason = "all"')
    assert count == 3
    for known in (offered, everything):
        count, said, page = agreed(runs, runs / "4", "--expect", known)
        assert (count, "sm89" in said, "sm89, torch" in page) == (1, False, False)


def test_a_run_carries_the_rulings_and_the_skips_of_its_subject_s_file(tmp_path):
    text = '[[accept]]\ndate = 2030-01-02\nregression = "failure"\nreason = "known"\n'
    text += '[[skip]]\nreason = "too slow"'
    subject = Subject("mine", expectations=write(tmp_path / "mine.toml", text))
    subject.implements("linear", recipes=["fp8_current"])(lambda case: None)
    planned = new_manifest(Planner(Request(), [subject]), [])
    other, runs = A.replace("mine", "theirs"), tmp_path / "runs"
    run_of(runs / "0", row(A), row(B), row(other))
    for night in (1, 2):
        tonight = row(A, "failed"), row(B, "skipped", reason="too slow"), row(other, "failed")
        run = run_of(runs / str(night), *tonight, night=night)
        carried = {"rulings": planned.rulings, "skip_reasons": planned.skip_reasons}
        (run / "run.json").write_text(encode_manifest(replace(load_manifest(run), **carried)))
        count, said, _ = agreed(runs, run)
        # The skip is shown on its first night, and a subject accepts only its own cells.
        assert (count, "accepted: 1" in said, other in said) == (3 - night, True, True)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("[[accept]]\ndate = 2030-01-02", "accept 1: every entry needs a `reason`"),
        ('[[accept]]\nreason = "x"', "needs the `date`"),
        ('[[accept]]\nreason = "x"\ndate = "1/2/2030"', "needs the `date`"),
        ('[[accept]]\nreason = "x"\ndate = 2030-01-02\nregression = "slow"', "mean 'slower'"),
        ('[[retire]]\nreason = "x"\ndate = 2030-01-02\nop = "linear"', "unknown key 'op'"),
        ('[[retire]]\nreason = "x"\ndate = 2030-01-02\ntorch = 2.10', "must be a string"),
        ('[[retire]]\nreason = "x"\ndate = 2030-01-02\ntorch = "2.13.0"', "`torch` is a line"),
        ('[[retire]]\nreason = "x"\ndate = 2030-01-02\ngeneration = "sm9"', "sm9"),
        ('[retire]\nreason = "x"', "double brackets"),
    ],
)
def test_a_bad_ruling_is_named(entry, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        load_rulings(write(tmp_path / "known.toml", entry))
