"""Seeing what goes into and comes out of a model's layers, whatever has compiled it.

FP8 amplifies any difference: a few layers on, two correct runs are as far apart as either is from
bfloat16. So each layer is judged on the very values that it was given, which a probe records.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.ops.base import Probed

# Not a context variable: on a GPU, the backward pass runs in another thread.
_recording: list[dict[tuple[str, str], Tensor]] = []
_listeners: list[Callable[[str, str, Tensor], None]] = []


@torch.library.custom_op("quantcheck_harness::probe", mutates_args=())
def _probe(x: Tensor, layer: str, field: str) -> Tensor:
    """Opaque, so that every consumer reads the rounded values that were recorded."""
    if _recording:
        seen = _recording[-1]
        if field == "input" and (layer, "output") in seen:
            seen.setdefault((layer, "earlier_input"), seen[layer, field])
        elif field == "output":
            seen.pop((layer, "earlier_input"), None)
        seen[layer, field] = x.detach().clone()
    copy = x.clone(memory_format=torch.contiguous_format)
    for listener in _listeners:
        listener(layer, field, copy)
    return copy


@contextlib.contextmanager
def listening(listener: Callable[[str, str, Tensor], None]) -> Iterator[None]:
    """It is told the layer, the field and the tensor that is handed on, whenever a probe runs."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def _remember_place(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.place = inputs[1], f"grad_{inputs[2]}"


_probe.register_fake(lambda x, layer, field: x.new_empty(x.shape))
_probe.register_autograd(
    lambda ctx, grad: (_probe(grad, *ctx.place), None, None), setup_context=_remember_place
)


class Probes:
    """`case.probe`. It picks the layers that the op names out of a mapping of modules."""

    def __init__(self, layers: Sequence[str] = ()) -> None:
        self._layers = layers
        self._seen: dict[tuple[str, str], Tensor] = {}
        self.python_calls = 0  # of the layers, which a traced step makes only while it traces

    def __call__(self, modules: Mapping[str, nn.Module]) -> None:
        for name in self._layers:
            if name not in modules:
                raise KeyError(f"case.probe needs a module for {name!r}")
            modules[name].register_forward_pre_hook(functools.partial(self._before, name))
            modules[name].register_forward_hook(functools.partial(self._after, name))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _recording.append(self._seen)
        try:
            yield
        finally:
            _recording.pop()

    def take(self) -> dict[str, Probed]:
        seen = dict(self._seen)
        self._seen.clear()
        return {
            name: Probed(*(seen.get((name, field)) for field in Probed._fields))
            for name in self._layers
        }

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.python_calls += 1
        return _probe(args[0], name, "input"), *args[1:]

    def _after(self, name: str, module: nn.Module, args: object, output: Tensor) -> Any:
        return _probe(output, name, "output")
