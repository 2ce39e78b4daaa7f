"""The `capture` check on any function."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from harness import compat
from harness.checks.capture import host_reads
from harness.checks.hidden_memory import freed_by
from harness.errors import describe
from harness.execution.compiled import Compiled
from harness.execution.graphed import record_graph
from harness.execution.tape import Tape
from harness.spec.axes import AOT_EAGER, STATIC
from harness.standalone.differences import beyond_rounding
from harness.standalone.twin import Call, Seen, Twin, afresh, snapshot

_compile = functools.partial(Compiled, mode=AOT_EAGER, shapes=STATIC, fullgraph=False)


def problems(function: Callable[..., Any], calls: Sequence[Call]) -> list[str]:
    alike: dict[str, list[Call]] = {}
    for args in calls:
        alike.setdefault(repr(compat.map_tensors(_layout, tuple(args))), []).append(args)
    with afresh(function, calls) as device:
        freed = list(_hidden_memory(function, calls, device))  # before any workspace has grown
        found = [text for each in alike.values() for text in _replays(function, each, device)]
        # A capture that fails leaves the CUDA context unusable, so the tape goes first.
        for each in alike.values() if device.type == "cuda" and not found else ():
            found += _replays(function, each, device, real=True)
        return [*found, *freed]


def _replays(
    function: Callable[..., Any], calls: Sequence[Call], device: torch.device, *, real: bool = False
) -> Iterator[str]:
    recorded, direct, first = Twin(function, _compile), Twin(function, _compile), calls[0]
    buffers = recorded.stage(first)
    for twin in (recorded, direct):
        twin.observe(first)
    if real:
        try:
            graph, results = record_graph(lambda: recorded.step(buffers))
        except RuntimeError as error:
            yield f"expected the capture to succeed, saw {describe(error)}"
            return
    else:
        tape, results = _record(recorded, buffers, device)
        if tape.hazards:
            eager = Twin(function)
            eager.observe(first)
            yield from host_reads(tape, lambda: _record(eager, eager.stage(first), device)[0])
            return
        if device.type == "cuda":
            return  # a tape replays kernels in the interpreter, and the real graph comes next
    for args in [*calls[1:], compat.map_tensors(_other_values, tuple(first))]:
        with torch.no_grad():
            for buffer, value in zip(*map(compat.tensors_in, (buffers, args)), strict=True):
                if buffer is not value:
                    buffer.copy_(value)
            _update(recorded, direct)
        torch.manual_seed(0)
        (graph if real else tape).replay()
        for text in beyond_rounding(snapshot(results), direct.observe(args)):
            yield f"expected a replay on new inputs and weights to equal a call, but {text}"


def _record(twin: Twin, args: Call, device: torch.device) -> tuple[Tape, Seen]:
    with (tape := Tape(device)).recording():
        return tape, twin.step(args)


def _update(recorded: Twin, direct: Twin) -> None:
    """An optimiser's step in place, after which both hold the same."""
    theirs = direct.held()
    for name, tensor in recorded.held().items():
        if not compat.is_wrapper_subclass(type(tensor)):
            if isinstance(tensor, torch.nn.Parameter):
                tensor.copy_(_other_values(tensor))
            theirs[name].copy_(tensor)


def _hidden_memory(
    function: Callable[..., Any], calls: Sequence[Call], device: torch.device
) -> Iterator[str]:
    twin = Twin(function)
    twin.observe(calls[0])

    def after_an_update() -> None:
        with torch.no_grad():
            _update(twin, twin)
        twin.observe(calls[0])

    later: dict[str, Callable[[], object]] = {"a call with other weights": after_an_update}
    later |= {f"call {i}": functools.partial(twin.observe, args) for i, args in enumerate(calls)}
    args = twin.stage(calls[0])
    return freed_by(later, lambda: twin.step(args), device)


def _other_values(tensor: Tensor) -> Tensor:
    """Signs and zeros stay, since they may matter to what the call accepts."""
    if not tensor.is_floating_point() or tensor.itemsize == 1 or not all(tensor.stride()):
        return tensor
    factors = 0.5 + torch.rand(tensor.shape, generator=torch.Generator().manual_seed(1)) / 2
    changed = torch.empty_like(tensor).copy_(tensor.detach() * factors.to(tensor))
    return changed.requires_grad_(tensor.requires_grad)


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
