"""The plan is what the subject declares: in a run, in `list`, on resuming and in a history."""

import csv
import io
import json
import os
from dataclasses import replace

import pytest

from benchmarks.made_up_runs import row
from quantcheck.harness.cli.list import listing
from quantcheck.harness.history.model import History
from quantcheck.harness.results.records import Outcome, Request, Row
from quantcheck.harness.results.store import MANIFEST, load_run
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.session import Options, Session
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.generations import CPU
from quantcheck.harness.spec.subject import Subject
from suites.unit.helpers import ROOT, command, write
from suites.unit.nights import CELLS, cli, run_of

A, B, C = CELLS["steady"], CELLS["broke"], CELLS["mended"]
NEVER_CLAIMED = row(B, "skipped", reason="mine does not implement linear in this recipe")
EAGER = {"op": ["quantize"], "mode": ["eager"], "shapes": ["static"], "variant": ["base"]}
SOURCE = """
import quantcheck
subject = quantcheck.Subject("mine")
subject.implements("quantize", recipes={!r})(print)
"""


def planner_of(*, requires=(), **request):
    subject = Subject("mine", requires=requires)
    subject.implements("linear", recipes=["fp8_current"], variants=["no_bias"])(print)
    return Planner(Request(**request), [subject])


def skipped(**request):
    planner = planner_of(**request)
    return [cell for cell in planner.cells(CPU) if not planner.is_declared(cell)]


@pytest.mark.parametrize(
    "axes", [{}, {"op": ["linear"]}, {"mode": ["eager"]}, {"variant": ["no_bias"]}]
)
@pytest.mark.parametrize("tier", ["quick", "full"])
def test_naming_what_a_subject_has_plans_nothing_that_it_lacks(axes, tier):
    assert skipped(axes=axes, tier=tier) == []


@pytest.mark.parametrize(
    ("axis", "value"),
    [("op", "gemm"), ("recipe", "bf16"), ("variant", "ragged"), ("fallback", "debug")],
)
@pytest.mark.parametrize("tier", ["quick", "full"])
def test_what_a_subject_lacks_is_planned_where_it_is_named(axis, value, tier):
    planner = planner_of(axes={axis: [value]}, tier=tier)
    reasons = {cell: planner.plan(cell, CPU).skip for cell in planner.cells(CPU)}
    unclaimed = [cell for cell, reason in reasons.items() if "mine does not" in reason]
    assert {getattr(cell, axis) for cell in unclaimed} == {value}
    assert {cell.op for cell in unclaimed} == {value if axis == "op" else "linear"}


def test_a_cell_that_is_named_by_its_id_is_planned():
    assert [cell.id for cell in skipped(cells=[A, B, C])] == [B, C]


def test_a_missing_library_skips_the_same_cells_that_would_have_run():
    assert planner_of(requires=["no_such_library"]).cells(CPU) == planner_of().cells(CPU)


@pytest.mark.parametrize("count", [1, 4])
def test_a_subject_with_nothing_to_run_keeps_a_row_for_which_one_shard_answers(count):
    axes = {"subject": ["mine"], "mode": ["regional"]}
    shards = [planner_of(axes=axes, shard=[i + 1, count]) for i in range(count)]
    ((shard, cell),) = [(shard, cell) for shard in shards for cell in shard.cells(CPU)]
    assert shard.plan(cell, CPU).skip == "mine does not implement train_step in this recipe"
    assert shard.must_judge(CPU) == ["mine"]


def test_the_listing_ends_with_what_the_subject_lacks():
    lines = list(listing(planner_of(axes={"op": ["linear", "gemm"]}), CPU))
    assert lines[-5:-3] == ["Coverage of mine: 1 of 2 op(s)", "  lacks op(s): gemm"]
    lacks = {line.split()[2]: line.partition(": ")[2].split(", ") for line in lines[-3:]}
    assert {"mxfp8", "fp8_current"} & set(lacks["recipe(s):"]) == {"mxfp8"}
    assert {"ragged", "no_bias", "base", "past_int32"} & set(lacks["variant(s):"]) == {"ragged"}
    assert "debug" in lacks["fallback(s):"]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(tmp_path / "cache"))

    def start(recipes, *, resume=False, **request):
        os.utime(path := write(tmp_path / "mine.py", SOURCE.format(recipes)), (0, 0))
        wanted = replace(Request(axes={"subject": [str(path)], **EAGER}), **request)
        session = Session(Options(request=wanted, out=tmp_path / "out", resume=resume, command="q"))
        session.start()
        return session

    return start


def complete(session):
    for cell in map(Cell.from_id, session.pending):
        skip = session.planner.plan(cell, CPU).skip
        outcome = Outcome.SKIPPED if skip else Outcome.PASSED
        session.record(Row(cell=cell, outcome=outcome, reason=skip or ""))
    status = session.finish(interrupted=False)
    return status, {each.cell.recipe: each.outcome for each in load_run(session.folder).rows}


def test_resuming_runs_what_is_newly_declared_and_skips_what_no_longer_is(start):
    assert complete(start(["bf16"])) == (0, {"bf16": "passed"})
    assert complete(start(["mxfp8"], resume=True)) == (0, {"bf16": "skipped", "mxfp8": "passed"})


def test_a_run_that_planned_undeclared_cells_resumes_with_them(start):
    first = start(["bf16"])
    first.finish(interrupted=True)
    record = json.loads((first.folder / MANIFEST).read_text())
    record["cells"] += record.pop("undeclared_cells")
    (first.folder / MANIFEST).write_text(json.dumps(record))
    status, outcomes = complete(start(["bf16"], resume=True))
    assert (status, outcomes.pop("bf16"), set(outcomes.values())) == (0, "passed", {"skipped"})


def test_a_later_shard_may_be_left_with_no_cell(start, tmp_path):
    assert complete(start(["bf16"], shard=[2, 2])) == (0, {})
    assert cli("report", tmp_path / "out", "--out", tmp_path / "site").exit_code == 0


@pytest.mark.slow
def test_pytest_takes_a_shard_with_no_cell_too(tmp_path):
    source = write(tmp_path / "mine.py", SOURCE.format(["bf16"]))
    flags = [f"--qc-{axis}={value}" for axis, (value,) in EAGER.items()]
    flags += [f"--qc-subject={source}", "--qc-shard=2/2", f"--qc-out={tmp_path / 'out'}"]
    status, output = command(*flags, cwd=ROOT, module="pytest")
    assert (status, "no cells" in output) == (0, True), output


@pytest.mark.parametrize("tier", ["quick", "full"])
def test_the_undeclared_skips_of_an_older_run_are_not_lost(tier, tmp_path):
    run_of(tmp_path / "0", row(A), NEVER_CLAIMED, tier="quick")
    new = run_of(tmp_path / "1", row(A), night=1, tier=tier, undeclared=[B])
    result = cli("compare", tmp_path, new)
    assert (result.exit_code, B in result.output, "out 1" in result.output) == (0, False, False)
    assert [[*track.timelines] for track in History.of([tmp_path]).tracks] == [[A]]
    exported = csv.DictReader(io.StringIO(cli("export", tmp_path, "--format", "csv").stdout))
    assert [line["id"] for line in exported] == [A]


@pytest.mark.parametrize("tier", ["quick", "full"])
def test_a_cell_that_ran_and_is_no_longer_declared_stays_lost(tier, tmp_path):
    run_of(tmp_path / "0", row(A), row(B), row(C), tier="quick")
    for night in (1, 2):
        new = run_of(tmp_path / str(night), row(A), row(C), night=night, tier=tier, undeclared=[B])
        result = cli("compare", tmp_path, new)
        assert result.output.endswith("1 regression(s).\n")
        for words in (B, "its subject no longer declares it", "first bad 2030-01-02"):
            assert words in result.output
