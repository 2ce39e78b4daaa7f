"""The catalogue of mutants, its scoring and its command."""

import dataclasses
import functools
import json

import pytest

from quantcheck.harness.results.records import (
    CheckRecord,
    Diagnosis,
    Evidence,
    Outcome,
    Request,
    Row,
)
from quantcheck.harness.runner.cells import judge_cell
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.plan.tiers import full_tier
from quantcheck.harness.runner.simulations import in_this_process
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.suites.mutants import peers
from quantcheck.suites.mutants.catalogue import MUTANTS, SUBJECTS
from quantcheck.suites.mutants.controls import CONTROLS
from quantcheck.suites.mutants.faults import neighbours
from quantcheck.suites.mutants.scoring import score
from suites.unit.helpers import (
    DEVICE,
    ON_GPU,
    ROOT,
    assert_passes,
    command,
    config_of,
    rows_in,
    slow,
)

BY_NAME = {mutant.name: mutant for mutant in MUTANTS}
# The other layers, and all that builds C++, are left to the slow tests.
QUICK = ("weight_t_unquantised", "edge_tile_unwritten", "workspace_resized", "custom_op_linear")


def by_cost(each):
    cheap = each.cell.op.endswith(("quantize", "gemm", "attention")) and each.cell.mode != "default"
    cheap &= each.cell.op != "paged_attention" or each.cell.variant not in ("base", "prefill")
    cheap &= "triton" not in each.name or each.target == "none"
    return (pytest.param if cheap or each.name in QUICK else slow)(each, id=each.name)


@functools.cache
def row_of(cell, target):
    planner = Planner(Request(bench=False, targets=[target]), [getattr(SUBJECTS, cell.subject)])
    generation = GENERATIONS[detect().generation]
    return judge_cell(planner, cell, DEVICE, generation, in_this_process(planner))


def test_every_cell_is_one_that_the_full_tier_would_run():
    assert len(vars(SUBJECTS)) == len(MUTANTS) + len(CONTROLS)
    for each in (*MUTANTS, *CONTROLS):
        named = {"op": [each.cell.op]}
        assert each.cell in full_tier(getattr(SUBJECTS, each.name), named, on_gpu=False)


def test_the_recorded_run_is_of_this_catalogue():
    recorded = json.loads((ROOT / "results/cpu-mutants/mutants.json").read_text())["mutants"]
    assert [each["cell"] for each in recorded] == [mutant.cell.id for mutant in MUTANTS]


@pytest.mark.parametrize("control", list(map(by_cost, CONTROLS)))
def test_a_control_passes(control):
    assert_passes(row_of(control.cell, control.target))


# The neighbours need a process each, which `test_isolation` gives them.
@pytest.mark.parametrize("mutant", [by_cost(m) for m in MUTANTS if m not in neighbours.MUTANTS])
def test_a_mutant_is_caught_and_gets_its_true_cause_or_none(mutant):
    found = score(
        mutant, {cell: row_of(cell, mutant.target) for cell in (mutant.cell, mutant.twin)}
    )
    if found.outcome == "skipped" and ON_GPU:
        pytest.skip(found.why_not)
    assert (found.outcome, found.why_not) == ("caught", "")
    assert found.diagnosis == ("true" if mutant.cause else "unknown"), found.said
    assert found.layer != "wrong"


def test_the_peers_gates_take_an_op_that_writes_a_cache():
    mutant = BY_NAME["sinks_of_other_heads"]
    config = config_of(mutant.build, "paged_attention", "fp8_static", "sinks")
    assert "DeepGEMM: squared error over energy" in peers.catching(mutant, config)[0]


def test_the_map_shows_where_the_error_lies():
    (wrong,) = (
        c for c in row_of(BY_NAME["edge_tile_unwritten"].cell, "none").checks if c.diagnosis
    )
    assert "by tiles of 64×4" in wrong.diagnosis.legend
    assert wrong.diagnosis.map == ["." * 32] * 3 + ["." * 28 + "9999"]


def scored(outcome="failed", twin="passed", **changes):
    mutant = BY_NAME["cast_to_e5m2"]
    check = CheckRecord(
        name="numerics", outcome=Outcome.FAILED, evidence=Evidence.CPU, detail="[gaussian] wrong"
    )
    checks = [dataclasses.replace(check, **changes)]
    rows = (
        Row(cell=mutant.cell, outcome=Outcome(outcome), checks=checks),
        Row(cell=mutant.twin, outcome=Outcome(twin)),
    )
    return score(mutant, {row.cell: row for row in rows})


def test_only_the_meant_failure_of_a_sound_base_is_a_catch():
    assert scored().outcome == "caught"
    for found in (
        scored("crashed"),
        scored(twin="failed"),
        scored(name="contract"),
        scored(detail="[tiny] wrong"),
        scored(detail="[gaussian] expected a result, saw KeyError"),
    ):
        assert found.outcome == "survived"


def test_a_fault_that_raises_is_not_put_before_the_gates():
    mutant = BY_NAME["kernel_compiles_nowhere"]
    rows = {cell: Row(cell=cell, outcome=Outcome.FAILED) for cell in (mutant.cell, mutant.twin)}
    assert scored().numerical
    assert not score(mutant, rows).numerical


@pytest.mark.parametrize(
    ("cause", "operand", "verdict"),
    [("format", "input", "true"), ("format", "bias", "wrong"), ("gain", "input", "wrong")],
)
def test_a_diagnosis_needs_the_cause_and_the_operand(cause, operand, verdict):
    assert scored(diagnosis=Diagnosis(cause=cause, operands=[operand])).diagnosis == verdict


@pytest.mark.slow
def test_the_command_scores_ordinary_runs_and_the_peers_gates(tmp_path):
    names = "cast_does_nothing", "cast_to_e5m2", "tensor_cast"
    status, output = command("mutants", *names, "--seeds", 2, "-n", 1, "--out", "out", cwd=tmp_path)
    assert status == 0, output
    for words in ("Caught: 2 of 2", "False alarms: 0 in 2 cells, over 2", "not their whole suites"):
        assert words in output
    silent, e5m2 = json.loads((tmp_path / "out/mutants.json").read_text())["mutants"]
    # A cast that does nothing is as close as can be to the unquantised values.
    assert silent["peers_ours"] == ["TransformerEngine: its reference, and compiled equals eager"]
    assert "DeepGEMM: squared error over energy" in e5m2["peers_gaussian"]
    assert json.loads((tmp_path / "out/seed-1/run.json").read_text())["request"]["seed"] == 1


@pytest.mark.slow
def test_hoppers_wide_limits_lead_to_no_wrong_cause(tmp_path):
    names = "tiny_weight_zeroed", "checkpoint_loses_gradient_amax"
    status, output = command("mutants", "--target=sm90", *names, "--out=out", cwd=tmp_path)
    assert (status, "True cause: 1 of 2" in output) == (0, True), output


@pytest.mark.slow
def test_a_target_judges_a_mutant_on_its_simulation_alone(tmp_path):
    status, output = command("mutants", "--target=sm90", "x_unquantised", "--out=out", cwd=tmp_path)
    assert status == 0, output
    assert "Caught: 1 of 1" in output
    checks = [c for row in rows_in(tmp_path / "out/seed-0-sm90").values() for c in row["checks"]]
    assert {c.get("target") for c in checks if c["outcome"] != "skipped"} == {"sm90"}
