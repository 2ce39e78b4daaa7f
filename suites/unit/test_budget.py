"""`quantcheck run --budget`: its order, its end, and its survey of a GPU, against stand-ins."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from quantcheck.harness.execution.simulation.gpu import simulated
from quantcheck.harness.execution.simulation.survey import compared, trials
from quantcheck.harness.report import messages
from quantcheck.harness.results.records import Comparison, Evidence, Outcome, Request, Row
from quantcheck.harness.results.store import load_run
from quantcheck.harness.runner import budget, session
from quantcheck.harness.runner.options import request_from
from quantcheck.harness.runner.plan.novelty import by_novelty
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.spec.axes import MODES, Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import GENERATIONS
from suites.unit.helpers import command, write

SM90 = GENERATIONS["sm90"]
SUBJECT = """
import os, time, quantcheck
subject = quantcheck.Subject("mine")

@subject.implements("quantize", recipes=["bf16", "fp8_current"])
def build(case):
    if case.recipe.name == "fp8_current" and os.path.exists({slow!r}):
        time.sleep(600)
    if case.recipe.name == "fp8_current":
        raise quantcheck.Unsupported("it only waits")
    return lambda x: x.float().clone()
"""


@functools.cache
def full_tier():
    planner = Planner(Request(axes={"subject": ["reference", "torch"]}, tier="full"), imports=False)
    return [cell for cell in planner.cells(SM90) if not planner.plan(cell, SM90).skip]


def values(cells, *axes):
    return {tuple(getattr(cell, axis) for axis in axes) for cell in cells}


def test_the_first_cells_cover_every_op_recipe_and_mode_and_then_their_pairs():
    order = by_novelty(cells := full_tier(), ())
    assert sorted(order) == sorted(cells)
    most = max(len(values(cells, axis)) for axis in ("op", "recipe"))
    for axis in ("subject", "op", "recipe", "mode"):
        assert values(order[: most + 5], axis) == values(cells, axis)
    early = order[: len(cells) // 5]
    assert values(early, "op", "recipe") == values(cells, "op", "recipe")
    assert values(early, "variant") == values(cells, "variant")
    assert sum(MODES[cell.mode].autotunes for cell in early) == 1


def test_what_was_shown_counts_as_covered_and_comes_last():
    shown = {cell for cell in full_tier() if cell.op != "moe" and cell.mode != "max-autotune"}
    order = by_novelty(full_tier(), shown)
    assert set(order[-len(shown) :]) == shown
    assert (order[0].op, order[0].mode) == ("moe", "max-autotune")


@pytest.fixture
def on_a_gpu(tmp_path, monkeypatch):
    """A session that takes its machine for an H100 with 8 cores, and is given rows."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "mine.py", SUBJECT.format(slow="absent"))
    usual = Planner.environment
    card = {"device": "cuda", "generation": "sm90", "gpus": 1}
    monkeypatch.setattr(Planner, "environment", lambda self: replace(usual(self), **card))
    properties = SimpleNamespace(total_memory=80 << 30, uuid="card")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(session, "usable_cores", lambda: 8)
    found = [
        Comparison(call="agreed", same_share=1, distance=0),
        Comparison(call="odd", refused="no"),
    ]
    survey = SimpleNamespace(comparisons=found, problem=None, finish=lambda seconds: None)
    monkeypatch.setattr(session, "Survey", lambda generation: survey)

    def run(out, outcomes, **flags):
        request = request_from({"subject": ["mine.py"], "tier": "full", "budget": 600, **flags})
        started = session.Session(session.Options(request=request, out=tmp_path / out, command="q"))
        started.start()
        for cell, (outcome, evidence) in zip(started.pending, outcomes, strict=False):
            started.record(Row(cell=Cell.from_id(cell), outcome=outcome, evidence=evidence))
        started.deadline.has_passed = True
        return started, started.finish(interrupted=True)

    return run


def test_a_loan_shares_the_gpu_and_the_next_one_goes_on_from_it(on_a_gpu, tmp_path, capsys):
    outcomes = [(Outcome.PASSED, Evidence.GPU), (Outcome.FAILED, Evidence.GPU)]
    first, status = on_a_gpu("runs/1", [*outcomes, (Outcome.PASSED, Evidence.OFFLINE)])
    assert (first.workers, first.manifest.request.bench, status) == (8, False, 1)
    assert "agree on 1 of 2 calls" in (said := capsys.readouterr().out)
    assert "odd: only the GPU refuses it: no" in said
    assert "odd: only the GPU" in (tmp_path / "runs/1/report.html").read_text()
    assert len(load_run(tmp_path / "runs/1").manifest.hardware) == 2
    second, status = on_a_gpu("runs/2", outcomes[:1], earlier=["runs"])
    assert (second.pending[-1], status) == (first.pending[0], 0)
    assert len(second.manifest.unreached_cells) == len(second.pending) - 1
    assert on_a_gpu("runs/3", [])[1] == 2
    assert "no cell ended within --budget" in capsys.readouterr().out


def test_a_small_card_gets_fewer_workers_than_cores(monkeypatch):
    properties = SimpleNamespace(total_memory=22 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    assert budget.sharing_workers(SimpleNamespace(gpus=1), 64) == 7


@pytest.mark.slow
def test_it_stops_a_cell_in_hand_which_is_then_no_failure_no_loss_and_resumed(tmp_path):
    write(tmp_path / "mine.py", SUBJECT.format(slow=str(slow := tmp_path / "slow")))
    cells = [f"--cell=mine/quantize/{r}/eager/static/none/base" for r in ("bf16", "fp8_current")]
    flags = "run", "--subject=mine.py", "--target=none", *cells, "-n2"
    assert command(*flags, "--out=whole", cwd=tmp_path)[0] == 0
    slow.touch()
    status, said = command(*flags, "--budget=40", "--out=short", cwd=tmp_path)
    assert status == 0, said
    assert "The budget of 40 s left 1 cell unreached." in said
    assert load_run(tmp_path / "short").counts == {Outcome.PASSED: 1}
    assert command("compare", "whole", "short", cwd=tmp_path)[0] == 0
    slow.unlink()
    assert command("run", "--resume", "--out=short", cwd=tmp_path)[0] == 0
    assert load_run(tmp_path / "short").counts == {Outcome.PASSED: 1, Outcome.SKIPPED: 1}


@pytest.mark.parametrize("flags", [{"budget": 0}, {"budget": float("nan")}, {"earlier": ["runs"]}])
def test_bad_flags(flags):
    with pytest.raises(UsageError, match="--budget"):
        request_from(flags)


def surveyed(generation, hardware):
    found = compared(GENERATIONS[generation], lambda: simulated(GENERATIONS[hardware]), "cpu")
    return {each.call: each for each in found}


@pytest.mark.parametrize(
    "name",
    [
        "sm90",
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ("sm89", "sm100", "sm120", "gfx942", "gfx950")
        ),
    ],
)
def test_a_gpu_that_is_its_simulation_agrees_and_runs_each_gemm_that_it_has(name):
    found = surveyed(name, name)
    assert all(each.agrees for each in found.values())
    assert {gemm for gemm in found if not found[gemm].refused and "=" not in gemm} == set(
        GENERATIONS[name].gemms
    )
    assert len(found) >= len(list(trials(GENERATIONS[name]))) - 4


def test_other_sums_and_other_refusals_are_each_reported():
    lines = messages.survey(list(surveyed("sm90", "sm100").values()))
    assert any(
        line.startswith("per-tensor FP8, out=float32: ") and "sums are equal" in line
        for line in lines
    )
    assert any(line.startswith("128-block FP8: only the GPU refuses it") for line in lines)
    assert any(line.startswith("MXFP8: only the simulation refuses it") for line in lines)


def test_a_survey_that_cannot_run_says_why_and_stops_nothing():
    if torch.cuda.is_available():
        pytest.skip("here it can")
    survey = budget.Survey("sm90")
    survey.finish(120)
    assert not survey.comparisons
    assert "it raised" in survey.problem
