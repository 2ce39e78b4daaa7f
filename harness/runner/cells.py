"""From a planned cell to its row, in this process."""

from collections.abc import Callable
from dataclasses import replace

import torch

from quantcheck.harness.execution.ranks import Ranks
from quantcheck.harness.judge.cell import run_cell
from quantcheck.harness.results.records import Outcome, Row
from quantcheck.harness.runner.plan.planner import PlannedCell, Planner
from quantcheck.harness.runner.ranks import Plan, row_from_ranks
from quantcheck.harness.runner.simulations import Simulate, in_this_process, simulations_of
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.generations import Generation


def skipped_whole(planned: PlannedCell) -> Row | None:
    """The row of a cell that is neither run nor built."""
    if planned.implementation is None or (planned.skip is not None and not planned.lacks_hardware):
        return Row(cell=planned.cell, outcome=Outcome.SKIPPED, reason=planned.skip or "")
    return None


def judge_cell(
    planner: Planner,
    cell: Cell,
    device: torch.device,
    generation: Generation,
    simulate: Simulate,
    before_diagnosis: Callable[[Row], object] = lambda row: None,
    ranks: Ranks | None = None,
) -> Row:
    planned = planner.plan(cell, generation)
    if row := skipped_whole(planned):
        return row
    if ranks is None and (count := planner.ranks_of(cell)) > 1:
        plan = Plan.here(count, device, planner.request.timeout)
        return row_from_ranks(cell, plan, _on_a_rank, planner, cell, generation)
    return run_cell(
        replace(planner.config(cell, device, generation), ranks=ranks or Ranks()),
        planned.entries,
        simulations=list(simulations_of(planner, cell, generation, simulate)),
        bench=planner.request.bench,
        cannot_run=planned.skip or "",
        timeout=planner.request.timeout,
        before_diagnosis=before_diagnosis,
    ).row


def _on_a_rank(ranks: Ranks, planner: Planner, cell: Cell, generation: Generation) -> Row:
    return judge_cell(
        planner, cell, ranks.device, generation, in_this_process(planner), ranks=ranks
    )
