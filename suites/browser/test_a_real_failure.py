"""A real failing run, through the GitHub Action's script, both pages, and their rerun command."""

import os
import subprocess
import sys

import pytest
import yaml
from playwright.sync_api import expect

from suites.unit.helpers import ROOT, write
from suites.unit.nights import cli

CELL = "mine/quantize/fp8_static/eager/static/none/base"
CAUSE = "input is truncated, and not rounded to nearest"
SUBJECT = """
    import os

    import quantcheck
    import torch

    subject = quantcheck.Subject("mine")

    @subject.implements("quantize", recipes=["fp8_static"])
    def build(case):
        scale = case.scales["input"]
        print("reading", os.path.expanduser("~/weights"))

        def call(x):
            exact = (x.float() / scale).clamp(-448, 448)
            codes = exact.to(torch.float8_e4m3fn)
            too_far = (codes.float().abs() > exact.abs()).byte()
            return (codes.view(torch.uint8) - too_far).view(codes.dtype).float() * scale

        return call
"""


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """As a user whose home folder holds the project."""
    scratch = tmp_path_factory.mktemp("user")
    (project := scratch / "alice-private/my project").mkdir(parents=True)
    write(project / "mine.py", SUBJECT)
    write(scratch / "quantcheck", f'#!/bin/sh\nexec "{sys.executable}" -m quantcheck "$@"').chmod(
        0o755
    )
    usual = {"HOME": project.parent, "PATH": f"{scratch}:{os.environ['PATH']}", "PYTHONPATH": ROOT}

    def shell(script, **variables):
        given = os.environ | {name: str(value) for name, value in (usual | variables).items()}
        command = ["bash", "-eo", "pipefail", "-c", script]
        return subprocess.run(command, cwd=project, env=given, capture_output=True, text=True)

    return shell


def test_both_pages_and_the_job_summary_show_the_cause_and_a_command_that_works(
    shell, blank, tmp_path
):
    step = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][1]
    flags, summary = f"--cell '{CELL}' --target none -n 1", tmp_path / "summary.md"
    variables = {"RUNNER_TEMP": tmp_path, "GITHUB_STEP_SUMMARY": summary}
    done = shell(step["run"], SUBJECT="mine.py", FLAGS=flags, **variables)
    assert done.returncode == 1, done.stdout + done.stderr
    assert f"| new failure | {CAUSE} | {CELL} |" in summary.read_text()

    blank.goto((tmp_path / "quantcheck/report.html").as_uri())
    expect(blank.locator("h1")).to_have_text("quantcheck: 1 cell failed")
    expect(blank.locator(".cause > summary")).to_contain_text(CAUSE)
    expect(blank.get_by_text("reading ~/weights")).to_be_visible()
    shown = [blank.locator(".cause .command").inner_text()]

    assert cli("report", tmp_path / "quantcheck", "--out", tmp_path / "site").exit_code == 0
    blank.goto((tmp_path / "site/index.html").as_uri())
    expect(blank.locator("h1")).to_have_text("quantcheck: 1 regression")
    blank.get_by_text(CAUSE).click()
    shown.append(blank.locator(".cause .command").inner_text())
    blank.get_by_role("link", name=CELL).click()
    shown.append(blank.locator("dialog .command").inner_text())

    (command,) = {each.removeprefix("python -m ") for each in shown}
    again = shell(command)
    assert (again.returncode, CAUSE in again.stdout) == (1, True), again.stdout + again.stderr
    published = [summary, tmp_path / "quantcheck/report.html", *(tmp_path / "site").rglob("*.*")]
    assert [path for path in published if "alice-private" in path.read_text()] == []
