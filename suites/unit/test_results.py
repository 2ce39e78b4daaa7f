"""A run's folder, and the page made from it."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from quantcheck.harness.report import messages
from quantcheck.harness.report.html import render_report
from quantcheck.harness.results.codec import encode_row
from quantcheck.harness.results.records import Evidence, Outcome, Row
from quantcheck.harness.results.store import Run, RunWriter, load_run
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from suites.unit.stored import CELL, MANIFEST, OTHER, PASSED


@pytest.fixture
def writer(tmp_path):
    writer = RunWriter(tmp_path)
    writer.write_manifest(MANIFEST)
    yield writer
    writer.close()


def test_the_last_line_wins_and_the_unreported_are_missing(writer):
    writer.append(Row(cell=CELL, outcome=Outcome.CRASHED), PASSED)
    run = load_run(writer.folder)
    assert run.manifest == MANIFEST
    assert (run.rows[0], run.rows[1].outcome) == (PASSED, "missing")


def test_a_row_has_the_pinned_fields():
    record = json.loads(encode_row(PASSED))
    assert record["id"] == "mine/linear/mxfp8/eager/static/none/base"
    assert {*Cell._fields, "outcome", "reason", "evidence", "path", "seconds"} <= set(record)
    assert {"name", "outcome", "evidence", "value", "limit", "detail"} <= set(record["checks"][0])


@pytest.mark.parametrize(("cut", "kept"), [(1, 2), (40, 1)])
def test_a_line_cut_short_by_a_kill(writer, cut, kept):
    writer.append(PASSED, replace(PASSED, cell=OTHER))
    rows = writer.folder / "cells.jsonl"
    rows.write_bytes(rows.read_bytes()[:-cut])
    assert load_run(writer.folder).counts[Outcome.PASSED] == kept
    writer.drop_unfinished_line()
    writer.append(PASSED)
    run = load_run(writer.folder)
    assert (run.counts[Outcome.PASSED], run.notices) == (kept, [])


@pytest.mark.parametrize(("text", "words"), [('{"format": 2}', "has format 2"), ("{", "damaged")])
def test_a_manifest_that_cannot_be_read(tmp_path, text, words):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        load_run(tmp_path)


@pytest.mark.parametrize("name", ["run.json", "cells.jsonl"])
def test_a_file_past_its_size_limit_is_refused_unread(writer, name):
    os.truncate(writer.folder / name, 2**31)
    with pytest.raises(UsageError, match=f"{name} is larger than the limit"):
        load_run(writer.folder)


def test_two_runs_cannot_share_a_folder(writer):
    with pytest.raises(UsageError, match="another run"):
        RunWriter(writer.folder)


def test_an_earlier_run_is_set_aside_whole(writer):
    writer.append(PASSED)
    before = load_run(writer.folder)
    first = writer.set_aside_earlier_run()
    writer.write_manifest(MANIFEST)
    assert writer.set_aside_earlier_run() != first
    assert load_run(first) == before


def test_the_page_is_self_contained_escaped_and_plain_about_the_cpu():
    failed = Row(cell=OTHER, outcome=Outcome.CRASHED, reason="<script>alert(1)</script>")
    page = render_report(Run(MANIFEST, [PASSED, failed]), "quantcheck run")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert " src=" not in page
    assert 'href="http' not in page
    assert "Nothing was verified on a GPU" in page
    assert "1 CPU only" in page
    assert "1 GPU pass" not in page
    assert "--subject &#39;my subject.py&#39; --op linear" in page
    assert "forward latency" in page
    assert "throughput" in page


def test_the_largest_sizes_are_stated_with_eager_and_compiled_apart_where_they_differ(writer):
    def reached(subject, mode, **sizes):
        return replace(PASSED, cell=CELL._replace(subject=subject, mode=mode), largest=sizes)

    rows = [
        reached("mine", "eager", tokens=70_000, experts=4),
        reached("mine", "eager", tokens=192, experts=300),
        reached("mine", "default", tokens=192),
        *(reached(name, mode, tokens=64) for name in "ab" for mode in ("eager", "default")),
    ]
    assert messages.largest(rows) == [
        ("linear", "mine", "eager", "70,000 tokens; 300 experts"),
        ("linear", "mine", "compiled", "192 tokens"),
        ("linear", "a, b", "eager, compiled", "64 tokens"),
    ]
    writer.append(rows[0])
    assert "70,000 tokens; 4 experts" in render_report(load_run(writer.folder), "quantcheck run")


@pytest.mark.parametrize(("path", "look"), [("native", "gpu"), ("emulated", "emulated")])
def test_an_emulated_gemm_does_not_look_like_hardware_support(path, look):
    on_gpu = replace(MANIFEST, environment=replace(MANIFEST.environment, device="cuda", gpus=1))
    passed = replace(PASSED, path=path, evidence=Evidence.GPU)
    header = render_report(Run(on_gpu, [passed]), "quantcheck run").partition("</header>")[0]
    assert f'<span class="state {look}">' in header


@pytest.mark.parametrize(
    ("outcome", "verdict", "step"),
    [
        (Outcome.FAILED, "1 cell failed", "quantcheck repro &#39;my run&#39; "),
        (
            Outcome.MISSING,
            "the run is unfinished",
            "quantcheck run --resume --out &#39;my run&#39;",
        ),
        (Outcome.SKIPPED, "nothing was checked", "Nothing but skips was selected"),
        (Outcome.PASSED, "every cell is as expected", "Nothing needs mending"),
    ],
)
def test_the_page_opens_with_a_verdict_and_what_to_do_next(outcome, verdict, step):
    row = Row(cell=CELL, outcome=outcome, reason="why", log="what it printed")
    page = render_report(Run(MANIFEST, [row]), "quantcheck run", Path("my run"))
    assert f"<h1>quantcheck: {verdict}</h1>" in page
    assert step in page.partition("What to do next")[2].partition("</ul>")[0]
    assert ("what it printed" in page) == (outcome is Outcome.FAILED)
