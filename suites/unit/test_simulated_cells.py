"""A run's simulations: how often they run, and what is expected of them."""

import math
import os

import pytest

import quantcheck
from quantcheck.harness.results.store import load_run
from quantcheck.harness.runner.plan.order import simulations_ahead
from suites.unit.helpers import check, command, only, write

SUBJECT = """
import pathlib, torch, quantcheck

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
subject = quantcheck.Subject("mine")

@subject.implements("quantize", recipes=["bf16"])
def quantize(case):
    if case.device.type == "cuda":
        pathlib.Path(f"simulated-{__import__('os').getpid()}").touch()
    return lambda x: x.float() * (2 if HOPPER else 1)
"""
CELL = {"shapes": "auto", "variant": "base"}


def test_cells_that_share_a_simulation_are_not_handed_out_together():
    eager, compiled = (
        [f"s{n}/linear/bf16/{mode}/static/none/base" for n in range(40)]
        for mode in ("eager", "default")
    )
    cells = [cell for pair in zip(eager, compiled, strict=True) for cell in pair]
    order = simulations_ahead(cells, workers=2)
    assert sorted(order) == sorted(cells)
    gaps = [order.index(b) - order.index(a) for a, b in zip(eager, compiled, strict=True)]
    assert 8 <= min(gaps) <= max(gaps) <= 16  # near enough to share the oracle's verdicts


def test_it_runs_once_for_all_modes_and_is_there_when_the_subject_is_imported(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = ["--subject", write(tmp_path / "mine.py", SUBJECT), "--no-bench", "--out", "out"]
    flags += ["--mode", "eager", "--mode", "aot_eager", "--shapes", "auto", "--variant", "base"]
    status, output = command("run", *flags, "-n", 1, cwd=tmp_path)
    rows = load_run(tmp_path / "out").rows
    assert (status, len(rows), len(list(tmp_path.glob("simulated-*")))) == (1, 2, 1), output
    for row in rows:
        own, simulated = (check(row, "numerics", "output", target) for target in (None, "sm90"))
        assert (own.outcome, own.evidence) == ("passed", "cpu")
        assert (simulated.outcome, simulated.evidence) == ("failed", "offline")
        assert simulated.diagnosis.cause == "gain"
    assert "Judged eagerly on a simulated sm90: 2 cells" in output


def subject_of(call):
    subject = quantcheck.Subject("mine")
    subject.implements("quantize", recipes=["bf16"])(lambda case: call)
    return subject


WRONG_ON_A_GPU = subject_of(lambda x: x.float() * (1 + x.is_cuda))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ('[[xfail]]\ngeneration = "H100"\nmode = "eager"', None),
        ('[[xfail]]\ntarget = "sm90"\nmode = "aot_eager"', None),
        ('[[skip]]\ntarget = "sm90"\ncheck = "numerics"', None),
        ('[[skip]]\ngeneration = "sm90"', None),
        ('[[xfail]]\ngeneration = "sm100"', r"failed: .*\nnumerics \(sm90"),
        ('[[xfail]]\ngeneration = "cpu"', r"failed: .*\n(.|\n)*numerics \(sm90"),
    ],
)
@only("numerics")
def test_what_is_known_of_a_gpu_holds_for_its_simulation(entry, words, tmp_path, on_cpu):
    path = write(tmp_path / "known.toml", f'{entry}\nreason = "known"')
    if words is None:
        quantcheck.assert_conforms(WRONG_ON_A_GPU, mode="aot_eager", expect=path, **CELL)
    else:
        with pytest.raises(AssertionError, match=words):
            quantcheck.assert_conforms(WRONG_ON_A_GPU, mode="aot_eager", expect=path, **CELL)


@only("numerics")
def test_a_fault_that_the_device_shows_too_needs_one_xfail(tmp_path, on_cpu):
    path = write(tmp_path / "known.toml", '[[xfail]]\ngeneration = "cpu"\nreason = "known"')
    quantcheck.assert_conforms(subject_of(lambda x: x * 2.0), mode="eager", expect=path, **CELL)

    def also_on_a_gpu(x):
        return x.float() * (math.nan if x.is_cuda else 2)

    with pytest.raises(AssertionError, match=r"numerics \(sm90, output\): \[gaussian\]"):
        quantcheck.assert_conforms(subject_of(also_on_a_gpu), mode="eager", expect=path, **CELL)


@only("numerics")
def test_a_crash_can_be_skipped_and_not_excused(tmp_path, on_cpu):
    dying, path = subject_of(lambda x: os._exit(3) if x.is_cuda else x.float()), tmp_path / "k.toml"
    entry = 'target = "sm90"\ncheck = "numerics"\nreason = "known"'
    quantcheck.assert_conforms(
        dying, mode="eager", expect=write(path, f"[[skip]]\n{entry}"), **CELL
    )
    with pytest.raises(AssertionError, match="saw the process die"):
        quantcheck.assert_conforms(
            dying, mode="eager", expect=write(path, f"[[xfail]]\n{entry}"), **CELL
        )


@only("numerics")
def test_a_targets_xfail_is_strict_where_only_the_simulation_runs(tmp_path, on_cpu):
    def needing_a_gpu(x):
        if not x.is_cuda:
            raise quantcheck.Unsupported("needs a GPU")
        return x.float()

    path = write(tmp_path / "known.toml", '[[xfail]]\ntarget = "sm90"\nreason = "known"')
    with pytest.raises(AssertionError, match="xpassed"):
        quantcheck.assert_conforms(subject_of(needing_a_gpu), mode="eager", expect=path, **CELL)


def test_cells_are_not_judged_inside_a_simulation():
    with quantcheck.simulate("sm90"), pytest.raises(quantcheck.UsageError, match="pass `target`"):
        quantcheck.assert_conforms(WRONG_ON_A_GPU, mode="eager", **CELL)


@pytest.fixture
def on_cpu():
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("the device itself would be wrong")


@only("numerics")
def test_targets_can_be_turned_off(on_cpu):
    quantcheck.assert_conforms(WRONG_ON_A_GPU, mode="eager", target="none", **CELL)
    with pytest.raises(quantcheck.UsageError, match="takes no other"):
        quantcheck.assert_conforms(WRONG_ON_A_GPU, target=["none", "sm90"])


@only("numerics")
def test_replay_repeats_a_simulations_failure(tmp_path, monkeypatch, on_cpu):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "mine.py", SUBJECT)
    _, problems = quantcheck.replay(path, "mine/quantize/bf16/eager/auto/none/base")
    assert list(problems) == ["numerics (sm90, output)"]
