"""A subject's cells, each judged in a process of its own."""

import bdb
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from quantcheck.harness.api.selection import Selection
from quantcheck.harness.execution.launches import interpreter_is_switched_on
from quantcheck.harness.execution.simulation import stand_ins
from quantcheck.harness.results.records import Request, Row
from quantcheck.harness.results.store import shapes_left_out
from quantcheck.harness.runner.hosting.guest import Guest
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.replay import Saved, replay
from quantcheck.harness.spec.axes import AXES, Cell
from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.recipes import Recipe
from quantcheck.harness.spec.subject import Subject
from quantcheck.harness.spec.user_ops import OpDeclaration

_Declared = Recipe | OpDeclaration
_replays = itertools.count()


class Matrix:
    """Of the cells that the subject declares."""

    def __init__(self, subject: Subject | str | os.PathLike[str], selection: Selection) -> None:
        for key in selection:
            if key not in Selection.__annotations__:
                raise unknown("argument", key, Selection.__annotations__)
        request = Request(
            axes={axis: _listed(selection.get(axis)) for axis in AXES},
            tier=selection.get("tier"),
            expect=_listed(selection.get("expect")),
            targets=_listed(selection.get("target")),
            seed=selection.get("seed", 0),
            own_shapes=_listed(selection.get("shape")),
            ranks=selection.get("ranks", Request.ranks),
            bench=False,
        )
        self._guest = Guest(subject)
        self._planner = planner = Planner(request, declared=[self._guest.declared])
        generation = GENERATIONS[self._guest.environment.generation]
        selected = planner.cells(generation)
        self.cells = list(filter(planner.is_declared, selected))
        if not self.cells:
            reasons = {planner.plan(cell, generation).skip for cell in selected}
            raise UsageError(
                f"the selection has no cell to run: {'; '.join(sorted(map(str, reasons)))}"
            )

    def judge(self, cell: Cell) -> Row:
        check_the_caller()
        return self._guest.judge(self._planner, cell)

    def shapes_left_out(self, rows: Sequence[Row]) -> Iterator[str]:
        checks = [check for row in rows for check in row.checks]
        for shape in self._planner.own_shapes:
            if shapes_left_out(rows, [shape.text]):
                reasons = dict.fromkeys(c.detail for c in checks if c.tensor == shape.title)
                yield f"not judged at the {shape.title}: {'; '.join(reasons)}"


def check_the_caller() -> None:
    if interpreter_is_switched_on():  # and the caller's other tests may need it
        raise UsageError(
            "no kernel can be built or judged under TRITON_INTERPRET: unset it for these "
            "tests, or use `quantcheck run`, which ignores it"
        )
    if stand_ins.thread.target:
        raise UsageError(
            "cells cannot be judged inside quantcheck.simulate: leave it, and pass `target`"
        )


def replayed(
    subject: Subject | str | os.PathLike[str], request: Request, calls: Sequence[Saved]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Here, if no earlier replay or test can have left anything behind, or if pdb is to follow."""
    is_first = next(_replays) == 0 and "PYTEST_CURRENT_TEST" not in os.environ
    if is_first or isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
        return replay(subject, request, calls, [] if calls else Guest(subject).simulations(request))
    return Guest(subject).replay(request, calls)


def _listed(given: Any) -> list[str]:
    values = [given] if isinstance(given, str | os.PathLike | _Declared) else given or ()
    return [each.name if isinstance(each, _Declared) else os.fspath(each) for each in values]
