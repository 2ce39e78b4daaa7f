"""Running one cell in this process, or the command line in another, on a GPU if there is one."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.targets.meta_device import META, GemmAudit
from quantcheck.harness.judge.cell import run_cell
from quantcheck.harness.judge.checks import CHECKS, build, real_sizes
from quantcheck.harness.judge.checks.base import skipped
from quantcheck.harness.judge.simulation import simulate_cell
from quantcheck.harness.judge.verdicts import judge_calls
from quantcheck.harness.ops import OPS
from quantcheck.harness.ops.declared import DeclaredOp
from quantcheck.harness.results.expectations import Entry
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.reference_impl import hardware

ROOT = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
ON_CPU = {"device": torch.device("cpu"), "generation": "cpu"}
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def config_of(
    builder,
    op,
    recipe="fp8_current",
    variant="base",
    *,
    mode="eager",
    shapes="static",
    fallback="none",
    generation=None,
    device=DEVICE,
    targets=(),
    fixed_weights=False,
):
    declared = RECIPES[recipe] if isinstance(recipe, str) else recipe
    op = OPS[op] if isinstance(op, str) else DeclaredOp(op)
    cell = Cell("test", op.name, declared.name, mode, shapes, fallback, variant)
    own = GENERATIONS[generation or detect().generation]
    targets = [GENERATIONS[name] for name in targets]
    return CellConfig(
        cell, op, declared, builder, device, own, targets, fixed_weights=fixed_weights
    )


def judge(
    builder,
    op="linear",
    recipe="fp8_current",
    mode="eager",
    shapes="auto",
    variant="base",
    *,
    entries=(),
    bench=False,
    **options,
):
    config = config_of(builder, op, recipe, variant, mode=mode, shapes=shapes, **options)
    simulations = [
        simulation(config, target).on(target, entries)
        for target in config.targets
        if not target.lacks(config.setting.recipe, needed=config.op.has_gemm)
    ]
    return run_cell(config, entries, simulations=simulations, bench=bench).row


def entry(kind, check, **narrowed):
    anywhere = {"axes": {}, "generations": frozenset(), "versions": {}, "match": None}
    checks = frozenset({check})
    return Entry(origin="", kind=kind, reason="known", checks=checks, **anywhere | narrowed)


def simulation(config, target):
    eager = dataclasses.replace(config, cell=config.cell._replace(mode="eager"))
    return simulate_cell(lambda: eager, target, ())


@contextlib.contextmanager
def only(*names):
    """A test's cells run these checks alone, and at no real size. The mutants run whole cells."""
    idle = {"run": lambda config, instances: skipped("not under test")}
    checks = [c if c.name in names else dataclasses.replace(c, **idle) for c in CHECKS]
    with (
        mock.patch("quantcheck.harness.judge.cell.CHECKS", checks),
        mock.patch("quantcheck.harness.judge.simulation.CHECKS", checks),
        mock.patch.object(real_sizes, "judged", lambda *args: ()),  # noqa: PT008  (to be pickled)
    ):
        yield


def findings_of(check, config):
    return check.run(config, Instances(config)).findings


def built(builder, op, target="sm90", **options):
    """The build check alone, by kernel."""
    findings = findings_of(
        build, config_of(builder, op, **options).standing_in(GENERATIONS[target], META)
    )
    return {finding.tensor: finding for finding in findings}


@contextlib.contextmanager
def on_meta(generation):
    """The reference takes that GPU's path. Its launches are listed by name, and not built."""
    pytest.importorskip("triton")
    from quantcheck.harness.compat.triton.kernels import intercepted

    launched = []
    with (
        hardware.targeting(generation),
        intercepted(lambda alternatives: launched.append(alternatives[0].name), autotune=False),
        GemmAudit(GENERATIONS[generation]) as audit,
    ):
        yield audit, launched


def wrong_tensors(builder, op, recipe="fp8_current", variant="base", **options):
    """One set of inputs before the oracle, which is much quicker than a whole cell."""
    where = {name: options[name] for name in ("generation", "device") if name in options}
    config = config_of(builder, op, recipe, variant, **where)
    family = next(f for f in config.inputs.families if f.name == options.get("family", "gaussian"))
    inputs = dataclasses.replace(config.inputs, family=family)
    instances = Instances(config)
    if config.op.activation(config.setting):
        instances.run_eagerly()
    run = instances.main.run
    names = run(inputs).results.keys()
    verdicts = judge_calls(run, inputs, names - set(options.get("only", names)))
    return {name: verdict for name, verdict in verdicts.items() if verdict.problem}


def failures(row):
    return {check.title: check.detail for check in row.checks if check.outcome == "failed"}


def failed_checks(row):
    return {check.name for check in row.checks if check.outcome == "failed"}


def check(row, name, tensor=None, target=None):
    return next(c for c in row.checks if (c.name, c.tensor, c.target) == (name, tensor, target))


def assert_passes(row):
    assert row.outcome == "passed", str(failures(row) or row.reason)


def write(path, text):
    path.write_text(textwrap.dedent(text))
    return path


def start(*arguments, cwd, module="quantcheck", **options):
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": search_path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def command(*arguments, cwd, module="quantcheck"):
    process = start(*arguments, cwd=cwd, module=module)
    output, _ = process.communicate(timeout=500)
    return process.returncode, output


def assert_two_ranks_check(module, folder):
    """Each runs `module` with its rank and a store's path, and must print "checked"."""
    ranks = [start(rank, folder / "store", cwd=folder, module=module) for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0], "\n".join(outputs)
    assert all("checked" in output for output in outputs)


def rows_in(folder):
    lines = (folder / "cells.jsonl").read_text().splitlines()
    return {row["id"]: row for row in map(json.loads, lines)}
