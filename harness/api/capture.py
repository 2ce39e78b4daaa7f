"""The `capture` check on any function."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.compat import objects, pytree
from quantcheck.harness.execution.compiled import Compiled
from quantcheck.harness.execution.cuda_graph import record_graph
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.contents import named_tensors, walk
from quantcheck.harness.execution.module.differences import beyond_rounding
from quantcheck.harness.execution.module.instance import ModuleInstance, afresh
from quantcheck.harness.execution.module.rehearsal import rehearsed
from quantcheck.harness.execution.module.snapshots import Seen, comparable, snapshot
from quantcheck.harness.execution.tape import Tape
from quantcheck.harness.judge.checks.capture import host_reads
from quantcheck.harness.judge.checks.hidden_memory import freed_by
from quantcheck.harness.spec.axes import AOT_EAGER, STATIC
from quantcheck.harness.spec.errors import describe

_compile = functools.partial(Compiled, mode=AOT_EAGER, shapes=STATIC, fullgraph=False)


def problems(function: Callable[..., Any], calls: Sequence[Call]) -> list[str]:
    alike: dict[str, list[Call]] = {}
    for args in calls:
        alike.setdefault(_signature(args), []).append(args)
    with afresh(function, calls) as device:
        freed = list(_hidden_memory(function, calls, device))  # before any workspace has grown
        with rehearsed(function, calls) as starts:
            new = functools.partial(ModuleInstance, function, outside=next(starts))
            found = [text for each in alike.values() for text in _replays(new, each, device)]
            # A capture that fails leaves the CUDA context unusable, so the tape goes first.
            for each in alike.values() if device.type == "cuda" and not found else ():
                found += _replays(new, each, device, real=True)
        return [*found, *freed]


def _replays(
    new: Callable[..., ModuleInstance],
    calls: Sequence[Call],
    device: torch.device,
    *,
    real: bool = False,
) -> Iterator[str]:
    recorded, direct, first = new(_compile), new(_compile), calls[0]
    buffers = recorded.stage(first)
    for instance in (recorded, direct):
        instance.observe(first)
    if real:
        try:
            with recorded.turn():
                graph, results = record_graph(lambda: recorded.step(buffers))
        except RuntimeError as error:
            yield f"expected the capture to succeed, saw {describe(error)}"
            return
    else:
        tape, results = _record(recorded, buffers, device)
        if tape.hazards:
            eager = new()
            eager.observe(first)
            yield from host_reads(tape, lambda: _record(eager, eager.stage(first), device)[0])
            return
        if device.type == "cuda":
            return  # a tape replays kernels in the interpreter, and the real graph comes next
    other = direct.stage(first)
    for tensor in _inputs(other, direct).values():
        _fill(tensor, _other_values(tensor))
    # One replay alone would equal a call even if Python counted the calls.
    for args in [*calls[1:], other, first]:
        values = _inputs(direct.stage(args), direct)
        with recorded.turn():
            for name, buffer in _inputs(buffers, recorded).items():
                _fill(buffer, values[name])
            _update(recorded.held())
            held = {name: tensor.detach().clone() for name, tensor in recorded.held().items()}
            torch.manual_seed(0)
            (graph if real else tape).replay()
            replayed = snapshot(results)
        with direct.turn():
            for name, tensor in direct.held().items():
                if name in held and held[name].shape == tensor.shape:
                    _fill(tensor, held[name])
        for text in beyond_rounding(_on_the_device(replayed), _on_the_device(direct.observe(args))):
            yield f"expected a replay on new inputs and weights to equal a call, but {text}"


def _record(instance: ModuleInstance, args: Call, device: torch.device) -> tuple[Tape, Seen]:
    with instance.turn(), (tape := Tape(device)).recording():
        return tape, instance.step(args)


def _inputs(args: Call, instance: ModuleInstance) -> dict[str, Tensor]:
    held = set(map(id, instance.held().values()))
    items = walk(args.named())
    return named_tensors(item for item in items if not item.enclosed and id(item.value) not in held)


def _on_the_device(seen: Seen) -> Seen:
    """A replay runs no Python, so it is no fault that it leaves a counter behind."""
    state = {n: t for n, t in seen["state"].items() if isinstance(t, Tensor)}
    return seen | {"state": {**state}, "caches": {}}


def _update(held: dict[str, Tensor]) -> None:
    """An optimiser's step in place."""
    for tensor in {id(tensor): tensor for tensor in held.values()}.values():
        if isinstance(tensor, torch.nn.Parameter):
            _fill(tensor, _other_values(tensor))


def _fill(tensor: Tensor, values: Tensor) -> None:
    pairs = zip(*(pytree.inner_tensors(each).values() for each in (tensor, values)), strict=True)
    for target, source in pairs:
        if all(target.stride()):  # an expanded one is read-only
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                target.copy_(source)


def _hidden_memory(
    function: Callable[..., Any], calls: Sequence[Call], device: torch.device
) -> Iterator[str]:
    instance = ModuleInstance(function)

    def call(args: Call) -> None:
        """Outside a turn, which would keep alive the very memory that must be seen to go."""
        instance.step(instance.stage(args))

    call(calls[0])

    def after_an_update() -> None:
        _update(instance.held(shared=False))
        call(calls[0])

    later: dict[str, Callable[[], object]] = {"a call with other weights": after_an_update}
    later |= {f"call {i}": functools.partial(call, args) for i, args in enumerate(calls)}
    args = instance.stage(calls[0])
    return freed_by(later, lambda: instance.step(args), device)


def _other_values(tensor: Tensor) -> Tensor:
    """Signs and zeros stay, since they may matter to what the call accepts."""
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor
    if pytree.is_wrapper_subclass(type(tensor)):
        return tensor.detach() * 0.75 if objects.is_spread(tensor) else tensor
    factors = 0.5 + torch.rand(tensor.shape, generator=torch.Generator().manual_seed(1)) / 2
    return tensor.detach() * factors.to(tensor)


def _signature(args: Call) -> str:
    """Calls that have the same can share a graph."""
    first: dict[int, str] = {}
    described: list[object] = []
    for item in (item for item in walk(args.named()) if not item.enclosed):
        if isinstance(t := item.value, Tensor):
            alias = first.setdefault(id(t), item.path)
            layout = t.shape, t.stride(), t.dtype, t.device, t.requires_grad, type(t)
            described.append((item.path, alias, layout, all(t.stride()) or id(t)))
        else:
            value = comparable([item])[item.path]
            shared = id(t) if callable(t) else None
            described.append(
                (item.path, value.tolist() if isinstance(value, Tensor) else value, shared)
            )
    return repr(described)
