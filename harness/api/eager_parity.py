"""Any function compiled against itself in eager mode, through each layer of the stack.

With no recipe to go by, the limit is measured: it is how far eager mode itself moves when the
roundings that Inductor may skip or reorder fall another way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.compiled import Compiled
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.differences import beyond_rounding, beyond_tolerance
from quantcheck.harness.execution.module.instance import ModuleInstance, afresh
from quantcheck.harness.execution.module.outside import Outside
from quantcheck.harness.execution.module.rehearsal import rehearsed
from quantcheck.harness.execution.module.snapshots import Seen
from quantcheck.harness.execution.shaker import Shaker
from quantcheck.harness.judge.diagnosis.layers import EAGER, layers_up_to
from quantcheck.harness.spec.axes import SHAPES, Mode
from quantcheck.harness.spec.errors import describe

_SHAKEN_RUNS = 4
_ROUNDS = 2  # so that state which the first call leaves is used too


def problems(
    function: Callable[..., Any],
    calls: Sequence[Call],
    mode: Mode,
    tolerances: tuple[float, float] | None,
) -> list[str]:
    """Only those of the first layer that differs."""
    with (
        afresh(function, calls) as device,
        compiler.eager_randomness(),
        rehearsed(function, calls) as starts,
    ):
        # What a library does once, such as a warning, need not be traceable.
        for outside in starts:
            try:
                return _first_difference(function, calls, mode, tolerances, device, outside)
            except _OnlyEagerRunsError as error:
                found = [str(error)]
        return found


class _OnlyEagerRunsError(Exception):
    pass


def _first_difference(
    function: Callable[..., Any],
    calls: Sequence[Call],
    mode: Mode,
    tolerances: tuple[float, float] | None,
    device: torch.device,
    outside: Outside,
) -> list[str]:
    sequence = [*calls] * _ROUNDS
    eager = ModuleInstance(function, outside=outside.counting())
    expected = [eager.observe(args) for args in sequence]
    for layer, part in layers_up_to(mode, cuda_graphs=device.type == "cuda").items():
        if layer == EAGER:
            continue
        measures = part.inductor and not tolerances
        shaken = _shaken(function, sequence, device, outside) if measures else []
        compile = functools.partial(
            Compiled, mode=part, shapes=SHAPES["auto"], fullgraph=True, cuda_graphs=part.cuda_graphs
        )
        # Below Dynamo, Python runs as often as it is traced.
        instance = ModuleInstance(
            function, compile, outside if part.autograd else outside.counting()
        )
        for index, args in enumerate(sequence):
            where = f"under {layer}, in call {index % len(calls)}"
            where += " made again" * (index >= len(calls))
            try:
                got = instance.observe(args)
            except Exception as error:
                words = f"it runs eagerly, but {where} it raises {describe(error)}"
                raise _OnlyEagerRunsError(words) from None
            found = _compare(got, expected[index], [run[index] for run in shaken], tolerances)
            if not instance.call.calls[-1].graphs_run:
                found.append("no compiled graph ran")
            if found:
                return [f"expected what eager mode gives, but {where} {text}" for text in found]
    return []


def _compare(
    got: Seen, expected: Seen, legal: list[Seen], tolerances: tuple[float, float] | None
) -> list[str]:
    if tolerances is None:
        return list(beyond_rounding(got, expected, legal))
    return [
        f"the {what} differ: {how}" for what, how in beyond_tolerance(got, expected, *tolerances)
    ]


def _shaken(
    function: Callable[..., Any],
    sequence: Sequence[Call],
    device: torch.device,
    outside: Outside | None = None,
) -> list[list[Seen]]:
    runs = []
    for seed in range(_SHAKEN_RUNS):
        instance, shaker = ModuleInstance(function, outside=outside), Shaker(device, seed)
        runs.append([instance.observe(args, inside=shaker) for args in sequence])
    return runs
