"""The `recompiles` check on any function."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.compiled import Compiled
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.contents import named_tensors, walk
from quantcheck.harness.execution.module.instance import ModuleInstance, afresh
from quantcheck.harness.execution.module.rehearsal import rehearsed
from quantcheck.harness.judge.checks.recompiles import failed_guards
from quantcheck.harness.spec.axes import SHAPES, Mode

_ROUNDS = 3  # a Python number that changes is a constant at first, and only then recompiles


def problems(
    function: Callable[..., Any], calls: Sequence[Call], mode: Mode, allowed: int
) -> Iterator[str]:
    varying = _varying_dims(calls)
    compile = functools.partial(Compiled, mode=mode, shapes=SHAPES["dynamic"], fullgraph=False)
    with afresh(function, calls), rehearsed(function, calls) as starts:
        instance = ModuleInstance(function, compile, next(starts))
        for given in [*calls] * _ROUNDS:
            args = instance.stage(given)
            for name, tensor in _tensors(args).items():
                for dim in varying.get(name, ()):
                    compiler.mark_dynamic(tensor, dim)
            with instance.turn():
                instance.step(args)
    log = instance.call.calls
    again = [index % len(calls) for index, call in enumerate(log) if index and call.graphs_built]
    if len(again) > allowed:
        yield (
            f"expected at most {allowed} recompile(s) in {_ROUNDS} rounds of the calls, saw "
            f"{len(again)}, the first in call {again[0]}; {failed_guards(log)}"
        )
    if eager := sum(not call.graphs_run for call in log):
        yield f"expected a compiled graph to run every time, but {eager} calls ran none"


def _varying_dims(calls: Sequence[Call]) -> dict[str, list[int]]:
    """By the path of each tensor among the arguments."""
    shapes: dict[str, list[Sequence[int]]] = {}
    for args in calls:
        for name, tensor in _tensors(args).items():
            shapes.setdefault(name, []).append(tensor.shape)
    return {
        name: [dim for dim, sizes in enumerate(zip(*each, strict=False)) if len(set(sizes)) > 1]
        for name, each in shapes.items()
    }


def _tensors(args: Call) -> dict[str, Tensor]:
    return named_tensors(item for item in walk(args.named()) if not item.enclosed)
