"""From a planned cell to its row, in this process."""

import torch

from harness.execution.cell import run_cell
from harness.plan import Planner
from harness.results.records import Outcome, Row
from harness.spec.axes import Cell
from harness.spec.generations import Generation


def judge_cell(planner: Planner, cell: Cell, device: torch.device, generation: Generation) -> Row:
    planned = planner.plan(cell, generation)
    if planned.implementation is None or (planned.skip is not None and not planned.lacks_hardware):
        return Row(cell=cell, outcome=Outcome.SKIPPED, reason=planned.skip or "")
    trial = planner.trial(cell, device, generation)
    return run_cell(
        trial,
        planned.entries,
        bench=planner.request.bench,
        cannot_run=planned.skip or "",
        timeout=planner.request.timeout,
    )
