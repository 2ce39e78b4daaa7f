"""A subject to copy: `quantcheck run --subject my_subject.py`.

Replace `MyLinear` with an import of your own library, and keep the few lines after it.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quantcheck

FORWARD, BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2


def through_fp8(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    top = torch.finfo(dtype).max
    scale = top / tensor.abs().max().float().clamp(min=1e-12)
    return (tensor.float() * scale).clamp(-top, top).to(dtype).float() / scale


class MyLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return (through_fp8(x, FORWARD) @ through_fp8(weight, FORWARD).t() + bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = (through_fp8(saved, FORWARD) for saved in ctx.saved_tensors)
        gradient = through_fp8(grad_output, BACKWARD)
        grad_weight = gradient.flatten(0, -2).t() @ x.flatten(0, -2)
        return gradient @ weight, grad_weight, grad_output.flatten(0, -2).sum(dim=0)


# Add `requires=["your_package"]`, and every run records its version.
subject = quantcheck.Subject("mylib", expectations=Path(__file__).with_suffix(".toml"))


@subject.implements(
    "linear", recipes=["fp8_current"], variants=["float32", "ragged"], emulates=True
)
def linear(case: quantcheck.Case) -> Any:
    weight, bias = case.params["weight"], case.params["bias"]
    return lambda x: MyLinear.apply(x, weight, bias)
