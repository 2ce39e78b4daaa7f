"""Recording each layer's inputs, outputs and gradients inside a compiled model."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.audit.layers import rows_of

_INPUT, _OUTPUT, _GRAD_INPUT, _GRAD_OUTPUT = SLOTS = range(4)
_seen: dict[tuple[int, int], list[Tensor]] = defaultdict(list)


@functools.cache
def _tap() -> Callable[[Tensor, Tensor, int], Tensor]:
    """An operator that the compiler cannot see into, so what it is given is really in memory."""

    @torch.library.custom_op("quantcheck::audit_tap", mutates_args=())
    def tap(values: Tensor, layer: Tensor, slot: int) -> Tensor:
        _seen[int(layer), slot].append(rows_of(values).clone())
        return values.clone()

    def keep(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.slot = inputs[2] + _GRAD_INPUT

    tap.register_fake(lambda values, layer, slot: values.clone())
    tap.register_autograd(
        lambda ctx, g: (tap(g, *ctx.saved_tensors, ctx.slot), None, None), setup_context=keep
    )
    return tap


@contextlib.contextmanager
def tapped(
    modules: dict[str, nn.Module], *, eagerly: bool
) -> Iterator[dict[tuple[int, int], list[Tensor]]]:
    """A layer's number is a tensor, so that all layers can share a graph after a break."""
    tap = _tap()

    def shown(value: Any, layer: Tensor, slot: int) -> Any:
        is_plain = type(value) is Tensor and value.is_floating_point() and value.numel() > 0
        return (
            tap(value, layer, slot)
            if is_plain and (eagerly or torch.compiler.is_compiling())
            else value
        )

    def before(layer: Tensor, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if args:
            return (shown(args[0], layer, _INPUT), *args[1:]), kwargs
        return args, {name: shown(value, layer, _INPUT) for name, value in kwargs.items()}

    def after(layer: Tensor, module: nn.Module, args: Any, output: Any) -> Any:
        return shown(output, layer, _OUTPUT)

    with contextlib.ExitStack() as stack:
        stack.callback(_seen.clear)
        for place, module in enumerate(modules.values()):
            layer = torch.tensor(place)
            stack.enter_context(
                module.register_forward_pre_hook(
                    functools.partial(before, layer), prepend=True, with_kwargs=True
                )
            )
            stack.enter_context(module.register_forward_hook(functools.partial(after, layer)))
        yield _seen
