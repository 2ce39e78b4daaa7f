"""The simulations in a cell's row. Cells that differ only in how they compile share them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pytest

from quantcheck.harness.compat.fork import NoAnswerError, autograd_survives_a_fork, in_a_fork
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.simulation import tensor_cores
from quantcheck.harness.execution.simulation.device import HOST
from quantcheck.harness.judge.checks.numerics import NUMERICS
from quantcheck.harness.judge.simulation import Simulated, simulate_cell
from quantcheck.harness.results.expectations import Entry
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.spec.axes import EAGER, NO_FALLBACK, Cell
from quantcheck.harness.spec.generations import Generation, find_generation, find_target


class Simulation(NamedTuple):
    cell: Cell  # the eager one that stands for the others
    target: str
    entries: Sequence[Entry]

    @property
    def key(self) -> str:
        skips = [entry.origin for entry in self.entries if entry.kind == "skip"]
        has_xfails = len(skips) < len(self.entries)
        return repr((self.cell.id, self.target, skips, has_xfails))

    def run(
        self, planner: Planner, before_diagnosis: Callable[[Simulated], object] = lambda found: None
    ) -> Simulated:
        target = find_target(self.target)

        def load() -> CellConfig:
            planner.load(self.cell.subject)
            return planner.config(self.cell, HOST, target)

        timeout = planner.request.simulation_timeout
        try:
            return simulate_cell(load, target, self.entries, timeout, before_diagnosis)
        except pytest.skip.Exception as skip:
            return Simulated.skipped(skip.msg or "skipped")


Simulate = Callable[[Simulation], Simulated]


def simulations_of(
    planner: Planner, cell: Cell, generation: Generation, simulate: Simulate, *, xfails: bool = True
) -> Iterator[Simulated]:
    """A fallback is about the compiler, which no simulation runs."""
    variant = planner.op(cell.subject, cell.op).variants[cell.variant]
    eager = cell._replace(mode=EAGER.name, shapes=variant.shapes)
    own = planner.plan(cell, generation).entries
    for target in planner.targets(generation) if cell.fallback == NO_FALLBACK else ():
        if target == generation or variant.past_int32 or variant.parallelism:
            continue
        # What is known of that GPU holds for its simulation.
        planned = planner.plan(eager, find_generation(target.name))
        entries = [*planned.entries, *(entry for entry in own if entry.targets)]
        entries = [e for e in entries if not e.targets or target.name in e.targets]
        entries = [entry for entry in entries if xfails or entry.kind == "skip"]
        if not planned.lacks_hardware:  # which `build` says
            simulation = Simulation(eager, target.name, entries)
            # Without `numerics`, nothing would report an error in the first call.
            skips = (
                e for e in entries if e.kind == "skip" and e.covers(NUMERICS.name, target.name)
            )
            skip = planned.skip or next((entry.reason for entry in skips), None)
            found = Simulated.skipped(skip) if skip else simulate(simulation)
            yield found.on(target, entries)


def in_this_process(planner: Planner) -> Simulate:
    """In a fork where that works, since a library may remember which GPU it saw."""
    known: dict[str, Simulated] = {}

    def simulate(simulation: Simulation) -> Simulated:
        if simulation.key not in known:
            tensor_cores.library()  # an error in building it is not the subject's
            run = functools.partial(simulation.run, planner)
            try:
                known[simulation.key] = in_a_fork(run) if autograd_survives_a_fork() else run()
            except NoAnswerError as error:
                known[simulation.key] = Simulated.failed(f"none: {error}", lost=True)
        return known[simulation.key]

    return simulate
