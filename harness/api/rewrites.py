"""Any function, compiled with a graph pass and without it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from quantcheck.harness.execution import graph_pass
from quantcheck.harness.execution.compiled import Compiled
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.differences import beyond_tolerance
from quantcheck.harness.execution.module.instance import ModuleInstance, afresh
from quantcheck.harness.execution.module.rehearsal import rehearsed
from quantcheck.harness.spec.axes import MODES, SHAPES
from quantcheck.harness.spec.subject import Rewrite


def problems(
    rewrite: Rewrite, function: Callable[..., Any], calls: Sequence[Call], rtol: float, atol: float
) -> list[str]:
    assert rewrite.matches is not None
    compile = functools.partial(
        Compiled, mode=MODES["default"], shapes=SHAPES["auto"], fullgraph=False
    )
    with afresh(function, calls), rehearsed(function, calls) as starts:
        outside = next(starts)
        on, off = (
            ModuleInstance(function, functools.partial(compile, rewrite=rewrite), outside),
            ModuleInstance(function, compile, outside),
        )
        found = [
            f"expected equal {what} with the pass on and off, in call {index}: {how}"
            for index, args in enumerate(calls)
            for what, how in beyond_tolerance(on.observe(args), off.observe(args), rtol, atol)
        ]
    for runs in on.call.pass_runs() or [[]]:
        found = [*graph_pass.problems(rewrite, runs, rewrite.matches), *found]
    return found
