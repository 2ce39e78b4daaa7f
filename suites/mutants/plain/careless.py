"""Correct layers that leave something behind, in their process or in the compiler's cache."""

import functools
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case
from quantcheck.suites.mutants.plain import linears, opaque

_RESERVED = 2**22  # elements
_settings = {"gain": 1.0}
workspaces: dict[torch.device, Tensor] = {}


def printing(y: Tensor, x: Tensor, case: Case) -> Tensor:
    print("")
    return y


def deferring_print(case: Case) -> Any:
    """Dynamo then moves a print to the end of the graph, and does not break it."""
    torch._dynamo.config.reorderable_logging_functions.add(print)
    return linears.after(printing)(case)


def through_the_workspace(result: Tensor) -> Tensor:
    return workspaces[result.device][: result.numel()].view(result.shape).copy_(result).clone()


def with_a_reserved_workspace(a: Tensor, a_name: str, b: Tensor, b_name: str) -> Tensor:
    result = opaque.multiply(a, a_name, b, b_name)
    if a.device not in workspaces:
        workspaces[a.device] = result.new_empty(_RESERVED)
    return through_the_workspace(result) if result.numel() <= _RESERVED else result


def with_a_setting(gain: float) -> linears.Builder:
    """The setting reaches only the custom op's backward, which Dynamo's graph does not show."""

    def build(case: Case) -> Any:
        _settings["gain"] = gain
        layer, weight, bias = _layer(), case.params["weight"], case.params["bias"]
        return lambda x: layer(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])

    return build


@functools.cache
def _layer() -> Any:
    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (opaque.multiply(x, "x", weight, "weight") + bias).to(x.dtype)

    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, weight = ctx.saved_tensors
        dx = opaque.multiply(dy, "dy", weight.t(), "weight_t") * _settings["gain"]
        return dx, opaque.multiply(dy.t(), "dy_t", x.t(), "x_t"), dy.sum(dim=0)

    op = torch.library.custom_op("quantcheck_mutants::layer", forward, mutates_args=())
    op.register_fake(lambda x, weight, bias: x.new_empty((x.shape[0], weight.shape[0])))
    op.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2])
    )
    return op
