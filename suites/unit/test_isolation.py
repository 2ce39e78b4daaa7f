"""No cell changes another's verdict, or costs more than itself."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import pytest
import torch

import quantcheck
from quantcheck.harness.execution.isolation import isolated
from quantcheck.harness.judge.cell import run_cell
from quantcheck.harness.report.messages import explain
from quantcheck.harness.results.store import load_run
from quantcheck.harness.runner import processes
from quantcheck.suites.mutants.faults import neighbours
from suites.unit.helpers import ON_GPU, command, config_of, rows_in, slow, write

NO_FORK = "import quantcheck.harness.runner.processes as p\np.can_fork = lambda: False"
SUBJECTS = """
import concurrent.futures, faulthandler, multiprocessing, os, pathlib, time, types
import torch, quantcheck

subjects, cells, process = types.SimpleNamespace(), set(), multiprocessing.current_process()

def subject(build):
    setattr(subjects, build.__name__, made := quantcheck.Subject(build.__name__))
    return made.implements("quantize", recipes=["bf16"])(build)

@subject
def sound(case):
    return lambda x: x.float() + torch.zeros(x.shape, device=x.device) * torch.ones(())

@subject
def spawned(case):
    assert isinstance(process, multiprocessing.context.SpawnProcess)
    return sound(case)

@subject
def careless(case):
    torch.autograd.set_detect_anomaly(True)
    torch.set_default_device("meta")
    raise RuntimeError("it leaves both set")

@subject
def printing(case):
    return lambda x: print("") or x.float()

@subject
def wrong_while_fresh(case):
    cells.add(os.environ["PYTEST_CURRENT_TEST"])
    return lambda x: x.float() * (2 if len(cells) == 1 else 1)

@subject
def aborting(case):
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    pathlib.Path("child").write_text(str(pool.submit(os.getpid).result()))
    os.abort()

@subject
def undecodable(case):
    raise RuntimeError("cannot load " + os.fsdecode(b"caf\\xe9.so"))

@subject
def slow_to_diagnose(case):
    def hang(*args, **kwargs):
        faulthandler.dump_traceback_later(0.1, file=log, exit=True)  # as --timeout would
        time.sleep(600)

    from quantcheck.harness.judge import cell
    log, cell.diagnosed = open(pathlib.Path(os.environ["TMPDIR"]).parent / "crash.log", "w"), hang
    return lambda x: 2 * x.float()
"""
MEDDLING = """
import os, torch, quantcheck
os.chdir("data")
torch._dynamo.config.reorderable_logging_functions.add(print)
subject = quantcheck.Subject("meddling")

def call(x):
    print("")
    return x.float()

subject.implements("quantize", recipes=["bf16"])(lambda case: call)
"""
OUTCOMES = {
    ("sound", "eager", "static"): "passed",
    ("sound", "aot_eager", "static"): "passed",
    ("careless", "eager", "static"): "failed",
    ("meddling", "aot_eager", "static"): "passed",
    ("printing", "aot_eager", "static"): "failed",
    ("wrong_while_fresh", "eager", "static"): "failed",
    ("wrong_while_fresh", "eager", "auto"): "failed",
    ("aborting", "eager", "static"): "crashed",
    ("undecodable", "eager", "static"): "failed",
    ("slow_to_diagnose", "eager", "static"): "failed",
}


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


@pytest.mark.parametrize("order", [0, slow(1), slow(2)])
def test_verdicts_hold_in_any_order_and_each_loss_costs_one_cell(order, tmp_path):
    (tmp_path / "data").mkdir()
    write(tmp_path / "several.py", SUBJECTS)
    meddling = write(tmp_path / os.fsdecode(b"caf\xe9.py"), MEDDLING)
    expected = {"{}/quantize/bf16/{}/{}/none/base".format(*key): v for key, v in OUTCOMES.items()}
    names = {name for name, _, _ in OUTCOMES} - {"meddling"}
    flags = [f"--subject={meddling}", *(f"--subject=several.py:subjects.{name}" for name in names)]
    flags += [f"--cell={cell}" for cell in random.Random(order).sample([*expected], len(expected))]

    status, output = command("run", *flags, "-n", 1, "--no-bench", "--out", "out", cwd=tmp_path)

    rows = rows_in(tmp_path / "out")
    assert (status, {cell: row["outcome"] for cell, row in rows.items()}) == (1, expected), output
    assert not is_running((tmp_path / "child").read_text())
    for words in (r"cannot load caf\udce9.so", "Aborted", "would have run past --timeout"):
        assert words in output


@pytest.mark.slow
def test_no_control_hides_its_mutant(tmp_path):
    names = [mutant.name for mutant in neighbours.MUTANTS]
    status, output = command("mutants", *names, "-n", 1, "--out", "out", cwd=tmp_path)
    assert (status, f"Caught: {len(names)} of {len(names)}" in output) == (0, True), output
    first = load_run(tmp_path / "out/seed-0").rows[0]
    assert first.cell.subject not in names


@pytest.mark.slow
def test_a_worker_that_cannot_fork_starts_an_interpreter_for_each_cell(tmp_path):
    write(tmp_path / "several.py", SUBJECTS)
    write(tmp_path / "no_fork.py", NO_FORK)
    flags = ["--qc-subject=several.py:subjects.spawned", "--qc-op=quantize", "--qc-recipe=bf16"]
    flags += ["--qc-mode=eager", "--qc-shapes=static", "--qc-variant=base", "--qc-out=out"]
    plugins = ["-p", "no_fork", "-p", "quantcheck.harness.runner.plugin", "--noconftest"]
    status, output = command(*plugins, *flags, cwd=tmp_path, module="pytest")
    assert status == 0, output
    assert [row.outcome for row in load_run(tmp_path / "out").rows] == ["passed"]


def test_a_diagnosis_without_time_says_so_and_keeps_the_verdict():
    config = config_of(lambda case: lambda x: 2 * x.float(), "quantize", "bf16", mode="aot_eager")
    saved = []
    row = run_cell(config, timeout=1e-6, before_diagnosis=saved.append).row
    assert [row.outcome] == [each.outcome for each in saved] == ["failed"]
    assert "its layer would have run past --timeout" in "\n".join(explain(row))


def test_a_process_that_gives_no_answer_is_killed():
    before = multiprocessing.active_children()
    with pytest.raises(TimeoutError):
        list(processes.messages_from(lambda send: time.sleep(600), fork=True, seconds=lambda: 0.1))
    assert multiprocessing.active_children() == before


def test_a_cell_in_the_callers_process_restores_what_it_can(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with isolated(config_of(None, "quantize")):
        torch.autograd.set_detect_anomaly(True)
        torch._dynamo.config.reorderable_logging_functions.add(print)
        torch.set_default_device("meta")
        os.chdir("..")
    assert (torch.is_anomaly_enabled(), torch.ones(()).is_cpu, Path.cwd()) == (
        False,
        True,
        tmp_path,
    )
    assert print not in torch._dynamo.config.reorderable_logging_functions


def test_a_backward_that_follows_a_setting_is_compiled_afresh():
    settings = {"order": [0, 1]}

    @torch.library.custom_op("test_isolation::rows", mutates_args=())
    def rows(x: torch.Tensor, order: list[int]) -> torch.Tensor:
        return x[order]

    rows.register_fake(lambda x, order: torch.empty_like(x))
    rows.register_autograd(lambda ctx, dy: (rows(dy, settings["order"]), None))
    x = torch.randn(2, 4, requires_grad=True, device="cuda" if ON_GPU else "cpu")
    for settings["order"] in ([0, 1], [1, 0]):
        quantcheck.assert_compiles_like_eager(lambda x: rows(x, [0, 1]), (x,))
