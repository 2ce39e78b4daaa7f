"""Calls as plain tensors that can be saved, and making them again."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import CompilePolicy, Instances
from quantcheck.harness.execution.isolation import isolated
from quantcheck.harness.execution.launches import keep_kernels_compilable
from quantcheck.harness.execution.ranks import Ranks
from quantcheck.harness.judge.cell import CellResult, run_cell
from quantcheck.harness.judge.checks import real_sizes
from quantcheck.harness.judge.diagnosis.witnesses import Witness
from quantcheck.harness.judge.simulation import Simulated
from quantcheck.harness.judge.verdicts import Draws, call_repeatedly, judge
from quantcheck.harness.ops.base import Sample
from quantcheck.harness.ops.dimensions import RealSize
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.user_shapes import call_at
from quantcheck.harness.results.expectations import Entry
from quantcheck.harness.results.records import Outcome, Request, Row
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.ranks import Plan, row_from_ranks
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.shapes import parse_shape
from quantcheck.harness.spec.subject import Subject

Saved = Mapping[str, Any]


@dataclass(frozen=True)
class _SavedInputs(Inputs):
    saved: Sample = field(default=Sample((), {}), compare=False)
    identity: object = None  # so that no verdict is shared with other values

    @property
    def sample(self) -> Sample:
        return self.saved


def replay(
    subject: Subject | str | os.PathLike[str],
    request: Request,
    calls: Sequence[Saved],
    simulations: Sequence[Simulated] = (),
) -> tuple[dict[str, Any], dict[str, str]]:
    source = subject if isinstance(subject, Subject) else os.fspath(subject)
    config, run_whole = prepare(request, source)
    if not calls:
        row = run_whole(simulations).row
        if row.outcome is Outcome.SKIPPED:
            raise UsageError(f"{row.cell.id} cannot run: {row.reason}")
        if row.outcome in (Outcome.CRASHED, Outcome.TIMEOUT):  # as a rank may
            return {}, {row.outcome: row.reason}
        return {}, {c.title: c.detail for c in row.checks if c.outcome is Outcome.FAILED}
    if config.setting.variant.parallelism:
        raise UsageError("a cell with several ranks is replayed whole: leave out the calls")
    draws = make_calls(config, [_loaded(config, call) for call in calls])
    readable = {name: Witness(draws, name) for name in draws[0].results}
    results = {n: w.got if w.is_readable else draws[0].results[n] for n, w in readable.items()}
    return results, {name: v.problem for name, v in judge(draws).items() if v.problem}


def prepare(
    request: Request, source: Subject | str
) -> tuple[CellConfig, Callable[[Sequence[Simulated]], CellResult]]:
    """With a way to run the cell without its xfails, so that a known failure is reproduced too."""
    keep_kernels_compilable()  # before the subject is imported
    planner, cell = Planner(request, [source]), Cell.from_id(request.cells[0])
    environment = detect()
    generation = GENERATIONS[environment.generation]
    planned = planner.plan(cell, generation)
    if not planner.is_declared(cell) or planner.subjects[cell.subject].absent:
        raise UsageError(f"{cell.id} cannot run: {planned.skip}")
    skips = [entry for entry in planned.entries if entry.kind == "skip" and entry.checks]
    config = planner.config(cell, torch.device(environment.device), generation)
    if (count := planner.ranks_of(cell)) > 1:
        if environment.gpus and environment.gpus < count:
            raise UsageError(f"{cell.id} cannot run: {planned.skip}")
        plan = Plan.here(count, config.device, request.timeout)
        given = request, source, skips
        return config, lambda _: CellResult(row_from_ranks(cell, plan, _on_a_rank, *given), {})
    return config, lambda simulations: run_cell(config, skips, simulations=simulations)


def _on_a_rank(ranks: Ranks, request: Request, source: Subject | str, skips: list[Entry]) -> Row:
    config = replace(prepare(request, source)[0], ranks=ranks, device=ranks.device)
    return run_cell(config, skips).row


def make_calls(config: CellConfig, calls: Sequence[Inputs]) -> Draws:
    instances = Instances(config, CompilePolicy(fullgraph=False))
    with isolated(config), instances.interpreting(), contextlib.ExitStack() as stack:
        instances.run_eagerly()
        instances = instances.for_its_launches()
        stack.enter_context(instances.tracing_launches())
        instance = instances.build(calls[-1])
        for inputs in calls[:-1]:
            instance.run(inputs)
        return call_repeatedly(instance.run, calls[-1])


def as_saved(inputs: Inputs) -> Saved:
    sample = inputs.sample
    return {
        "name": inputs.label,
        "args": list(sample.args),
        "params": dict(sample.params),
        "grad_outputs": dict(sample.grads),
        "evaluate": inputs.evaluate,
        "cached_weights": inputs.cached,
        "real_size": inputs.real_size and inputs.real_size.label,
        "shape": inputs.real_size and inputs.real_size.shape and inputs.real_size.shape.text,
    }


def _loaded(config: CellConfig, call: Saved) -> Inputs:
    if shape := call.get("shape"):
        real: RealSize | None = call_at(config.op, config.setting, parse_shape(shape))
    else:
        real = real_sizes.named(config, call.get("real_size"))
    return _SavedInputs(
        config.op,
        replace(config.setting, real_size=real),
        config.inputs.family,
        evaluate=call["evaluate"],
        cached=call["cached_weights"],
        saved=Sample(tuple(call["args"]), call["params"], call["grad_outputs"]),
        identity=object(),
    )
