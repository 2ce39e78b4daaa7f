"""The private and untyped torch API that the reference uses."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch
import torch._dynamo
from torch import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")


def eager_only(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep Dynamo out of `function` and all that it calls."""
    return cast("Callable[_P, _R]", torch.compiler.disable(function))


def graph_break(message: str) -> None:
    """Break the graph. Under `fullgraph=True` this is an error that quotes `message`."""
    torch._dynamo.graph_break(msg=message)


def at_a_fixed_address(tensor: Tensor) -> Tensor:
    """Inductor refuses to capture a graph that writes to any other input."""
    torch._dynamo.mark_static_address(tensor)
    return tensor


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    return torch._scaled_mm(
        a, b, scale_a, scale_b, bias, out_dtype=out_dtype, use_fast_accum=fast_accumulation
    )


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises RuntimeError at once on a CPU. On a GPU it is a device assertion, with no sync."""
    torch._assert_async(condition, message)
