"""The `recompiles` check on any function."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from harness import compat
from harness.checks.recompiles import failed_guards
from harness.execution.compiled import Compiled
from harness.spec.axes import SHAPES, Mode
from harness.standalone.twin import Call, Twin, afresh

_ROUNDS = 3  # a Python number that changes is a constant at first, and only then recompiles


def problems(
    function: Callable[..., Any], calls: Sequence[Call], mode: Mode, allowed: int
) -> Iterator[str]:
    varying = _varying_dims(calls)

    def dynamic_dims(args: Call) -> list[tuple[Tensor, int]]:
        tensors = compat.tensors_in(args)
        return [(tensors[index], dim) for index, dim in varying]

    compile = functools.partial(
        Compiled, mode=mode, shapes=SHAPES["dynamic"], fullgraph=False, dynamic_dims=dynamic_dims
    )
    with afresh(function, calls):
        twin = Twin(function, compile)
        for args in [*calls] * _ROUNDS:
            twin.observe(args)
    log = twin.call.calls
    again = [index % len(calls) for index, call in enumerate(log) if index and call.graphs_built]
    if len(again) > allowed:
        yield (
            f"expected at most {allowed} recompile(s) in {_ROUNDS} rounds of the calls, saw "
            f"{len(again)}, the first in call {again[0]}; {failed_guards(log)}"
        )
    if eager := sum(not call.graphs_run for call in log):
        yield f"expected a compiled graph to run every time, but {eager} calls ran none"


def _varying_dims(calls: Sequence[Call]) -> list[tuple[int, int]]:
    """The place of each such tensor among the arguments, and its dimension."""
    shapes = [[tensor.shape for tensor in compat.tensors_in(args)] for args in calls]
    return [
        (index, dim)
        for index, each in enumerate(zip(*shapes, strict=False))
        for dim, sizes in enumerate(zip(*each, strict=False))
        if len(set(sizes)) > 1
    ]
