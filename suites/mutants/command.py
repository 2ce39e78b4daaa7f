"""`quantcheck mutants`: ordinary runs of the matrix, and their score."""

import datetime
import fnmatch
import functools
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch

from quantcheck.harness.ops import OPS
from quantcheck.harness.report.messages import NO_GPU, machine
from quantcheck.harness.results.records import Environment, Outcome, Request
from quantcheck.harness.results.store import MANIFEST, Run, load_run
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.session import fresh_folder
from quantcheck.harness.spec.axes import EAGER, NO_FALLBACK, Cell
from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.generations import GENERATIONS, NO_TARGET, find_target
from quantcheck.suites.mutants import gates
from quantcheck.suites.mutants.catalogue import MUTANTS, source
from quantcheck.suites.mutants.controls import CONTROLS
from quantcheck.suites.mutants.mutant import Control, Mutant
from quantcheck.suites.mutants.peers import catching
from quantcheck.suites.mutants.scoring import (
    CAUGHT,
    NUMERICAL,
    SKIPPED,
    SURVIVED,
    TRUE,
    WRONG,
    Score,
    score,
)

_SUMMARY = "mutants.json"


class _Planned(NamedTuple):
    cell: Cell
    target: str


def run(
    names: Sequence[str],
    seeds: int,
    target: str | None,
    only_list: bool,
    out: Path | None,
    workers: int | None,
) -> int:
    chosen = _chosen(names)
    mutants = [mutant for mutant in MUTANTS if mutant.name in chosen]
    controls = [control for control in CONTROLS if control.name in chosen]
    if target is not None:
        target = find_target(target).name
        mutants = [
            replace(mutant, target=target)
            for mutant in mutants
            if mutant.check in NUMERICAL and mutant.mode == EAGER.name and _suits(mutant, target)
        ]
        controls = [replace(c, target=target) for c in controls if _suits(c, target)]
    if only_list:
        for cell, check in [
            *((m.cell, m.check) for m in mutants),
            *((c.cell, "passes") for c in controls),
        ]:
            click.echo(f"{check:12}  {cell.id}")
        return 0
    out = out or fresh_folder(datetime.datetime.now(datetime.UTC))
    tried_first = [_Planned(control.cell, control.target) for control in controls]
    correct = list(dict.fromkeys([*tried_first, *(_Planned(m.twin, m.target) for m in mutants)]))
    subjects = {each.cell.subject for each in correct}
    click.echo(f"{len(mutants)} mutants, and {len(subjects)} correct subjects.")
    # The correct ones go first, since some would hide their mutants if they could reach them.
    run_all = functools.partial(_runs, out=out, workers=workers, simulated=target is not None)
    first = run_all([*correct, *(_Planned(m.cell, m.target) for m in mutants)], 0)
    scores = [score(m, {row.cell: row for row in first[m.target].rows}) for m in mutants]
    judged = [
        m
        for m, s in zip(mutants, scores, strict=True)
        if s.numerical and s.outcome != SKIPPED and m.target == NO_TARGET and not _has_ranks(m)
    ]
    environment = next(iter(first.values())).manifest.environment
    peers = _peers(judged, environment) if judged else {}
    runs = [first, *(run_all(tried_first, seed) for seed in range(1, seeds) if controls)]
    tried = [
        (seed, row)
        for seed, each in enumerate(runs)
        for name, one in each.items()
        for row in one.rows
        if (row.cell, name) in correct and row.outcome is not Outcome.SKIPPED
    ]
    alarms = [
        f"seed {n}: {r.cell.id}: {r.reason}" for n, r in tried if r.outcome is not Outcome.PASSED
    ]
    summary = {
        "format": 1,
        "environment": asdict(environment),
        "target": target,
        "mutants": [asdict(each) | peers.get(each.name, {}) for each in scores],
        "correct": {"seeds": len(runs), "cells": len(tried), "false_alarms": alarms},
    }
    (out / _SUMMARY).write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
    for line in (*_score_lines(scores), *_peer_lines(scores, peers)):
        click.echo(line)
    click.echo(f"\nFalse alarms: {len(alarms)} in {len(tried)} cells, over {len(runs)} seed(s)")
    for line in (*alarms, machine(environment), f"Details: {out / _SUMMARY}"):
        click.echo(line)
    if not environment.gpus:
        click.echo(NO_GPU)
    if not tried:
        raise UsageError("every cell was skipped, so nothing was measured")
    missed = any(s.outcome == SURVIVED or WRONG in (s.diagnosis, s.layer) for s in scores)
    return int(missed or bool(alarms))


def _chosen(patterns: Sequence[str]) -> set[str]:
    every = [*(mutant.name for mutant in MUTANTS), *(control.name for control in CONTROLS)]
    for pattern in patterns:
        if not fnmatch.filter(every, pattern):
            raise unknown("mutant", pattern, every)
    return {name for pattern in patterns or ["*"] for name in fnmatch.filter(every, pattern)}


def _suits(each: Mutant | Control, target: str) -> bool:
    """A fallback is about the compiler, which no simulation runs."""
    is_simulated = each.cell.fallback == NO_FALLBACK and not _has_ranks(each)
    return each.target in (NO_TARGET, target) and is_simulated


def _has_ranks(each: Mutant | Control) -> bool:
    return OPS[each.cell.op].variants[each.cell.variant].parallelism is not None


def _runs(
    cells: Sequence[_Planned], seed: int, out: Path, workers: int | None, simulated: bool
) -> dict[str, Run]:
    """By target."""
    run = functools.partial(_run, seed=seed, out=out, workers=workers, simulated=simulated)
    return {
        target: run([each.cell for each in cells if each.target == target], target)
        for target in dict.fromkeys(each.target for each in cells)
    }


def _run(
    cells: Sequence[Cell], target: str, seed: int, out: Path, workers: int | None, simulated: bool
) -> Run:
    folder = out / f"seed-{seed}-{target}".removesuffix(f"-{NO_TARGET}")
    command = [sys.executable, "-m", "quantcheck", "run", "--no-bench", f"--out={folder}"]
    command += [
        f"--seed={seed}",
        f"--target={target}",
        *([f"--workers={workers}"] if workers else []),
    ]
    names = dict.fromkeys(cell.subject for cell in cells)
    command += [f"--subject={source(name, simulated=simulated)}" for name in names]
    click.echo(f"Seed {seed}: {len(cells)} cells, into {folder}")
    before = _written(folder)
    with subprocess.Popen(
        [*command, *(f"--cell={cell.id}" for cell in cells)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            errors = process.communicate()[1]
        except KeyboardInterrupt:
            process.terminate()
            raise
    if "Error: " in errors and process.returncode == 2:
        raise UsageError(errors.rpartition("Error: ")[2].strip())
    if _written(folder) == before:  # what is there, if anything, is an earlier run
        raise UsageError(f"the run ended with {process.returncode}, and wrote nothing: {errors}")
    return load_run(folder)


def _written(folder: Path) -> int | None:
    manifest = folder / MANIFEST
    return manifest.stat().st_mtime_ns if manifest.exists() else None


def _peers(mutants: Sequence[Mutant], environment: Environment) -> dict[str, dict[str, Any]]:
    torch.set_num_threads(1)  # as in a worker: these tensors are small
    found = {}
    click.echo(f"The peers' gates, on {len(mutants)} numerical mutants")
    for mutant in mutants:
        planner = Planner(Request(cells=[mutant.cell.id]), [source(mutant.name)])
        device, generation = torch.device(environment.device), GENERATIONS[environment.generation]
        on_gaussian, on_ours = catching(mutant, planner.config(mutant.cell, device, generation))
        found[mutant.name] = {"peers_gaussian": sorted(on_gaussian), "peers_ours": sorted(on_ours)}
    return found


def _score_lines(scores: Sequence[Score]) -> Iterator[str]:
    ran = [each for each in scores if each.outcome != SKIPPED]
    yield f"\nCaught: {_share(sum(each.outcome == CAUGHT for each in ran), len(ran))}"
    for check, count in Counter(each.check for each in ran).most_common():
        caught = sum(each.outcome == CAUGHT and each.check == check for each in ran)
        yield f"  {check:12}  {caught} of {count}"
    for each in scores:
        if each.outcome != CAUGHT:
            yield f"{each.outcome.upper()} {each.name}: {each.why_not}"
    numerical = [each for each in ran if each.numerical]
    true, wrong = (sum(each.diagnosis == kind for each in numerical) for kind in (TRUE, WRONG))
    yield f"\nTrue cause: {_share(true, len(numerical))} numerical mutants; wrong cause: {wrong}"
    if undecided := [each.name for each in numerical if each.undecided]:
        yield f"  true, but in either of two operands: {', '.join(undecided)}"
    if unknown := [each.name for each in numerical if each.diagnosis not in (TRUE, WRONG)]:
        yield f"  unknown: {', '.join(unknown)}"
    layers = Counter(each.layer for each in ran if each.layer)
    yield f"True layer: {_share(layers[TRUE], layers.total())} compiled mutants"
    for each in ran:
        if WRONG in (each.diagnosis, each.layer):
            what = "CAUSE" if each.diagnosis == WRONG else "LAYER"
            yield f"WRONG {what} {each.name}: {each.said}"


def _peer_lines(scores: Sequence[Score], peers: dict[str, dict[str, Any]]) -> Iterator[str]:
    if not peers:
        return
    ours = sum(each.outcome == CAUGHT for each in scores if each.name in peers)
    yield f"\nOf the {len(peers)} numerical mutants, caught on Gaussian inputs, and on ours too:"
    yield f"  {'quantcheck':60}{'':16}{_share(ours, len(peers)):>16}"
    for name in (*(gate.name for gate in gates.GATES), None):
        counts = (
            sum(name in found[key] if name else bool(found[key]) for found in peers.values())
            for key in ("peers_gaussian", "peers_ours")
        )
        shares = "".join(f"{_share(count, len(peers)):>16}" for count in counts)
        yield f"  {name or 'any of those gates':60}{shares}"
    yield "  These are those projects' thresholds, and not their whole suites."


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole}" + (f" ({part / whole:.0%})" if whole else "")
