"""`quantcheck export` and `load_results`."""

import csv
import importlib.metadata
import io
import json
from urllib.parse import quote_plus
from xml.etree import ElementTree

import pytest
from lxml import etree
from markdown_it import MarkdownIt

import quantcheck
from benchmarks.made_up_runs import row
from quantcheck.harness.report.export import FORMATS
from quantcheck.harness.report.html import render_report
from quantcheck.harness.results.store import load_run
from suites.unit.helpers import ROOT
from suites.unit.nights import BENCHED, CELLS, NASTY, cli, run_of, timed

OUTCOMES = "passed", "failed", "crashed", "xpassed", "xfailed", "skipped", "missing"


@pytest.fixture
def runs(tmp_path):
    rows = [row(cell, outcome) for cell, outcome in zip(CELLS.values(), OUTCOMES, strict=False)]
    rows[1] = row(rows[1].cell.id, "failed", reason=NASTY, log=NASTY)
    run_of(tmp_path / "earlier", row(CELLS["steady"]))
    run_of(tmp_path / "first", *rows[:3], night=1, shard=[1, 3])
    run_of(tmp_path / "second", *rows[3:], night=1, shard=[2, 3])
    run_of(tmp_path / "bench", timed(100.0), night=1, kind="bench")
    return tmp_path


def exported(runs, name):
    result = cli("export", runs, "--format", name)
    assert result.exit_code == 0
    return result.stdout


def test_junit(runs):
    root = ElementTree.fromstring(exported(runs, "junit").encode())
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == [
        "9",
        "2",
        "3",
        "2",
    ]
    cases = {case.get("name"): case for case in root.iter("testcase")}
    assert cases[CELLS["breaks"]].find("failure").get("message").startswith(NASTY[:60])
    assert cases["shard 3/3"].find("error") is not None
    assert "evidence: gpu" in cases[CELLS["steady"]].find("system-out").text


def test_junit_obeys_a_published_schema(runs):
    files = importlib.metadata.files("pyEDAA.Reports")
    schema = etree.XMLSchema(file=next(f for f in files if f.name == "Any-JUnit.xsd").locate())
    schema.assertValid(document := etree.fromstring(exported(runs, "junit").encode()))
    document[0][-1].set("time", "soon")
    assert not schema.validate(document)


def test_markdown_keeps_text_as_text(runs):
    page = MarkdownIt("commonmark").enable("table").render(exported(runs, "markdown"))
    assert "1 passed, 1 xfailed, 1 skipped, 1 xpassed, 1 failed, 1 crashed, 1 missing" in page
    assert "<td>=cmd|&lt;img src=x" in page
    assert not any(tag in page for tag in ("<img", "<a ", "<em>", "</script"))
    assert f"<td>{BENCHED}</td>" in page
    assert "Shard 3/3 never reported" in page


def test_markdown_says_when_no_gpu_ran(tmp_path):
    run_of(tmp_path / "run", row(CELLS["steady"], evidence="cpu"), generation="cpu")
    assert "**Nothing was verified on a GPU.**" in exported(tmp_path, "markdown")


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t", " ="])
def test_csv_has_no_formulas(start, tmp_path):
    run_of(tmp_path / "run", row(CELLS["steady"], "failed", reason=start + 'A1,"\n2'))
    (only,) = csv.DictReader(io.StringIO(exported(tmp_path, "csv")))
    assert (only["reason"], only["seconds"]) == (f"'{start}A1,\"\n2", "3.0")


def test_pytorch_v3(runs):
    records = json.loads(exported(runs, "pytorch-v3"))
    latencies = {
        r["model"]["name"]: r["metric"]["benchmark_values"]
        for r in records
        if r["metric"]["name"] == "latency (us)"
    }
    assert latencies == {BENCHED: [100]}
    for record in records:
        assert (record["benchmark"]["mode"], record["benchmark"]["extra_info"]["arch"]) == (
            "training",
            "made-up sm90",
        )
        assert [(each["name"], each["type"]) for each in record["runners"]] == [
            ("cuda", "made-up sm90")
        ]
        extras = [record[part]["extra_info"] for part in ("benchmark", "model", "metric")]
        assert all(type(value) is str for extra in extras for value in extra.values())


def test_github_benchmark(runs):
    points = {point.pop("name"): point for point in json.loads(exported(runs, "github-benchmark"))}
    point = points[f"sm90, torch 2.13: {BENCHED}"]
    assert (len(points), point["value"], point["unit"], point["range"]) == (1, 100, "us", "± 1")
    assert [p["value"] for p in json.loads(exported(runs / "earlier", "github-benchmark"))] == [300]


def test_nothing_timed_leaves_no_file_for_the_action_that_refuses_an_empty_list(tmp_path):
    (out := tmp_path / "points.json").write_text("[]")
    run = run_of(tmp_path / "run", row(CELLS["steady"], "failed"))
    result = cli("export", run, "--format", "github-benchmark", "--out", out)
    assert (result.exit_code, "no cell was timed" in result.output, out.exists()) == (
        0,
        True,
        False,
    )


@pytest.mark.parametrize("home", ["/srv/people/a b", "/mnt/nfs/home/alice", "/Users/alice"])
def test_nothing_that_is_published_names_a_home_folder(home, tmp_path):
    failed = row(CELLS["steady"], "failed", reason=f"at {home}/lib.py:3", log=f'File "{home}/x"')
    skipped = row(CELLS["broke"], "skipped", reason=f"cc -I{home}/include \x1b[01m{home}/a.c")
    run = run_of(tmp_path / "run", failed, skipped, expect=[f"{home}/my known.toml"])
    manifest = json.loads((run / "run.json").read_text()) | {"sources": {"mine": f"{home}/mine.py"}}
    # An earlier release recorded no home.
    (run / "run.json").write_text(json.dumps(manifest | ({"home": home} if " " in home else {})))
    cli("report", run, "--out", tmp_path / "site")
    texts = [path.read_text() for path in (tmp_path / "site").rglob("*.*")]
    texts += [render_report(load_run(run), "quantcheck run"), *(exported(run, f) for f in FORMATS)]
    assert [text[:80] for text in texts if home in text or quote_plus(home) in text] == []
    assert "--subject ~/mine.py" in exported(run, "markdown")
    assert "--expect ~/'my known.toml' --require-device sm90" in exported(run, "markdown")


def test_an_export_goes_to_a_file_but_never_over_its_run(runs):
    assert cli("export", runs, "--format", "csv", "--out", runs / "new/all.csv").exit_code == 0
    assert (runs / "new/all.csv").read_text().startswith("run,started")
    assert (
        cli("export", runs, "--format", "csv", "--out", runs / "first/cells.jsonl").exit_code == 2
    )


def test_load_results(runs):
    with pytest.warns(UserWarning, match="shard 3/3 never reported"):
        frame = quantcheck.load_results(runs)
    assert frame["outcome"].tolist() == ["passed", "passed", *OUTCOMES]
    assert frame["started"].dt.day.tolist() == [1] + [2] * 8
    assert frame["median_us"].dropna().tolist() == [100]
    assert frame.loc[0, "checks"][0]["name"] == "numerics"
    assert frame.loc[0, "limit_share"] == pytest.approx(0.2)
    with pytest.raises(ValueError, match="is not a folder"):
        quantcheck.load_results(runs / "absent")


def test_the_command_line_works_where_torch_is_not_installed(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    result = cli("export", ROOT / "results/h200-full", "--format", "markdown")
    assert (result.exit_code, "563 passed" in result.output) == (0, True)
